// Images that are picked, dropped or pasted.

import { go } from "./address.js";
import { notify } from "./parts.js";
import { bench, upload } from "./server.js";
import { openImage } from "./subject.js";

let latest = 0;

async function open(file) {
  const turn = ++latest;
  // The server checks this too, but a browser does not read the reply until it has sent the whole file.
  if (file.size > bench.max_upload) return notify(`${file.name} is larger than ${bench.max_upload >> 20} MB. Shrink or crop it.`);
  notify(`Reading ${file.name}…`);
  try {
    const image = await upload(file);
    if (turn !== latest) return;
    notify("");
    go(openImage(image));
  } catch (error) {
    if (turn === latest) notify(error.message);
  }
}

export function acceptUploads() {
  byId("open").onclick = () => byId("file").click();
  byId("file").onchange = ({ target }) => {
    if (target.files.length) open(target.files[0]);
    target.value = "";
  };
  document.onpaste = ({ clipboardData: { files } }) => void (files.length && open(files[0]));
  document.ondragover = (event) => {
    event.preventDefault();
    document.body.classList.add("dropping");
  };
  document.ondragleave = () => document.body.classList.remove("dropping");
  document.ondrop = (event) => {
    event.preventDefault();
    document.body.classList.remove("dropping");
    if (event.dataTransfer.files.length) open(event.dataTransfer.files[0]);
    else notify("You dropped a link or a text, and the server only takes files. Save the image, and drop its file.");
  };
}
