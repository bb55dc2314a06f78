// A chart of the score against the share of patches that are hidden.

import { shape } from "./parts.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [440, 220, 44, 18, 10, 38];

// Returns round values that cover the range from `low` to `high`.
function ticks(low, high) {
  const rough = (high - low) / 4 || 1;
  const step = [1, 2, 5, 10].map((factor) => factor * 10 ** Math.floor(Math.log10(rough))).find((each) => each >= rough);
  const first = Math.floor(low / step);
  const length = Math.max(Math.ceil(high / step) - first, 1) + 1;
  return Array.from({ length }, (_, place) => Number(((first + place) * step).toPrecision(10)));
}

// `now` is an extra point to mark, as [share, score], or null.
export function chart({ fractions, most_first: most, least_first: least }, now) {
  const scores = [...most, ...least, ...(now ? [now[1]] : [])];
  const levels = ticks(Math.min(...scores), Math.max(...scores));
  const x = (share) => LEFT + share * (WIDTH - LEFT - RIGHT);
  const y = (score) => TOP + ((levels.at(-1) - score) / (levels.at(-1) - levels[0])) * (HEIGHT - TOP - BOTTOM);
  const text = (content, left, top, anchor) => shape("text", { x: left, y: top, "text-anchor": anchor }, content);
  const curve = (values, name) => {
    const points = values.map((score, place) => [x(fractions[place]), y(score)]);
    return shape("g", { class: name }, shape("polyline", { points: points.join(" ") }), ...points.map(([cx, cy]) => shape("circle", { cx, cy, r: 2.5 })));
  };
  const inWords = (values) => values.map((score) => score.toPrecision(3)).join(", ");
  const description = `Most relevant first: ${inWords(most)}. Least relevant first: ${inWords(least)}.`;
  return shape(
    "svg",
    { class: "chart", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": description },
    ...levels.flatMap((level) => [shape("line", { x1: x(0), x2: x(1), y1: y(level), y2: y(level) }), text(level, LEFT - 8, y(level) + 4, "end")]),
    ...[0, 25, 50, 75, 100].map((share) => text(`${share}%`, x(share / 100), HEIGHT - BOTTOM + 17, "middle")),
    text("share of patches hidden", x(0.5), HEIGHT - 4, "middle"),
    curve(least, "least"),
    curve(most, "most"),
    now ? shape("circle", { class: "now", cx: x(now[0]), cy: y(now[1]), r: 5 }) : "",
  );
}
