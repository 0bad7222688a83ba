// The URL fragment holds all state: controls write to it, and the page is rendered from it.
const listeners = [];
const parseFragment = () => new URLSearchParams(location.hash.slice(1));
const notifyListeners = () => listeners.forEach((listener) => listener());

export const getState = (key) => parseFragment().get(key) || "";
export const addStateListener = (listener) => listeners.push(listener);

// With `replace`, as for each keystroke, no history entry is added.
export function setState(changes, replace = false) {
  const next = parseFragment();
  for (const [key, value] of Object.entries(changes)) {
    if (value === "") next.delete(key);
    else next.set(key, value);
  }
  history[replace ? "replaceState" : "pushState"](null, "", `#${next}`);
  notifyListeners();
}

window.addEventListener("hashchange", notifyListeners);
window.addEventListener("pageshow", notifyListeners);
