// What a reload keeps. Each tab has its own, and a new one starts with the settings that were changed last.
// The API key is no part of it: whatever is served at this address next could read it.

import { chats, setChats } from "./chats.js";
import { draft, setDraft } from "./composer.js";
import { notify } from "./dom.js";
import { chooseModel, chosenModel } from "./model.js";
import { readPictures, writePictures } from "./picture-store.js";
import { setSettings, settings } from "./settings.js";
import { readForBrowser, readForTab, writeForBrowser, writeForTab } from "./storage.js";

const PAUSE = 400; // milliseconds between writes: Safari allows a hundred changes of the history in 30 seconds
const written = { text: null, settings: null, pictures: null }; // the latest of each, as text
let picturesKept = true;
let timer = null;

export async function restoreSession() {
  try {
    const state = JSON.parse(readForTab());
    const kept = state?.settings ?? JSON.parse(readForBrowser()) ?? {};
    setSettings(kept);
    chooseModel(kept.model);
    if (!state) return;
    setDraft({ ...state.draft, images: [] }); // at once, since the user may type on while the pictures are read
    await restorePictures(questionsOf(state));
    setDraft({ ...draft(), images: state.draft.images });
    setChats(state.chats);
  } catch {
    notify("What this tab had kept could not be read.");
  }
}

export function keepSession() {
  written.settings = JSON.stringify(settingsAndModel());
  for (const type of ["input", "change", "click"]) document.addEventListener(type, saveSoon);
  new MutationObserver(saveSoon).observe(document.body, { subtree: true, childList: true, characterData: true });
  document.addEventListener("visibilitychange", save); // a hidden tab may be discarded without another word
  window.onfocus = () => {
    written.pictures = null; // a duplicate of this tab may have deleted some
    save();
  };
  window.onbeforeunload = (event) => {
    if (!save()) event.preventDefault(); // the browser asks before it leaves
  };
  save();
}

function settingsAndModel() {
  return { ...settings(), model: chosenModel() };
}

function saveSoon() {
  timer ??= setTimeout(save, PAUSE);
}

/** Gives whether everything is kept. */
function save() {
  clearTimeout(timer);
  timer = null;
  const state = { settings: settingsAndModel(), draft: draft(), chats: chats() };
  const text = JSON.stringify(state, (key, value) => (key === "url" ? undefined : value));
  if (text !== written.text && writeForTab(text)) written.text = text;
  saveSettings(JSON.stringify(state.settings));
  savePictures(questionsOf(state).flatMap(({ images }) => images));
  return text === written.text && picturesKept;
}

function saveSettings(text) {
  if (text !== written.settings) writeForBrowser((written.settings = text));
}

async function savePictures(pictures) {
  const ids = pictures.map(({ id }) => id).sort().join();
  if (ids === written.pictures) return;
  [written.pictures, picturesKept] = [ids, !pictures.length];
  const kept = await writePictures(pictures);
  if (ids === written.pictures) picturesKept = kept;
}

function questionsOf({ draft, chats }) {
  return [draft, ...[...chats.current, ...chats.previous].flatMap(({ question }) => question ?? [])];
}

async function restorePictures(questions) {
  const pictures = questions.flatMap(({ images }) => images);
  const urls = await readPictures(pictures.map(({ id }) => id));
  for (const picture of pictures) picture.url = urls.get(picture.id);
  for (const question of questions) question.images = question.images.filter(({ url }) => url);
  const lost = pictures.filter(({ url }) => !url).map(({ name }) => name);
  if (lost.length) notify(`The browser did not keep ${lost.join(", ")}.`);
}
