"""Tokenize raw prompts and embedding inputs, within their token limits."""

from ..errors import InvalidRequestError
from ..ipc.tokenizer_messages import EmbeddingInputsRequest, RawPromptRequest, TokenizedInputs, TokenizedPrompt
from .infill_prompt import build_infill_ids
from .output_constraints import build_raw_grammar
from .prompt_length import check_token_count, reject_oversized_text
from .tokenizer import Tokenizer


def tokenize_raw_prompt(tokenizer: Tokenizer, request: RawPromptRequest) -> TokenizedPrompt:
    is_infill = request.suffix is not None or bool(request.extra_context)
    ids, truncated_tokens = (build_infill_ids if is_infill else _build_raw_ids)(tokenizer, request)
    check_token_count(len(ids), request.max_prompt_tokens, "prompt")
    return TokenizedPrompt(ids, truncated_tokens=truncated_tokens, grammar=build_raw_grammar(tokenizer, request))


def _build_raw_ids(tokenizer: Tokenizer, request: RawPromptRequest) -> tuple[list[int], int]:
    """Return the prompt's token ids, and the number of tokens that truncation removed."""
    if not request.prompt:
        raise InvalidRequestError("The prompt is empty.", "prompt")
    bos_ids, truncate_length = tokenizer.special_affixes[0], request.truncate_prompt_tokens
    if isinstance(request.prompt, str):
        if truncate_length is None:
            reject_oversized_text(tokenizer, request.prompt, request.max_prompt_tokens, "prompt")
        ids = tokenizer.encode(request.prompt)
        if ids[: len(bos_ids)] != bos_ids:
            ids = bos_ids + ids
    else:
        ids = validate_token_ids(tokenizer, request.prompt, "prompt")
    full_length = len(ids)
    if truncate_length is not None and full_length > truncate_length:
        keeps_bos = ids[: len(bos_ids)] == bos_ids and truncate_length > len(bos_ids)
        head = bos_ids if keeps_bos else []
        ids = head + ids[-max(truncate_length - len(head), 1) :]
    return ids, full_length - len(ids)


def tokenize_embedding_inputs(tokenizer: Tokenizer, request: EmbeddingInputsRequest) -> TokenizedInputs:
    prefix_ids, suffix_ids = tokenizer.special_affixes
    max_tokens = request.max_input_tokens
    result = TokenizedInputs([])
    for index, text_or_ids in enumerate(request.inputs):
        path = f"input[{index}]" if len(request.inputs) > 1 else "input"
        if not text_or_ids:
            raise InvalidRequestError(f"{path} is empty.", "input")
        if isinstance(text_or_ids, str):
            reject_oversized_text(tokenizer, text_or_ids, None if request.truncate else max_tokens, path)
            ids = prefix_ids + tokenizer.encode_plain(text_or_ids) + suffix_ids
        else:
            ids = validate_token_ids(tokenizer, text_or_ids, "input")
        if request.truncate and len(ids) > max_tokens:
            result.truncated_tokens += len(ids) - max_tokens
            ids = ids[: max_tokens - len(suffix_ids)] + suffix_ids
        check_token_count(len(ids), max_tokens, path)
        result.inputs.append(ids)
    return result


def validate_token_ids(tokenizer: Tokenizer, ids: list[int], param: str) -> list[int]:
    for token_id in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token_id < tokenizer.size:
            message = f"{param} contains the token id {token_id}, but valid ids are 0 to {tokenizer.size - 1}."
            raise InvalidRequestError(message, param)
    return ids
