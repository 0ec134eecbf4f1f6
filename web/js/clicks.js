// Makes one press one action: a render must not move the pressed element, and a double click counts once.

const MAX_DEFERRAL_MS = 1000; // a drag or a native menu can swallow the mouseup
let pressTimer;
let deferredRender;

/** Calls `render` now or, while a mouse button is down, after the click has been dispatched. */
export function renderAfterPress(render) {
  if (pressTimer) deferredRender = render;
  else render();
}

function endPress() {
  clearTimeout(pressTimer);
  pressTimer = undefined;
  if (deferredRender) setTimeout(renderAfterPress, 0, deferredRender);
  deferredRender = undefined;
}

function startPress() {
  clearTimeout(pressTimer);
  pressTimer = setTimeout(endPress, MAX_DEFERRAL_MS);
}

/** The first click may have put another action under the pointer: Stop for Send, or the next row's Delete. */
function ignoreRepeatedClick(event) {
  if (event.detail < 2 || !event.target.closest("button:not([data-action=select])")) return;
  event.preventDefault();
  event.stopPropagation();
}

addEventListener("mousedown", startPress, { capture: true });
addEventListener("mouseup", endPress, { capture: true });
addEventListener("click", ignoreRepeatedClick, { capture: true });
