"use strict";

const slider = document.getElementById("frame");

function show() {
  document.getElementById("number").textContent = slider.value;
  document.querySelectorAll("section").forEach((section, frame) => {
    section.hidden = frame !== slider.valueAsNumber;
  });
}

slider.addEventListener("input", show);
show();
