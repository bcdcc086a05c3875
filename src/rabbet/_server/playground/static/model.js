// The model picker. It follows the server, which may stop at any time and come back with other models or another key.

import { client, explain, needsKey, useKey } from "./api.js";
import { allowImages } from "./attachments.js";
import { focusMessage } from "./composer.js";
import { byId, notify } from "./dom.js";

const PERIOD = 2000; // milliseconds
const keyForm = byId("key-form");
const picker = byId("model-picker");
let models = []; // the chat models, as the server last listed them
let chosen = ""; // the name of one, which the server may not have just now
let latest = null; // the check whose answer counts
let timer;

const current = () => models.find(({ id }) => id === chosen) ?? models[0];

/** Undefined while no model is known, which leaves the choice to the server. */
export const modelName = () => current()?.id;
export const chosenModel = () => chosen;

export function chooseModel(name = "") {
  chosen = name;
}

export function askForKey() {
  keyForm.hidden = false;
  byId("key").focus();
}

/** Resolves to the error, if there is one. It neither complains nor takes the focus, since the user may be typing. */
export async function checkModel() {
  clearTimeout(timer);
  const check = (latest = client.models());
  const { listed, error } = await check.then((listed) => ({ listed }), (error) => ({ error }));
  if (check !== latest) return error;
  if (listed) offer(listed.filter(({ meta }) => (meta.kind ?? "chat") === "chat"));
  else showDetail(needsKey(error) ? "needs a key" : "not connected");
  if (needsKey(error)) keyForm.hidden = false;
  timer = setTimeout(() => document.hidden || checkModel(), PERIOD);
  return error;
}

export function watchModel() {
  keyForm.onsubmit = (event) => {
    event.preventDefault();
    useKey(byId("key").value.trim());
    keyForm.reset();
    notify();
    connect();
  };
  picker.onchange = () => {
    chosen = picker.value;
    show();
  };
  document.addEventListener("visibilitychange", () => document.hidden || checkModel());
  connect();
}

async function connect() {
  const error = await checkModel();
  if (error) notify(explain(error));
  if (needsKey(error)) askForKey();
}

function offer(listed) {
  models = listed;
  const names = models.length > 1 ? models.map(({ id }) => id) : [];
  // Only when they change, or the menu would close under the user's pointer.
  if (JSON.stringify(names) !== JSON.stringify([...picker.options].map(({ value }) => value))) {
    picker.replaceChildren(...names.map((name) => new Option(name, name)));
    // A model that is loaded answers at once, and pushes no other out of memory.
    if (names.length && !names.includes(chosen)) chosen = (models.find(({ meta }) => meta.loaded) ?? models[0]).id;
    picker.value = chosen;
    picker.hidden = !names.length;
  }
  show();
  if (keyForm.contains(document.activeElement)) focusMessage();
  keyForm.hidden = true;
}

function show() {
  const { id = "", meta } = current() ?? {};
  const name = picker.hidden ? id : "";
  if (byId("model-name").textContent !== name) byId("model-name").textContent = name;
  if (!meta) showDetail("no chat model is served");
  else showDetail(meta.context ? `${meta.context.toLocaleString("en")} tokens of context` : "loads on first use", true);
  allowImages(meta?.images);
}

function showDetail(detail, connected = false) {
  const text = modelName() ? ` · ${detail}` : detail;
  if (byId("model-detail").textContent !== text) byId("model-detail").textContent = text; // or a selection is lost
  byId("model").classList.toggle("connected", connected);
}
