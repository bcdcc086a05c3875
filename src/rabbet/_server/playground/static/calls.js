// A reply's tool calls, as cards in which the user types each result.

import { caveats } from "./caveats.js";
import { element } from "./dom.js";
import { sourced } from "./sources.js";
import { ValueView } from "./value.js";

class Card {
  fields = [];
  #call;
  #arguments = new ValueView();
  #result = element("textarea", { rows: 2, className: "code", placeholder: "What the tool returns" });

  constructor({ id, function: { name } }) {
    this.#call = { id, type: "function", function: { name, arguments: "" } };
    const heading = element("h3", {}, element("span", { className: "tag" }, "Tool call"), " ", name);
    this.node = element("div", { className: "card call", role: "group", ariaLabel: `Call to ${name}` }, heading);
    this.node.append(this.#arguments.node);
  }

  get call() {
    return this.#call;
  }

  get result() {
    return { role: "tool", tool_call_id: this.#call.id, content: this.#result.value };
  }

  add(delta) {
    const text = delta.function?.arguments ?? "";
    this.#call.function.arguments += text;
    this.#arguments.add(text);
    this.node.append(...caveats(delta));
    this.fields.push(...sourced(this.#arguments, delta.sources));
  }

  /** Shows the result as text, since nothing can be marked in a text area. Gives the element that holds it. */
  settle() {
    const shown = element("p", { className: "text result", dir: "auto" }, this.#result.value);
    this.#result.replaceWith(shown);
    return shown;
  }

  /** Whether the call is whole, and so takes a result. */
  finish() {
    this.#arguments.finish();
    try {
      JSON.parse(this.#call.function.arguments);
    } catch {
      this.node.append(element("p", { className: "hint" }, "This call was cut short, so it takes no result."));
      return false;
    }
    this.node.append(element("label", {}, "Result", this.#result));
    return true;
  }
}

export class CallsView {
  node = element("fieldset", { className: "calls", hidden: true });
  #cards = [];

  get calls() {
    return this.#cards.map((card) => card.call);
  }

  get fields() {
    return this.#cards.flatMap((card) => card.fields);
  }

  add(delta) {
    if (!this.#cards[delta.index]) this.node.append((this.#cards[delta.index] = new Card(delta)).node);
    this.#cards[delta.index].add(delta);
    this.node.hidden = false;
  }

  finish() {
    this.#cards = this.#cards.filter((card) => card.finish());
  }

  /** `submit` gets the tool messages, and resolves to whether the model took them. If not, they can be sent again. */
  askForResults(submit) {
    const button = element("button", { type: "button", className: "primary" }, "Continue");
    button.onclick = async () => {
      this.node.disabled = true;
      this.node.disabled = await submit(this.#cards.map((card) => card.result));
    };
    this.node.append(button);
  }

  /** The elements that hold the results, which can no longer change. */
  settle() {
    return this.#cards.map((card) => card.settle());
  }

  focus() {
    this.node.querySelector("textarea").focus();
  }
}
