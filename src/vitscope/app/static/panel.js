// A panel is a place on the page that shows the reply to one question, with its progress, its errors and its commands.

import { progress } from "./parts.js";
import { ask } from "./server.js";

const panels = [];

export class Panel {
  #key = null;
  #request = null;
  #reply = null;
  commands = [];

  constructor(id) {
    this.element = byId(id);
    this.body = make("div", { className: "body" });
    this.status = make("p", { className: "status", role: "status" });
    this.element.classList.add("panel");
    this.element.append(this.body, this.status);
    panels.push(this);
  }

  get isBusy() {
    return this.#request !== null;
  }

  get isShown() {
    return !this.element.closest("[hidden]");
  }

  // Sends the question, unless it is the same as the last one, and fills the panel with `draw(result)`. Returns the result,
  // null after an error, or undefined if a newer question has replaced it. `again` always sends, and shows no progress.
  // A `preview` is a quicker `question` with its own `draw`, whose reply is shown in the meantime.
  async show(kind, question, draw, { again = false, preview = null } = {}) {
    const key = JSON.stringify([kind, question]);
    if (key === this.#key && !again) return this.#reply;
    this.#request?.abort();
    const request = new AbortController();
    [this.#key, this.#request] = [key, request];
    if (!again) this.#setStatus(true, []);
    this.#reply = this.#answer(kind, question, draw, request, again, preview);
    return this.#reply;
  }

  // Cancels the question, and shows these elements instead.
  clear(...children) {
    this.#request?.abort();
    [this.#key, this.#request] = [null, null];
    this.body.replaceChildren(...children);
    this.#setStatus(false, []);
  }

  async #answer(kind, question, draw, request, isQuiet, preview) {
    const onProgress = (step) => !isQuiet && !request.signal.aborted && this.status.replaceChildren(...progress(step));
    try {
      const early = preview && (await ask(kind, preview.question, this.element.id, request.signal, onProgress));
      if (request.signal.aborted) return undefined;
      if (early) {
        this.fill(preview.draw(early.result));
        this.element.classList.add("previewing");
      }
      const late = await ask(kind, question, this.element.id, request.signal, onProgress);
      if (request.signal.aborted) return undefined;
      this.#request = null;
      const [result, warnings] = [late.result, [...new Set([...(early?.warnings ?? []), ...late.warnings])]];
      this.fill(draw(result));
      this.#setStatus(false, result.commands ?? [], warnings.join(" "));
      return result;
    } catch (error) {
      if (request.signal.aborted) return undefined;
      this.clear();
      this.#setStatus(false, [], error.message);
      return null;
    }
  }

  // The focus goes to the new element that has the old one's `data-key`.
  fill(children) {
    const isAsBefore = children.length === this.body.childNodes.length && children.every((child, place) => child === this.body.childNodes[place]);
    if (isAsBefore) return;
    const focused = this.body.contains(document.activeElement) ? document.activeElement.dataset.key : undefined;
    this.body.replaceChildren(...children);
    const successor = [...this.body.querySelectorAll("[data-key]")].find((each) => each.dataset.key === focused);
    successor?.focus({ preventScroll: true });
  }

  #setStatus(isBusy, commands, warning = "") {
    this.element.ariaBusy = isBusy;
    this.element.classList.remove("previewing");
    this.status.replaceChildren(warning ? make("span", { className: "warning" }, warning) : "");
    this.commands = commands;
    showCommands();
  }
}

export const isSettled = () => panels.every((panel) => !panel.isShown || panel.element.ariaBusy !== "true");

export function stopHiddenWork() {
  for (const panel of panels) if (panel.isBusy && !panel.isShown) panel.clear();
}

export function showCommands() {
  const commands = [...new Set(panels.filter((panel) => panel.isShown).flatMap((panel) => panel.commands))];
  const lines = new Map([...byId("commands").children].map((line) => [line.firstChild.textContent, line]));
  if ([...lines.keys()].join("\n") === commands.join("\n")) return;
  const line = (text) => {
    const code = make("code", { tabIndex: -1 }, text);
    return make("p", { className: "command" }, code, copyButton(code));
  };
  byId("commands").replaceChildren(...commands.map((text) => lines.get(text) ?? line(text)));
}
