// A conversation's messages form a tree: an edited or regenerated message is a sibling of the original.

/** Whether the content and reasoning of `earlier` are prefixes of those of `later`. */
export const extendsText = (later, earlier) =>
  later.content.startsWith(earlier.content) && (later.reasoning ?? "").startsWith(earlier.reasoning ?? "");

/** Returns parent id -> children, oldest first. Omits a childless response whose continuation contains all its text. */
function groupByParent(messages) {
  const sorted = [...messages.values()].sort((a, b) => a.created - b.created);
  const parentIds = new Set(sorted.map((message) => message.parent));
  const hidden = new Set();
  for (const message of sorted) {
    const earlier = messages.get(message.continues);
    if (earlier && !parentIds.has(earlier.id) && extendsText(message, earlier)) hidden.add(earlier);
  }
  const visible = sorted.filter((message) => !hidden.has(message));
  return Map.groupBy(visible, (message) => message.parent);
}

/** Returns the messages from the root to `id`. */
export function getPathTo(messages, id) {
  const path = [];
  for (let message = messages.get(id); message; message = messages.get(message.parent)) path.push(message);
  return path.reverse();
}

/**
 * Returns the displayed branch as [{message, siblings}]: the path to `selected`, then the newest child at each level.
 */
export function getSelectedBranch({ messages, selected }) {
  const children = groupByParent(messages);
  const selectedPath = new Set(getPathTo(messages, selected));
  const branch = [];
  for (let siblings = children.get(null); siblings; siblings = children.get(branch.at(-1).message.id)) {
    branch.push({ message: siblings.find((message) => selectedPath.has(message)) ?? siblings.at(-1), siblings });
  }
  return branch;
}

export const getLastMessage = (conversation) => getSelectedBranch(conversation).at(-1)?.message;

/** Returns how many leading messages the last response on `path` dropped. Later responses drop the same ones. */
export const getDroppedCount = (path) => path.findLast((message) => message.role === "assistant")?.dropped ?? 0;
