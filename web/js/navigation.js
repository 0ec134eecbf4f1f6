// The current conversation. Its id is the URL fragment, so reload, Back and bookmarks work.

import { createConversation, generateId } from "./format.js";
import { stateChanged } from "./signals.js";
import { conversations } from "./store.js";

let unsavedConversation; // a new conversation is not stored until its first update

/** Returns all conversations, most recently updated first. */
export const listConversations = () => [...conversations.values()].sort((a, b) => b.updated - a.updated);

export function getCurrentConversation() {
  if (!/^#[\w-]{1,64}$/.test(location.hash)) history.replaceState(null, "", `#${generateId()}`);
  const id = location.hash.slice(1);
  if (conversations.has(id)) {
    unsavedConversation = undefined;
    return conversations.get(id);
  }
  if (unsavedConversation?.id !== id) unsavedConversation = createConversation(id, listConversations()[0]?.settings);
  return unsavedConversation;
}

export function navigateTo(id = generateId()) {
  if (location.hash !== `#${id}`) history.pushState(null, "", `#${id}`);
  stateChanged.emit();
}

export const truncateTitle = (text) => [...text.trim().slice(0, 160).replace(/\s+/g, " ")].slice(0, 80).join("");

export const getTitle = ({ title, draft }) => title || truncateTitle(draft) || "New conversation";

addEventListener("hashchange", stateChanged.emit);
