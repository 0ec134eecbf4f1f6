"""Write tokenizer.json as GGUF metadata, so that llama.cpp tokenizes and detokenizes as the original tokenizer does."""

import json
import re

from gguf import GGUFWriter, TokenType

from ...errors import StartupError
from ..hf_config import JsonObject
from .architectures import make_unsupported_error

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_PUNCTUATION = r"| ?[^\s\p{L}\p{N}]+[\r\n]*"
_WORD_PREFIX, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = f"{_WORD_PREFIX}{_UPPER}*{_LOWER}+|{_WORD_PREFIX}{_UPPER}+{_LOWER}*|"
LLAMA3_SPLIT = _WORDS + r"\p{N}{1,3}" + _PUNCTUATION + _SPACES
QWEN2_SPLIT = _WORDS + r"\p{N}" + _PUNCTUATION + _SPACES
TEKKEN_SPLIT = _CASED_WORDS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES

# (pre-tokenizer steps, ignore_merges) -> llama.cpp's name for that pre-tokenizer
PRE_TOKENIZERS = {
    (("words and bytes",), False): "gpt-2",
    (("digits", "words and bytes"), False): "smollm",
    ((QWEN2_SPLIT, "bytes"), False): "qwen2",
    ((LLAMA3_SPLIT, "bytes"), True): "llama-bpe",
    ((LLAMA3_SPLIT, "bytes"), False): "dbrx",
    ((TEKKEN_SPLIT, "bytes"), True): "tekken",
}
SPACE = "▁"
_REPLACE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_PREPEND_SPACE = {"type": "Prepend", "prepend": SPACE}


def write_vocabulary(writer: GGUFWriter, tokenizer: JsonObject, vocabulary_size: int) -> dict[str, int]:
    """Write the vocabulary, padded to the embedding table's `vocabulary_size` rows. Return the id of each token."""
    model = tokenizer["model"]
    model_type = model.get("type") or ("BPE" if "merges" in model else "WordPiece")  # older files omit it
    if model_type not in ("BPE", "WordPiece"):
        raise make_unsupported_error(f"a {model_type} tokenizer")
    added_tokens = tokenizer.get("added_tokens") or []
    token_ids: dict[str, int] = model["vocab"] | {token["content"]: token["id"] for token in added_tokens}
    if (max_id := max(token_ids.values())) >= vocabulary_size:
        raise StartupError(
            f"tokenizer.json has ids up to {max_id}, but the weights hold only {vocabulary_size} tokens."
        )

    tokens, types = [f"[PAD{index}]" for index in range(vocabulary_size)], [TokenType.UNUSED] * vocabulary_size
    for text, index in token_ids.items():
        tokens[index], types[index] = text, TokenType.NORMAL
    for token in added_tokens:
        types[token["id"]] = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED

    if model_type == "WordPiece":
        _write_wordpiece(writer, tokenizer, tokens, types)
    elif model.get("byte_fallback"):
        _write_sentencepiece(writer, tokenizer, tokens, types)
    else:
        _write_byte_level_bpe(writer, tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    return token_ids


def list_steps(tokenizer: JsonObject, stage: str) -> list[JsonObject]:
    """Flatten one stage of tokenizer.json, such as "normalizer", into a list of its steps."""
    if not (step := tokenizer.get(stage)):
        return []
    if step["type"] != "Sequence":
        return [step]
    children = step.get("normalizers") or step.get("pretokenizers") or step.get("processors") or []
    return [leaf for child in children for leaf in list_steps({stage: child}, stage)]


def _make_stage_error(tokenizer: JsonObject, stage: str) -> StartupError:
    return make_unsupported_error(f"the {stage.replace('_', '-')} {json.dumps(tokenizer.get(stage))[:400]}")


def _read_merges(tokenizer: JsonObject) -> list[list[str]]:
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in tokenizer["model"]["merges"]]


def _describe_step(step: JsonObject) -> str | None:
    """Return the step's label in the keys of PRE_TOKENIZERS, or None if it is unsupported."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "words and bytes" if step.get("use_regex", True) else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "pattern": {"Regex": str(pattern)}} if (step["behavior"], step["invert"]) in (
            ("Isolated", False),
            ("Removed", True),  # equivalent for a pattern that matches every character
        ):
            return pattern
    return None


def _write_byte_level_bpe(writer: GGUFWriter, tokenizer: JsonObject) -> None:
    step_labels = tuple(_describe_step(step) or "" for step in list_steps(tokenizer, "pre_tokenizer"))
    name = PRE_TOKENIZERS.get((step_labels, bool(tokenizer["model"].get("ignore_merges"))))
    if not name:
        raise _make_stage_error(tokenizer, "pre_tokenizer")
    # llama.cpp omits Qwen's NFC normalizer. The server still applies it, since it encodes with tokenizer.json.
    if list_steps(tokenizer, "normalizer") not in ([], [{"type": "NFC"}]):
        raise _make_stage_error(tokenizer, "normalizer")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_bool("tokenizer.ggml.clean_spaces", False)
    writer.add_token_merges([" ".join(pair) for pair in _read_merges(tokenizer)])


def _write_sentencepiece(writer: GGUFWriter, tokenizer: JsonObject, tokens: list[str], types: list[TokenType]) -> None:
    match list_steps(tokenizer, "normalizer"), list_steps(tokenizer, "pre_tokenizer"):
        case normalizers, [] if normalizers in ([_PREPEND_SPACE, _REPLACE_SPACES], [_REPLACE_SPACES]):
            writer.add_add_space_prefix(_PREPEND_SPACE in normalizers)
        case [], [{"type": "Metaspace", "replacement": "▁", "split": False} as step]:
            writer.add_add_space_prefix(step["prepend_scheme"] != "never")
        case _:
            raise _make_stage_error(tokenizer, "pre_tokenizer" if tokenizer.get("pre_tokenizer") else "normalizer")
    for index, text in enumerate(tokens):
        if re.fullmatch(r"<0x[0-9A-F]{2}>", text):
            types[index] = TokenType.BYTE
        elif text == tokenizer["model"].get("unk_token"):
            types[index] = TokenType.UNKNOWN
        elif types[index] == TokenType.USER_DEFINED:
            tokens[index] = text.replace(SPACE, " ")
    if types.count(TokenType.BYTE) != 256:
        raise make_unsupported_error("a byte-fallback tokenizer that lacks some of the 256 byte tokens")
    # llama.cpp merges the pair whose result scores highest, so an earlier merge gets a higher score.
    merges = _read_merges(tokenizer)
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    writer.add_tokenizer_model("llama")
    writer.add_token_scores([-float(ranks.get(text, len(merges))) for text in tokens])


def _write_wordpiece(writer: GGUFWriter, tokenizer: JsonObject, tokens: list[str], types: list[TokenType]) -> None:
    if list_steps(tokenizer, "pre_tokenizer") != [{"type": "BertPreTokenizer"}]:
        raise _make_stage_error(tokenizer, "pre_tokenizer")
    normalizer = tokenizer.get("normalizer") or {}
    if normalizer.get("type") != "BertNormalizer":
        raise _make_stage_error(tokenizer, "normalizer")
    # WordPiece marks the pieces that continue a word; llama.cpp marks those that start one.
    continuation_prefix = tokenizer["model"].get("continuing_subword_prefix", "##")
    for index, text in enumerate(tokens):
        if types[index] == TokenType.NORMAL:
            tokens[index] = (
                text[len(continuation_prefix) :]
                if text.startswith(continuation_prefix) and text != continuation_prefix
                else SPACE + text
            )
    lowercase, strip_accents = normalizer["lowercase"], normalizer.get("strip_accents")
    writer.add_tokenizer_model("bert")
    writer.add_bool("tokenizer.ggml.normalizer.lowercase", lowercase)
    writer.add_bool("tokenizer.ggml.normalizer.strip_accents", lowercase if strip_accents is None else strip_accents)
