/* global byId, make, settings */
"use strict";

const { circuit, pictures, photo } = JSON.parse(byId("data").textContent);
const [STEP, ROW, WIDE, TOP] = [190, 72, 118, 46];
const layers = [...new Set(circuit.nodes.map((node) => node.layer))];
const nodes = new Map(circuit.nodes.map((node) => [node.id, node]));
const signed = (value) => (value > 0 ? "+" : "") + Number(value.toPrecision(3));

// The address is the whole state: node, pin, only, edges, "name:ID" and "group:ID".
function change(edit) {
  const state = settings();
  edit(state);
  history.replaceState(null, "", `#${state}`);
  drawGraph();
}

const setting = (key, value) => change((state) => (value ? state.set(key, value) : state.delete(key)));
const nameOf = (node, state) => state.get(`name:${node.id}`) ?? node.name ?? "";

// The nodes of one layer that share a group become one box, and their edges add up.
function boxesOf(state) {
  const boxes = new Map([["target", { x: STEP * layers.length, y: TOP, members: [] }]]);
  const boxOf = new Map([["target", "target"]]);
  const rows = new Map();
  for (const node of circuit.nodes) {
    if (state.get("only") && node.number !== null && !state.getAll("pin").includes(node.id)) continue;
    const group = state.get(`group:${node.id}`);
    const key = group ? `${node.layer} ${group}` : node.id;
    if (!boxes.has(key)) {
      rows.set(node.layer, (rows.get(node.layer) ?? 0) + 1);
      boxes.set(key, { x: STEP * layers.indexOf(node.layer), y: TOP + ROW * (rows.get(node.layer) - 1), members: [], group });
    }
    boxes.get(key).members.push(node);
    boxOf.set(node.id, key);
  }
  return { boxes, boxOf, height: TOP + ROW * Math.max(...rows.values(), 3) };
}

function drawEdges(state, boxes, boxOf) {
  const svg = document.createElementNS("http://www.w3.org/2000/svg", "svg");
  const chosen = boxOf.get(state.get("node"));
  for (const layer of layers) {
    const sums = new Map();
    for (const edge of circuit.edges.filter((e) => nodes.get(e.from).layer === layer && boxOf.has(e.from) && boxOf.has(e.to))) {
      const key = JSON.stringify([boxOf.get(edge.from), boxOf.get(edge.to)]);
      sums.set(key, (sums.get(key) ?? 0) + edge.weight);
    }
    const ranked = [...sums].sort((a, b) => Math.abs(b[1]) - Math.abs(a[1]));
    ranked.forEach(([key, weight], rank) => {
      const ends = JSON.parse(key);
      if (rank >= byId("edges").value && !ends.includes(chosen)) return;
      const [from, to] = ends.map((end) => boxes.get(end));
      const [x, share] = [from.x + WIDE, Math.abs(weight / ranked[0][1]) || 0];
      const path = svg.appendChild(document.createElementNS(svg.namespaceURI, "path"));
      path.setAttribute("d", `M${x} ${from.y + 20}C${(x + to.x) / 2} ${from.y + 20} ${(x + to.x) / 2} ${to.y + 20} ${to.x} ${to.y + 20}`);
      path.setAttribute("class", weight > 0 ? "excites" : "inhibits");
      Object.assign(path.style, { strokeWidth: 0.5 + 7 * share, opacity: ends.includes(chosen) ? 1 : (chosen ? 0.4 : 1) * (0.3 + 0.6 * share) });
      path.appendChild(document.createElementNS(svg.namespaceURI, "title")).textContent = signed(weight);
    });
  }
  return svg;
}

function drawGraph() {
  const state = settings();
  byId("edges").value = state.get("edges") ?? 20;
  byId("only").checked = Boolean(state.get("only"));
  const { boxes, boxOf, height } = boxesOf(state);
  const at = (element, x, y) => (Object.assign(element.style, { left: `${x}px`, top: `${y}px` }), element);
  const parts = layers.map((layer, column) => {
    const share = circuit.error_shares[layer];
    const meter = make("meter", { value: share });
    return at(make("div", { className: "heading" }, make("b", {}, `Block ${layer}`), make("small", {}, meter, ` error ${Math.round(100 * share)}%`)), STEP * column, 0);
  });
  for (const [key, { x, y, members, group }] of boxes) {
    if (key === "target") {
      parts.push(at(make("figure", {}, make("img", { src: photo, alt: "The image" }), make("figcaption", {}, circuit.target)), x, y));
      continue;
    }
    const [first] = members;
    const total = members.reduce((sum, node) => sum + node.importance, 0);
    const button = make(
      "button",
      { className: "node", ariaPressed: boxOf.get(state.get("node")) === key, onclick: () => choose(first.id) },
      first.id in pictures ? make("img", { src: pictures[first.id].strip, alt: "" }) : "",
      make("span", {}, `${group ? `${members.length} in group` : first.id} ${signed(total)}`),
      make("small", {}, group ?? nameOf(first, state)),
    );
    button.dataset.id = first.id;
    button.classList.toggle("pinned", members.some((node) => state.getAll("pin").includes(node.id)));
    parts.push(at(button, x, y));
  }
  Object.assign(byId("graph").style, { width: `${STEP * (layers.length + 1)}px`, height: `${height}px` });
  byId("graph").replaceChildren(drawEdges(state, boxes, boxOf), ...parts);
}

function choose(id) {
  setting("node", id);
  drawPanel();
  ([...document.querySelectorAll(".node")].find((button) => button.dataset.id === id) ?? byId("pin")).focus();
}

function drawPanel() {
  const state = settings();
  const node = nodes.get(state.get("node"));
  if (!node) return byId("panel").replaceChildren(make("p", {}, "Choose a node to see its heatmap, its examples and what removing it does."));
  const field = (label, key, value) =>
    make("label", {}, `${label} `, make("input", { id: key, value, oninput: (event) => setting(`${key}:${node.id}`, event.target.value.trim()) }));
  const pin = make("input", { id: "pin", type: "checkbox", checked: state.getAll("pin").includes(node.id) });
  pin.onchange = () => change((own) => (pin.checked ? own.append("pin", node.id) : own.delete("pin", node.id)));
  const fact = (name, value) => [make("dt", {}, name), make("dd", {}, signed(value))];
  const group = state.get(`group:${node.id}`);
  const fellows = circuit.nodes.filter((other) => group && other !== node && state.get(`group:${other.id}`) === group);
  const own = pictures[node.id];
  const strongest = (title, here, there) => {
    const edges = circuit.edges.filter((edge) => edge[here] === node.id).sort((a, b) => Math.abs(b.weight) - Math.abs(a.weight));
    const named = edges.slice(0, 3).map((edge) => `${edge[there]} ${signed(edge.weight)}`);
    return named.length ? make("p", {}, make("small", {}, `${title} ${named.join(", ")}`)) : "";
  };
  byId("panel").replaceChildren(
    make("h2", {}, node.id),
    make("dl", {}, ...fact("Estimated fall if removed", node.importance), ...fact("Measured fall", node.measured)),
    strongest("From", "to", "from"),
    strongest("To", "from", "to"),
    own ? make("img", { src: own.heatmap, alt: "Its heatmap on this image" }) : make("p", {}, "What this layer's features do not reconstruct."),
    make("div", { className: "strip" }, ...(own?.examples ?? []).map((src) => make("img", { src, alt: "An example" }))),
    make("p", { className: "controls" }, make("label", {}, pin, " Pin"), field("Name", "name", nameOf(node, state)), field("Group", "group", group ?? "")),
    make("p", { className: "controls" }, ...fellows.map((other) => make("button", { onclick: () => choose(other.id) }, other.id))),
  );
}

byId("edges").oninput = (event) => setting("edges", event.target.value);
byId("only").onchange = (event) => setting("only", event.target.checked ? "1" : "");
window.addEventListener("hashchange", () => (drawGraph(), drawPanel()));
drawGraph();
drawPanel();
byId("canvas").scrollLeft = byId("canvas").scrollWidth;
