// The Images view: a list of the data, with filters.

import { go, link, state } from "./address.js";
import { Panel } from "./panel.js";
import { action, keyed, percent } from "./parts.js";
import { modelOf, thumbnail } from "./server.js";
import { openImage } from "./subject.js";

const list = new Panel("list");
const gallery = make("div", { className: "gallery" });
const count = make("span", { id: "count" });
const turn = (step) => () => go({ page: shown.page + step });
const [previous, next] = [action("previous", "Previous", turn(-1)), action("next", "Next", turn(1))];
const paging = make("p", { className: "controls" }, count, previous, next);
let cards = new Map(); // reused while predictions arrive, so that their pictures do not load again
let shown;

function card({ image, name, label, prediction, confidence, correct, error }) {
  const picture = () => make("figure", {}, make("img", { src: thumbnail(image), alt: "" }), make("figcaption"));
  const anchor = cards.get(image) ?? keyed(image, link(() => openImage(image), { className: "plain" }, picture()));
  const says = prediction === null ? "" : `${correct === false ? "✗ " : ""}${confidence === null ? "" : percent(confidence)} ${prediction}`;
  const lines = [make("b", {}, label ?? name), make("span", { className: error || correct === false ? "warning" : "" }, error ?? says)];
  anchor.title = error ?? name;
  anchor.querySelector("figcaption").replaceChildren(...lines);
  return [image, anchor];
}

function draw(reply) {
  shown = reply;
  const before = [...cards.keys()].join();
  cards = new Map(reply.images.map(card));
  if (before !== [...cards.keys()].join()) {
    const focused = document.activeElement;
    gallery.replaceChildren(...cards.values());
    if (gallery.contains(focused)) focused.focus({ preventScroll: true });
  }
  const soFar = reply.pending && reply.may_grow ? ` so far, with ${reply.pending} still to predict` : "";
  count.textContent = `${reply.count} ${reply.count === 1 ? "image" : "images"}${soFar}; page ${reply.page} of ${reply.pages}`;
  [previous.disabled, next.disabled] = [reply.page === 1, reply.page === reply.pages];
  return [paging, gallery];
}

let latest = 0;

export async function showImages({ label, predicted, only, least, most, page, choosing }) {
  byId("choosing").hidden = !choosing;
  for (const filter of document.querySelectorAll(".predicted")) filter.hidden = !modelOf("0").has_classes;
  const [question, asking] = [{ label, predicted, only, least, most, page }, ++latest];
  let reply = await list.show("images", question, draw);
  while (reply?.pending && asking === latest && state().view === "images") reply = await list.show("images", question, draw, { again: true });
}

byId("stop-choosing").onclick = () => go({ view: "hide", choosing: null });
