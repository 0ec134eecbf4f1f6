// The conversation store: an in-memory cache, written through to IndexedDB and broadcast to other tabs.
//
// Tabs cannot overwrite each other: each message is a record that only the tab that created it writes,
// and a conversation's record is changed field by field inside one transaction.

import { VERSION, createConversation } from "./format.js";
import { resolveConflicts } from "./merge.js";
import { stateChanged } from "./signals.js";
import { extendsText } from "./tree.js";

export const conversations = new Map();

/** The last storage error, and the ids of the conversations whose stored copy is stale. */
export const storageFailure = { error: null, unsavedIds: new Set() };

/** Message id -> time of the last update that another tab broadcast for it. */
export const remoteUpdateTimes = new Map();

const STORE_NAMES = ["conversations", "messages"];
const tabChannel = new BroadcastChannel("tokenweir");
let database;

/** Converts an IDBRequest or IDBTransaction to a promise. */
const waitForResult = (operation) =>
  new Promise((resolve, reject) => {
    operation.onsuccess = operation.oncomplete = () => resolve(operation.result);
    operation.onerror = operation.onabort = ({ target }) => reject(target.error ?? new Error("the write was aborted"));
  });

async function openDatabase() {
  if (database) return database;
  const openRequest = indexedDB.open("tokenweir", VERSION);
  openRequest.onupgradeneeded = () => STORE_NAMES.forEach((name) => openRequest.result.createObjectStore(name));
  const connection = await waitForResult(openRequest);
  // A newer tab may be waiting to upgrade.
  connection.onversionchange = connection.onclose = () => closeDatabase(connection);
  return (database = connection);
}

function closeDatabase(connection) {
  connection.close();
  database = undefined;
}

function recordFailure(error, ids) {
  storageFailure.error = error;
  for (const id of ids) storageFailure.unsavedIds.add(id);
  stateChanged.emit();
}

export async function loadConversations() {
  try {
    const transaction = (await openDatabase()).transaction(STORE_NAMES);
    const [records, keys, messages] = await Promise.all(
      [
        transaction.objectStore("conversations").getAll(),
        transaction.objectStore("messages").getAllKeys(),
        transaction.objectStore("messages").getAll(),
      ].map(waitForResult),
    );
    records.forEach(cacheConversation);
    keys.forEach(([id, messageId], i) => {
      if (!getOrCreateConversation(id).messages.has(messageId)) {
        getOrCreateConversation(id).messages.set(messageId, messages[i]);
      }
    });
  } catch (error) {
    recordFailure(error, []);
  }
}

function getOrCreateConversation(id) {
  if (!conversations.has(id)) conversations.set(id, createConversation(id));
  return conversations.get(id);
}

/**
 * Resolves to whether the write succeeded. Calls `operation` synchronously if connected, so it also works during
 * unload.
 */
async function runWriteTransaction(ids, operation) {
  try {
    const transaction = (database ?? (await openDatabase())).transaction(STORE_NAMES, "readwrite");
    const [records, messages] = STORE_NAMES.map((name) => transaction.objectStore(name));
    await Promise.all([waitForResult(transaction), (async () => operation(records, messages))()]);
    return true;
  } catch (error) {
    recordFailure(error, ids);
    return false;
  }
}

const toRecord = ({ messages, ...record }) => record;

/** Writes or deletes the conversations `ids` in one transaction, so that IndexedDB matches the cache. */
const writeConversations = (ids) =>
  runWriteTransaction(ids, (records, messages) => {
    for (const id of ids) {
      const conversation = conversations.get(id);
      if (conversation) {
        records.put(toRecord(conversation), id);
        for (const message of conversation.messages.values()) messages.put(message, [id, message.id]);
      } else {
        records.delete(id);
        messages.delete(IDBKeyRange.bound([id], [id, []]));
      }
    }
  });

function publishChanges(conversation, changes) {
  const { id } = conversation;
  conversations.set(id, Object.assign(conversation, changes));
  tabChannel.postMessage({ id, record: toRecord(conversation), changes });
  stateChanged.emit();
}

/** Resolves to whether `changes` were stored. Merges a draft or settings that another tab stored in the meantime. */
export function updateConversation(conversation, changes) {
  const { id } = conversation;
  const base = toRecord(conversation);
  const saved = runWriteTransaction([id], (records) => {
    records.get(id).onsuccess = ({ target: { result: stored } }) => {
      const isCurrent = stored && !storageFailure.unsavedIds.has(id);
      const resolved = isCurrent ? resolveConflicts(base, changes, stored) : {};
      records.put({ ...(stored ?? base), ...changes, ...resolved }, id);
      if (Object.keys(resolved).length && conversations.has(id)) publishChanges(conversations.get(id), resolved);
    };
  });
  publishChanges(conversation, changes);
  return saved;
}

export function saveMessage(id, message) {
  if (!conversations.has(id)) return; // deleted during generation
  conversations.get(id).messages.set(message.id, message);
  runWriteTransaction([id], (_, messages) => {
    messages.put(message, [id, message.id]);
    messages.transaction.commit();
  });
  tabChannel.postMessage({ id, message });
}

export function addConversations(added) {
  for (const conversation of added) cacheConversation(conversation);
  tabChannel.postMessage({ added });
  stateChanged.emit();
  return writeConversations(added.map(({ id }) => id));
}

/** Merges a conversation into the cache in place, since views and active generations reference its objects. */
function cacheConversation({ messages = [], ...record }) {
  const cachedMessages = Object.assign(getOrCreateConversation(record.id), record).messages;
  for (const [id, message] of messages) {
    if (!cachedMessages.has(id) || !extendsText(cachedMessages.get(id), message)) cachedMessages.set(id, message);
  }
}

export function deleteConversation(id) {
  conversations.delete(id);
  writeConversations([id]);
  tabChannel.postMessage({ id, removed: true });
  stateChanged.emit();
}

export async function retryFailedWrites() {
  if (!(await writeConversations([...storageFailure.unsavedIds]))) return;
  storageFailure.error = null;
  storageFailure.unsavedIds.clear();
  await loadConversations();
  stateChanged.emit();
}

tabChannel.onmessage = ({ data: { id, record, changes, message, added, removed } }) => {
  if (added) added.forEach(cacheConversation);
  else if (removed) conversations.delete(id);
  else if (message) {
    conversations.get(id)?.messages.set(message.id, message);
    remoteUpdateTimes.set(message.id, Date.now());
  } else if (conversations.has(id)) {
    const { selected, ...sharedChanges } = changes; // each tab stays on its own branch
    Object.assign(conversations.get(id), sharedChanges);
  } else cacheConversation(record);
  stateChanged.emit();
};

addEventListener("beforeunload", (event) => storageFailure.unsavedIds.size && event.preventDefault());
