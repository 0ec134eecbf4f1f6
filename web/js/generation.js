// Requests a response and updates it from the event stream. A conversation has at most one active generation.

import { countTokens, streamGeneration } from "./api.js";
import { truncateTitle } from "./navigation.js";
import { generateId } from "./format.js";
import { tabStorage } from "./web-storage.js";
import { buildRequestBody } from "./request.js";
import { isDiffusion, refreshServerInfo, server } from "./server.js";
import { stateChanged, streamUpdated } from "./signals.js";
import { conversations, saveMessage, updateConversation } from "./store.js";
import { getDroppedCount, extendsText, getPathTo } from "./tree.js";

const SAVE_INTERVAL_MS = 1000;
const STAGE_BY_RETRYABLE_CODE = new Map([
  ["model_loading", "loading"],
  ["server_busy", "busy"],
  ["client_queue_full", "busy"],
]);

/** Conversation id -> {response, progress, controller}, plus the text and timestamps for `computeStoppedStats`. */
export const activeGenerations = new Map();

export const stopGeneration = (id) => activeGenerations.get(id)?.controller.abort();

const createMessage = (fields) => ({ id: generateId(), created: Date.now(), ...fields });

export function sendUserMessage(conversation, parent, content, images) {
  const userMessage = createMessage({ parent, role: "user", content, ...(images?.length && { images }) });
  if (!conversation.title) updateConversation(conversation, { title: truncateTitle(content) || "Image" });
  saveMessage(conversation.id, userMessage);
  runGeneration(conversation, {
    parent: userMessage.id,
    dropped: getDroppedCount(getPathTo(conversation.messages, parent)),
  });
}

export const regenerateResponse = (conversation, { parent, dropped }) =>
  runGeneration(conversation, { parent, dropped });

/** Continues a response, or retries it if it is empty. Creates a new message, as another tab may own the original. */
export function continueResponse(conversation, { id, parent, content, reasoning, dropped }, dropCount = dropped) {
  runGeneration(conversation, { parent, continues: id, dropped: dropCount, ...(content && { content, reasoning }) });
}

async function runGeneration(conversation, fields) {
  if (activeGenerations.has(conversation.id)) return;
  const response = createMessage({ role: "assistant", content: "", finish: null, ...fields });
  const generation = {
    response,
    progress: { stage: "sending" },
    controller: new AbortController(),
    generatedText: "",
    before: response.content,
  };
  activeGenerations.set(conversation.id, generation);
  const saveResponse = () => saveMessage(conversation.id, response);
  saveResponse();
  updateConversation(conversation, { updated: response.created, selected: response.id });
  const saveTimer = setInterval(saveResponse, SAVE_INTERVAL_MS);
  const path = getPathTo(conversation.messages, response.id).slice(response.dropped ?? 0);
  try {
    await generateWithRetry(conversation.settings, path, generation);
  } catch (error) {
    if (generation.controller.signal.aborted) response.finish ??= "stopped";
    else if (!generation.unloading) {
      const code = error.status === 413 ? "context_length_exceeded" : error.code; // same recovery
      Object.assign(response, { finish: "error", error: { code, message: error.message } });
      refreshServerInfo();
    }
  }
  clearInterval(saveTimer);
  activeGenerations.delete(conversation.id);
  saveResponse();
  stateChanged.emit();
  if (response.finish === "stopped" && generation.firstTokenTime) {
    computeStoppedStats(generation).then(saveResponse).then(stateChanged.emit, console.warn);
  }
}

async function generateWithRetry(settings, path, generation) {
  const { signal } = generation.controller;
  const buildBody = () => ({ ...buildRequestBody(settings, path), ...(isDiffusion() && { diffusion_visual: true }) });
  for (;;) {
    const body = buildBody();
    try {
      generation.requestTime = performance.now();
      return await streamGeneration(body, signal, (event) => applyEvent(event, generation));
    } catch (error) {
      if (error.status === 400) {
        await refreshServerInfo(); // the server may have loaded a different model since `body` was built
        if (JSON.stringify(buildBody()) !== JSON.stringify(body)) continue;
      }
      if (!STAGE_BY_RETRYABLE_CODE.has(error.code) || !error.status) throw error;
      generation.progress = {
        stage: STAGE_BY_RETRYABLE_CODE.get(error.code),
        seconds: Math.min(error.retryAfter || 1, 30),
      };
      streamUpdated.emit();
      await new Promise((resolve) => {
        setTimeout(resolve, generation.progress.seconds * 1000);
        signal.onabort = resolve;
      });
      if (server.state !== "ok") await refreshServerInfo(); // the request body depends on the model
    }
  }
}

function applyEvent(event, generation) {
  const { response } = generation;
  if (event.progress) generation.progress = generation.prefillProgress = event.progress;
  if (event.canvas) generation.progress = { stage: "canvas", before: generation.before, ...event.canvas };
  if (event.text || event.reasoning_content) {
    if (!generation.firstTokenTime) {
      generation.firstTokenTime = performance.now();
      const { total, cached } = generation.prefillProgress ?? {};
      response.model = server.info?.model?.name;
      response.stats = {
        prompt_tokens: total,
        cached_tokens: cached,
        first_token_ms: generation.firstTokenTime - generation.requestTime,
      };
    }
    generation.generatedText += (event.reasoning_content ?? "") + (event.text ?? "");
    generation.lastTokenTime = performance.now();
    if (!generation.progress.pieces) generation.progress = { stage: event.text ? "generating" : "thinking" };
    response.content += event.text ?? "";
    if (event.reasoning_content) response.reasoning = (response.reasoning ?? "") + event.reasoning_content;
  }
  if (event.finish_reason) {
    response.finish = event.finish_reason;
    response.stats = { ...event.usage, ...event.timings, context_length: server.info?.limits.context_length };
  }
  streamUpdated.emit();
}

/** Computes the statistics of a stopped response on the client, since an aborted stream has no final event. */
async function computeStoppedStats({ response, generatedText, firstTokenTime, lastTokenTime }) {
  const tokenCount = await countTokens({ text: generatedText, add_special_tokens: false });
  Object.assign(response.stats, { completion_tokens: tokenCount, context_length: server.info?.limits.context_length });
  if (lastTokenTime > firstTokenTime) {
    response.stats.tokens_per_second = ((tokenCount - 1) * 1000) / (lastTokenTime - firstTokenTime);
  }
}

stateChanged.subscribe(() => {
  for (const id of activeGenerations.keys()) if (!conversations.has(id)) stopGeneration(id);
});
// A reload aborts the stream before the page unloads, which must not be recorded as a server error.
addEventListener("beforeunload", () => activeGenerations.forEach((generation) => (generation.unloading = true)));
addEventListener("pagehide", () => {
  const unfinished = [...activeGenerations].map(([id, { response }]) => [id, response]);
  for (const [id, response] of unfinished) saveMessage(id, response);
  tabStorage.set("unfinished", JSON.stringify(unfinished)); // the IndexedDB writes may be lost or late
});

/** Saves the partial responses that this tab left in sessionStorage on unload, if IndexedDB has less of their text. */
export function recoverResponses() {
  for (const [id, response] of JSON.parse(tabStorage.get("unfinished") ?? "[]")) {
    const stored = conversations.get(id)?.messages.get(response.id);
    if (stored && !extendsText(stored, response)) saveMessage(id, response);
  }
  tabStorage.set("unfinished", null);
}
