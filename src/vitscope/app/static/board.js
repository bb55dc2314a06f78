// A model's input with a button on each patch, for the pointer and the keyboard.

export class Board {
  #shape = "";
  #subject = null;
  cells = [];

  // `onMove(from, to, event)` is called for each press of an arrow key.
  constructor(id, onMove) {
    this.image = make("img", { alt: "", draggable: false });
    this.grid = make("div", { className: "patches", role: "group", ariaLabel: "Patches" });
    this.element = make("div", { className: "stack board", hidden: true }, this.image, this.grid);
    byId(id).append(this.element);
    this.grid.onkeydown = (event) => {
      const from = this.cells.indexOf(event.target);
      const [down, right] = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] }[event.key] ?? [];
      if (down === undefined || event.altKey) return;
      event.preventDefault();
      const [row, column] = [Math.floor(from / this.columns) + down, (from % this.columns) + right];
      if (row < 0 || row >= this.rows || column < 0 || column >= this.columns) return;
      this.cells[row * this.columns + column].focus();
      onMove(from, row * this.columns + column, event);
    };
    this.grid.addEventListener("focusin", ({ target }) => this.enterAt(this.cells.indexOf(target)));
  }

  // Hides the picture when the image or the model changes, until the new picture has arrived.
  expect(...subject) {
    if (JSON.stringify(subject) !== this.#subject) this.element.hidden = true;
    this.#subject = JSON.stringify(subject);
  }

  draw({ picture, aspect, covered, grid }) {
    [this.rows, this.columns] = grid;
    this.image.src = picture;
    this.element.style.setProperty("--aspect", aspect);
    this.element.hidden = false;
    const gridTemplate = `repeat(${this.rows}, 1fr) / repeat(${this.columns}, 1fr)`;
    Object.assign(this.grid.style, { height: `${100 * covered[0]}%`, width: `${100 * covered[1]}%`, gridTemplate });
    if (this.#shape === String(grid)) return;
    this.#shape = String(grid);
    this.cells = Array.from({ length: this.rows * this.columns }, (_, place) => make("button", { tabIndex: -1, ariaLabel: this.name(place) }));
    this.grid.replaceChildren(...this.cells);
    this.enterAt(Math.floor(this.rows / 2) * this.columns + Math.floor(this.columns / 2));
  }

  name(place) {
    return `Row ${Math.floor(place / this.columns)}, column ${place % this.columns}`;
  }

  // Sets the patch that the Tab key focuses.
  enterAt(place) {
    if (place >= 0) for (const [each, cell] of this.cells.entries()) cell.tabIndex = each === place ? 0 : -1;
  }

  mark(places) {
    for (const [place, cell] of this.cells.entries()) cell.ariaPressed = places.has(place);
  }

  // The patch at a point of the window, or -1.
  placeAt(x, y) {
    const { left, top, width, height } = this.grid.getBoundingClientRect();
    const [row, column] = [Math.floor(((y - top) / height) * this.rows), Math.floor(((x - left) / width) * this.columns)];
    return row >= 0 && row < this.rows && column >= 0 && column < this.columns ? row * this.columns + column : -1;
  }
}
