// The dialog that shows the current request as code, and copies it.

import { client, hasKey } from "./api.js";
import { currentChat } from "./chats.js";
import { draft, focusMessage, hasDraft } from "./composer.js";
import { byId, element, notify } from "./dom.js";
import { modelName } from "./model.js";
import { checkSettings, requestBody } from "./settings.js";
import { SNIPPETS } from "./snippets.js";

const PICTURE = /(;base64,[\w+/]{24})[\w+/=]{40}[\w+/=]*/g; // laying out megabytes of it would freeze the page
let request;
let code;

export function watchCopying() {
  for (const [index, language] of Object.keys(SNIPPETS).entries()) {
    const option = element("input", { type: "radio", name: "language", value: language, checked: !index });
    byId("languages").append(element("label", {}, option, language));
  }
  byId("languages").onchange = show;
  byId("show-code").onclick = open;
  byId("copy").onclick = copy;
  byId("close-code").onclick = () => byId("code-dialog").close();
}

function open() {
  if (!checkSettings()) return;
  const messages = currentChat().currentMessages(hasDraft() ? draft() : null);
  if (!messages) {
    notify("Write a message first: the code sends it.");
    return focusMessage();
  }
  const body = requestBody(messages, { model: modelName() || "any" });
  request = { base: client.baseUrl, body, needsKey: hasKey || !byId("key-form").hidden };
  show();
  byId("code-dialog").showModal();
}

function show() {
  code = SNIPPETS[byId("languages").querySelector(":checked").value](request);
  const shown = code.replace(PICTURE, "$1…");
  byId("code").textContent = shown;
  byId("code-status").textContent = shown === code ? "" : "Pictures are shortened here. Copy takes them whole.";
}

async function copy() {
  const copied = (await navigator.clipboard?.writeText(code).then(() => true, () => false)) || copyByCommand();
  byId("code-status").textContent = copied ? "Copied." : "The browser does not let this page copy.";
}

/** A page that comes over plain HTTP from another machine has no `navigator.clipboard`. */
function copyByCommand() {
  document.oncopy = (event) => {
    event.preventDefault();
    event.clipboardData.setData("text/plain", code);
  };
  const copied = document.execCommand("copy");
  document.oncopy = null;
  return copied;
}
