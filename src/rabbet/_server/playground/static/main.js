// Wires the page together.

import { explain, needsKey } from "./api.js";
import { watchAttachments } from "./attachments.js";
import { currentChat, watchChats } from "./chats.js";
import { draft, focusMessage, hasDraft, setDraft, showBusy, watchComposer } from "./composer.js";
import { watchCopying } from "./copying.js";
import { byId, notify } from "./dom.js";
import { askForKey, checkModel, watchModel } from "./model.js";
import { offerExamples } from "./offers.js";
import { follow, watchScrolling } from "./scrolling.js";
import { keepSession, restoreSession } from "./session.js";
import { blameSetting, checkSettings, showSettings, watchSettings } from "./settings.js";

function send() {
  const chat = currentChat();
  if (chat.isBusy || !hasDraft()) return;
  if (chat.pendingCalls) {
    notify("The model is waiting for its tool calls. Type each result and continue, or start a new chat.");
    showSettings(false);
    chat.pendingCalls.focus();
  } else if (checkSettings()) {
    const question = draft();
    setDraft({ text: "", images: [] });
    chat.say(question);
  }
}

function onBusy(busy) {
  // Focus must not be left on a control that is about to be hidden, or has just been.
  const focused = document.activeElement;
  const adrift = focused.matches("body, #send, #stop, :disabled") || !focused.checkVisibility();
  showBusy(busy);
  if (busy) {
    notify();
    showSettings(false);
    follow();
    checkModel();
    if (adrift) focusMessage();
  } else if (adrift || (focused === byId("message") && !hasDraft())) {
    (currentChat().pendingCalls ?? byId("message")).focus();
  }
}

function onError(error) {
  notify(blameSetting(error) ? "The server refused a setting. Correct it and try again." : explain(error));
  if (needsKey(error)) askForKey();
}

/** A question goes back into the message box only if that is empty, so that it is never mixed with a draft. */
function takeBack(question) {
  if (hasDraft()) return false;
  setDraft(question);
  return true;
}

/** A double click is one press. Its second half would undo the first, or land on whatever took the button's place. */
function dropSecondClick(event) {
  if (event.detail < 2 || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
}

for (const type of ["mousedown", "click"]) document.addEventListener(type, dropSecondClick, { capture: true });
watchChats({ onBusy, onError, takeBack });
watchSettings();
await restoreSession();
keepSession();
watchComposer({ send, stop: () => currentChat().stop() });
offerExamples();
watchAttachments();
watchScrolling();
watchCopying();
watchModel();
