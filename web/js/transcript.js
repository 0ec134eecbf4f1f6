// Renders the selected branch of the current conversation and handles its buttons.

import { focusComposer } from "./composer.js";
import { getCurrentConversation } from "./navigation.js";
import { announce, getElement, copyToClipboard, isComposing, isSendKey, onAction, setText } from "./dom.js";
import { tabStorage } from "./web-storage.js";
import { createMessageView } from "./message.js";
import { isContextFull, describeIncompleteResponse, formatProgress, createRecoveryNotice } from "./response-status.js";
import { sendUserMessage, regenerateResponse, continueResponse, activeGenerations } from "./generation.js";
import { countMessagesToDrop } from "./request.js";
import { setAutoScroll, preserveScrollPosition } from "./scroll.js";
import { server } from "./server.js";
import { stateChanged, streamUpdated } from "./signals.js";
import { remoteUpdateTimes, updateConversation } from "./store.js";
import { getDroppedCount, getLastMessage, getSelectedBranch } from "./tree.js";

const MIN_RENDER_INTERVAL_MS = 60;
const RENDER_BACKOFF_FACTOR = 10; // delay per ms of render time, which leaves the CPU to the model
const MAX_RENDER_INTERVAL_MS = 1000;
const REMOTE_UPDATE_TIMEOUT_MS = 3000; // without an update for this long, another tab's generation counts as ended

const list = getElement("messages");
const views = [];
let renderedId;
let activeStream; // {generation, view, state} while a response streams into the selected branch
let truncation = {}; // {key, count}: cached number of messages to drop for the last response to fit
let remoteUpdateTimer;

/** Returns the cached result of `countMessagesToDrop`. On a cache miss, returns undefined and renders again later. */
function getDropCount({ settings }, path) {
  const response = path.at(-1);
  if (!response || !isContextFull(response) || server.state !== "ok") return undefined;
  const key = JSON.stringify([response.id, settings.system]);
  if (truncation.key !== key) {
    const pendingTruncation = (truncation = { key });
    countMessagesToDrop(settings, path, response.dropped ?? 0, server.info.limits.context_length).then((count) => {
      pendingTruncation.count = count;
      stateChanged.emit();
    }, console.warn);
  }
  return truncation.count;
}

function getProgress(message, generation) {
  if (generation?.response.id === message.id) return generation.progress;
  const recentlyUpdated = Date.now() - remoteUpdateTimes.get(message.id) < REMOTE_UPDATE_TIMEOUT_MS;
  if (message.role === "user" || message.finish || !recentlyUpdated) return null;
  clearTimeout(remoteUpdateTimer);
  remoteUpdateTimer = setTimeout(stateChanged.emit, REMOTE_UPDATE_TIMEOUT_MS);
  return { stage: "other-tab" };
}

function getOrCreateView(i, role) {
  if (views[i]?.role !== role) {
    const view = createMessageView(role);
    if (views[i]) views[i].element.replaceWith(view.element);
    else list.append(view.element);
    views[i] = view;
  }
  return views[i];
}

function renderBranch(conversation) {
  const branch = getSelectedBranch(conversation);
  const path = branch.map(({ message }) => message);
  const generation = activeGenerations.get(conversation.id);
  const [dropped, dropCount] = [getDroppedCount(path), getDropCount(conversation, path)];
  const system = conversation.settings.system?.trim();
  getElement("welcome").hidden = path.length > 0;
  getElement("system").hidden = !system;
  setText(getElement("system"), `System prompt: ${system}`);
  for (const view of views.splice(branch.length)) view.element.remove();
  activeStream = undefined;
  branch.forEach(({ message, siblings }, i) => {
    const progress = getProgress(message, generation);
    const isLastResponse = i === branch.length - 1 && message.role === "assistant";
    const state = {
      message,
      siblings,
      progress,
      busy: Boolean(generation),
      editText: tabStorage.get(`edit.${message.id}`),
      recoveryNotice: isLastResponse && !progress && !generation && createRecoveryNotice(message, dropCount),
      contextLabel: i < dropped ? "Left out of the context" : i < dropCount && "Would be left out",
    };
    const view = getOrCreateView(i, message.role);
    view.render(state);
    if (generation?.response.id === message.id) activeStream = { generation, view, state };
  });
}

export function renderTranscript() {
  const conversation = getCurrentConversation();
  const previousStream = activeStream;
  const conversationChanged = renderedId !== conversation.id;
  renderedId = conversation.id;
  if (conversationChanged) for (const view of views.splice(0)) view.element.remove();
  preserveScrollPosition(() => renderBranch(conversation));
  if (conversationChanged) setAutoScroll(true);
  if (previousStream?.generation.response.finish) {
    const text = previousStream.view.element.querySelector(".body").innerText;
    announce(`${text} ${describeIncompleteResponse(previousStream.generation.response) ?? ""}`);
  }
}

let renderScheduled = false;
let nextRenderTime = 0;
let announcedStage;

function renderStreamUpdate() {
  renderScheduled = false;
  if (!activeStream) return;
  const startTime = performance.now();
  const { progress } = activeStream.generation;
  preserveScrollPosition(() => activeStream.view.render({ ...activeStream.state, progress }));
  if (progress.stage !== announcedStage) announce(formatProgress(progress));
  announcedStage = progress.stage;
  const backoffMs = Math.min((performance.now() - startTime) * RENDER_BACKOFF_FACTOR, MAX_RENDER_INTERVAL_MS);
  nextRenderTime = performance.now() + Math.max(backoffMs, MIN_RENDER_INTERVAL_MS);
}

streamUpdated.subscribe(() => {
  if (renderScheduled) return;
  renderScheduled = true;
  setTimeout(() => requestAnimationFrame(renderStreamUpdate), nextRenderTime - performance.now());
});

const getMessageForElement = (element) => getCurrentConversation().messages.get(element.closest("article").dataset.id);

/** Opens the editor with `text`, or closes it for null. The text survives a reload. */
function setEditing(article, text) {
  tabStorage.set(`edit.${article.dataset.id}`, text);
  renderTranscript();
  const target = article.querySelector(text === null ? "[data-action=edit]" : "textarea");
  target.focus();
  target.setSelectionRange?.(target.value.length, target.value.length);
}

const startEditing = (article) =>
  setEditing(article, tabStorage.get(`edit.${article.dataset.id}`) ?? getMessageForElement(article).content);

function sendEdit(source) {
  const { id, parent } = getMessageForElement(source);
  const images = source.matches("button[value=bare]") ? [] : getMessageForElement(source).images;
  const text = tabStorage.get(`edit.${id}`);
  if (!(text.trim() || images?.length) || activeGenerations.has(getCurrentConversation().id)) return;
  tabStorage.set(`edit.${id}`, null);
  startGeneration(() => sendUserMessage(getCurrentConversation(), parent, text, images));
}

function startGeneration(start) {
  start();
  setAutoScroll(true);
  focusComposer();
}

onAction(list, {
  copy: (source) => copyToClipboard(getMessageForElement(source).content, source),
  "copy-code": (source) => copyToClipboard(source.closest(".code").querySelector("code").textContent, source),
  select(source) {
    setAutoScroll(false);
    updateConversation(getCurrentConversation(), { selected: source.dataset.to });
  },
  edit: (source) => startEditing(source.closest("article")),
  "edit-user-message": (source) => startEditing(source.closest("article").previousElementSibling),
  "cancel-edit": (source) => setEditing(source.closest("article"), null),
  "send-edit": sendEdit,
  regenerate: (source) =>
    startGeneration(() => regenerateResponse(getCurrentConversation(), getMessageForElement(source))),
  resume: () =>
    startGeneration(() => continueResponse(getCurrentConversation(), getLastMessage(getCurrentConversation()))),
  drop: () =>
    startGeneration(() =>
      continueResponse(getCurrentConversation(), getLastMessage(getCurrentConversation()), truncation.count),
    ),
  "show-dropped"() {
    views[truncation.count - 1].element.scrollIntoView({ block: "center" });
    const { message } = getSelectedBranch(getCurrentConversation())[truncation.count - 1];
    announce(`The last to be left out is: ${message.content}`);
  },
});

list.addEventListener("input", ({ target }) => tabStorage.set(`edit.${getMessageForElement(target).id}`, target.value));
list.addEventListener("keydown", (event) => {
  if (!event.target.matches("textarea")) return;
  if (isSendKey(event)) sendEdit(event.target);
  else if (event.key === "Escape" && !isComposing(event)) setEditing(event.target.closest("article"), null);
  else return;
  event.preventDefault();
});
// Disable auto-scroll when the reasoning is expanded, so that its start stays visible.
list.addEventListener("click", ({ target }) => {
  if (target.matches("details:not([open]) > summary") && !activeStream) setAutoScroll(false);
});
