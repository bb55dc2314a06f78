// The Hide view: patches are hidden or taken from a donor image. A brush selects them, or a slider in the heatmap's order.

import { go, listed } from "./address.js";
import { Board } from "./board.js";
import { chart } from "./chart.js";
import { Panel } from "./panel.js";
import { table } from "./parts.js";
import { thumbnail } from "./server.js";
import { mapQuestion, showSubject } from "./subject.js";

const [scores, curves] = [new Panel("scores"), new Panel("curves")];
const board = new Board("brush", (from, to, event) => event.shiftKey && commit(chosen.add(from).add(to)));
const slider = byId("top");
let chosen = new Set();
let stroke = null; // while the pointer is down: whether it adds patches, and where it was last
let latest = 0;

const commit = () => go({ patches: [...chosen].sort((a, b) => a - b).join(), brushed: null, top: null }, { replace: true });

// A fast pointer skips patches, so this follows the line from its last position.
function brushTo(x, y) {
  const steps = Math.ceil(Math.hypot(x - stroke.x, y - stroke.y) / 3) || 1;
  for (let step = 1; step <= steps; step++) {
    const place = board.placeAt(stroke.x + ((x - stroke.x) * step) / steps, stroke.y + ((y - stroke.y) * step) / steps);
    if (place >= 0) chosen[stroke.adds ? "add" : "delete"](place);
  }
  Object.assign(stroke, { x, y });
  board.mark(chosen);
}

board.grid.onpointerdown = ({ button, pointerId, clientX: x, clientY: y }) => {
  if (button !== 0) return;
  board.grid.setPointerCapture(pointerId);
  stroke = { adds: !chosen.has(board.placeAt(x, y)), x, y };
  brushTo(x, y);
};
board.grid.onpointermove = (event) => stroke && brushTo(event.clientX, event.clientY);
board.grid.onlostpointercapture = () => {
  stroke = null;
  commit();
};
board.grid.onclick = ({ target, detail }) => {
  const place = board.cells.indexOf(target);
  if (detail > 0 || place < 0) return; // a pointer's click is already handled as a stroke
  if (!chosen.delete(place)) chosen.add(place);
  commit();
};

// Browsers only allow a few tens of URL changes a second, so the slider's are throttled.
let pause = null;
slider.oninput = () => {
  byId("top-count").value = slider.value;
  pause ??= window.setTimeout(() => {
    pause = null;
    go({ top: slider.value, patches: null, brushed: null }, { replace: true });
  }, 120);
};
byId("clear").onclick = () => go({ patches: null, brushed: null, top: null });
byId("borrow").onclick = () => go({ view: "images", among: null, choosing: 1 });
byId("donor").onclick = () => {
  go({ donor: null });
  byId("borrow").focus();
};

function drawCurves(traced, now) {
  const legend = [make("b", { className: "most" }, "most relevant first"), " and ", make("b", { className: "least" }, "least relevant first")];
  const note = now ? "" : " These curves do not use the donor.";
  return [make("p", {}, `The score of “${traced.label}” as patches are hidden: `, ...legend, `. The order is that of ${traced.method}.${note}`), chart(traced, now)];
}

let traceKey = null;

export async function showHide(now) {
  const { patches = "", brushed, top, donor } = now;
  const [question, turn] = [mapQuestion(now, now.model, now.method), ++latest];
  showSubject(now, [now.model]);
  [byId("donor").hidden, byId("borrow").hidden] = [!donor, Boolean(donor)];
  const donorImage = byId("donor").firstChild;
  if (donor && donorImage.getAttribute("src") !== thumbnail(donor)) donorImage.src = thumbnail(donor);
  if (top === undefined || traceKey !== JSON.stringify(question)) curves.clear();
  traceKey = JSON.stringify(question);
  board.expect(now.image, now.model, now.tiles);
  if (typeof question === "string") {
    slider.disabled = board.element.hidden = true;
    return scores.clear(make("p", {}, question));
  }
  if (top === undefined && !brushed) board.mark((chosen = new Set(listed(patches).map(Number))));

  const which = top === undefined ? { patches, brushed, method: undefined } : { top };
  const reply = await scores.show("occlusion", { ...question, ...which, donor }, (result) => [make("h2", {}, result.caption), table(result.table, "changes")]);
  if (turn !== latest || reply === undefined) return;
  slider.disabled = board.element.hidden = !reply;
  if (!reply) return curves.clear();
  board.draw(reply);
  if (!stroke) board.mark((chosen = new Set(reply.patches)));
  slider.max = board.cells.length;
  if (pause === null) slider.value = byId("top-count").value = top ?? 0;
  if (top === undefined || !curves.isShown) return;

  const point = donor ? null : [reply.patches.length / board.cells.length, reply.target.scores[1]]; // the curves do not use a donor
  const traced = await curves.show("curves", question, () => []);
  if (traced && turn === latest) curves.fill(drawCurves(traced, point));
}
