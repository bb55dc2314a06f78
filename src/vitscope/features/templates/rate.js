/* global byId, make, stored, download, request, layerOf, crop */
"use strict";

const GLANCE = 200; // milliseconds. An answer that comes sooner was meant for the previous unit.

request("index").then((index) => {
  const [ratings, rate] = stored(`vitscope-ratings-${index.key}`);
  const groupOf = (id) => `${layerOf(id)} ${id.includes("#") ? "features" : "neurons"}`;
  const draw = (items) => items[Math.floor(Math.random() * items.length)];
  const groups = new Map();
  for (const unit of index.units.filter((each) => each.top.length > 1)) {
    if (!groups.has(groupOf(unit.id))) groups.set(groupOf(unit.id), []);
    groups.get(groupOf(unit.id)).push(unit.id);
  }
  const rated = []; // in this tab, for Undo
  const given = () => Object.entries(ratings).filter(([, answer]) => answer); // an undone rating is null
  let current = null;
  let wanted = null;

  function report() {
    const rows = [...groups].map(([group, ids]) => {
      const [yes, maybe, no] = ["yes", "maybe", "no"].map((answer) => ids.filter((id) => ratings[id] === answer).length);
      const score = yes + maybe + no ? ((yes + maybe / 2) / (yes + maybe + no)).toFixed(2) : "";
      return make("tr", {}, ...[...group.split(" "), yes, maybe, no, score].map((cell) => make("td", {}, cell)));
    });
    byId("results").replaceChildren(...rows);
    byId("count").textContent = `${given().length} rated`;
    byId("undo").disabled = !rated.length;
  }

  // A unit can be rated only once its pictures have been on the screen.
  async function show(id) {
    [current, wanted] = [null, id];
    byId("item").ariaBusy = true;
    const { top } = (await request(`L${layerOf(id)}`))[id];
    if (wanted !== id) return;
    byId("item").replaceChildren(...top.map((peak) => make("figure", {}, crop(index, id, peak))));
    const pictures = [...byId("item").querySelectorAll("img")];
    const loading = (picture) => new Promise((done) => Object.assign(picture, { onload: done, onerror: done, loading: "eager" }));
    await Promise.all(pictures.filter((picture) => !picture.complete).map(loading));
    await new Promise((done) => window.setTimeout(done, GLANCE));
    if (wanted !== id) return;
    current = id;
    byId("item").ariaBusy = false;
  }

  // A group is drawn first, so that the many features do not crowd out the few neurons.
  function next() {
    report();
    const open = [...groups.values()].map((ids) => ids.filter((id) => !ratings[id])).filter((ids) => ids.length);
    if (!open.length) return byId("item").replaceChildren("You have rated every feature and neuron.");
    show(draw(draw(open)));
  }

  function answer(value) {
    if (!current || !value) return;
    rate(current, value);
    rated.push(current);
    current = null;
    next();
  }

  function undo() {
    const id = rated.pop();
    if (!id) return;
    rate(id, null);
    report();
    show(id);
  }

  const once = (action) => (event) => event.detail < 2 && action(); // not for the second click of a double one
  for (const button of document.querySelectorAll("[data-answer]")) button.onclick = once(() => answer(button.dataset.answer));
  byId("undo").onclick = once(undo);
  document.onkeydown = (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || event.repeat) return;
    const key = event.key.toLowerCase();
    if (key === "u") undo();
    else answer({ y: "yes", m: "maybe", n: "no" }[key]);
  };
  byId("save").onclick = () => download("ratings.json", { features: index.key, ratings: Object.fromEntries(given()) });
  next();
});
