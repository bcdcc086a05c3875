// The history, and the turns that add to it. A turn that fails leaves no trace in it.

import { completion } from "./api.js";
import { byId, element } from "./dom.js";
import { Reply } from "./reply.js";
import { checkSettings, hasSchema, openingMessages, requestBody } from "./settings.js";
import { highlight } from "./sources.js";

export class Conversation {
  pendingCalls = null; // those that wait for their results
  #messages = [];
  #texts = []; // the element that shows each message, if the user wrote it
  #running = null;
  #log = element("div");
  #onBusy;
  #onError;

  /** Takes the place of the one before, which keeps its own history and log, and so cannot write to this one's. */
  constructor({ onBusy, onError }) {
    this.#onBusy = onBusy;
    this.#onError = onError;
    byId("log").replaceChildren(this.#log);
  }

  get isBusy() {
    return this.#running !== null;
  }

  stop() {
    this.#running?.abort();
  }

  /** Resolves to whether the message is now part of the history. */
  async say(text, images) {
    const bubble = element("article", { className: "user" }, element("h2", { className: "unseen" }, "You"));
    bubble.append(...images.map(({ name, url }) => element("img", { src: url, alt: name })));
    const shown = element("p", { className: "text", dir: "auto" }, text);
    if (text) bubble.append(shown);
    this.#log.append(bubble);
    const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
    const content = parts.length ? [...parts, { type: "text", text }] : text;
    const kept = await this.#turn([{ role: "user", content }], () => [shown]);
    if (!kept) bubble.remove();
    return kept;
  }

  /** `settle` gives the elements that show the added messages, once those are part of the history. */
  async #turn(added, settle) {
    const reply = new Reply({ structured: hasSchema() });
    this.#log.append(reply.node);
    const { signal } = (this.#running = new AbortController());
    this.#onBusy(true);
    const opening = openingMessages();
    const messages = [...opening, ...this.#messages, ...added];
    let failure = null;
    try {
      for await (const chunk of completion(requestBody(messages), signal)) reply.add(chunk);
    } catch (error) {
      if (!signal.aborted) failure = error;
    }
    reply.finish();
    const kept = !failure && !(signal.aborted && reply.isEmpty);
    if (kept) {
      this.#texts.push(...settle(), null);
      highlight(reply.fields, [...opening.map(() => null), ...this.#texts]);
      this.#keep(added, reply);
    } else reply.node.remove();
    this.#running = null;
    this.#onBusy(false);
    if (failure) this.#onError(failure);
    return kept;
  }

  #keep(added, { message, calls }) {
    this.#messages.push(...added, message);
    this.pendingCalls = message.tool_calls ? calls : null;
    this.pendingCalls?.askForResults((results) => checkSettings() && this.#turn(results, () => calls.settle()));
  }
}
