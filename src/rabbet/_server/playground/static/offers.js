// Offers the examples: on the empty page, and above each editor.

import { byId, element } from "./dom.js";
import { EXAMPLES } from "./examples.js";
import { checkSetting } from "./settings.js";

const EDITORS = ["schema", "tools"];
const menuOf = (editor) => byId(`${editor}-examples`);
const isUsersOwn = (text) => text.trim() && !EXAMPLES.some((each) => each.text === text || each.message === text);

export function offerExamples() {
  for (const example of EXAMPLES) {
    menuOf(example.editor).append(new Option(example.title, example.text));
    byId("starters").append(element("button", { type: "button", onclick: () => start(example) }, example.title));
  }
  for (const editor of EDITORS) {
    menuOf(editor).onchange = ({ target }) => fill(editor, target.value);
    byId(editor).addEventListener("input", () => (menuOf(editor).value = ""));
  }
}

function start({ editor, text, message }) {
  if (!fill(editor, text)) return;
  for (const other of EDITORS) if (other !== editor && !isUsersOwn(byId(other).value)) fill(other, "");
  if (!isUsersOwn(byId("message").value)) byId("message").value = message;
  byId("message").focus();
}

/** Gives whether the text went in. */
function fill(editor, text) {
  const agreed = !isUsersOwn(byId(editor).value) || confirm(`Replace your ${editor} with the example?`);
  menuOf(editor).value = agreed ? text : "";
  if (agreed) byId(editor).value = text;
  checkSetting(editor);
  return agreed;
}
