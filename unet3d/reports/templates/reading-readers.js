// Signs readers in and out, so that nobody sees or changes another's answers by accident.
// One reader at a time has the seat, in all tabs. A reader's record holds answers by case index.

const SEAT = ""; // The name of the record that says who has it. No reader's name is empty.
const IDLE_MINUTES = 15;
const SPELLING = new Intl.Collator("en", { sensitivity: "base", ignorePunctuation: true });

function knownReaders() {
  const ids = store.names().filter((id) => id !== SEAT);
  return ids.map((id) => ({ id, name: store.read(id).name ?? id }));
}

// In capitals, ß is SS and the dotless ı is I.
function isSameName(first, second) {
  return SPELLING.compare(first.toUpperCase(), second.toUpperCase()) === 0;
}

function showScreen(name) {
  for (const screen of ["welcome", "returning", "reading"]) byId(screen).hidden = screen !== name;
}

function askForName(message = "") {
  const names = knownReaders().map(({ name }) => name);
  byId("known").textContent = names.length ? `This browser holds answers of: ${names.join(", ")}.` : "";
  byId("message").textContent = message;
  byId("name").value = "";
  showScreen("welcome");
  byId("name").focus();
}

function askIfReturning(reader) {
  const record = store.read(reader.id);
  const when = record.changed ? `, last on ${new Date(record.changed).toLocaleString()}` : "";
  const done = sources.length - incompleteCases(record).length;
  byId("begun").textContent =
    `“${reader.name}” has answered ${done} of ${sources.length} cases in this browser${when}.`;
  byId("resume").onclick = () => signIn(reader);
  byId("other").onclick = () =>
    askForName(`The name “${reader.name}” is taken. Give another, such as your full name.`);
  showScreen("returning");
  byId("other").focus(); // A second Enter must not open somebody else's answers.
}

function signIn(reader) {
  store.update(SEAT, { id: reader.id });
  store.keepInTab({ reader, activeAt: Date.now() });
  showScreen("reading");
  openCase(incompleteCases(ownRecord())[0] ?? 0);
}

function leave(why) {
  const { name } = store.tab.reader;
  store.keepInTab({ reader: null });
  refresh();
  const place = store.tab.isInTabAlone ? "only until this tab is closed" : "in this browser";
  askForName(`${name} is signed out${why}. The answers are kept ${place}.`);
}

function signOut() {
  store.update(SEAT, { id: null });
  leave("");
}

function checkSeat() {
  const { reader, activeAt } = store.tab;
  if (!reader) return;
  if (store.read(SEAT).id !== reader.id) leave(" from another tab");
  else if (Date.now() - activeAt > IDLE_MINUTES * 60e3) leave(` after ${IDLE_MINUTES} idle minutes`);
}

function noteActivity() {
  checkSeat();
  store.tab.activeAt = Date.now();
}

byId("start").onsubmit = (event) => {
  event.preventDefault();
  const name = byId("name").value.trim().replace(/\s+/g, " ");
  const known = knownReaders().find((reader) => isSameName(reader.name, name));
  if (known) askIfReturning(known);
  else signIn({ id: name.toLowerCase(), name });
};
byId("sign-out").onclick = signOut;
for (const type of ["keydown", "pointerdown", "wheel"]) addEventListener(type, noteActivity, true);
setInterval(checkSeat, 10e3);
