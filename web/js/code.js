// Syntax-highlighted code blocks with a copy button. Each language's grammar is loaded on first use.

import { tokenizeWith } from "../vendor/speed-highlight/tokenize.js";
import { h, createIconButton } from "./dom.js";
import { stateChanged } from "./signals.js";

const ALIASES = {
  bash: "sh shell zsh console",
  c: "h cpp c++ cc hpp",
  css: "scss",
  diff: "patch",
  docker: "dockerfile",
  go: "golang",
  html: "vue xml svg",
  ini: "cfg",
  java: "kotlin cs csharp",
  js: "javascript jsx mjs",
  json: "jsonc jsonl",
  make: "makefile",
  py: "python python3",
  rs: "rust",
  sql: "sqlite",
  toml: "cargo",
  ts: "typescript tsx",
  yaml: "yml",
};
const EMBEDDED_GRAMMARS = { html: ["css", "js"], make: ["bash"], ts: ["js"] };
const GRAMMAR_BY_ALIAS = new Map(
  Object.entries(ALIASES).flatMap(([name, aliases]) => [name, ...aliases.split(" ")].map((alias) => [alias, name])),
);

// Code past these limits is not highlighted, which bounds the cost of one render.
const MAX_HIGHLIGHT_CHARS_STREAMING = 4000;
const MAX_HIGHLIGHT_CHARS_FINISHED = 100_000;

const languages = {};
const requestedGrammars = new Set();

/** Code blocks that were rendered before this count increased must be rendered again. */
export const countLoadedGrammars = () => Object.keys(languages).length;

async function fetchGrammar(name) {
  if (requestedGrammars.has(name)) return;
  requestedGrammars.add(name);
  EMBEDDED_GRAMMARS[name]?.forEach(fetchGrammar);
  languages[name] = (await import(`../vendor/speed-highlight/${name}.js`)).default;
  stateChanged.emit();
}

export function createCodeBlock(text, label, streaming) {
  const grammar = GRAMMAR_BY_ALIAS.get(label.toLowerCase());
  if (grammar) fetchGrammar(grammar).catch(console.warn);
  const maxChars = streaming ? MAX_HIGHLIGHT_CHARS_STREAMING : MAX_HIGHLIGHT_CHARS_FINISHED;
  const limit = languages[grammar] ? maxChars : 0;
  const nodes = [];
  const appendToken = (tokenText, tokenType) =>
    nodes.push(tokenText && tokenType ? h("span", { class: tokenType }, tokenText) : tokenText);
  tokenizeWith(text.slice(0, limit), grammar ?? "", appendToken, { languages });
  return h(
    "div",
    { class: "code" },
    h("div", { class: "code-bar" }, h("span", {}, label), createIconButton("copy-code", "copy", "Copy code")),
    h("pre", { tabindex: 0, dir: "ltr" }, h("code", {}, nodes, text.slice(limit))),
  );
}
