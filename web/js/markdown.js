// Incremental Markdown rendering. While text streams, only the last block is parsed and rendered again.

import "../vendor/dompurify/purify.min.js";
import { createCodeBlock, countLoadedGrammars } from "./code.js";
import { h, patchChildren } from "./dom.js";
import { LINK_SCHEME, marked } from "./markdown-parser.js";

const SANITIZER_CONFIG = {
  ALLOWED_TAGS:
    "a blockquote br code del em h1 h2 h3 h4 h5 h6 hr li ol p pre strong table tbody td th thead tr ul".split(" "),
  ALLOWED_ATTR: ["href", "title", "class", "align", "start", "value"],
  ADD_URI_SAFE_ATTR: ["align", "start", "value"],
  ALLOWED_URI_REGEXP: LINK_SCHEME,
  ALLOW_DATA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
};

function renderTokens(tokens, streaming) {
  const fragment = DOMPurify.sanitize(marked.parser(tokens), SANITIZER_CONFIG);
  for (const link of fragment.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noreferrer" });
  for (const code of fragment.querySelectorAll("pre > code")) {
    const label = code.className.replace("language-", "");
    code.parentNode.replaceWith(createCodeBlock(code.textContent.replace(/\n$/, ""), label, streaming));
  }
  // Keyboard users must be able to scroll it.
  for (const table of fragment.querySelectorAll("table")) table.tabIndex = 0;
  for (const item of fragment.querySelectorAll("li[value]")) {
    if (item.value > 99) item.parentNode.className = "wide-markers";
  }
  for (const block of fragment.children) block.setAttribute("dir", "auto");
  return [...fragment.children];
}

/** A short block can still change type: "2" is a paragraph until ". " makes it an item of the preceding list. */
const isBlockTypeFinal = ({ raw }) => raw.length > 16 || raw.includes("\n");

/** Returns a function (text, streaming) that renders `text` into `element`. */
export function createMarkdownRenderer(element) {
  let rendered = { text: "" };
  let finalizedCharCount = 0;
  let finalizedBlockCount = 0;

  function renderTail(text, streaming) {
    const tail = text.slice(finalizedCharCount);
    const tokens = marked.lexer(tail);
    const lastIndex = streaming ? tokens.findLastIndex(({ type }) => type !== "space") : -1;
    const lastBlockOffset =
      lastIndex > 0 && isBlockTypeFinal(tokens[lastIndex]) ? tail.lastIndexOf(tokens[lastIndex].raw.trimEnd()) : 0;
    const finalizedBlocks = lastBlockOffset > 0 ? renderTokens(tokens.splice(0, lastIndex), false) : [];
    patchChildren(element, [...finalizedBlocks, ...renderTokens(tokens, streaming)], finalizedBlockCount);
    finalizedCharCount += Math.max(lastBlockOffset, 0);
    finalizedBlockCount += finalizedBlocks.length;
  }

  return (text, streaming) => {
    const grammarCount = countLoadedGrammars();
    if (text === rendered.text && streaming === rendered.streaming && grammarCount === rendered.grammarCount) return;
    // Finished text is parsed from the start, so that it never depends on how the stream was chunked.
    if (!streaming || !text.startsWith(rendered.text) || grammarCount !== rendered.grammarCount) {
      finalizedCharCount = finalizedBlockCount = 0;
    }
    rendered = { text, streaming, grammarCount };
    try {
      renderTail(text.replace(/\r\n?/g, "\n"), streaming);
    } catch {
      finalizedCharCount = finalizedBlockCount = 0; // the nesting overflowed the parser's stack
      patchChildren(element, [h("p", { class: "plain" }, text)]);
    }
  };
}
