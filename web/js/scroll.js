// Auto-scrolls the transcript, but only while the user is at the bottom.

import { getElement } from "./dom.js";

const BOTTOM_THRESHOLD_PX = 32;
const scroller = getElement("scroller");
const latestButton = getElement("latest");
let autoScroll = true;
let lastScrollTop = 0;

const getDistanceToBottom = () => scroller.scrollHeight - scroller.clientHeight - scroller.scrollTop;

/** Growing content keeps scrollTop, and shrinking content clamps it to the bottom. Any other change is the user's. */
function detectUserScroll() {
  const delta = scroller.scrollTop - lastScrollTop;
  if (delta < 0 && getDistanceToBottom() > 1) autoScroll = false;
  else if (delta > 0 && getDistanceToBottom() < BOTTOM_THRESHOLD_PX) autoScroll = true;
  lastScrollTop = scroller.scrollTop;
}

function applyAutoScroll() {
  if (autoScroll) scroller.scrollTop = scroller.scrollHeight;
  lastScrollTop = scroller.scrollTop;
  latestButton.hidden = getDistanceToBottom() < BOTTOM_THRESHOLD_PX;
}

/** Calls `mutate`, which changes the transcript, then scrolls to the bottom only if auto-scroll is on. */
export function preserveScrollPosition(mutate) {
  detectUserScroll();
  mutate();
  applyAutoScroll();
}

export function setAutoScroll(enabled) {
  autoScroll = enabled;
  applyAutoScroll();
}

scroller.addEventListener("scroll", () => {
  detectUserScroll();
  latestButton.hidden = autoScroll || getDistanceToBottom() < BOTTOM_THRESHOLD_PX;
});
latestButton.addEventListener("click", () => {
  setAutoScroll(true);
  scroller.focus();
});
const resizeObserver = new ResizeObserver(applyAutoScroll);
resizeObserver.observe(scroller);
resizeObserver.observe(getElement("transcript"));
