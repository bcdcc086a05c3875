// Draws JSON as it arrives. It only ever appends, so a long value costs no more than its length. It reads the text
// itself, since JSON.parse would round large numbers and reorder keys.

import { element } from "./dom.js";

const MAX_DEPTH = 64;
const STRING_PIECE = /[^"\\]+|\\u[\da-fA-F]{4}|\\["\\/bfnrt]/y;
const LITERAL_PIECE = /[\w.+-]+/y;

export class ValueView {
  node = element("div", { className: "value" });
  strings = new Map(); // the element of each, by its JSON Pointer
  #open = []; // the objects and arrays that are not closed yet
  #steps = []; // in each of those, the text node of the latest key, or the index of the latest item
  #slot = this.node; // where the next value goes; null before a key or an item
  #string = null;
  #literal = null;
  #rest = ""; // what could not be read yet, such as half an escape

  add(piece) {
    const text = this.#rest + piece;
    let at = 0;
    for (let length; at < text.length && (length = this.#read(text, at)); ) at += length;
    this.#rest = text.slice(at);
  }

  /** Shows whatever was cut short, too deep or not JSON. */
  finish() {
    if (this.#rest) this.node.append(element("pre", {}, this.#rest));
  }

  /** How many characters it drew. */
  #read(text, at) {
    const character = text[at];
    if (this.#string && character !== '"') {
      const piece = matchAt(STRING_PIECE, text, at);
      this.#string.appendData(piece.startsWith("\\") ? JSON.parse(`"${piece}"`) : piece);
      return piece.length;
    }
    const literal = matchAt(LITERAL_PIECE, text, at);
    if (literal) {
      (this.#literal ??= this.#startText("literal")).appendData(literal);
      return literal.length;
    }
    this.#literal = null;
    if (character === '"') this.#string = this.#string ? null : this.#startText("string");
    else if ("{[".includes(character) && this.#open.length < MAX_DEPTH) this.#enter(character === "{" ? "dl" : "ol");
    else if ("}]".includes(character)) this.#leave();
    else if (!/[\s:,]/.test(character)) return 0;
    return 1;
  }

  #startText(className) {
    const text = new Text();
    const parent = this.#open.at(-1);
    if (!this.#slot && parent?.localName === "dl") {
      this.#slot = element("dd");
      parent.append(element("div", {}, element("dt", {}, text), this.#slot));
      this.#steps[this.#steps.length - 1] = text;
      return text;
    }
    const value = element("span", { className, dir: "auto" }, text);
    this.#place(value);
    if (className === "string") this.strings.set(this.#steps.map(pointerStep).join(""), value);
    return text;
  }

  #enter(tag) {
    const container = element(tag);
    this.#place(container);
    this.#open.push(container);
    this.#steps.push(-1);
  }

  #leave() {
    this.#open.pop();
    this.#steps.pop();
    this.#slot = null;
  }

  #place(value) {
    if (this.#slot) this.#slot.append(value);
    else if (this.#open.length) {
      this.#open.at(-1).append(element("li", {}, value));
      this.#steps[this.#steps.length - 1]++;
    } else this.node.append(value);
    this.#slot = null;
  }
}

function pointerStep(step) {
  return `/${step instanceof Text ? step.data.replaceAll("~", "~0").replaceAll("/", "~1") : step}`;
}

function matchAt(pattern, text, at) {
  pattern.lastIndex = at;
  return pattern.exec(text)?.[0] ?? "";
}
