// The Saved view: everything that the output folder holds for this model.

import { address } from "./address.js";
import { keyed, notify, report } from "./parts.js";
import { bench, change } from "./server.js";
import { watchWork } from "./work.js";

const KINDS = { audit: "Audit", circuit: "Circuit", edit: "Edit", export: "Export", repair: "Repair" };
let shown = null;

function entry({ name, kind, title, link, pages, outcome, made }) {
  const field = keyed(name, make("input", { value: title, ariaLabel: `The name of ${name}` }));
  field.onchange = () => change("rename", { name, title: field.value }).then(watchWork, (error) => notify(error.message));
  const facts = [`${KINDS[kind]}${outcome ? ` (${outcome})` : ""}`, new Date(1000 * made).toLocaleString()].join(", ");
  const links = Object.entries(pages).map(([page, text]) => report(name, page, text));
  return make(
    "li",
    {},
    field,
    make("p", {}, `${facts}, in `, make("code", {}, name)),
    make("p", { className: "controls" }, make("a", { href: address(link, { afresh: true }), className: "action" }, "Open"), ...links),
  );
}

// The list is left alone after a name has changed, since the user may have moved on to the next field.
export function showSaved() {
  byId("out").textContent = bench.out;
  byId("nothing-saved").hidden = bench.saved.length > 0;
  const names = String(bench.saved.map(({ name }) => name));
  if (names !== shown) byId("results").replaceChildren(...bench.saved.map(entry).reverse());
  shown = names;
}
