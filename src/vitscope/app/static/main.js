// Shows the view that the URL names, and writes each field's value back to the URL.

import { address, follow, go, state } from "./address.js";
import { showAudit } from "./audit.js";
import { showFeatures } from "./features.js";
import { showHeatmap } from "./heatmap.js";
import { showHide } from "./hide.js";
import { showImages } from "./images.js";
import { isSettled, showCommands, stopHiddenWork } from "./panel.js";
import { notify, offer } from "./parts.js";
import { showRepair } from "./repair.js";
import { showSaved } from "./saved.js";
import { bench, describe, modelOf } from "./server.js";
import { saveAsPng } from "./snapshot.js";
import { isFeature, withoutFeature } from "./subject.js";
import { acceptUploads } from "./uploads.js";
import { watchWork } from "./work.js";

const VIEWS = { images: showImages, heatmap: showHeatmap, hide: showHide, features: showFeatures, audit: showAudit, repair: showRepair, saved: showSaved };
const OF_ONE_IMAGE = ["heatmap", "hide", "features"];
const NEEDS = {
  features: "This link is to the Features view. Start the server with --features.",
  audit: "This link is to the Audit view. Start the server with images, and a model that classifies them.",
  repair: "This link is to an audit that the server does not have. Run it again, or start the server with --audit.",
};
const fields = [...document.querySelectorAll("main [name]")];
const tabs = [...document.querySelectorAll("nav a")];
let [shownView, shownAddress] = [null, null];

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
    audit: bench.audits.map(({ title, name }) => [title, name]),
    format: bench.formats.map((format) => [format, format]),
    layer: bench.layers.map((layer) => [layer, layer]),
  };
  const values = { layer: bench.layers.at(-1), format: bench.formats[0], ...now };
  for (const field of fields) {
    if (field.name in choices) offer(field, choices[field.name]);
    const value = String(values[field.name] ?? "");
    if (field.shown !== value || field.matches("select")) field.value = field.shown = value; // otherwise the user may still be typing
  }
}

// Returns the entries of the URL to clear when one field gets a new value.
function outdatedBy(name, value, now) {
  const place = { patches: null, brushed: null, top: null };
  if (name === "model") {
    const [before, after] = [modelOf(now.model), modelOf(value)];
    const isAlike = String([before.labels, before.needs_prompt]) === String([after.labels, after.needs_prompt]);
    return { top: null, brushed: now.patches && (now.brushed ?? now.model), ...(isAlike ? {} : { target: null }) };
  }
  if (name === "audit") return { cues: null, repair: null };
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

// Returns what the URL lacks for a link to keep its meaning, and removes a method that does not suit the model or the target.
function corrections(now, view) {
  const changes = {};
  if (OF_ONE_IMAGE.includes(view) && !settings().has("image")) changes.image = now.image;
  if (view === "repair" && !now.audit && bench.audits.length) changes.audit = bench.audits[0].name;
  for (const side of ["", "2"]) {
    const method = now[`method${side}`];
    if (method && !methodsOf(now[`model${side}`], now.target).includes(method)) changes[`method${side}`] = null;
  }
  return changes;
}

function show() {
  const now = state();
  const isAbsent = { features: !bench.layers.length, audit: !bench.can_audit, repair: !bench.audits.length && !bench.saved.some(({ kind }) => kind === "repair") };
  for (const tab of tabs) tab.hidden = isAbsent[tab.dataset.view] ?? false;
  const view = tabs.find((tab) => !tab.hidden && tab.dataset.view === now.view)?.dataset.view ?? "heatmap";
  if (Object.keys(corrections(now, view)).length) return go(corrections(now, view), { replace: true });
  if (location.hash !== shownAddress) notify(isAbsent[now.view] ? NEEDS[now.view] : "");
  shownAddress = location.hash;
  for (const tab of tabs) {
    const target = tab.dataset.view === "features" && view !== "features" ? withoutFeature() : {};
    tab.href = address({ view: tab.dataset.view, choosing: null, ...target });
    tab.ariaCurrent = tab.dataset.view === view ? "page" : null;
    byId(tab.dataset.view).hidden = tab.dataset.view !== view;
  }
  byId("subject").hidden = !OF_ONE_IMAGE.includes(view);
  if (shownView && view !== shownView) {
    watchWork();
    window.scrollTo(0, 0);
    if (!document.activeElement.closest("nav")) byId(view).focus({ preventScroll: true });
  }
  const isEntering = view !== shownView;
  shownView = view;
  document.title = `${view[0].toUpperCase()}${view.slice(1)} · ${modelOf(now.model).name} · vitscope`;
  showFields(now);
  VIEWS[view](now, isEntering);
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
  for (const form of new Set(fields.map((field) => field.form))) {
    form.onsubmit = (event) => {
      event.preventDefault();
      submit(form);
    };
    if (form.id !== "dialogue") form.onchange = () => submit(form);
  }
  byId("snapshot").onclick = snapshot;
  acceptUploads();
  follow(show);
  watchWork();
}

start().catch((error) => notify(error.message));
