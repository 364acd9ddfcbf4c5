// Shows volumes of one grid in three planes. It draws on 2D canvases, which need no graphics card.
"use strict";

// Axes are (depth, height, width) in RAS. Pictures reverse both of theirs, as radiologists expect.
const PLANES = [
  { name: "Axial", down: 1, across: 2, sides: "RL" },
  { name: "Coronal", down: 0, across: 2, sides: "RL" },
  { name: "Sagittal", down: 0, across: 1, sides: "AP" },
];
const WHEEL_NOTCH = 40; // Pixels. A touchpad sends many small steps for one notch of a wheel.

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function clamp(value, low, high) {
  return Math.min(Math.max(value, low), high);
}

// Undoes `packed` of viewer.py.
async function unpack(text) {
  const binary = atob(text);
  const compressed = new Uint8Array(binary.length);
  for (let at = 0; at < binary.length; at++) compressed[at] = binary.charCodeAt(at);
  const stream = new Response(compressed).body.pipeThrough(new DecompressionStream("gzip"));
  const bytes = new Uint8Array(await new Response(stream).arrayBuffer());
  const voxels = new Int16Array(bytes.length / 2);
  for (let at = 0; at < voxels.length; at++) voxels[at] = bytes[at] | (bytes[voxels.length + at] << 8);
  return voxels;
}

class Viewer {
  // It shows `count` volumes at a time, and takes the keys that reach `keyboard`. If that is not the
  // whole document, the page around it scrolls, and keeps the wheel until a picture is clicked.
  constructor(element, grid, count, keyboard) {
    Object.assign(this, { element, grid, volumes: [], active: 0, request: 0, wheel: 0 });
    this.fillsPage = this.hasWheel = keyboard === document;
    this.position = grid.shape.map((size) => size >> 1);
    element.classList.add("viewer");
    element.classList.toggle("in-page", !this.fillsPage);
    element.classList.toggle("single", count === 1);
    element.tabIndex = 0;
    element.onpointerleave = () => (this.hasWheel = this.fillsPage);

    const tools = add(element, "div", { className: "tools" });
    this.presets = grid.windows.map(([name], index) =>
      add(tools, "button", { textContent: name, onclick: () => this.usePreset(index) }),
    );
    this.status = add(tools, "span");
    const keys = "Wheel or ↑ ↓: slice · Click: locate · P: plane · Z: enlarge · W or right drag: window";
    add(tools, "span", {
      textContent: this.fillsPage ? keys : `Click a picture first. ${keys} · Esc: back to the page`,
    });
    const planes = add(element, "div", { className: "planes" });
    this.panes = PLANES.map((_, axis) => this.addPane(planes, axis, count));
    keyboard.addEventListener("keydown", (event) => this.onKey(event));
    new ResizeObserver(() => this.draw()).observe(planes);
    this.usePreset(0);
  }

  addPane(parent, axis, count) {
    const pane = add(parent, "div", { className: "plane" });
    const canvases = Array.from({ length: count }, () => add(pane, "canvas"));
    const label = add(pane, "label");
    const title = add(label, "span");
    const slider = add(label, "input", { type: "range", max: this.grid.shape[axis] - 1 });
    slider.oninput = () => this.scroll(axis, slider.valueAsNumber - this.position[axis]);
    slider.onfocus = () => this.scroll(axis, 0);
    for (const canvas of canvases) {
      canvas.addEventListener("wheel", (event) => this.onWheel(event, axis), { passive: false });
      canvas.onpointerdown = canvas.onpointermove = (event) => this.onPointer(event, axis);
      canvas.ondblclick = () => this.enlarge();
      canvas.oncontextmenu = (event) => event.preventDefault();
    }
    return { pane, canvases, title, slider, picture: document.createElement("canvas") };
  }

  // Each of `sources` is an element that holds a packed volume.
  async show(sources) {
    const request = ++this.request;
    this.volumes = [];
    this.element.setAttribute("aria-busy", "true");
    this.draw();
    try {
      const volumes = await Promise.all(sources.map((each) => unpack(each.textContent)));
      if (request !== this.request) return; // A later request has overtaken this one.
      this.volumes = volumes;
    } catch {
      this.element.textContent =
        "The volume cannot be shown. Either this file is damaged, or the browser is older than " +
        "Chrome 80, Edge 80, Firefox 113 or Safari 16.4.";
      return;
    }
    this.position = this.grid.shape.map((size) => size >> 1);
    this.draw();
    this.element.setAttribute("aria-busy", "false");
  }

  usePreset(index) {
    this.preset = index;
    [, this.level, this.width] = this.grid.windows[index];
    this.draw();
  }

  enlarge() {
    this.element.classList.toggle("enlarged");
    this.draw();
  }

  release() {
    this.hasWheel = this.fillsPage;
    if (this.element.contains(document.activeElement)) document.activeElement.blur();
  }

  scroll(axis, slices) {
    this.active = axis;
    this.position[axis] = clamp(this.position[axis] + slices, 0, this.grid.shape[axis] - 1);
    this.draw();
  }

  // Past the last slice, the wheel and the keys move the page again.
  leavesToPage(axis, direction) {
    return !this.fillsPage && this.position[axis] === (direction > 0 ? this.grid.shape[axis] - 1 : 0);
  }

  onWheel(event, axis) {
    if (!this.hasWheel || event.ctrlKey || this.leavesToPage(axis, -event.deltaY)) return;
    event.preventDefault();
    this.wheel += event.deltaMode === event.DOM_DELTA_PIXEL ? event.deltaY : event.deltaY * WHEEL_NOTCH;
    if (Math.abs(this.wheel) >= WHEEL_NOTCH) {
      this.scroll(axis, -Math.sign(this.wheel));
      this.wheel = 0;
    }
  }

  onPointer(event, axis) {
    if (event.type === "pointerdown") this.hasWheel = true;
    if (!event.buttons) return;
    this.active = axis;
    if (event.buttons === 2) {
      this.level += (event.movementY * this.width) / 300;
      this.width = clamp(this.width * 1.005 ** event.movementX, 2, 65536);
    } else {
      const { down, across } = PLANES[axis];
      const box = this.boxIn(event.target, axis);
      const shares = [
        [down, (event.offsetY * devicePixelRatio - box.top) / box.height],
        [across, (event.offsetX * devicePixelRatio - box.left) / box.width],
      ];
      for (const [along, share] of shares) {
        const size = this.grid.shape[along];
        this.position[along] = clamp(size - 1 - Math.floor(share * size), 0, size - 1);
      }
    }
    this.draw();
  }

  onKey(event) {
    const key = shortcutOf(event);
    if (!key || !this.element.clientWidth) return;
    const slices = { arrowup: 1, arrowdown: -1, pageup: 10, pagedown: -10 }[key];
    if (slices && !this.leavesToPage(this.active, slices)) {
      event.preventDefault();
      this.scroll(this.active, slices);
    }
    const action = {
      escape: () => this.release(),
      p: () => this.scroll((this.active + 1) % PLANES.length, 0),
      w: () => this.usePreset((this.preset + 1) % this.presets.length),
      z: () => this.enlarge(),
    }[key];
    if (action) {
      event.preventDefault();
      action();
    }
  }

  // Where a slice lies on its canvas: as large as fits, at its true proportions.
  boxIn(canvas, axis) {
    const { down, across } = PLANES[axis];
    const [tall, wide] = [down, across].map((each) => this.grid.shape[each] * this.grid.spacing[each]);
    const scale = Math.min(canvas.width / wide, canvas.height / tall);
    const [width, height] = [wide * scale, tall * scale];
    return { left: (canvas.width - width) / 2, top: (canvas.height - height) / 2, width, height };
  }

  sliceOf(voxels, axis) {
    const { down, across } = PLANES[axis];
    const shape = this.grid.shape;
    const strides = [shape[1] * shape[2], shape[2], 1];
    const image = new ImageData(shape[across], shape[down]);
    const [pixels, lowest, gain] = [image.data, this.level - this.width / 2, 255 / this.width];
    let pixel = 0;
    for (let row = shape[down] - 1; row >= 0; row--) {
      const start = this.position[axis] * strides[axis] + row * strides[down];
      for (let column = shape[across] - 1; column >= 0; column--, pixel += 4) {
        const grey = (voxels[start + column * strides[across]] - lowest) * gain;
        pixels[pixel] = pixels[pixel + 1] = pixels[pixel + 2] = grey;
        pixels[pixel + 3] = 255;
      }
    }
    return image;
  }

  drawSlice(canvas, voxels, axis) {
    canvas.width = canvas.clientWidth * devicePixelRatio; // This clears it too.
    canvas.height = canvas.clientHeight * devicePixelRatio;
    if (!voxels || !canvas.width) return;
    const image = this.sliceOf(voxels, axis);
    const picture = Object.assign(this.panes[axis].picture, { width: image.width, height: image.height });
    picture.getContext("2d").putImageData(image, 0, 0);
    const box = this.boxIn(canvas, axis);
    const context = canvas.getContext("2d");
    context.drawImage(picture, box.left, box.top, box.width, box.height);

    // Ticks at the rim mark the other two slices, and leave the picture free.
    const { down, across, sides } = PLANES[axis];
    const unit = devicePixelRatio;
    const shareOf = (along) => 1 - (this.position[along] + 0.5) / this.grid.shape[along];
    context.fillStyle = "#9cf";
    context.fillRect(box.left + shareOf(across) * box.width, box.top, unit, 8 * unit);
    context.fillRect(box.left, box.top + shareOf(down) * box.height, 8 * unit, unit);
    context.font = `${13 * unit}px sans-serif`;
    context.fillText(sides[0], 5 * unit, 16 * unit);
    context.fillText(sides[1], canvas.width - 14 * unit, 16 * unit);
  }

  draw() {
    this.status.textContent = `Level ${Math.round(this.level)}, width ${Math.round(this.width)}`;
    this.presets.forEach((button, index) => {
      const [, level, width] = this.grid.windows[index];
      button.setAttribute("aria-pressed", level === this.level && width === this.width);
    });
    this.panes.forEach(({ pane, title, slider }, axis) => {
      pane.classList.toggle("active", axis === this.active);
      title.textContent = `${PLANES[axis].name} ${this.position[axis] + 1} of ${this.grid.shape[axis]}`;
      slider.value = this.position[axis];
    });
    this.panes.forEach(({ canvases }, axis) =>
      canvases.forEach((canvas, row) => this.drawSlice(canvas, this.volumes[row], axis)),
    );
  }
}

// Names the shortcut that a key stands for, or nothing if the browser or a control needs the key.
// A Latin letter or a digit counts wherever the layout puts it. Any other sign counts by its place,
// as on a Cyrillic keyboard, or in the top row of a French one.
function shortcutOf({ key, code, target, ctrlKey, metaKey, altKey }) {
  if (ctrlKey || metaKey || altKey || target.matches("textarea, input[type=text]")) return "";
  if (target.matches("input[type=range]") && /^Arrow(Left|Right)$/.test(key)) return "";
  if (/^\d$/.test(key)) return key;
  if (code.startsWith("Digit")) return code.slice(-1);
  if (code.startsWith("Key") && !/^\p{Script=Latin}$/u.test(key)) return code.slice(-1).toLowerCase();
  return key.toLowerCase();
}
