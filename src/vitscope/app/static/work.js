// The bar that shows lasting work, such as an audit. That belongs to the server, so every view and every tab shows it.

import { address, go, state } from "./address.js";
import { button, notify, progress } from "./parts.js";
import { ask, bench, change, describe, get } from "./server.js";

const EVERY = 400; // milliseconds
const rows = new Map(); // reused, so that a button keeps the focus
let [entries, timer, latest] = [[], null, 0];

export const isRunning = (name) => entries.some((entry) => entry.name === name && entry.progress);

// Starts the work that this question asks for.
export async function start(kind, question) {
  await ask(kind, { ...question, start: true }, `start-${kind}`).catch((error) => notify(error.message));
  await watchWork();
}

const dismiss = (name) => change("dismiss", { name }).then(watchWork, (error) => notify(error.message));

function row({ name, title, link, progress: step, error, warnings = [] }) {
  if (!rows.has(name)) rows.set(name, make("p", {}, make("b", {}, `${title}: `), make("span"), button(name, "", () => dismiss(name))));
  const [, text, end] = rows.get(name).children;
  const problem = make("span", { className: "warning" }, error ?? warnings.join(" "));
  if (step) text.replaceChildren(...progress(step));
  else if (end.textContent !== "Dismiss") text.replaceChildren(...(error ? [] : ["done. ", make("a", { href: address(link, { afresh: true }) }, "Show it"), " "]), problem);
  end.textContent = step ? "Stop" : "Dismiss";
  return rows.get(name);
}

// Work that ended well needs no message if its result is on the screen.
const isOnScreen = ({ result, warnings, link }) => result && !warnings.length && Object.entries(link).every(([key, value]) => (state()[key] ?? value) === value || !value);

// Asks the server for news, and goes on asking while anything runs. The view is drawn again if that changes it.
export async function watchWork() {
  const turn = ++latest;
  window.clearTimeout(timer);
  const news = await get("work").catch((error) => notify(error.message));
  if (!news || turn !== latest) return;
  const running = () => String(entries.filter((entry) => entry.progress).map((entry) => entry.name));
  const [before, isOutdated] = [running(), news.revision !== bench.revision];
  if (isOutdated) await describe();
  for (const { name } of news.work.filter(isOnScreen)) change("dismiss", { name }).catch(() => {});
  entries = news.work.filter((entry) => !isOnScreen(entry));
  const shown = entries.map(row);
  for (const [name, element] of rows) if (!shown.includes(element)) rows.delete(name);
  const bar = byId("work");
  if (shown.length !== bar.children.length || shown.some((element) => !element.isConnected)) bar.replaceChildren(...shown);
  if (running()) timer = window.setTimeout(watchWork, EVERY);
  if (isOutdated || running() !== before) go({});
}
