// The message box. Its draft is stored with the conversation and shared by all tabs. Until a write completes,
// sessionStorage has the text and the version that it was edited from, for recovery after a reload.

import { getCurrentConversation } from "./navigation.js";
import { announce, getElement, isComposing, isSendKey } from "./dom.js";
import { tabStorage } from "./web-storage.js";
import { getAttachedImages, renderAttachments, isAttaching } from "./images.js";
import { sendUserMessage, activeGenerations, stopGeneration } from "./generation.js";
import { mergeText } from "./merge.js";
import { setAutoScroll } from "./scroll.js";
import { conversations, updateConversation } from "./store.js";
import { getLastMessage } from "./tree.js";

const DRAFT_SAVE_DELAY_MS = 400;

const textarea = getElement("prompt");
const sendButton = getElement("send");
let renderedId;
let syncedDraft; // the conversation's draft when the message box last matched it
let pendingDraft; // {conversation, text, timer}

export const getDraft = () => textarea.value;

export const isComposerEmpty = () => !textarea.value.trim() && !getAttachedImages().length;

export const isTouchScreen = () => matchMedia("(pointer: coarse)").matches;

/** Focuses the message box, or the transcript on a touch screen, where the keyboard would cover the response. */
export const focusComposer = () => (isTouchScreen() ? getElement("scroller") : textarea).focus();

function fitHeight() {
  if (CSS.supports("field-sizing", "content")) return;
  textarea.style.height = "auto";
  textarea.style.height = `${textarea.scrollHeight}px`;
}

function scheduleDraftSave() {
  if (tabStorage.get(`draft.${renderedId}`) === null) tabStorage.set(`draft-base.${renderedId}`, syncedDraft);
  tabStorage.set(`draft.${renderedId}`, textarea.value);
  const timer = pendingDraft?.timer ?? setTimeout(flushDraft, DRAFT_SAVE_DELAY_MS);
  pendingDraft = { conversation: getCurrentConversation(), text: textarea.value, timer };
}

async function flushDraft() {
  if (!pendingDraft) return;
  const { conversation, text, timer } = pendingDraft;
  pendingDraft = undefined;
  clearTimeout(timer);
  syncedDraft = text;
  if (!(await updateConversation(conversation, { draft: text }))) return;
  const { id } = conversation;
  if (tabStorage.get(`draft.${id}`) === text) tabStorage.set(`draft.${id}`, null);
  tabStorage.set(`draft-base.${id}`, tabStorage.get(`draft.${id}`) === null ? null : text);
}

/** Shows `text`, an edit of `base`, merged with `storedDraft`. */
function showDraft(base, text, storedDraft) {
  syncedDraft = storedDraft;
  textarea.value = mergeText(base, text, storedDraft);
  fitHeight();
  if (textarea.value !== storedDraft || tabStorage.get(`draft.${renderedId}`) !== null) scheduleDraftSave();
}

export function renderComposer() {
  const { id, draft } = getCurrentConversation();
  if (renderedId !== id) {
    flushDraft();
    renderedId = id;
    showDraft(tabStorage.get(`draft-base.${id}`) ?? "", tabStorage.get(`draft.${id}`) ?? draft, draft);
    flushDraft();
    textarea.disabled = false;
  } else if (draft !== syncedDraft && conversations.has(id)) {
    showDraft(syncedDraft, textarea.value, draft);
  }
  renderAttachments();
  const running = activeGenerations.has(renderedId);
  sendButton.setAttribute("aria-label", running ? "Stop" : "Send");
  sendButton.setAttribute("aria-disabled", !running && isComposerEmpty());
  sendButton.querySelector("use").setAttribute("href", running ? "#i-stop" : "#i-up");
}

function sendDraft() {
  const conversation = getCurrentConversation();
  const text = textarea.value;
  if (isComposerEmpty() || isAttaching()) return;
  if (activeGenerations.has(conversation.id)) {
    return announce("A response is still being generated. Press Escape to stop it.");
  }
  textarea.value = "";
  scheduleDraftSave();
  flushDraft();
  fitHeight();
  sendUserMessage(conversation, getLastMessage(conversation)?.id ?? null, text, getAttachedImages());
  if (getAttachedImages().length) updateConversation(conversation, { draft_images: [] });
  setAutoScroll(true);
}

textarea.addEventListener("input", () => {
  fitHeight();
  scheduleDraftSave();
  renderComposer();
});
textarea.addEventListener("blur", flushDraft);

textarea.addEventListener("keydown", (event) => {
  if (!isSendKey(event)) return;
  event.preventDefault();
  sendDraft();
});

getElement("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  // Act on the label that was pressed: the response may have ended since.
  if (sendButton.getAttribute("aria-label") === "Stop") stopGeneration(renderedId);
  else sendDraft();
});

addEventListener("keydown", (event) => {
  const handledElsewhere =
    event.defaultPrevented || isComposing(event) || document.querySelector("dialog[open], :popover-open");
  if (event.key === "Escape" && !handledElsewhere) stopGeneration(renderedId);
});

addEventListener("visibilitychange", flushDraft);

getElement("skip").addEventListener("click", () => textarea.focus());
