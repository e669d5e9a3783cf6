// What the reader has chosen lives in the address, as in "#stage=2&tensor=x", so that it can be
// shared, and so that Back leads to what was shown before.

let address = new URLSearchParams(location.hash.slice(1));
const watchers = [];

/** Calls `show` with the keys' values, now and whenever they change. A missing one is null. */
function watchAddress(keys, show) {
  let shown;
  const watcher = () => {
    const values = keys.map((key) => address.get(key));
    if (shown === JSON.stringify(values)) return;
    shown = JSON.stringify(values);
    show(...values);
  };
  watchers.push(watcher);
  watcher();
}

/** Sets keys, or removes those that are null. With `replace`, Back skips what they were. */
function go(changes, { replace = false } = {}) {
  const before = `${address}`;
  for (const [key, value] of Object.entries(changes)) {
    if (value === null) address.delete(key);
    else address.set(key, value);
  }
  if (`${address}` === before) return;
  try {
    history[replace ? "replaceState" : "pushState"](null, "", `#${address}`);
  } catch {
    // A sandboxed frame has no history, but the page works without.
  }
  for (const watcher of watchers) watcher();
}

function followAddress() {
  address = new URLSearchParams(location.hash.slice(1));
  for (const watcher of watchers) watcher();
}

/** The item at an index that the address gives, if there is one. */
function itemAt(items, index) {
  return /^\d+$/.test(index) ? items[Number(index)] : undefined;
}

/** Buttons that choose among items, of which one is pressed. */
function choiceButtons(labels, choose) {
  const buttons = labels.map((label, i) => el("button.link", { click: () => choose(i) }, label));
  const press = (at) => buttons.forEach((one, i) => one.setAttribute("aria-pressed", i === at));
  return { buttons, press };
}
