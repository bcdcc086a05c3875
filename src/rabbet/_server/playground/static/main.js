// Wires the page together.

import { describeModel, useKey } from "./api.js";
import { allowImages, attached, setAttached, watchAttachments } from "./attachments.js";
import { Conversation } from "./conversation.js";
import { byId, element, notify } from "./dom.js";
import { offerExamples } from "./offers.js";
import { follow, watchScrolling } from "./scrolling.js";
import { blameSetting, checkSettings, showSettings, watchSettings } from "./settings.js";

const message = byId("message");
let conversation = new Conversation({ onBusy, onError });

async function send() {
  const [text, images] = [message.value, attached()];
  if (conversation.isBusy || !(text.trim() || images.length)) return;
  if (conversation.pendingCalls) {
    notify("The model is waiting for its tool calls. Type each result and continue, or start a new chat.");
    showSettings(false);
    conversation.pendingCalls.focus();
    return;
  }
  if (!checkSettings()) return;
  message.value = "";
  setAttached([]);
  if (await conversation.say(text, images)) return;
  message.value = [text, message.value].filter(Boolean).join("\n\n");
  setAttached([...images, ...attached()]);
}

function onBusy(busy) {
  // Focus must not be left on a control that is about to be hidden, or has just been disabled.
  const adrift = document.activeElement.matches("body, #send, #stop, :disabled");
  byId("send").hidden = busy;
  byId("stop").hidden = !busy;
  if (busy) {
    notify();
    showSettings(false);
    follow();
    if (adrift) byId("stop").focus();
  } else if (adrift || (document.activeElement === message && !message.value)) {
    (conversation.pendingCalls ?? message).focus();
  }
}

function onError(error) {
  notify(blameSetting(error) ? "The server refused a setting. Correct it and try again." : error.message);
  if (error.status === 401) {
    byId("key-form").hidden = false;
    byId("key").focus();
  }
}

async function connect() {
  try {
    const { id, meta } = await describeModel();
    const context = element("span", {}, ` · ${meta.context.toLocaleString("en")} tokens of context`);
    byId("model").replaceChildren(id, context);
    allowImages(meta.images);
    if (byId("key-form").contains(document.activeElement)) message.focus();
    byId("key-form").hidden = true;
  } catch (error) {
    onError(error);
  }
}

function startNewChat() {
  conversation.stop();
  conversation = new Conversation({ onBusy, onError });
  notify();
  showSettings(false);
  message.focus();
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  useKey(byId("key").value.trim());
  notify();
  connect();
};
message.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
document.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing) conversation.stop();
};
byId("stop").onclick = () => conversation.stop();
byId("new-chat").onclick = startNewChat;
offerExamples();
watchSettings();
watchAttachments();
watchScrolling();
connect();
