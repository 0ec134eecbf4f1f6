// Server and storage error notices above the message box, and the API key form.

import { getApiKey, setApiKey } from "./api.js";
import { focusComposer } from "./composer.js";
import { getCurrentConversation } from "./navigation.js";
import { createButton, getElement, patchChildren, createNotice, onAction, setText } from "./dom.js";
import { continueResponse } from "./generation.js";
import { refreshServerInfo, server } from "./server.js";
import { exportConversations } from "./sidebar.js";
import { retryFailedWrites, storageFailure } from "./store.js";
import { getLastMessage } from "./tree.js";

// Server state -> [header label, notice text].
const SERVER_STATE_TEXT = {
  connecting: ["Connecting"],
  locked: ["Key needed"],
  loading: ["Loading", "The model is loading. Send your message now, and it goes as soon as the model is ready."],
  restarting: ["Restarting", "The model is restarting. Responses continue when it is back."],
  draining: ["Shutting down", "The server is shutting down. What you have written is kept."],
  failed: ["Failed", "The model cannot run; the server's log says why. What you have written is kept."],
  offline: ["Offline", "The server cannot be reached. What you have written is kept, and the page keeps trying."],
};
const STORAGE_CAUSES = {
  QuotaExceededError: "this browser's storage is full",
  VersionError: "a newer tokenweir stored the earlier ones, which are left untouched",
};

const keyForm = getElement("key-form");

function createStorageNotice({ name, message }) {
  const cause = STORAGE_CAUSES[name] ?? message.replace(/\.$/, "");
  const text = `Conversations are not being saved: ${cause}. Export them before you close this tab.`;
  return createNotice(text, [createButton("export", "Export"), createButton("save", "Save again")], "bad");
}

export function renderNotices() {
  const [label, text] = SERVER_STATE_TEXT[server.state] ?? [];
  const severity = ["failed", "offline"].includes(server.state) ? "bad" : "";
  setText(getElement("model"), [label, server.info?.model?.name].filter(Boolean).join(" · ") || "No chat model");
  getElement("model").dataset.state = severity || server.state;
  patchChildren(getElement("server-notice"), [text && createNotice(text, [], severity)]);
  patchChildren(getElement("storage-notice"), [storageFailure.error && createStorageNotice(storageFailure.error)]);
  keyForm.hidden = server.state !== "locked";
  setText(
    getElement("key-reason"),
    getApiKey() ? "The server did not accept that key." : "This server needs an API key.",
  );
}

onAction(getElement("storage-notice"), { export: exportConversations, save: retryFailedWrites });

keyForm.addEventListener("submit", async (event) => {
  event.preventDefault();
  setApiKey(keyForm.key.value.trim(), keyForm.remember.checked);
  await refreshServerInfo();
  renderNotices();
  if (server.state === "locked") return keyForm.key.select();
  keyForm.reset();
  focusComposer();
  const lastMessage = getLastMessage(getCurrentConversation());
  if (lastMessage?.error?.code === "invalid_api_key") continueResponse(getCurrentConversation(), lastMessage);
});
