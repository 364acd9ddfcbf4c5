// Keeps a study's records in the browser, where all its tabs share them.
// The tab's history holds a copy through a reload, even where the browser may store nothing.

class Store {
  constructor(study) {
    this.prefix = `unet3d reading 1 ${study} `;
    const isReloaded = history.state?.prefix === this.prefix;
    this.tab = isReloaded ? history.state : { prefix: this.prefix, copies: new Map() };
  }

  names() {
    let keys = [];
    try {
      keys = Object.keys(localStorage).filter((key) => key.startsWith(this.prefix));
    } catch {} // The tab's copies are all there is.
    return [...new Set([...keys.map((key) => key.slice(this.prefix.length)), ...this.tab.copies.keys()])];
  }

  read(name) {
    let stored = null;
    try {
      stored = JSON.parse(localStorage.getItem(this.prefix + name));
    } catch {} // The tab's copy is all there is.
    const copy = this.tab.copies.get(name);
    return (stored && !(copy?.changed > (stored.changed ?? 0)) ? stored : copy) ?? {};
  }

  // Lays `change` over the latest record, which another tab may have written.
  update(name, change) {
    const latest = this.read(name);
    const record = { ...latest, ...change, changed: Math.max(Date.now(), (latest.changed ?? 0) + 1) };
    this.tab.copies.set(name, record);
    try {
      localStorage.setItem(this.prefix + name, JSON.stringify(record));
    } catch {
      this.keepInTab({ isInTabAlone: true });
    }
  }

  keepInTab(values) {
    history.replaceState(Object.assign(this.tab, values), "");
  }
}
