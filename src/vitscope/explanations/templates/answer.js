"use strict";

function show() {
  const wanted = /^#word=(\d+)$/.exec(location.hash);
  const view = wanted && document.getElementById(`view-${wanted[1]}`) ? wanted[1] : "0";
  for (const section of document.querySelectorAll("section")) section.hidden = section.id !== `view-${view}`;
  for (const button of document.querySelectorAll("button")) {
    button.setAttribute("aria-pressed", button.dataset.view === view);
  }
}

for (const button of document.querySelectorAll("button")) {
  button.addEventListener("click", () => {
    history.replaceState(null, "", `#word=${button.dataset.view}`);
    show();
  });
}
window.addEventListener("hashchange", show);
show();
