/* global byId, make, stored, download, request, layerOf, crop */
"use strict";

request("index").then((index) => {
  const [ratings, rate] = stored(`vitscope-ratings-${index.key}`);
  const groupOf = (id) => `${layerOf(id)} ${id.includes("#") ? "features" : "neurons"}`;
  const draw = (items) => items[Math.floor(Math.random() * items.length)];
  const groups = new Map();
  for (const unit of index.units.filter((each) => each.top.length > 1)) {
    if (!groups.has(groupOf(unit.id))) groups.set(groupOf(unit.id), []);
    groups.get(groupOf(unit.id)).push(unit.id);
  }
  let current = null;

  function report() {
    const rows = [...groups].map(([group, ids]) => {
      const [yes, maybe, no] = ["yes", "maybe", "no"].map((answer) => ids.filter((id) => ratings[id] === answer).length);
      const score = yes + maybe + no ? ((yes + maybe / 2) / (yes + maybe + no)).toFixed(2) : "";
      return make("tr", {}, ...[...group.split(" "), yes, maybe, no, score].map((cell) => make("td", {}, cell)));
    });
    byId("results").replaceChildren(...rows);
    byId("count").textContent = `${Object.keys(ratings).length} rated`;
  }

  // A group is drawn first, so that the many features do not crowd out the few neurons.
  async function next() {
    report();
    const open = [...groups.values()].map((ids) => ids.filter((id) => !ratings[id])).filter((ids) => ids.length);
    if (!open.length) return byId("item").replaceChildren("Every unit is rated.");
    const id = draw(draw(open));
    const { top } = (await request(`L${layerOf(id)}`))[id];
    byId("item").replaceChildren(...top.map((sighting) => make("figure", {}, crop(index, id, sighting))));
    current = id;
  }

  function answer(value) {
    if (!current || !value) return;
    rate(current, value);
    current = null;
    next();
  }

  for (const button of document.querySelectorAll("[data-answer]")) button.onclick = () => answer(button.dataset.answer);
  document.onkeydown = (event) => {
    if (!(event.ctrlKey || event.metaKey || event.repeat)) answer({ y: "yes", m: "maybe", n: "no" }[event.key.toLowerCase()]);
  };
  byId("save").onclick = () => download("ratings.json", { features: index.key, ratings });
  next();
});
