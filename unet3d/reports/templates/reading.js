// Takes a reader through the cases. It knows nothing of which case is which.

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
const store = new Store(codes.join());
let downloaded = null; // The last file's name, and the state of the record that it holds.

function ownRecord() {
  return store.tab.reader ? store.read(store.tab.reader.id) : {};
}

function incompleteCases(record) {
  return [...sources.keys()].filter((index) => !(record[index]?.answer && record[index]?.confidence));
}

function save(change) {
  const { reader, current } = store.tab;
  store.update(reader.id, { name: reader.name, [current]: { ...ownRecord()[current], ...change } });
  refresh();
}

// Says, for example, "Cases 3, 7–9 have no confidence."
function lacking(indices, what) {
  if (!indices.length) return "";
  const firsts = indices.filter((index) => !indices.includes(index - 1));
  const lasts = indices.filter((index) => !indices.includes(index + 1));
  const runs = firsts.map((first, at) => (first < lasts[at] ? `${first + 1}–${lasts[at] + 1}` : first + 1));
  return indices.length > 1 ? `Cases ${runs.join(", ")} have no ${what}. ` : `Case ${runs} has no ${what}. `;
}

function progressOf(record) {
  const left = incompleteCases(record).length;
  if (downloaded && downloaded.changed === record.changed) {
    return `Downloaded as ${downloaded.file}. Send that file, and sign out.`;
  }
  return left ? `${sources.length - left} of ${sources.length} answered` : "All are answered. Download them now.";
}

function refresh() {
  const { reader, current = 0, isInTabAlone } = store.tab;
  const record = ownRecord();
  const [own, incomplete] = [record[current] ?? {}, incompleteCases(record)];
  byId("title").textContent = `Case ${current + 1} of ${sources.length}`;
  byId("reader").textContent = reader?.name ?? "";
  if (byId("note").value !== (own.note ?? "")) byId("note").value = own.note ?? "";
  for (const button of choices) {
    button.setAttribute("aria-pressed", own[button.dataset.field] === button.value);
  }
  caseButtons.forEach((button, index) => {
    const isComplete = !incomplete.includes(index);
    button.classList.toggle("answered", isComplete);
    button.classList.toggle("begun", !isComplete && Boolean(record[index]?.answer || record[index]?.confidence));
    button.setAttribute("aria-current", index === current);
  });
  byId("progress").textContent = progressOf(record);
  byId("download").classList.toggle("due", !incomplete.length);
  byId("unsaved").hidden = !isInTabAlone;
  byId("gaps").textContent =
    lacking(incomplete.filter((index) => !record[index]?.answer), "answer") +
    lacking(incomplete.filter((index) => record[index]?.answer), "confidence");
  byId("complete").textContent = `Go to case ${incomplete[0] + 1}`;
  if (!reader || !incomplete.length) showGaps(false);
}

function showGaps(isShown) {
  byId("missing").hidden = !isShown;
  byId("download").hidden = isShown;
}

function openCase(index) {
  if (!sources[index]) return;
  store.keepInTab({ current: index });
  refresh();
  caseButtons[index].scrollIntoView({ block: "nearest" });
  viewer.show([sources[index]]);
}

// A spreadsheet would run a cell that begins like a formula. The apostrophe is taken off on loading.
// One that expects semicolons takes a row for a cell, and saves it unchanged only if it has no quotes.
function csvCell(value) {
  const text = String(value ?? "").trim().replace(/^[=+\-@']/, "'$&");
  return /[",;\t\r\n]/.test(text) ? `"${text.replace(/"/g, '""')}"` : text;
}

function download() {
  const [record, { name }] = [ownRecord(), store.tab.reader];
  const rows = [["case", "volume", "reader", "answer", "confidence", "note", "format_version"]];
  codes.forEach((code, index) => {
    const { answer, confidence, note } = record[index] ?? {};
    rows.push([index + 1, code, name, answer, confidence, note, 1]);
  });
  const text = "\ufeff" + rows.map((row) => row.map(csvCell).join() + "\r\n").join("");
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  link.download = `answers-${name.replace(/[^\p{L}\p{M}\p{N}]+/gu, "-")}.csv`;
  link.click();
  downloaded = { file: link.download, changed: record.changed ?? null };
  showGaps(false);
  refresh();
}

function onKey(event) {
  if (!store.tab.reader) return;
  if (event.key === "Escape") byId("note").blur();
  const key = shortcutOf(event);
  const target = [...document.querySelectorAll("[data-key]")].find((each) => each.dataset.key === key);
  if (!target) return;
  event.preventDefault();
  viewer.release(); // A slider would keep the → that follows an answer.
  if (target === byId("note")) target.focus();
  else target.click();
}

// Shows what another tab has changed, before anything can be typed over it.
function catchUp() {
  checkSeat();
  refresh();
}

function begin() {
  byId("loading").remove();
  if (!store.tab.reader) return askForName();
  showScreen("reading");
  openCase(store.tab.current);
  checkSeat();
}

byId("note").oninput = (event) => save({ note: event.target.value });
byId("previous").onclick = () => openCase(store.tab.current - 1);
byId("next").onclick = () => openCase(store.tab.current + 1);
byId("download").onclick = () => (incompleteCases(ownRecord()).length ? showGaps(true) : download());
byId("complete").onclick = () => openCase(incompleteCases(ownRecord())[0]);
byId("anyway").onclick = download;
for (const button of choices) button.onclick = () => save({ [button.dataset.field]: button.value });
document.addEventListener("keydown", onKey);
for (const type of ["storage", "focus", "pageshow"]) addEventListener(type, catchUp);
