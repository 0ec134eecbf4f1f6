// The conversation list: search, rename, delete with undo, export and import.

import { focusComposer } from "./composer.js";
import { getCurrentConversation, listConversations, navigateTo, getTitle } from "./navigation.js";
import {
  createButton,
  getElement,
  h,
  createIconButton,
  isComposing,
  patchChildren,
  createNotice,
  onAction,
  formatPlural,
} from "./dom.js";
import { serializeExport, mergeConversation, readExport } from "./format.js";
import { activeGenerations } from "./generation.js";
import { mergeText } from "./merge.js";
import { stateChanged } from "./signals.js";
import { addConversations, conversations, deleteConversation, updateConversation } from "./store.js";

const PAGE_SIZE = 100;
const [sidebar, list, search] = ["sidebar", "conversations", "search"].map(getElement);
const undoStack = []; // newest last
let maxRows = PAGE_SIZE;
let renamingId;
let importResult; // {text, severity}

const listNonEmptyConversations = () =>
  listConversations().filter(
    (conversation) => conversation.messages.size || conversation.draft.trim() || conversation.draft_images?.length,
  );

/**
 * Returns {} if `pattern` matches the title or draft, {message, excerpt} if a message on any branch, otherwise null.
 */
function findMatch(conversation, pattern) {
  if (pattern.test(conversation.title) || pattern.test(conversation.draft)) return {};
  for (const message of conversation.messages.values()) {
    const offset = message.content.search(pattern);
    if (offset < 0) continue;
    const start = Math.max(offset - 12, 0);
    return { message, excerpt: (start > 0 ? "…" : "") + message.content.slice(start, offset + 80) };
  }
  return null;
}

function createRow({ conversation, match }) {
  const { id, draft } = conversation;
  const title = getTitle(conversation);
  if (id === renamingId) {
    return h("li", { "data-id": id }, h("input", { value: title, "aria-label": "Name", maxlength: 200 }));
  }
  const detail =
    match.excerpt ??
    (activeGenerations.has(id) ? "Generating…" : draft.trim() && id !== getCurrentConversation().id && "Draft");
  const link = {
    href: `#${id}`,
    "data-message": match.message?.id,
    "aria-current": id === getCurrentConversation().id && "page",
  };
  return h(
    "li",
    { "data-id": id },
    h("a", link, h("span", { dir: "auto" }, title), detail && h("small", {}, detail)),
    createIconButton("rename", "edit", `Rename ${title}`, { title: "Rename" }),
    createIconButton("delete", "delete", `Delete ${title}`, { title: "Delete" }),
  );
}

function renderList() {
  const query = search.value.trim();
  const pattern = new RegExp(query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "iu");
  const results = listNonEmptyConversations()
    .map((conversation) => ({ conversation, match: findMatch(conversation, pattern) }))
    .filter(({ match }) => match);
  patchChildren(list, [
    ...results.slice(0, maxRows).map(createRow),
    results.length > maxRows && h("li", {}, createButton("more", "Show more", { class: "quiet" })),
    !results.length && h("li", { class: "none" }, query ? "Nothing matches." : "No conversations yet."),
  ]);
}

export function renderSidebar() {
  if (!renamingId) renderList(); // rendering would discard the rename input
  const dismissButton = createIconButton("dismiss", "close", "Dismiss");
  const undoNotice =
    undoStack.length &&
    createNotice(`Deleted “${getTitle(undoStack.at(-1))}”`, [createButton("undo", "Undo"), dismissButton]);
  patchChildren(getElement("list-notice"), [
    importResult ? createNotice(importResult.text, [dismissButton], importResult.severity) : undoNotice,
  ]);
}

function openConversation(id) {
  navigateTo(id);
  sidebar.togglePopover(false);
  focusComposer();
}

function endRenaming(input, commit) {
  const id = renamingId;
  if (!id) return; // removing the input blurs it
  renamingId = undefined;
  if (commit && input.value.trim() && conversations.has(id)) {
    updateConversation(conversations.get(id), { title: input.value.trim() });
  }
  stateChanged.emit();
}

export function exportConversations() {
  const url = URL.createObjectURL(
    new Blob([serializeExport(listNonEmptyConversations())], { type: "application/json" }),
  );
  h("a", { href: url, download: `tokenweir-${new Date().toLocaleDateString("sv")}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

async function importFile(file) {
  try {
    const merged = new Map();
    for (const imported of await readExport(file)) {
      const result = mergeConversation(merged.get(imported.id) ?? conversations.get(imported.id), imported);
      merged.set(result.id, result);
    }
    const saved = await addConversations([...merged.values()]);
    importResult = {
      text: `${saved ? "Imported" : "Opened, but could not save,"} ${formatPlural(merged.size, "conversation")}.`,
    };
  } catch (error) {
    importResult = { text: `Nothing was imported. ${error.message}`, severity: "bad" };
  }
  renderSidebar();
}

const getRowConversation = (element) => conversations.get(element.closest("li").dataset.id);

onAction(sidebar, {
  rename(source) {
    renamingId = getRowConversation(source).id;
    renderList();
    list.querySelector("input").focus();
    list.querySelector("input").select();
  },
  delete(source) {
    const conversation = getRowConversation(source);
    undoStack.push(conversation);
    importResult = undefined;
    if (conversation === getCurrentConversation()) navigateTo();
    deleteConversation(conversation.id);
    renderSidebar();
    sidebar.querySelector("[data-action=undo]").focus();
  },
  undo() {
    const conversation = undoStack.pop();
    // Back may have created a new conversation with this id. Keep its text, but restore the deleted one's fields.
    const existing = conversations.get(conversation.id);
    const { id, messages } = mergeConversation(existing, conversation);
    const draft = mergeText("", existing?.draft ?? "", conversation.draft);
    addConversations([{ ...conversation, id, messages, draft }]);
    openConversation(conversation.id);
  },
  dismiss() {
    if (importResult) importResult = undefined;
    else undoStack.length = 0;
    renderSidebar();
    getElement("new").focus();
  },
  more() {
    maxRows += PAGE_SIZE;
    renderList();
  },
});

list.addEventListener("click", (event) => {
  const link = event.target.closest("a");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return; // these open a new tab or window
  event.preventDefault();
  const conversation = getRowConversation(link);
  if (link.dataset.message) updateConversation(conversation, { selected: link.dataset.message });
  openConversation(conversation.id);
});
list.addEventListener("keydown", (event) => {
  if (!renamingId || isComposing(event) || !["Enter", "Escape"].includes(event.key)) return;
  event.preventDefault();
  const id = renamingId;
  endRenaming(event.target, event.key === "Enter");
  renderList();
  list.querySelector(`[data-id="${id}"] [data-action=rename]`)?.focus();
});
list.addEventListener("focusout", ({ target }) => target.matches("input") && endRenaming(target, true));
search.addEventListener("input", renderList);
getElement("new").addEventListener("click", () => openConversation());
getElement("export").addEventListener("click", exportConversations);
getElement("import").addEventListener("click", () => getElement("import-file").click());
getElement("import-file").addEventListener("change", async ({ target }) => {
  if (target.files.length) await importFile(target.files[0]);
  target.value = ""; // so that the same file can be chosen again
});
