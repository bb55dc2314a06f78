/* global byId, settings, copyButton */
"use strict";

// Keeps a command line in step with the page's checkboxes. The selection is in the URL, so that Reload and Back keep it.
const boxes = [...document.querySelectorAll("input[type=checkbox]")];
const command = byId("command");
const copy = copyButton(command);

function showTicks(ids) {
  for (const box of boxes) box.checked = ids.has(box.value);
  const ticked = [...new Set(boxes.filter((box) => box.checked).map((box) => box.value))];
  const { start, before, after } = command.dataset;
  command.textContent = ticked.length ? `${start} ${before}${ticked.join(",")}${after}` : "";
  copy.hidden = !ticked.length;
  byId("none").hidden = ticked.length > 0;
}

function tickedIds() {
  const kept = settings().get("ticked");
  return new Set(kept === null ? boxes.filter((box) => box.defaultChecked).map((box) => box.value) : kept.split(","));
}

document.addEventListener("change", ({ target }) => {
  const ids = tickedIds();
  if (target.checked) ids.add(target.value);
  else ids.delete(target.value);
  history.replaceState(null, "", `#${new URLSearchParams({ ticked: [...ids].filter(Boolean).join(",") })}`);
  showTicks(ids);
});
for (const event of ["pageshow", "hashchange"]) window.addEventListener(event, () => showTicks(tickedIds()));
command.after(copy);
showTicks(tickedIds());
