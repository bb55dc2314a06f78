"use strict";

const body = document.querySelector("tbody");
const headings = [...document.querySelectorAll("thead th")];
const byName = new Intl.Collator(undefined, { numeric: true }).compare;

// The sort is stable, so rows that tie keep their previous order. Empty cells always come last.
function sortBy(column, descending) {
  const key = (row) => row.cells[column].dataset.key;
  const rows = [...body.rows];
  const numeric = rows.every((row) => !Number.isNaN(Number(key(row))));
  const compare = (a, b) => (descending ? -1 : 1) * (numeric ? a - b : byName(a, b));
  rows.sort((a, b) => (key(a) === "") - (key(b) === "") || compare(key(a), key(b)));
  rows.forEach((row) => body.append(row));
  headings.forEach((heading) => heading.removeAttribute("aria-sort"));
  headings[column].setAttribute("aria-sort", descending ? "descending" : "ascending");
  history.replaceState(null, "", `#${descending ? "-" : ""}${column}`); // going back from a picture then keeps the order
}

headings.forEach((heading, column) => {
  heading.addEventListener("click", () => sortBy(column, heading.getAttribute("aria-sort") === "ascending"));
});
const [, minus, chosen] = location.hash.match(/^#(-?)(\d+)$/) ?? [];
if (headings[chosen]) sortBy(Number(chosen), minus === "-");
