// The Repair view: read an audit's findings, tick cues, run the repair, and export the model.

import { address, go, link, listed, state } from "./address.js";
import { listing } from "./images.js";
import { Panel } from "./panel.js";
import { action, report, table } from "./parts.js";
import { bench, listedData } from "./server.js";
import { isRunning, start } from "./work.js";

const NONE = "none"; // in the URL. Without any entry there, the audit's own ticks are used
const [findings, repaired, exported] = [new Panel("cues"), new Panel("repaired"), new Panel("exported")];
const boxes = () => [...findings.body.querySelectorAll("input")];
const ticked = () => boxes().filter((box) => box.checked).map((box) => box.value);
const imagesOf = (finding, text) => link(() => listing(finding), { className: "action" }, text);

function figure({ src, role, about, file }) {
  const caption = make("figcaption", {}, role ? make("b", {}, role) : "", make("span", {}, about), make("span", {}, file));
  return make("figure", {}, make("img", { src, alt: file, tabIndex: 0 }), caption);
}

const gallery = (pictures) => make("div", { className: "captioned enlarges" }, ...pictures.map(figure));
const fold = (title, ...children) => make("details", {}, make("summary", {}, title), ...children);

function card({ id, title, ticked: defaultChecked, is_fault: isFault, dependence, figures, pictures }) {
  const onchange = () => go({ cues: ticked().join() || NONE, repair: null }, { replace: true });
  return make(
    "div",
    { className: "cue" },
    make("label", {}, make("input", { type: "checkbox", value: id, defaultChecked, onchange }), ` ${id}: ${title}`),
    make("p", {}, "The model depends on it: ", make("b", { className: isFault ? "warning" : "" }, dependence), `. ${figures} `, imagesOf(id, `Show the images of ${id}`)),
    gallery(pictures),
  );
}

function check({ title, text, is_problem: isProblem, lists }) {
  const links = lists.flatMap(([finding, label]) => [" ", imagesOf(finding, label)]);
  return make("p", { className: "check" }, make("b", { className: isProblem ? "warning" : "" }, `${title}: `), text, ...links);
}

function drawFindings({ name, verdict, model, basis, cues: all, checks, subjects, legends }) {
  const folded = (title, isTested) => {
    const others = all.filter((cue) => !cue.is_leading && cue.is_tested === isTested);
    return others.length ? fold(`${title} (${others.length})`, ...others.map(card)) : "";
  };
  return [
    make("h2", {}, verdict),
    make("p", {}, `This is the audit of ${model}. Tick the cues that should not matter. ${legends.cue} `, report(name, "audit.html", "Open the whole audit")),
    ...all.filter((cue) => cue.is_leading).map(card),
    make("p", {}, basis),
    fold("The subject", make("p", {}, legends.subject), gallery(subjects)),
    folded("Other tested cues", true),
    folded("Cues that were not tested", false),
    checks.length ? make("div", { className: "cue" }, make("h3", {}, "Other checks"), ...checks.map(check)) : "",
  ];
}

const drawPart = (part) => (typeof part === "string" ? make("p", { className: "text" }, part) : table(part));

function drawResult({ name, parts, outcome, steps, models }) {
  if (!parts) {
    const untested = bench.has_test ? "" : " The server has no --test images, and without real images that show a gain, a repair stays unconfirmed.";
    return [make("p", {}, `The repair swaps the ticked cues between the classes, and refits the head to ignore them.${untested}`)];
  }
  const [verdict, ...rest] = parts;
  const compare = () => ({ view: "heatmap", model: models[0], model2: models[1], method2: state().method, target: null });
  const pages = [report(name, "repair.html", "Open the whole repair"), report(name, "report.html", "Open the report for a reviewer")];
  return [
    make("h2", { className: `outcome ${outcome}` }, verdict),
    make("p", { className: "controls" }, models ? link(compare, { className: "action" }, "Compare the heatmaps") : "", ...pages),
    ...rest.map(drawPart),
    ...steps.map(({ text, command }) => make("p", { className: "text" }, `${text} `, command ? make("code", {}, command) : "")),
  ];
}

async function showExport({ name: repair, outcome }) {
  const question = { repair, format: state().format ?? bench.formats[0] };
  byId("unconfirmed").hidden = outcome === "helped";
  const reply = await exported.show("export", { ...question, revision: bench.revision }, () => []);
  if (!reply) return;
  const exporting = Object.assign(action("export", outcome === "helped" ? "Export the model" : "Export it anyway", () => start("export", question)), { disabled: isRunning(reply.name) });
  exported.fill(reply.parts?.map(drawPart) ?? [exporting]);
}

let latest = 0;

function run(question) {
  go({ repair: null }, { replace: true });
  start("repair", { ...question, repair: undefined });
}

export async function showRepair({ audit, cues, repair }, isEntering) {
  const turn = ++latest;
  byId("run").disabled = true;
  const listing = await listedData(isEntering);
  if (turn !== latest) return;
  const found = await findings.show("findings", { audit }, drawFindings);
  if (turn !== latest) return;
  for (const box of boxes()) {
    box.checked = cues === undefined ? box.defaultChecked : listed(cues).includes(box.value);
    if (box.checked) box.closest("details")?.setAttribute("open", "");
  }
  const question = { audit, cues: ticked(), repair, listing, revision: bench.revision };
  const reply = repair || question.cues.length ? await repaired.show("repair", question, drawResult) : repaired.clear(found ? make("p", {}, "Nothing is ticked.") : "");
  if (turn !== latest) return;
  if (reply?.parts && repair !== reply.name) history.replaceState(null, "", address({ repair: reply.name })); // so that a link keeps to this one
  Object.assign(byId("run"), {
    textContent: reply?.parts ? "Repair again, with the server's present test images and seed" : "Repair",
    disabled: !reply || isRunning(reply.planned),
    hidden: Boolean(reply?.parts) && reply.name === reply.planned,
    onclick: () => run(question),
  });
  byId("export").hidden = !reply?.models;
  if (reply?.models) showExport(reply);
  else exported.clear();
}
