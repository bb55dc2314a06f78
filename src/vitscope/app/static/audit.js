// The Audit view: the user shows what the subject is, marks cues of their own, and runs the audit.

import { address, go, link, state } from "./address.js";
import { Panel } from "./panel.js";
import { action, button, notify } from "./parts.js";
import { bench, change, listedData } from "./server.js";
import { Sketch } from "./sketch.js";
import { isRunning, start } from "./work.js";

const [outlines, plan] = [new Panel("outlines"), new Panel("plan")];
let isInside = true;
let drawnOn = null; // the image and the cue that the sketch shows
let saving = Promise.resolve(); // strokes are saved one after the other
let changes = 0; // part of each question, so that it is asked again after a stroke

function save(edit) {
  const question = { ...drawnOn, change: edit };
  saving = saving
    .then(() => change("stroke", question))
    .then(() => null, (error) => error.message)
    .then((problem) => {
      changes++;
      go({});
      if (problem) notify(`That was not saved. ${problem}`);
    });
}

const sketch = new Sketch("sketch", () => isInside, save);

function showTools(cue) {
  const thing = cue ? "the cue" : "the subject";
  Object.assign(byId("inside"), { textContent: `This is ${thing}`, ariaPressed: isInside });
  Object.assign(byId("beside"), { textContent: `This is not ${thing}`, ariaPressed: !isInside });
  [byId("about-subject").hidden, byId("about-cue").hidden] = [Boolean(cue), !cue];
}

function showDrawings(cues, chosen) {
  const choice = (cue) => button(`cue ${cue}`, cue ? `Cue: ${cue}` : "The subject", () => choose(cue), { ariaPressed: cue === chosen });
  const names = [undefined, ...new Set([...cues, ...(chosen ? [chosen] : [])])];
  if (String(names) !== byId("drawings").names) byId("drawings").replaceChildren(...names.map(choice));
  byId("drawings").names = String(names);
  for (const [place, name] of names.entries()) byId("drawings").children[place].ariaPressed = name === chosen;
}

function choose(cue) {
  isInside = true;
  go({ cue });
}

function card({ image, name, label, picture, strokes, error }, chosen) {
  const content = picture ? make("img", { src: picture, alt: name }) : make("span", { className: "warning" }, error);
  const drawn = strokes.length ? make("b", {}, "✎ ") : "";
  const figure = make("figure", {}, content, make("figcaption", {}, make("span", {}, drawn, label ?? name)));
  return button(image, figure, () => go({ on: image }, { replace: true }), { title: name, ariaPressed: image === chosen.image });
}

function drawOutlines({ chosen, images, page, pages, hint, cues, has_masks: hasMasks }) {
  const { cue } = state();
  showDrawings(cues, cue);
  drawnOn = { image: chosen.image, cue };
  if (chosen.picture) sketch.draw(chosen);
  const turn = (text, step) => Object.assign(action(text, text, () => go({ others: page + step })), { disabled: page + step < 1 || page + step > pages });
  const isDrawn = images.some((each) => each.strokes.length);
  const exception = hasMasks && !cue ? " An image that has a mask keeps that instead." : "";
  const advice = isDrawn ? `Stripes show the outlines that your drawing gives, and ✎ the images that you drew on. Choose an image on which the stripes are wrong, and correct them.${exception}` : "Choose an image to draw on.";
  return [
    make("p", { className: hint ? "verdict" : "" }, hint ?? advice),
    make("div", { className: "gallery" }, ...images.map((each) => card(each, chosen))),
    make("p", { className: "controls" }, turn("Previous images", -1), turn("Other images", 1)),
  ];
}

function drawPlan({ name, verdict, images, said, is_guessed: isGuessed, is_sparse: isSparse }, words) {
  if (verdict) return [make("h3", { className: "verdict" }, verdict), make("p", {}, link(() => ({ view: "repair", audit: name, cues: null, repair: null }), { className: "action" }, "Read the findings, and repair"))];
  const run = Object.assign(action("audit", "Run the audit", () => start("audit", { words })), { id: "run-audit", disabled: isRunning(name) });
  const sentences = [
    `It will audit ${images.toLocaleString("en")} images${said.length ? `, with ${said.join(" and ")}` : ""}.`,
    isGuessed ? "You have not shown it the subject, so it will guess." : "",
    words ? "The words take the place of any drawing of the subject." : "",
    isSparse ? "A drawing on fewer than three images can outline the wrong thing, and the verdict is about what the stripes cover." : "",
    bench.has_test ? "" : "The server has no --test images, so it cannot look for leaks or weak slices.",
  ];
  return [make("p", {}, sentences.join(" ")), make("p", {}, run)];
}

let latest = 0;

async function showPlan(words, listed) {
  const reply = await plan.show("audit", { words, changes, listed, revision: bench.revision }, () => []);
  if (reply) plan.fill(drawPlan(reply, words));
}

export async function showAudit({ cue, on, others, words }, isEntering) {
  const turn = ++latest;
  showTools(cue);
  const isSameDrawing = drawnOn !== null && drawnOn.cue === cue && on !== undefined && drawnOn.image === on;
  if (!isSameDrawing) sketch.board.element.hidden = byId("undo").disabled = byId("wipe").disabled = true; // they would act on the last one
  const listed = await listedData(isEntering);
  if (turn !== latest) return;
  showPlan(words, listed);
  const drawn = await outlines.show("outlines", { cue, image: on, page: others, changes, listed }, drawOutlines);
  if (turn !== latest || drawn === undefined) return;
  if (drawn && on !== drawn.chosen.image) history.replaceState(null, "", address({ on: drawn.chosen.image }));
  sketch.board.element.hidden = !drawn?.chosen.picture;
  byId("undo").disabled = byId("wipe").disabled = !drawn?.chosen.strokes.length;
  if (!drawn) showDrawings([], cue);
}

for (const [id, inside] of [["inside", true], ["beside", false]]) {
  byId(id).onclick = () => {
    isInside = inside;
    showTools(state().cue);
  };
}
byId("undo").onclick = () => save("undo");
byId("wipe").onclick = () => save("clear");
byId("new-cue").onsubmit = (event) => {
  event.preventDefault();
  const field = event.target.querySelector("input");
  choose(field.value.trim());
  field.value = "";
};
