// The Repair view: tick cues, run the repair, and compare the model before and after.

import { go, link, listed, state } from "./address.js";
import { Panel } from "./panel.js";
import { report, table } from "./parts.js";
import { describe } from "./server.js";

const NONE = "none"; // in the URL. Without any entry there, the audit's own ticks are used
const [cues, repairing] = [new Panel("cues", { lasting: true }), new Panel("repairing", { lasting: true })];
const repaired = new Panel("repaired");
const boxes = () => [...cues.body.querySelectorAll("input")];
const ticked = () => boxes().filter((box) => box.checked).map((box) => box.value);

function card({ id, title, ticked: defaultChecked, suspect, dependence, figures, examples }) {
  const box = make("input", { type: "checkbox", value: id, defaultChecked, onchange: () => go({ cues: ticked().join() || NONE }, { replace: true }) });
  return make(
    "div",
    { className: "cue" },
    make("label", {}, box, ` ${id}: ${title}`),
    make("p", {}, "The model depends on it: ", make("b", { className: suspect ? "warning" : "" }, dependence), `. ${figures}`),
    make("div", { className: "crops" }, ...examples.map((src) => make("img", { src, alt: `An example of ${id}` }))),
  );
}

function drawCues({ verdict, model, basis, cues: all }) {
  const others = all.filter((cue) => !cue.is_leading);
  return [
    make("h2", {}, verdict),
    make("p", {}, `This is the audit of ${model}. ${basis} Tick the cues that should not matter.`),
    ...all.filter((cue) => cue.is_leading).map(card),
    others.length ? make("details", {}, make("summary", {}, `Other cues (${others.length})`), ...others.map(card)) : "",
  ];
}

function drawResult({ parts, report: name, folder, models }) {
  if (!parts) return [make("p", {}, "The repair swaps the ticked cues between the classes, and refits the head until they do not matter.")];
  const [verdict, ...rest] = parts;
  const compare = () => ({ view: "heatmap", model: models[0], model2: models[1], method2: state().method, target: null });
  return [
    make("h2", {}, verdict),
    ...rest.map((part) => (typeof part === "string" ? make("p", {}, part) : table(part))),
    make("p", {}, "Saved in ", make("code", {}, folder), "."),
    make("p", { className: "controls" }, models ? link(compare, { className: "action" }, "Compare the heatmaps") : "", report(name, "Open the report")),
  ];
}

function showButtons() {
  for (const box of boxes()) box.disabled = repairing.isBusy;
  byId("run").disabled = repairing.isBusy || !ticked().length;
  byId("stop").hidden = !repairing.isBusy;
}

export async function showRepair() {
  showButtons();
  if (!(await cues.show("cues", {}, drawCues))) return;
  const kept = state().cues;
  for (const box of boxes()) {
    box.checked = kept === undefined ? box.defaultChecked : listed(kept).includes(box.value);
    if (box.checked) box.closest("details")?.setAttribute("open", "");
  }
  showButtons();
  if (ticked().length) repaired.show("repaired", { cues: ticked() }, drawResult);
  else repaired.clear(make("p", {}, "Nothing is ticked."));
}

byId("run").onclick = async () => {
  const running = repairing.show("repair", { cues: ticked() }, () => []);
  showButtons();
  byId("stop").focus();
  const result = await running;
  const hadFocus = [byId("stop"), document.body].includes(document.activeElement);
  if (result) {
    repairing.commands = []; // or they would still be shown after the ticks change
    repaired.clear();
    await describe();
  }
  showButtons();
  if (hadFocus) byId("run").focus();
  go({});
};
byId("stop").onclick = () => repairing.clear();
