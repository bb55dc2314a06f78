// The Images view: a list of the data or of an audit's finding, with filters, and the images that the user has opened.

import { go, link, state } from "./address.js";
import { Panel } from "./panel.js";
import { action, keyed, notify, offer, percent } from "./parts.js";
import { change, modelOf, thumbnail } from "./server.js";
import { openImage } from "./subject.js";

const UPLOADS = "uploads";

function remove(image) {
  change("remove-upload", { name: image }).then(() => go({}), (error) => notify(error.message));
}

// One page of images, with buttons that turn the page. The URL's entry `pageEntry` holds its number.
class Gallery {
  #cards = new Map(); // reused while predictions arrive, so that their pictures do not load again
  #latest = 0;

  constructor(id, pageEntry) {
    this.panel = new Panel(id);
    const turn = (step) => () => go({ [pageEntry]: this.page + step });
    [this.previous, this.next] = [action("previous", "Previous", turn(-1)), action("next", "Next", turn(1))];
    [this.title, this.count, this.grid] = [make("h2"), make("span"), make("div", { className: "gallery" })];
    this.paging = make("p", { className: "controls" }, this.count, this.previous, this.next);
  }

  // Asks again until every prediction has arrived.
  async show(question, draw) {
    const turn = ++this.#latest;
    let reply = await this.panel.show("images", question, draw, { again: question.among === UPLOADS });
    while (reply?.pending && turn === this.#latest && state().view === "images") reply = await this.panel.show("images", question, draw, { again: true });
  }

  draw(reply, isRemovable = false) {
    const before = [...this.#cards.keys()].join();
    this.#cards = new Map(reply.images.map((each, place) => this.#card(`${place} ${each.image}`, each, isRemovable)));
    if (before !== [...this.#cards.keys()].join()) {
      const focused = document.activeElement;
      this.grid.replaceChildren(...this.#cards.values());
      if (this.grid.contains(focused)) focused.focus({ preventScroll: true });
    }
    const soFar = reply.pending && reply.may_grow ? ` so far, with ${reply.pending} still to predict` : "";
    this.count.textContent = `${reply.count} ${reply.count === 1 ? "image" : "images"}${soFar}; page ${reply.page} of ${reply.pages}`;
    [this.page, this.previous.disabled, this.next.disabled] = [reply.page, reply.page === 1, reply.page === reply.pages];
    Object.assign(this.title, { textContent: reply.title, hidden: !reply.title });
    return [this.title, this.paging, this.grid];
  }

  #card(key, { image, name, label, note, prediction, confidence, correct, error }, isRemovable) {
    const picture = () => make("figure", {}, make("img", { src: thumbnail(image), alt: "" }), make("figcaption"));
    const removal = () => (isRemovable ? action(`remove ${key}`, "Remove", () => remove(image)) : "");
    const card = this.#cards.get(key) ?? make("div", {}, keyed(key, link(() => openImage(image), { className: "plain" }, picture())), removal());
    const says = prediction === null ? "" : `${correct === false ? "✗ " : ""}${confidence === null ? "" : percent(confidence)} ${prediction}`;
    const lines = [make("b", {}, label ?? name), make("span", { className: error || correct === false ? "warning" : "" }, error ?? says)];
    card.firstChild.title = error ?? name;
    card.querySelector("figcaption").replaceChildren(...lines, note ? make("span", { title: note }, note) : "");
    return [key, card];
  }
}

const [list, uploads] = [new Gallery("list", "page"), new Gallery("uploads", "uploads")];
list.count.id = "count";

function drawList(reply) {
  const field = document.querySelector("[name=label]");
  offer(field, [["any", ""], ...reply.labels]);
  field.value = state().label ?? "";
  return list.draw(reply);
}

function drawUploads(reply) {
  uploads.paging.hidden = reply.pages === 1;
  return reply.count ? uploads.draw(reply, true) : [];
}

export function showImages({ among, audit, label, predicted, only, least, most, page, choosing, uploads: uploadsPage }) {
  byId("choosing").hidden = !choosing;
  [byId("of-finding").hidden, byId("uploads").hidden] = [!among, Boolean(among)];
  for (const filter of document.querySelectorAll(".predicted")) filter.hidden = !modelOf("0").has_classes;
  if (!among) uploads.show({ among: UPLOADS, page: uploadsPage }, drawUploads);
  list.show({ among, audit: among && audit, label, predicted, only, least, most, page }, drawList);
}

// Returns the changes to the URL that list these images, with no filter.
export const listing = (among) => ({ view: "images", among, choosing: null, label: null, predicted: null, only: null, least: null, most: null, page: null });

byId("stop-choosing").onclick = () => go({ view: "hide", choosing: null });
byId("all-images").onclick = () => go(listing(null));
