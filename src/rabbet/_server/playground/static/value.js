// Draws JSON as it arrives. It only ever appends, so a long value costs no more than its length. It takes the
// scanner's tokens and not partial values, in which large numbers would be rounded and keys reordered.

import { JsonScanner } from "./client/index.js";
import { element } from "./dom.js";

const MAX_DEPTH = 64;

export class ValueView {
  node = element("div", { className: "value" });
  strings = new Map(); // the element of each, by its JSON Pointer
  #scanner = new JsonScanner(MAX_DEPTH);
  #open = [{ node: this.node, path: "" }]; // the values that are not closed yet; an object has its latest `key`

  add(piece) {
    for (const token of this.#scanner.feed(piece)) this.#draw(token);
  }

  /** Shows whatever was cut short, too deep or not JSON. */
  finish() {
    for (const token of this.#scanner.end()) this.#draw(token);
    if (this.#scanner.rest) this.node.append(element("pre", {}, this.#scanner.rest));
  }

  #draw({ type, text = "" }) {
    const open = this.#open.at(-1);
    if (type === "close") this.#open.pop();
    else if (type === "text") open.node.firstChild.appendData(text);
    else if (type === "key") {
      open.key = text;
      open.node.append(element("div", {}, element("dt", {}, text), element("dd")));
    } else {
      const tag = { object: "dl", array: "ol" }[type];
      const node = tag ? element(tag) : element("span", { className: type, dir: "auto" }, new Text(text));
      const path = place(node, open);
      if (type === "string") this.strings.set(path, node);
      if (type !== "literal") this.#open.push({ node, path, count: 0 });
    }
  }
}

/** Gives the value's JSON Pointer. */
function place(value, parent) {
  const { node, path, key } = parent;
  if (node.localName === "ol") {
    node.append(element("li", {}, value));
    return `${path}/${parent.count++}`;
  }
  if (node.localName === "dl") {
    node.lastChild.lastChild.append(value);
    return `${path}/${key.replaceAll("~", "~0").replaceAll("/", "~1")}`;
  }
  node.append(value);
  return path;
}
