// DOM construction and patching. Strings always become text nodes, never markup.

export const getElement = (id) => document.getElementById(id);

/** Creates an element, hyperscript style. Attributes and children that are false, null or undefined are omitted. */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false && value != null) element.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}

function createIcon(name) {
  const [svg, use] = ["svg", "use"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  use.setAttribute("href", `#i-${name}`);
  svg.append(use);
  return svg;
}

export const createButton = (action, label, attributes) =>
  h("button", { type: "button", "data-action": action, ...attributes }, label);

export const createIconButton = (action, name, label, attributes) =>
  createButton(action, createIcon(name), { class: "icon", "aria-label": label, title: label, ...attributes });

export const createNotice = (text, buttons = [], severity = "") =>
  h("div", { class: `notice ${severity}` }, h("p", {}, text), buttons.length && h("div", { class: "row" }, buttons));

/**
 * Delegates clicks to `handlers[data-action]`. Buttons have no listeners of their own, so `patchChildren` can reuse
 * them.
 */
export function onAction(container, handlers) {
  container.addEventListener("click", (event) => {
    const target = event.target.closest("[data-action]");
    if (target && target.getAttribute("aria-disabled") !== "true") handlers[target.dataset.action]?.(target);
  });
}

/**
 * Patches the children of `parent` from index `start` to equal `nodes`, in place, which preserves focus and
 * selection.
 */
export function patchChildren(parent, nodes, start = 0) {
  const existing = [...parent.childNodes].slice(start);
  const newNodes = nodes.filter(Boolean);
  newNodes.forEach((node, i) => {
    if (!existing[i]) parent.append(node);
    else if (existing[i].nodeName !== node.nodeName) existing[i].replaceWith(node);
    else if (!existing[i].isEqualNode(node)) patchNode(existing[i], node);
  });
  for (const extra of existing.slice(newNodes.length)) extra.remove();
}

function patchNode(existing, node) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data.startsWith(existing.data)) existing.appendData(node.data.slice(existing.length));
    else existing.data = node.data;
    return;
  }
  for (const name of existing.getAttributeNames()) if (!node.hasAttribute(name)) existing.removeAttribute(name);
  for (const { name, value } of node.attributes) {
    if (existing.getAttribute(name) !== value) existing.setAttribute(name, value);
  }
  patchChildren(existing, [...node.childNodes]);
}

export const setText = (element, text) => patchChildren(element, [new Text(text)]);

/** Announces `text` to screen readers through the live region. */
export const announce = (text) => getElement("announcer").replaceChildren(h("p", {}, text));

export const formatCount = (number) => Math.round(number).toLocaleString("en");

export const formatPlural = (number, noun) => `${formatCount(number)} ${noun}${number === 1 ? "" : "s"}`;

/**
 * Whether `event` belongs to an IME composition. Safari ends the composition before keydown, but reports keyCode 229.
 */
export const isComposing = (event) => event.isComposing || event.keyCode === 229;

export const isSendKey = (event) => event.key === "Enter" && !event.shiftKey && !isComposing(event);

export async function copyToClipboard(text, sourceButton) {
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(text);
  } else {
    // navigator.clipboard is undefined outside a secure context, such as plain HTTP to another host.
    const setClipboardData = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", setClipboardData, { once: true });
    document.execCommand("copy");
  }
  const iconReference = sourceButton.querySelector("use");
  iconReference.setAttribute("href", "#i-check");
  setTimeout(
    () => iconReference.getAttribute("href") === "#i-check" && iconReference.setAttribute("href", "#i-copy"),
    1500,
  );
  announce("Copied");
}
