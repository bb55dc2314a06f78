// Talking to the server. The token travels in a cookie, which came with the page.

const TAB = Math.random().toString(36).slice(2);
const GONE = "The server does not answer. Start vitscope serve again, and open the URL that it prints.";

// The models, what has been saved, and whether there are features and audits.
export const bench = {};

export const modelOf = (key) => bench.models.find((model) => model.key === key) ?? bench.models[0];
export const thumbnail = (image) => `thumbnails/${encodeURIComponent(image)}`;

async function request(path, options) {
  const response = await fetch(path, options).catch(() => Promise.reject(new Error(GONE)));
  if (!response.ok) throw new Error(await response.text());
  return response;
}

const posting = (question) => ({ method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(question) });

export const get = async (kind) => (await request(`api/${kind}`)).json();
export const change = (kind, question) => request(`api/${kind}`, posting(question));

export async function describe() {
  Object.assign(bench, await get("workbench"));
}

// The user may have corrected the data, so a view that depends on them has the server list them again when it is entered.
// This waits for that, and returns a number to put in the view's questions.
let [listing, listings] = [null, 0];
export async function listedData(isEntering) {
  if (isEntering) listing = ask("list-again", {}, "list-again").catch(() => {}).then(() => ++listings);
  return listing;
}

// Returns the key of the image.
export async function upload(file) {
  const response = await request(`api/uploads?${new URLSearchParams({ name: file.name })}`, { method: "POST", body: file });
  return (await response.json()).image;
}

// Returns the `result` and its `warnings`. The reply is lines of JSON: any number with progress, and then the outcome.
export async function ask(kind, question, slot, signal, onProgress = () => {}) {
  const response = await request(`api/${kind}?slot=${TAB}-${slot}`, { ...posting(question), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let [rest, outcome] = ["", {}];
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) break;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const message of lines.map((line) => JSON.parse(line))) {
      if (message.progress) onProgress(message.progress);
      else outcome = message;
    }
  }
  if (!outcome.result) throw new Error(outcome.error ?? GONE);
  return outcome;
}
