// Small elements that several views draw.

export const percent = (share) => `${(100 * share).toFixed(1)}%`;
export const notify = (text) => void (byId("notice").textContent = text);

// The `key` lets a panel keep the focus on it when it is drawn again.
export function keyed(key, element) {
  element.dataset.key = key;
  return element;
}

export const button = (key, text, onclick, properties = {}) => keyed(key, make("button", { type: "button", onclick, ...properties }, text));
export const action = (key, text, onclick) => button(key, text, onclick, { className: "action" });
export const report = (name, page, text) => make("a", { href: `reports/${name}/${page}`, target: "_blank", className: "action" }, text);
export const progress = ({ title, done, total }) => [`${title}…`, total > 1 ? make("progress", { value: done, max: total }) : ""];

export function shape(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

export function table({ header, rows }, className = "") {
  const head = make("tr", {}, ...header.map((cell) => make("th", { scope: "col" }, cell)));
  const row = ([first, ...rest]) => make("tr", {}, make("th", { scope: "row" }, first), ...rest.map((cell) => make("td", {}, cell)));
  return make("div", { className: "scroll" }, make("table", { className }, make("thead", {}, head), make("tbody", {}, ...rows.map(row))));
}

// `choices` are [text, value]. Unchanged options are left alone, since replacing them would close an open list.
export function offer(list, choices) {
  const key = JSON.stringify(choices);
  if (list.offered === key) return;
  list.offered = key;
  list.replaceChildren(...choices.map(([text, value]) => make("option", { value }, text)));
}
