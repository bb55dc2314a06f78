// A photo on which the user clicks and brushes, with the pointer or the keyboard.

import { Board } from "./board.js";
import { shape } from "./parts.js";

const CELLS = 16; // along each side, for the keyboard
const LEAST_MOVE = 0.01; // in shares of the photo
const rounded = (share) => Number(Math.min(Math.max(share, 0), 1).toFixed(3));

export class Sketch {
  #stroke = null; // while the pointer is down
  #strokes = [];
  #aspect = 1;

  // `onStroke(stroke)` gets each finished stroke. `isInside()` says which kind is being drawn.
  constructor(id, isInside, onStroke) {
    const finish = (stroke) => {
      this.#strokes.push(stroke);
      this.#drawStrokes();
      onStroke(stroke);
    };
    const middle = (place) => [rounded(((place % CELLS) + 0.5) / CELLS), rounded((Math.floor(place / CELLS) + 0.5) / CELLS)];
    this.board = new Board(id, (from, to, event) => event.shiftKey && finish({ inside: isInside(), points: [middle(from), middle(to)] }));
    this.lines = shape("svg", { class: "strokes", "aria-hidden": true });
    this.board.element.append(this.lines);

    const { grid } = this.board;
    grid.oncontextmenu = (event) => event.preventDefault();
    grid.onpointerdown = (event) => {
      grid.setPointerCapture(event.pointerId);
      this.#stroke = { inside: isInside() !== (event.button === 2), points: [this.#pointOf(event)] };
      this.#drawStrokes();
    };
    grid.onpointermove = (event) => {
      if (!this.#stroke) return;
      const [[x, y], [lastX, lastY]] = [this.#pointOf(event), this.#stroke.points.at(-1)];
      if (Math.hypot(x - lastX, y - lastY) >= LEAST_MOVE) this.#stroke.points.push([x, y]);
      this.#drawStrokes();
    };
    grid.onlostpointercapture = () => {
      const stroke = this.#stroke;
      this.#stroke = null;
      if (stroke) finish(stroke);
    };
    grid.onclick = ({ target, detail }) => {
      const place = this.board.cells.indexOf(target);
      if (detail === 0 && place >= 0) finish({ inside: isInside(), points: [middle(place)] }); // a pointer's click is a stroke already
    };
  }

  draw({ picture, aspect, strokes }) {
    this.board.draw({ picture, aspect, covered: [1, 1], grid: [CELLS, CELLS] });
    [this.#strokes, this.#aspect] = [[...strokes], aspect];
    this.#drawStrokes();
  }

  #pointOf({ clientX, clientY }) {
    const { left, top, width, height } = this.board.grid.getBoundingClientRect();
    return [rounded((clientX - left) / width), rounded((clientY - top) / height)];
  }

  #drawStrokes() {
    const line = ({ inside, points }) => {
      const path = [points[0], ...points].map(([x, y]) => `${x * this.#aspect},${y}`).join(" ");
      return ["edge", inside ? "inside" : "beside"].map((name) => shape("polyline", { points: path, class: name }));
    };
    this.lines.setAttribute("viewBox", `0 0 ${this.#aspect} 1`);
    this.lines.replaceChildren(...[...this.#strokes, this.#stroke].filter(Boolean).flatMap(line));
  }
}
