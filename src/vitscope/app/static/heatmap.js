// The Heatmap view: one heatmap, or two side by side.

import { go, state } from "./address.js";
import { Panel } from "./panel.js";
import { action, button, percent } from "./parts.js";
import { bench, modelOf } from "./server.js";
import { mapQuestion, showSubject } from "./subject.js";

const sides = ["", "2"].map((side) => ({ map: new Panel(`map${side}`), check: new Panel(`check${side}`), asked: null }));

const measured = new Set(); // the questions that the server has answered, and probably still remembers

function drawMap({ label, score, probability, method, model, picture, aspect, words, image_share: share }) {
  const value = probability === null ? `score ${score.toPrecision(3)}` : percent(probability);
  const image = make("img", { src: picture, className: "map", alt: `The heatmap of ${label}` });
  image.style.setProperty("--aspect", aspect);
  const word = ({ text, target }) => {
    const isChosen = target === state().target;
    return button(target, text, () => go({ target: isChosen ? null : target }), { ariaPressed: isChosen });
  };
  const fromImage = words ? ` The image has ${percent(share)} of the relevance, and the text has the rest.` : "";
  return [
    words ? make("div", { className: "answer" }, ...words.map(word)) : "",
    make("h2", {}, `${label} · ${value}`),
    image,
    make("p", {}, make("small", {}, `${method} on ${model}.${fromImage}`)),
  ];
}

// The default method takes several times as long as its contrastive candidate, so that one is shown while it works.
function previewOf(question) {
  const { default_method: usual, preview_method: method } = modelOf(question.model);
  if (!method || (question.method ?? usual) !== usual || measured.has(JSON.stringify(question))) return null;
  return { question: { ...question, method }, draw: (reply) => drawMap({ ...reply, method: `Still measuring. This is ${method}` }) };
}

const drawCheck = ({ verdict, figures, warns }) => [make("p", {}, make("b", { className: warns ? "warning" : "" }, verdict), " ", figures)];

async function showSide(side, question) {
  const key = JSON.stringify(question);
  if (key !== side.asked) side.check.clear();
  side.asked = key;
  if (typeof question === "string") return side.map.clear(make("p", {}, question));
  const shown = await side.map.show("heatmap", question, drawMap, { preview: previewOf(question) });
  if (shown) measured.add(key);
  if (!shown || key !== side.asked || !side.map.isShown) return;
  const check = () => side.check.show("check", question, drawCheck);
  // A vision-language model is only checked on request: it has to generate its answer again, which delays the next click.
  if (!question.prompt) check();
  else if (!side.check.isBusy && !side.check.body.firstChild) side.check.clear(action("check", "Check this heatmap", check));
}

export function showHeatmap(now) {
  const isCompared = now.model2 !== undefined;
  byId("second").hidden = !isCompared;
  byId("compare").hidden = isCompared;
  byId("heatmap").classList.toggle("compared", isCompared);
  showSubject(now, isCompared ? [now.model, now.model2] : [now.model]);
  showSide(sides[0], mapQuestion(now, now.model, now.method));
  showSide(sides[1], isCompared ? mapQuestion(now, now.model2, now.method2) : "");
}

// Compares with another model if there is one, and otherwise with another method.
byId("compare").onclick = () => {
  const { model, method } = state();
  const other = bench.models.find(({ key }) => key !== model);
  const methods = modelOf(model).methods;
  const rival = ["reslrp", ...methods].find((name) => name !== method && methods.includes(name));
  go(other ? { model2: other.key, method2: other.methods.includes(method) ? method : null } : { model2: model, method2: rival });
  document.querySelector("[name=method2]").focus();
};
byId("close").onclick = () => {
  go({ model2: null, method2: null });
  byId("compare").focus();
};
