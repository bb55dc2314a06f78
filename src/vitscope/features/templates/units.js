/* global make */
/* exported receive, request, imageUrl, layerOf, crop, bytes */
"use strict";

const folder = document.querySelector("[data-folder]").dataset.folder;
const requests = new Map();

// Called by the data scripts.
function receive(name, value) {
  requests.get(name).resolve(value);
}

function request(name) {
  if (!requests.has(name)) {
    const entry = {};
    entry.promise = new Promise((resolve) => (entry.resolve = resolve));
    requests.set(name, entry);
    const onerror = () => document.body.prepend(make("p", {}, `${folder}/${name}.js is missing. Copy the whole folder.`));
    document.head.append(make("script", { src: `${folder}/${name}.js`, onerror }));
  }
  return requests.get(name).promise;
}

const imageUrl = (image) => `${folder}/images/${image}.jpg`;
const layerOf = (id) => Number(/^L(\d+)/.exec(id)[1]);
const bytes = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));

// The surroundings of a patch, with the patch outlined. A class token shows the whole image.
function crop(index, id, [image, patch]) {
  const frame = make("span", { className: "crop" });
  const picture = make("img", { src: imageUrl(image), alt: "", loading: "lazy" });
  frame.append(picture);
  if (patch < 0) return frame;
  const [rows, columns] = index.grids[layerOf(id)];
  const outline = make("i");
  const percent = (share) => `${(100 * share) / index.crop}%`;
  for (const [edge, size, place, count] of [
    ["left", "width", patch % columns, columns],
    ["top", "height", Math.floor(patch / columns), rows],
  ]) {
    const start = Math.min(Math.max((place + 0.5) / count - index.crop / 2, 0), 1 - index.crop);
    Object.assign(picture.style, { [edge]: percent(-start), [size]: percent(1) });
    Object.assign(outline.style, { [edge]: percent(place / count - start), [size]: percent(1 / count) });
  }
  frame.append(outline);
  return frame;
}
