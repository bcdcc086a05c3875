// Marks where each field of a reply stands in the user's text. Pointing at a field lights up its own source.

import { element } from "./dom.js";

let marked = []; // the texts that hold marks, which are those of one reply
let current = null; // that reply's fields

/** Pairs the strings that a `ValueView` drew with the server's sources. */
export function sourced(view, sources = {}) {
  return Object.entries(sources)
    .map(([path, source]) => ({ ...source, path, node: view?.strings.get(path), marks: [] }))
    .filter(({ node }) => node);
}

/** `texts` are the elements that show the request's messages. */
export function highlight(fields, texts) {
  for (const field of fields) {
    const light = (lit) => () => {
      if (lit && current !== fields) mark(fields, texts);
      for (const each of field.marks) each.classList.toggle("lit", lit);
    };
    const show = () => field.marks[0].scrollIntoView({ block: "nearest" });
    field.node.classList.add("sourced");
    Object.assign(field.node, { tabIndex: 0, title: "Show this in the text", onclick: show });
    Object.assign(field.node, { onpointerenter: light(true), onfocus: light(true) });
    Object.assign(field.node, { onpointerleave: light(false), onblur: light(false) });
    field.node.onkeydown = ({ key }) => key === "Enter" && show();
  }
  mark(fields, texts);
}

function mark(fields, texts) {
  for (const text of marked) text.replaceChildren(text.textContent);
  const groups = Map.groupBy(fields, ({ message }) => texts[message]);
  groups.forEach((group, text) => markText(text, group));
  [marked, current] = [[...groups.keys()], fields];
}

/** Sources may overlap, so the text is cut wherever one begins or ends. */
function markText(text, fields) {
  const characters = [...text.textContent]; // offsets count code points, where a string's own count UTF-16 units
  const starting = Map.groupBy(fields, ({ start }) => start);
  const cuts = [...new Set([0, ...fields.flatMap(({ start, end }) => [start, end])])].sort((a, b) => a - b);
  let open = [];
  for (const field of fields) field.marks = [];
  text.replaceChildren();
  cuts.forEach((cut, index) => {
    const piece = characters.slice(cut, cuts[index + 1]).join("");
    open = [...open.filter(({ end }) => end > cut), ...(starting.get(cut) ?? [])];
    const node = open.length ? element("mark", { title: open.map(({ path }) => path || "/").join(", ") }, piece) : piece;
    for (const field of open) field.marks.push(node);
    text.append(node);
  });
}
