// Takes a reader through the cases, and keeps the answers. It knows nothing of which case is which.

const byId = (id) => document.getElementById(id);
const sources = [...document.querySelectorAll(".voxels")];
const viewer = new Viewer(byId("viewer"), GRID, 1, document);
const choices = [...document.querySelectorAll("[data-field]")];
const caseButtons = sources.map((_, index) =>
  add(byId("cases"), "button", { textContent: index + 1, onclick: () => openCase(index) }),
);

// A gzip stream ends with the CRC-32 of its content, and its length. So the page needs no ID of its
// own to tell one study's answers from another's. The letter keeps a spreadsheet from changing it.
const codes = sources.map((source) => {
  const crc = [...atob(source.textContent.slice(-16)).slice(-8, -4)].reverse();
  return "v" + crc.map((byte) => byte.charCodeAt(0).toString(16).padStart(2, "0")).join("");
});

// The tab's history holds all of this through a reload, even where the browser may store nothing.
let state = { study: codes.join(), reader: "", current: 0, answers: {} };

function storageKey() {
  return `unet3d reading 1 ${state.study} ${state.reader.toLowerCase()}`;
}

function storedAnswers() {
  try {
    return JSON.parse(localStorage.getItem(storageKey())) ?? {};
  } catch {
    return {};
  }
}

// Another tab may have added answers, so only the `change` to the open case is laid over them.
function save(change) {
  state.answers = { ...state.answers, ...storedAnswers() };
  if (change) state.answers[state.current] = { ...state.answers[state.current], ...change };
  try {
    localStorage.setItem(storageKey(), JSON.stringify(state.answers));
  } catch {
    byId("unsaved").hidden = false;
    state.isInTabAlone = true;
  }
  history.replaceState(state, "");
  refresh();
}

function isAnswered(index) {
  return Boolean(state.answers[index]?.answer && state.answers[index]?.confidence);
}

function refresh() {
  const own = state.answers[state.current] ?? {};
  const done = sources.filter((_, index) => isAnswered(index)).length;
  byId("title").textContent = `Case ${state.current + 1} of ${sources.length}`;
  byId("reader").textContent = state.reader;
  byId("progress").textContent =
    done < sources.length ? `${done} of ${sources.length} answered` : "All are answered. Download them now.";
  byId("download").classList.toggle("due", done === sources.length);
  for (const button of choices) {
    button.setAttribute("aria-pressed", own[button.dataset.field] === button.value);
  }
  caseButtons.forEach((button, index) => {
    button.classList.toggle("answered", isAnswered(index));
    button.setAttribute("aria-current", index === state.current);
  });
}

function openCase(index) {
  state.current = clamp(index, 0, sources.length - 1);
  save();
  byId("note").value = state.answers[state.current]?.note ?? "";
  viewer.show([sources[state.current]]);
}

// A spreadsheet would run a cell that begins like a formula. The apostrophe is taken off on loading.
function csvCell(value) {
  const text = String(value ?? "").trim().replace(/^[=+\-@']/, "'$&");
  return `"${text.replaceAll('"', '""')}"`;
}

function download() {
  save();
  const rows = [["case", "volume", "reader", "answer", "confidence", "note", "format_version"]];
  codes.forEach((code, index) => {
    const { answer, confidence, note } = state.answers[index] ?? {};
    rows.push([index + 1, code, state.reader, answer, confidence, note, 1]);
  });
  const text = "\ufeff" + rows.map((row) => row.map(csvCell).join() + "\r\n").join("");
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  link.download = `answers-${state.reader.replace(/[^\p{L}\p{N}]+/gu, "-")}.csv`;
  link.click();
}

function askForName() {
  byId("name").value = "";
  byId("welcome").showModal();
}

byId("start").onsubmit = () => {
  const reader = byId("name").value.trim();
  if (reader.toLowerCase() !== state.reader.toLowerCase()) {
    const question = `The answers of ${state.reader} will be lost, unless you have downloaded them.`;
    if (state.isInTabAlone && !confirm(question)) return;
    state = { ...state, reader, answers: {} };
    save();
  }
  openCase(sources.findIndex((_, index) => !isAnswered(index)));
};
byId("welcome").onclose = () => state.reader || askForName();
byId("change").onclick = askForName;
byId("note").oninput = (event) => save({ note: event.target.value });
byId("previous").onclick = () => openCase(state.current - 1);
byId("next").onclick = () => openCase(state.current + 1);
byId("download").onclick = download;
for (const button of choices) button.onclick = () => save({ [button.dataset.field]: button.value });

document.addEventListener("keydown", (event) => {
  if (byId("welcome").open || event.ctrlKey || event.metaKey || event.altKey) return;
  if (isTyping(event)) {
    if (event.key === "Escape") event.target.blur();
    return;
  }
  const target = [...document.querySelectorAll("[data-key]")].find(
    (each) => each.dataset.key === event.key.toLowerCase(),
  );
  if (target) {
    event.preventDefault();
    if (target === byId("note")) target.focus();
    else target.click();
  }
});

byId("loading").remove();
if (history.state?.study === state.study) {
  state = history.state;
  openCase(state.current);
} else {
  askForName();
}
