// The Markdown dialect of responses. Models do not escape arithmetic, identifiers or LaTeX, so syntax that would
// consume their characters is literal text. An override that returns false falls back to marked's own rule.

import { Marked, Tokenizer } from "../vendor/marked/marked.esm.js";

export const LINK_SCHEME = /^(https?|mailto):/i;
const BR_TAG = /^<br ?\/?>/;
const LATEX = /^\\(?:\(.{0,2000}?\\\)|\[.{0,2000}?\\\]|[()[\]{}\\,;])/s;
// Scripts without spaces between words are absent: their emphasis always follows a letter.
const OPERAND_END = /[\p{sc=Latin}\p{sc=Greek}\p{sc=Cyrillic}\p{N})\]}!%|]/u;
const OPERAND_START = /[\p{sc=Latin}\p{sc=Greek}\p{sc=Cyrillic}\p{N}(]/u;

const createLiteral = (raw) => raw && { type: "escape", raw, text: raw };

/** `source` is the unparsed suffix of `inlineText`. */
const followsOperand = (source, inlineText) => OPERAND_END.test(inlineText.at(-source.length - 1) ?? "");

const tokenizer = {
  html() {},
  def() {}, // a link definition renders as nothing, and "[Answer]: Paris" is one
  tag: (source) => createLiteral(BR_TAG.exec(source)?.[0]),
  escape: (source) => createLiteral(LATEX.exec(source)?.[0]) ?? false,
  blockquote: (source) => (/^ *>[=\d]/.test(source) ? undefined : false),
  emStrong(source, inlineText, previousChar) {
    const [delimiter] = /^(\*+|_+)/.exec(source) ?? [];
    if (!delimiter) return;
    if (followsOperand(source, inlineText) || /^__\w+__/.test(source)) return createLiteral(delimiter);
    const token = Tokenizer.prototype.emStrong.call(this, source, inlineText, previousChar);
    const closesInsideProduct = token?.type === "em" && OPERAND_START.test(source[token.raw.length] ?? "");
    return closesInsideProduct ? createLiteral(delimiter) : token;
  },
  del(source, inlineText) {
    const [delimiter] = /^~+/.exec(source) ?? [];
    return delimiter === "~~" && !followsOperand(source, inlineText) ? false : createLiteral(delimiter);
  },
  link(source) {
    const token = Tokenizer.prototype.link.call(this, source);
    if (token?.type !== "link" || LINK_SCHEME.test(token.href)) return token; // not handlers[i](event)
  },
  lheading(source) {
    const token = Tokenizer.prototype.lheading.call(this, source);
    if (/[=-]{3}\s*$/.test(token?.raw)) return token; // a lone "=" belongs to an equation
  },
  list(source) {
    // A bare number with a full stop, or a line of a column sum.
    if (/^ *(\d+[.)]\s*$|\+ +\d+ *(\n|$))/.test(source)) return;
    const token = Tokenizer.prototype.list.call(this, source);
    const numbers = token?.ordered ? token.items.map(({ raw }) => parseInt(raw)) : [];
    // "1. 1. 1." asks for automatic numbering. Any other sequence is shown as written.
    if (numbers.some((number) => number !== 1)) token.items.forEach((item, i) => (item.number = numbers[i]));
    return token;
  },
};

const renderer = {
  image(token) {
    return this.link({ ...token, tokens: [{ type: "text", text: `Image: ${token.text || token.href}` }] });
  },
  checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
  listitem({ number, tokens }) {
    return number !== undefined && `<li value="${number}">${this.parser.parse(tokens)}</li>`;
  },
  tablecell({ tokens }) {
    // <br> is the only way to break a line in a cell. Alone in the cell, it is the content.
    if (tokens.length > 1 || tokens[0]?.type !== "escape") {
      marked.walkTokens(tokens, (token) => {
        if (token.type === "escape" && BR_TAG.test(token.raw)) token.type = "br";
      });
    }
    return false;
  },
};

export const marked = new Marked({ breaks: true, tokenizer, renderer });
