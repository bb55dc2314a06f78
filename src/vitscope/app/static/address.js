// A tab's whole state is kept in its URL, after the #.

import { bench } from "./server.js";

let draw;

export const state = () => ({ view: "heatmap", image: bench.first_image, model: "0", ...Object.fromEntries(settings()) });

// Returns the URL with these changes. A null or an empty text removes an entry. `afresh` drops all other entries.
export function address(changes, { afresh = false } = {}) {
  const entries = Object.entries({ ...(afresh ? {} : Object.fromEntries(settings())), ...changes });
  return `#${new URLSearchParams(entries.filter(([, value]) => (value ?? "") !== ""))}`;
}

// Small steps, such as a slider's, `replace` the history entry, so that Back does not go through each of them.
export function go(changes, { replace = false } = {}) {
  const next = address(changes);
  if (next !== location.hash) history[replace ? "replaceState" : "pushState"](null, "", next);
  draw();
}

export function follow(show) {
  draw = show;
  window.addEventListener("hashchange", show);
  show();
}

// `changes` is a function. The URL is rebuilt when the link is used, since other entries may have changed by then.
export function link(changes, properties, ...children) {
  const anchor = make("a", { href: address(changes()), ...properties }, ...children);
  anchor.onfocus = anchor.onpointerdown = anchor.onclick = () => void (anchor.href = address(changes()));
  return anchor;
}

export const listed = (text) => (text ? text.split(",") : []);
