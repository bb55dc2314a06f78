// The image, its top classes and the target, which the heatmap, hide and features views share.

import { go, state } from "./address.js";
import { Panel } from "./panel.js";
import { button, offer, percent } from "./parts.js";
import { modelOf } from "./server.js";

const [first, second] = [new Panel("classes"), new Panel("classes2")];
let lookedAt = null;

export const isFeature = (target) => /^\s*L\d+#\d+\s*$/i.test(target ?? "");

// Returns the changes to the URL that go back from a feature's heatmap to the target that the user had before.
export function withoutFeature() {
  const { target, was } = state();
  return { target: isFeature(target) ? was : target, was: null };
}

// Returns the changes to the URL that open another image. A target that is a typed text is kept.
export function openImage(image) {
  const { view, model, choosing } = state();
  if (choosing && view === "images") return { view: "hide", choosing: null, donor: image };
  const kept = modelOf(model).needs_text ? withoutFeature().target : null;
  const ofPreviousImage = { was: null, patches: null, brushed: null, top: null, patch: null, answer: null, circuit: null };
  return { view: ["hide", "features"].includes(view) ? view : "heatmap", image, target: kept, ...ofPreviousImage };
}

// Returns the question for a model's heatmap, or a sentence that says what the user still has to type.
export function mapQuestion({ image, target, prompt, answer, tiles }, model, method) {
  const { needs_prompt: needsPrompt, needs_text: needsText } = modelOf(model);
  if (needsPrompt && !prompt) return "Type a prompt, and press Enter.";
  if (needsText && !target) return "Type what to look for, and press Enter.";
  return { image, model, target, method, ...(needsPrompt ? { prompt, answer, tiles: tiles === "all" } : {}) };
}

function ranking(panel, { classes, model }) {
  const choose = (word) => go({ target: word });
  const oppose = (word) => {
    const [chosen, against] = sides(classes);
    if (word !== chosen) go({ target: word === against ? chosen : `${chosen} vs ${word}` });
  };
  const row = ({ target, label, score, probability }) => {
    const choice = button(target, make("span", { title: label }, label), (event) => (event.shiftKey ? oppose : choose)(target), { className: "class" });
    choice.append(make("span", {}, probability === null ? score.toPrecision(3) : percent(probability)));
    choice.style.setProperty("--share", percent(probability ?? 0));
    const versus = button(`vs ${target}`, "vs", () => oppose(target), { className: "against", title: `Why not ${label}?`, ariaLabel: `Why not ${label}?` });
    return make("li", {}, choice, versus);
  };
  panel.classes = classes;
  return classes.length ? [make("h3", {}, model), make("ol", { className: "ranking" }, ...classes.map(row))] : [];
}

// The target's two sides. With no target it is the top class.
function sides(classes) {
  const { target } = state();
  return target && !isFeature(target) ? target.split(" vs ") : [classes[0].target];
}

function markChosen(panel) {
  const rows = [...panel.body.querySelectorAll("li")];
  const [chosen, against] = rows.length ? sides(panel.classes) : [];
  for (const [place, { children }] of rows.entries()) {
    const word = panel.classes[place].target;
    children[0].ariaPressed = word === chosen && !isFeature(state().target);
    Object.assign(children[1], { ariaPressed: word === against, disabled: word === chosen });
  }
}

function showPhoto({ picture, seen, name, label }) {
  const truth = label === null ? "" : make("p", {}, "True label: ", make("b", {}, label));
  const crop = `The model sees only the ${Math.round(100 * seen)}% of this photo that is in the frame.`;
  const cropped = seen < 0.99 ? make("p", { className: seen < 0.5 ? "warning" : "" }, crop) : "";
  byId("photo").replaceChildren(make("img", { src: picture, alt: "The image" }), make("p", {}, name), cropped, truth);
}

// `models` are the keys of the one or two that the view shows.
export function showSubject({ image }, models) {
  const shown = models.map(modelOf);
  byId("dialogue").hidden = !shown.some((model) => model.needs_prompt);
  const [title, placeholder] = shown[0].needs_prompt
    ? ["Words of the answer", "the whole answer"]
    : shown[0].needs_text
      ? ["Text to look for", "a photo of a cat"]
      : ["Or type any class, or A vs B", "the top class"];
  byId("target-title").textContent = title;
  byId("asking").elements.target.placeholder = placeholder;
  offer(byId("labels"), shown[0].labels.map((label) => ["", label]));

  if (lookedAt !== `${image} ${models[0]}`) byId("photo").replaceChildren();
  lookedAt = `${image} ${models[0]}`;
  const draw = (reply) => (showPhoto(reply), ranking(first, reply));
  first.show("classes", { image, model: models[0], name: shown[0].name }, draw).then(() => markChosen(first));
  if (models[1] === undefined || models[1] === models[0]) second.clear();
  else second.show("classes", { image, model: models[1], name: shown[1].name }, (reply) => ranking(second, reply)).then(() => markChosen(second));
}
