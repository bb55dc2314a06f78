// Saves the view as a PNG. The browser draws a copy of it inside an SVG image, which cannot load other files.

const SCALE = 2;
const NOT_IN_XML = /[^\t\n\r\u0020-\ud7ff\ue000-\ufffd\u{10000}-\u{10ffff}]/gu;

function embedded(image) {
  if (image.src.startsWith("data:") || !image.naturalWidth) return image.src;
  const canvas = make("canvas", { width: image.naturalWidth, height: image.naturalHeight });
  canvas.getContext("2d").drawImage(image, 0, 0);
  return canvas.toDataURL("image/jpeg", 0.95);
}

// Returns a copy whose markup holds each field's value, and the picture sizes that depend on the window's height.
function frozen(sheet) {
  const copy = sheet.cloneNode(true);
  const kinds = "img, input, option, .board";
  const clones = copy.querySelectorAll(kinds);
  for (const [place, element] of sheet.querySelectorAll(kinds).entries()) {
    const clone = clones[place];
    if (element.matches("img")) clone.src = embedded(element);
    if (element.matches(".map, .board")) clone.style.width = `${element.offsetWidth}px`;
    if (element.matches("input")) clone.setAttribute("value", element.value);
    if (element.matches("input")) clone.toggleAttribute("checked", element.checked);
    if (element.matches("option")) clone.toggleAttribute("selected", element.selected);
  }
  for (const unseen of copy.querySelectorAll("[hidden], datalist")) unseen.remove();
  copy.classList.add("snapshot");
  copy.style.width = `${sheet.offsetWidth}px`;
  return copy;
}

function heightOf(copy) {
  const measured = make("div", { inert: true, style: "position: fixed; visibility: hidden" }, copy);
  document.body.append(measured);
  return Promise.allSettled([...copy.querySelectorAll("img")].map((image) => image.decode())).then(() => {
    const height = copy.offsetHeight;
    measured.remove();
    return height;
  });
}

export async function saveAsPng(sheet, name) {
  await Promise.allSettled([...sheet.querySelectorAll("img[src]")].map((image) => image.decode()));
  const copy = frozen(sheet);
  const [width, height] = [sheet.offsetWidth, await heightOf(copy)];
  const rules = [...document.styleSheets].flatMap((styles) => [...styles.cssRules].map((rule) => rule.cssText));
  const scheme = window.matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const serializer = new XMLSerializer();
  const styles = serializer.serializeToString(document.createTextNode(`${rules.join("\n")} :root { color-scheme: ${scheme} }`));
  const content = serializer.serializeToString(copy).replace(NOT_IN_XML, "\ufffd");
  const size = `width="${width}" height="${height}"`;
  const svg = `<svg xmlns="http://www.w3.org/2000/svg" ${size}><style>${styles}</style><foreignObject ${size}>${content}</foreignObject></svg>`;
  const picture = make("img", { src: `data:image/svg+xml,${encodeURIComponent(svg)}` });
  await picture.decode();
  const canvas = make("canvas", { width: SCALE * width, height: SCALE * height });
  canvas.getContext("2d").drawImage(picture, 0, 0, canvas.width, canvas.height);
  const href = URL.createObjectURL(await new Promise((done) => canvas.toBlob(done)));
  make("a", { href, download: name }).click();
  window.setTimeout(() => URL.revokeObjectURL(href), 60000);
}
