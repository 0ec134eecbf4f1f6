"""Build a fill-in-the-middle (FIM) prompt from the FIM tokens of the model's vocabulary."""

import re
from dataclasses import dataclass

from ..errors import InvalidRequestError
from ..ipc.tokenizer_messages import RawPromptRequest
from .prompt_length import reject_oversized_text
from .tokenizer import Tokenizer


@dataclass(frozen=True)
class FimFormat:
    """The text of a model family's FIM tokens."""

    prefix: str
    suffix: str
    middle: str | None
    is_suffix_first: bool = False


# Tokens are found by their text, because the converter stores additional end tokens in the GGUF's FIM keys.
FIM_FORMATS = (
    FimFormat("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    FimFormat("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    FimFormat("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    FimFormat("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    FimFormat("▁<PRE>", "▁<SUF>", "▁<MID>"),  # CodeLlama
    FimFormat("<PRE>", "<SUF>", "<MID>"),
    FimFormat("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    FimFormat("<|prefix|>", "<|suffix|>", "<|middle|>"),  # Falcon-H1
    FimFormat("<|plamo:fim_prefix|>", "<|plamo:fim_suffix|>", "<|plamo:fim_middle|>"),
    FimFormat("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", is_suffix_first=True),  # Seed-Coder
    FimFormat("[PREFIX]", "[SUFFIX]", None, is_suffix_first=True),  # Codestral
)
FILE_SEPARATORS = ("<|file_sep|>", "<|file_separator|>", "<file_sep>", "<|plamo:file_separator|>")


def build_infill_ids(tokenizer: Tokenizer, request: RawPromptRequest) -> tuple[list[int], int]:
    """Return the token ids of the FIM prompt, and the number of tokens that truncation removed."""
    fim_format, added_tokens = _find_fim_format(tokenizer), tokenizer.added_tokens
    prefix, suffix = request.prompt, request.suffix or ""
    if not isinstance(prefix, str):
        raise InvalidRequestError("With `suffix`, the prompt must be a string, not token ids.", "prompt")
    files = [f"{name}\n{text}\n" for name, text in request.extra_context]
    if request.truncate_prompt_tokens is None:
        reject_oversized_text(tokenizer, "".join([*files, prefix, suffix]), request.max_prompt_tokens, "prompt")

    separator = next(filter(added_tokens.__contains__, FILE_SEPARATORS), None)
    markers = list(filter(None, [fim_format.prefix, fim_format.suffix, fim_format.middle, separator]))
    context_ids: list[int] = []
    if separator and files:
        for file in [*files, ""]:  # the last separator starts the file that is being edited
            context_ids += [added_tokens[separator], *_encode_text(tokenizer, file, markers)]
    else:
        prefix = "\n".join([*files, prefix])
    prefix_ids, suffix_ids = _encode_text(tokenizer, prefix, markers), _encode_text(tokenizer, suffix, markers)
    if tokenizer.adds_prefix_space and suffix:
        # The suffix continues a text, so it must not start with the space that SentencePiece prepends.
        suffix_ids = _encode_text(tokenizer, f"\n{suffix}", markers)[len(tokenizer.encode_plain("\n")) :]

    def join_sections() -> list[int]:
        sections = [[added_tokens[fim_format.prefix], *prefix_ids], [added_tokens[fim_format.suffix], *suffix_ids]]
        first, second = reversed(sections) if fim_format.is_suffix_first else sections
        middle_ids = [added_tokens[fim_format.middle]] if fim_format.middle else []
        return tokenizer.special_affixes[0] + context_ids + first + second + middle_ids

    full_length = len(join_sections())
    excess = max(full_length - (request.truncate_prompt_tokens or full_length), 0)
    context_ids, excess = context_ids[excess:], max(excess - len(context_ids), 0)
    # Keep the text nearest to the cursor. If both sides are long, the prefix gets three quarters of the budget.
    budget = max(len(prefix_ids) + len(suffix_ids) - excess, 0)
    suffix_ids = suffix_ids[: max(budget // 4, budget - len(prefix_ids))]
    prefix_ids = prefix_ids[len(prefix_ids) + len(suffix_ids) - budget :]
    ids = join_sections()
    return ids, full_length - len(ids)


def _find_fim_format(tokenizer: Tokenizer) -> FimFormat:
    for fim_format in FIM_FORMATS:
        if {fim_format.prefix, fim_format.suffix, fim_format.middle} - {None} <= tokenizer.added_tokens.keys():
            return fim_format
    message = "A suffix is not supported by this model, which has no fill-in-the-middle tokens."
    raise InvalidRequestError(message, "suffix", "unsupported_parameter")


def _encode_text(tokenizer: Tokenizer, text: str, markers: list[str]) -> list[int]:
    """Encode `text` with no control token and none of `markers`, which some vocabularies do not flag as control."""
    split_points = [
        f"(?<={re.escape(marker[:-1])})(?={re.escape(marker[-1])})"
        for marker in markers
        if marker not in tokenizer.control_tokens
    ]
    parts = re.split("|".join(split_points), text) if split_points else [text]
    return [token_id for part in parts if part for token_id in tokenizer.encode_plain(part)]
