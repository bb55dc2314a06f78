"use strict";

function showCommand() {
  const ids = [...new Set([...document.querySelectorAll("input:checked")].map((box) => box.value))];
  document.getElementById("command").textContent = `--remove '${ids.join(",")}'`;
}

document.addEventListener("change", showCommand);
showCommand();
