// Keeps the end of the conversation in view, until the user scrolls up or unfolds something to read.

import { byId } from "./dom.js";

const scroller = byId("scroller");
let following = true;
let lastTop = 0;

export function follow() {
  following = true;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

export function watchScrolling() {
  scroller.onscroll = () => {
    const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
    following = atEnd || (following && scroller.scrollTop >= lastTop);
    lastTop = scroller.scrollTop;
  };
  scroller.onclick = ({ target }) => {
    if (target.closest("summary")) following = false;
  };
  const observer = new ResizeObserver(() => following && follow());
  observer.observe(byId("log"));
  observer.observe(scroller);
}
