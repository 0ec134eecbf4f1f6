// The view of one user or assistant message.

import { createButton, h, createIconButton, patchChildren } from "./dom.js";
import { createMarkdownRenderer } from "./markdown.js";
import { describeIncompleteResponse, createProgressLine, createStatsLine } from "./response-status.js";
import { createThumbnails } from "./images.js";
import { supportsVision, server } from "./server.js";
import { stateChanged } from "./signals.js";

function createVersionSwitcher(message, siblings) {
  if (siblings.length < 2) return null;
  const index = siblings.indexOf(message);
  const createArrow = (sibling, iconName, label) =>
    createIconButton("select", iconName, label, { "data-to": sibling?.id, "aria-disabled": String(!sibling) });
  return h(
    "div",
    { class: "versions", role: "group", "aria-label": `Version ${index + 1} of ${siblings.length}` },
    createArrow(siblings[index - 1], "left", "Previous version"),
    `${index + 1} / ${siblings.length}`,
    createArrow(siblings[index + 1], "right", "Next version"),
  );
}

function createActionBar({ message, siblings, busy, progress, recoveryNotice }) {
  const disabledIfBusy = { "aria-disabled": String(busy) };
  if (recoveryNotice && !message.content && siblings.length < 2) return null; // the notice has the retry button
  if (progress) {
    return h("div", { class: "actions" }, createVersionSwitcher(message, siblings), createProgressLine(progress));
  }
  return h(
    "div",
    { class: "actions" },
    createVersionSwitcher(message, siblings),
    message.content && createIconButton("copy", "copy", "Copy message"),
    message.role === "user"
      ? createIconButton("edit", "edit", "Edit", disabledIfBusy)
      : createIconButton("regenerate", "again", "Regenerate", disabledIfBusy),
    message.role === "assistant" && !message.content && !recoveryNotice
      ? h("p", { class: "stats" }, describeIncompleteResponse(message))
      : createStatsLine(message),
  );
}

const createEditor = (text, busy, images) =>
  h(
    "div",
    { class: "editor" },
    h("textarea", { "aria-label": "Edit your message", dir: "auto" }, text),
    h(
      "div",
      { class: "row" },
      createButton("cancel-edit", "Cancel", { class: "quiet" }),
      images?.length &&
        createButton("send-edit", "Send without images", { value: "bare", "aria-disabled": String(busy) }),
      createButton("send-edit", "Send", { class: "primary", "aria-disabled": String(busy) }),
    ),
  );

function createUserView() {
  const element = h("article", { class: "user", "aria-label": "You" });
  const imageList = element.appendChild(h("div", { class: "images" }));
  function render(state) {
    const { message, editText, busy } = state;
    const imagesUnsupported = message.images?.length && server.state === "ok" && !supportsVision();
    const createBubble = () => [
      imagesUnsupported &&
        h("p", { class: "actions" }, "This model does not support images, and is sent only the text."),
      message.content && h("p", { class: "body plain", dir: "auto" }, message.content),
      h("footer", {}, createActionBar(state)),
    ];
    if (element.dataset.id !== message.id) {
      element.querySelector("textarea")?.remove(); // it contains the previous message's text
      patchChildren(imageList, createThumbnails(message.images ?? []));
    }
    patchChildren(element, editText === null ? createBubble() : [createEditor(editText, busy, message.images)], 1);
  }
  return { element, render };
}

/**
 * Renders a diffusion canvas: a placeholder for each masked token, and those unmasked since `previousPieces` in
 * colour.
 */
const createCanvasNodes = ({ before, pieces }, previousPieces) => [
  h("span", {}, before),
  ...pieces.map((piece, i) => (piece === null ? h("i") : h(previousPieces?.[i] === piece ? "span" : "b", {}, piece))),
];

function createAssistantView() {
  const summary = h("summary", {}, "Reasoning");
  const [reasoningBody, body] = [h("div", { class: "markdown" }), h("div", { class: "body markdown" })];
  const reasoning = h("details", { class: "reasoning" }, summary, reasoningBody);
  const [canvas, footer] = [h("p", { class: "canvas", dir: "auto", "aria-hidden": "true" }), h("footer")];
  let pieces;
  const element = h("article", { class: "assistant", "aria-label": "Response" }, reasoning, body, canvas, footer);
  const [renderReasoning, renderBody] = [createMarkdownRenderer(reasoningBody), createMarkdownRenderer(body)];
  reasoning.addEventListener("toggle", stateChanged.emit);
  function render(state) {
    const { message, progress, recoveryNotice } = state;
    element.setAttribute("aria-busy", Boolean(progress));
    reasoning.hidden = !message.reasoning;
    if (reasoning.open) renderReasoning(message.reasoning ?? "", Boolean(progress));
    body.hidden = Boolean(progress?.pieces);
    if (pieces !== progress?.pieces) patchChildren(canvas, body.hidden ? createCanvasNodes(progress, pieces) : []);
    pieces = progress?.pieces;
    renderBody(message.content, Boolean(progress));
    patchChildren(footer, [createActionBar(state), recoveryNotice]);
  }
  return { element, render };
}

/**
 * Returns {role, element, render(state)}. A view is reused for any message of `role`, so focus survives a branch
 * switch.
 */
export function createMessageView(role) {
  const { element, render } = role === "user" ? createUserView() : createAssistantView();
  return {
    role,
    element,
    render(state) {
      render(state);
      element.dataset.id = state.message.id;
      if (state.contextLabel) element.dataset.mark = state.contextLabel;
      else delete element.dataset.mark;
    },
  };
}
