// The storage and export format, specified in docs/page.md. Unknown fields are preserved.

import { extendsText } from "./tree.js";

export const VERSION = 1;
const FORMAT = "tokenweir.conversations";
const MAX_MEGABYTES = 200;

export const generateId = () =>
  Array.from(crypto.getRandomValues(new Uint8Array(8)), (byte) => byte.toString(16).padStart(2, "0")).join("");

export function createConversation(id, settings = {}) {
  const now = Date.now();
  return { id, title: "", created: now, updated: now, draft: "", selected: null, settings, messages: new Map() };
}

export function serializeExport(conversations) {
  const records = conversations.map((conversation) => ({
    ...conversation,
    messages: [...conversation.messages.values()],
  }));
  return JSON.stringify({ format: FORMAT, version: VERSION, conversations: records }, null, 2);
}

const isObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value);
const VALIDATORS = {
  text: (value) => typeof value === "string",
  "a number": Number.isFinite,
  "a count": (value) => Number.isInteger(value) && value >= 0,
  "true or false": (value) => typeof value === "boolean",
  "an id": (value) => typeof value === "string" && /^[\w-]{1,64}$/.test(value),
  "a list": Array.isArray,
  "a list of PNG or JPEG data URLs": (value) =>
    Array.isArray(value) &&
    value.every((url) => typeof url === "string" && /^data:image\/(png|jpeg);base64,/.test(url)),
  "user or assistant": (value) => value === "user" || value === "assistant",
};

// In the schemas, a field whose name ends in ? may be null or absent.
const IMAGE_URLS = "a list of PNG or JPEG data URLs";
const SETTINGS_SCHEMA = {
  "system?": "text",
  "temperature?": "a number",
  "top_k?": "a number",
  "top_p?": "a number",
  "min_p?": "a number",
  "repeat_penalty?": "a number",
  "max_tokens?": "a number",
  "seed?": "a number",
  "enable_thinking?": "true or false",
  "max_denoising_steps?": "a number",
};
const STATS_SCHEMA = {
  "prompt_tokens?": "a count",
  "completion_tokens?": "a count",
  "cached_tokens?": "a count",
  "context_length?": "a count",
  "first_token_ms?": "a number",
  "tokens_per_second?": "a number",
};
const CONVERSATION_SCHEMA = {
  id: "an id",
  title: "text",
  created: "a number",
  updated: "a number",
  draft: "text",
  "selected?": "an id",
  settings: SETTINGS_SCHEMA,
  messages: "a list",
  "draft_images?": IMAGE_URLS,
};
const MESSAGE_SCHEMA = {
  id: "an id",
  "parent?": "an id",
  role: "user or assistant",
  content: "text",
  created: "a number",
  "reasoning?": "text",
  "model?": "text",
  "finish?": "text",
  "continues?": "an id",
  "dropped?": "a count",
  "error?": { "code?": "text", message: "text" },
  "stats?": STATS_SCHEMA,
  "images?": IMAGE_URLS,
};

function validateValue(value, schema, path) {
  if (typeof schema === "string") {
    if (!VALIDATORS[schema](value)) throw new Error(`${path} must be ${schema}.`);
    return;
  }
  if (!isObject(value)) throw new Error(`${path} must be an object.`);
  for (const [field, fieldSchema] of Object.entries(schema)) {
    const name = field.replace("?", "");
    if (name === field || value[name] != null) validateValue(value[name], fieldSchema, `${path}.${name}`);
  }
}

/** Throws if following `linkField` leads to a cycle or a missing id, either of which would hide messages. */
function validateLinks(messages, linkField, path) {
  const validIds = new Set([null, undefined]);
  for (const startId of messages.keys()) {
    const visitedIds = new Set();
    for (let id = startId; !validIds.has(id); id = messages.get(id)[linkField]) {
      if (!messages.has(id)) throw new Error(`${path} has no message "${id}", which another gives as "${linkField}".`);
      if (visitedIds.has(id)) throw new Error(`${path} has a loop of "${linkField}" at message "${id}".`);
      visitedIds.add(id);
    }
    for (const id of visitedIds) validIds.add(id);
  }
}

function readConversation(record, path) {
  validateValue(record, CONVERSATION_SCHEMA, path);
  const messages = new Map();
  record.messages.forEach((message, i) => {
    validateValue(message, MESSAGE_SCHEMA, `${path}.messages[${i}]`);
    if (messages.has(message.id)) throw new Error(`${path} has two messages with the id "${message.id}".`);
    messages.set(message.id, { ...message, parent: message.parent ?? null });
  });
  validateLinks(messages, "parent", path);
  validateLinks(messages, "continues", path);
  return { ...record, messages };
}

/** Parses and validates an export. If any conversation is invalid, throws an error whose message is for the user. */
export async function readExport(file) {
  if (file.size > MAX_MEGABYTES * 1e6) throw new Error(`The file is larger than ${MAX_MEGABYTES} MB.`);
  let data;
  try {
    data = JSON.parse(new TextDecoder("utf-8", { fatal: true }).decode(await file.arrayBuffer()));
  } catch (error) {
    throw new Error(`The file is not JSON in UTF-8 (${error.message}).`);
  }
  if (data?.format !== FORMAT) throw new Error(`The file is not an export of this page: "format" must be "${FORMAT}".`);
  validateValue(data.version, "a count", "version");
  if (data.version > VERSION) throw new Error(`The file has version ${data.version}, which needs a newer tokenweir.`);
  validateValue(data.conversations, "a list", "conversations");
  return data.conversations.map((record, i) => readConversation(record, `conversations[${i}]`));
}

/** Merges the messages of `imported` into `existing`. On a conflict, returns `imported` under a new id. */
export function mergeConversation(existing, imported) {
  if (!existing) return imported;
  const messages = new Map(existing.messages);
  for (const [id, importedMessage] of imported.messages) {
    const existingMessage = messages.get(id);
    const sameParentAndImages =
      existingMessage?.parent === importedMessage.parent &&
      `${existingMessage.images ?? ""}` === `${importedMessage.images ?? ""}`;
    if (sameParentAndImages && extendsText(existingMessage, importedMessage)) continue;
    if (existingMessage && !(sameParentAndImages && extendsText(importedMessage, existingMessage))) {
      return { ...imported, id: generateId() };
    }
    messages.set(id, importedMessage);
  }
  return { ...imported, ...existing, draft: existing.draft || imported.draft, messages };
}
