// Keeps the end of the conversation in view, until the user scrolls up or unfolds something to read.

import { byId } from "./dom.js";

const scroller = byId("scroller");
let following = true;
let lastTop = 0;
let lastRange = 0;

const range = () => scroller.scrollHeight - scroller.clientHeight;

export function follow() {
  following = true;
  scroller.scrollTop = scroller.scrollHeight;
  [lastTop, lastRange] = [scroller.scrollTop, range()];
}

export function watchScrolling() {
  scroller.onscroll = () => {
    // A log that shrinks and grows again within a frame is also left higher up, though nobody scrolled.
    const scrolledUp = scroller.scrollTop < lastTop && range() === lastRange;
    following = range() - scroller.scrollTop < 8 || (following && !scrolledUp);
    [lastTop, lastRange] = [scroller.scrollTop, range()];
  };
  scroller.onclick = ({ target }) => {
    if (target.closest("summary")) following = false;
  };
  const observer = new ResizeObserver(() => following && follow());
  observer.observe(byId("log"));
  observer.observe(scroller);
}
