// The Features view: a patch's features, steering or removing them, and the circuit.

import { go, link, listed, state } from "./address.js";
import { Board } from "./board.js";
import { Panel } from "./panel.js";
import { action, button, keyed, report, table } from "./parts.js";
import { bench } from "./server.js";
import { showSubject, withoutFeature } from "./subject.js";
import { isRunning, start, watchWork } from "./work.js";

const MAIN = "0"; // the model that the features are for
const CLASS_TOKEN = -1;
const [firing, edit, circuit] = [new Panel("firing"), new Panel("edit"), new Panel("circuit")];
const choose = (patch) => go({ patch }, { replace: true });
const board = new Board("picker", (from, to) => choose(to));
board.grid.onclick = ({ target }) => board.cells.includes(target) && choose(board.cells.indexOf(target));

// The URL holds the edit as "L9#5=0,L9#7=2".
const scales = () => Object.fromEntries(listed(state().scales).map((entry) => entry.split("=")));

function steer(id, factor) {
  const changed = Object.entries({ ...scales(), [id]: factor }).filter(([, value]) => value !== "" && Number(value) !== 1);
  go({ scales: changed.map((entry) => entry.join("=")).join() });
}

function controls(id) {
  const factor = keyed(`${id} factor`, make("input", { type: "number", step: "any", className: "factor", ariaLabel: `Factor of ${id}` }));
  factor.title = "0 removes the feature, 1 changes nothing, and 2 doubles its distance from its baseline";
  factor.onchange = () => steer(id, factor.value);
  const remove = button(`${id} remove`, "Remove", () => steer(id, Number(scales()[id]) === 0 ? 1 : 0), { ariaLabel: `Remove ${id}` });
  const row = make("p", { className: "controls" }, remove, make("label", {}, "× ", factor));
  row.dataset.feature = id;
  return row;
}

function markScales() {
  for (const row of firing.body.querySelectorAll("[data-feature]")) {
    const factor = scales()[row.dataset.feature] ?? 1;
    row.querySelector("button").ariaPressed = Number(factor) === 0;
    row.querySelector("input").value = factor;
  }
}

function feature({ id, name, activation, examples: crops }) {
  const heatmap = keyed(id, link(() => ({ view: "heatmap", model: MAIN, target: id, was: withoutFeature().target }), { title: "Show this feature's heatmap" }, id));
  const facts = make("div", {}, make("b", {}, heatmap), ` ${name ?? ""} `, make("small", {}, `activation ${activation.toPrecision(3)}`), bench.can_edit ? controls(id) : "");
  const pictures = make("div", { className: "crops" }, ...crops.map((src) => make("img", { src, alt: `A top example of ${id}` })));
  return make("div", { className: "feature" }, facts, pictures);
}

function drawFiring(reply) {
  board.draw(reply);
  return [
    make("h2", {}, `${reply.patch === CLASS_TOKEN ? "Class token" : board.name(reply.patch)}, block ${reply.layer}`),
    ...reply.features.map(feature),
    reply.features.length ? "" : make("p", {}, "No feature fires here."),
    reply.has_examples ? "" : action("examples", "Find examples of these features in the data", () => start("examples", {})),
  ];
}

// These stand outside the panel, so that an edit that fails can still be undone.
function showUndo() {
  const undo = ([id, factor]) => button(`undo ${id}`, `Undo ${id} × ${factor}`, () => steer(id, 1), { ariaLabel: `Undo ${id} times ${factor}` });
  if (byId("undoing").scales !== state().scales) byId("undoing").replaceChildren(...Object.entries(scales()).map(undo));
  byId("undoing").scales = state().scales;
}

async function showEdit({ image, target }, save = false) {
  const question = { image, target, scales: scales(), save };
  showUndo();
  if (!Object.keys(question.scales).length) return edit.clear(make("p", {}, bench.can_edit ? "Remove or steer a feature to see how the prediction changes." : ""));
  const draw = ({ table: changes, saved }) => {
    const compare = saved && keyed("save", link(() => ({ view: "heatmap", model: MAIN, model2: saved.model }), { className: "action" }, "Compare the heatmaps"));
    const saving = saved ? ["Saved in ", make("code", {}, saved.folder), ". ", compare] : [action("save", "Save the edit", () => showEdit(state(), true))];
    return [table(changes, "changes"), make("p", {}, ...saving)];
  };
  if ((await edit.show("edit", question, draw)) && save) watchWork();
}

function drawCircuit({ name, label, picture, has_examples: hasExamples }) {
  if (!picture) return [];
  window.requestAnimationFrame(() => circuit.element.scrollIntoView({ block: "start" }));
  return [
    make("h2", {}, `The circuit for ${label}, in the unedited model`),
    make("p", {}, report(name, "circuit.html", `Open it as a page, with each node's ${hasExamples ? "examples and " : ""}heatmap`)),
    make("img", { src: picture, alt: `The circuit for ${label}` }),
  ];
}

// A circuit is only drawn at a press of its button. After that it is shown whenever its image and target are.
async function showCircuit({ image, target, circuit: isWanted }) {
  byId("draw").disabled = false;
  if (!isWanted) return circuit.clear();
  const reply = await circuit.show("circuit", { image, target, revision: bench.revision }, drawCircuit);
  if (reply) byId("draw").disabled = isRunning(reply.name);
}

let latest = 0;

export async function showFeatures(now) {
  const { image, patch, layer = bench.layers.at(-1) } = now;
  const turn = ++latest;
  showSubject(now, [MAIN]);
  board.expect(image);
  const asked = firing.show("patch", { image, layer, patch, revision: bench.revision }, drawFiring);
  showEdit(now);
  showCircuit(now);

  const reply = await asked;
  if (turn !== latest || reply === undefined) return;
  board.element.hidden = !reply;
  if (!reply) return;
  board.mark(new Set([reply.patch]));
  board.enterAt(reply.patch);
  Object.assign(byId("token"), { hidden: !reply.has_class_token, ariaPressed: reply.patch === CLASS_TOKEN });
  markScales();
}

byId("token").onclick = () => choose(CLASS_TOKEN);
byId("draw").onclick = () => {
  const { image, target } = state();
  go({ circuit: 1 });
  start("circuit", { image, target });
  if (circuit.body.firstChild) circuit.element.scrollIntoView({ block: "start" });
};
