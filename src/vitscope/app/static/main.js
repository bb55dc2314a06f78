// Shows the view that the URL names, and writes each field's value back to the URL.

import { address, follow, go, state } from "./address.js";
import { showFeatures } from "./features.js";
import { showHeatmap } from "./heatmap.js";
import { showHide } from "./hide.js";
import { showImages } from "./images.js";
import { isSettled, showCommands, stopHiddenWork } from "./panel.js";
import { notify, offer } from "./parts.js";
import { showRepair } from "./repair.js";
import { bench, describe, modelOf } from "./server.js";
import { saveAsPng } from "./snapshot.js";
import { isFeature } from "./subject.js";
import { acceptUploads } from "./uploads.js";

const VIEWS = { images: showImages, heatmap: showHeatmap, hide: showHide, features: showFeatures, repair: showRepair };
const fields = [...document.querySelectorAll("main [name]")];
const tabs = [...document.querySelectorAll("nav a")];
let shownView = null;

function methodsOf(model, target) {
  const { methods } = modelOf(model);
  return isFeature(target) ? bench.feature_methods : methods;
}

function showFields(now) {
  const models = bench.models.map(({ name, key }) => [name, key]);
  const methods = (model) => [["default", ""], ...methodsOf(model, now.target).map((name) => [name, name])];
  const choices = {
    model: models,
    model2: models,
    method: methods(now.model),
    method2: methods(now.model2),
    label: [["any", ""], ...bench.labels],
    layer: bench.layers.map((layer) => [layer, layer]),
  };
  const values = { layer: bench.layers.at(-1), ...now };
  for (const field of fields) {
    if (field.name in choices) offer(field, choices[field.name]);
    const value = String(values[field.name] ?? "");
    if (field.shown !== value || field.matches("select")) field.value = field.shown = value; // otherwise the user may still be typing
  }
}

// Returns the entries of the URL to clear when one field gets a new value.
function outdatedBy(name, value, now) {
  const lacking = (field, model, target) => (methodsOf(model, target).includes(now[field]) ? {} : { [field]: null });
  const place = { patches: null, top: null };
  if (name === "model") {
    const [before, after] = [modelOf(now.model), modelOf(value)];
    const isAlike = String([before.labels, before.needs_prompt]) === String([after.labels, after.needs_prompt]);
    return { ...place, ...lacking("method", value, now.target), ...(isAlike ? {} : { target: null }) };
  }
  if (name === "model2") return lacking("method2", value, now.target);
  if (["prompt", "answer", "tiles"].includes(name)) return { target: null, ...(name === "tiles" ? place : {}) };
  if (name === "layer") return bench.has_one_grid ? {} : { patch: null };
  return now.view === "images" ? { page: null } : {};
}

// A form's fields are submitted together, since each change of a prompt or an answer runs the model on a whole answer.
function submit(form) {
  const now = state();
  const changed = [...form.elements].filter((field) => field.name && field.value.trim() !== field.shown);
  const changes = changed.map(({ name, value }) => ({ ...outdatedBy(name, value, now), [name]: value.trim() }));
  go(Object.assign({}, ...changes));
}

function show() {
  const now = state();
  const view = tabs.find((tab) => !tab.hidden && tab.dataset.view === now.view)?.dataset.view ?? "heatmap";
  notify("");
  for (const tab of tabs) {
    tab.href = address({ view: tab.dataset.view, choosing: null });
    tab.ariaCurrent = tab.dataset.view === view ? "page" : null;
    byId(tab.dataset.view).hidden = tab.dataset.view !== view;
  }
  byId("subject").hidden = ["images", "repair"].includes(view);
  if (shownView && view !== shownView) {
    window.scrollTo(0, 0);
    if (!document.activeElement.closest("nav")) byId(view).focus({ preventScroll: true });
  }
  shownView = view;
  document.title = `${view[0].toUpperCase()}${view.slice(1)} · ${modelOf(now.model).name} · vitscope`;
  showFields(now);
  VIEWS[view](now);
  stopHiddenWork();
  showCommands();
}

// Waits for pending replies, since a picture of a partial or outdated view would be misleading.
async function snapshot() {
  const asked = location.hash;
  while (!isSettled()) {
    notify("The picture is saved once this view is complete.");
    await new Promise((done) => window.setTimeout(done, 200));
    if (location.hash !== asked) return;
  }
  notify("");
  await saveAsPng(byId("sheet"), `vitscope-${shownView}.png`).catch(() => notify("This browser cannot draw the view as a picture. Take a screenshot."));
}

async function start() {
  await describe();
  for (const tab of tabs) tab.hidden = { features: !bench.layers.length, repair: !bench.has_audit }[tab.dataset.view] ?? false;
  for (const form of document.forms) {
    form.onsubmit = (event) => {
      event.preventDefault();
      submit(form);
    };
    if (form.id !== "dialogue") form.onchange = () => submit(form);
  }
  byId("snapshot").onclick = snapshot;
  acceptUploads();
  follow(show);
}

start().catch((error) => notify(error.message));
