// One reply: folds its chunks into a message, and draws them as they come.

import { CallsView } from "./calls.js";
import { caveats } from "./caveats.js";
import { element } from "./dom.js";
import { sourced } from "./sources.js";
import { usageBar } from "./usage.js";
import { ValueView } from "./value.js";

export class Reply {
  calls = new CallsView();
  #text = new Text();
  #reasoning = new Text();
  #fold = folded("Reasoning", this.#reasoning, { className: "reasoning", hidden: true });
  #body = element("div", { hidden: true });
  #verdict = element("span", { className: "tag" });
  #value = null;
  #ending = {}; // the finish reason, the usage and the caveats
  #problem; // why it broke off

  /** `opening` counts the request's messages ahead of the conversation, which the indexes of sources include. */
  constructor({ structured, opening }) {
    this.opening = opening;
    const heading = element("h2", { className: "unseen" }, "Model");
    this.node = element("article", { className: "reply", ariaBusy: "true" }, heading, this.#fold, this.#body);
    this.node.append(this.calls.node);
    if (structured) {
      this.#value = new ValueView();
      this.#body.className = "card";
      this.#body.append(this.#value.node, element("footer", {}, folded("JSON", this.#text), this.#verdict));
    } else this.#body.append(element("p", { className: "text", dir: "auto" }, this.#text));
  }

  /** Draws a `record` again, up to its `finish`. */
  static restore({ delta, ending, results, ...options }) {
    const reply = new Reply(options);
    reply.add({ choices: [{ ...ending, delta }], usage: ending.usage });
    reply.calls.results = results;
    return reply;
  }

  /** All that came, as one delta, and the results that the user has typed. */
  get record() {
    const { deltas, results } = this.calls;
    const delta = { content: this.#text.data, reasoning_content: this.#reasoning.data, tool_calls: deltas };
    const structured = this.#value !== null;
    return { structured, opening: this.opening, delta, ending: this.#ending, results, problem: this.#problem };
  }

  get isComplete() {
    return Boolean(this.#ending.finish_reason);
  }

  get hasBegun() {
    return this.isComplete || !this.#isEmpty;
  }

  get #isEmpty() {
    return !this.#text.length && !this.#reasoning.length && !this.calls.deltas.length;
  }

  get message() {
    const { calls } = this.calls;
    return {
      role: "assistant",
      content: this.#text.data,
      ...(this.#reasoning.length && { reasoning_content: this.#reasoning.data }),
      ...(calls.length && { tool_calls: calls }),
    };
  }

  /** The element and the source of each string that stands in the user's text, in the value and in the calls. */
  get fields() {
    return [...sourced(this.#value, this.#ending.sources), ...this.calls.fields];
  }

  add({ choices, usage }) {
    if (usage) this.#ending.usage = usage;
    for (const { delta, ...ending } of choices) {
      if (ending.finish_reason) Object.assign(this.#ending, ending);
      if (delta.reasoning_content) {
        this.#reasoning.appendData(delta.reasoning_content);
        this.#fold.hidden = false;
      }
      if (delta.content) {
        this.#text.appendData(delta.content);
        this.#value?.add(delta.content);
        this.#body.hidden = false;
      }
      delta.tool_calls?.forEach((call) => this.calls.add(call));
    }
  }

  /** `failure` says what went wrong with the request, if anything did. */
  finish(failure) {
    const { finish_reason: reason, usage, valid, problem, relaxed, closed, overruled } = this.#ending;
    this.#problem = failure;
    this.#value?.finish();
    this.calls.finish();
    if (!reason) this.#remark(failure ? `Broke off: ${failure}` : "Stopped.");
    else if (reason === "length") this.#remark("Cut off: out of tokens.", this.#value ? "problem" : "hint");
    else if (this.#isEmpty) this.#remark("The model wrote nothing.");
    if (valid === false) this.#remark(`Not valid: ${problem}`, "problem");
    else if (reason === "stop") this.#verdict.textContent = "Fits the schema";
    if (relaxed?.length) this.#remark(`Not enforced: ${relaxed.join(", ")}`);
    this.node.append(...caveats({ closed, overruled }));
    if (usage) this.node.append(usageBar(usage));
    this.node.ariaBusy = "false";
  }

  #remark(text, className = "hint") {
    this.node.append(element("p", { className }, text));
  }
}

function folded(title, text, properties) {
  return element("details", properties, element("summary", {}, title), element("pre", { dir: "auto" }, text));
}
