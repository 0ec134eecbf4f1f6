// Entry point: loads the stored conversations, then renders the page after every state change.

import { renderAfterPress } from "./clicks.js";
import { renderComposer, focusComposer, isTouchScreen } from "./composer.js";
import { getCurrentConversation, getTitle } from "./navigation.js";
import { getElement, setText } from "./dom.js";
import "./monitor.js";
import { renderNotices } from "./notices.js";
import { recoverResponses } from "./generation.js";
import { refreshServerInfo } from "./server.js";
import "./settings.js";
import { renderSidebar } from "./sidebar.js";
import { stateChanged } from "./signals.js";
import { loadConversations } from "./store.js";
import { renderTranscript } from "./transcript.js";

let renderScheduled = false;

function renderPage() {
  const { title } = getCurrentConversation();
  document.title = title ? `${title} · tokenweir` : "tokenweir";
  setText(getElement("title"), getTitle({ title, draft: "" }));
  renderSidebar();
  renderNotices();
  renderComposer();
  renderTranscript();
}

refreshServerInfo();
await loadConversations();
recoverResponses();
stateChanged.subscribe(() => {
  if (renderScheduled) return;
  renderScheduled = true;
  queueMicrotask(() => {
    renderScheduled = false;
    renderAfterPress(renderPage);
  });
});
renderPage();
if (!isTouchScreen()) focusComposer();
