"""The built-in sample types. Each takes a record and yields its samples, or raises ValueError."""

import runpy
from collections.abc import Callable, Iterable, Iterator
from functools import cache

from ..errors import InternalError, InvalidRequestError
from .preference_prompts import MESSAGE_KEYS, has_user_message, prepend_prompt, read_prompt, reject_unread_text
from .record_fields import Record, find_first_key, merge_system_prompt, read_class, read_messages, read_text
from .sample_context import IGNORE_INDEX, Sample, SampleContext

SampleType = Callable[[Record, SampleContext], Iterable[Sample]]
TEXT_KEYS = ("text", "content_split")
SECOND_TEXT_KEYS = ("text_pair", "text_b", "text2", "sentence2", "hypothesis")
MEDIA_KEYS = ("images", "videos", "audios", "image", "video", "audio")
SIDES = ("chosen", "rejected")


def convert_plaintext(record: Record, context: SampleContext) -> Iterator[Sample]:
    text, length = read_text(record, context.options.text_keys or TEXT_KEYS), context.options.max_seq_len
    ids = [*context.tokenizer.encode_plain(text), context.eos]
    for start in range(0, len(ids), length):
        chunk = ids[start : start + length]
        yield {"input_ids": chunk, "labels": chunk}


def convert_conversation(record: Record, context: SampleContext) -> Iterator[Sample]:
    _reject_media(record)
    yield context.chat(record, _read_conversation(record, context))


def convert_multimodal(record: Record, context: SampleContext) -> Iterator[Sample]:
    from .multimodal_samples import build_multimodal_sample  # lazy: it imports Pillow and numpy

    yield build_multimodal_sample(record, _read_conversation(record, context), context)


def _read_conversation(record: Record, context: SampleContext) -> list[Record]:
    keys = context.options.text_keys or MESSAGE_KEYS
    messages = read_messages(record, keys)
    if not has_user_message(messages):
        reject_unread_text(record, [*keys, *MEDIA_KEYS], "Add a user message, or remove those fields.")
    return merge_system_prompt(record, messages)


def _reject_media(record: Record) -> None:
    if key := next(filter(record.get, MEDIA_KEYS), None):
        raise ValueError(f"The record has `{key}`, which only the multimodal type reads.")


def convert_classification(record: Record, context: SampleContext) -> Iterator[Sample]:
    options = context.options
    prefix_ids, suffix_ids = context.tokenizer.special_affixes
    if not options.text_keys and (key := next(filter(record.get, SECOND_TEXT_KEYS), None)):
        raise ValueError(f"A sample holds one text, so `{key}` would be lost. Join the texts, or set text_keys.")
    all_ids = prefix_ids + context.tokenizer.encode_plain(read_text(record, options.text_keys or TEXT_KEYS))
    max_text_length = max(options.max_seq_len - len(suffix_ids), 1)  # truncation keeps a suffix such as [SEP]
    ids = (all_ids[:max_text_length] + suffix_ids)[: options.max_seq_len]
    if not ids:
        raise ValueError("The text has no tokens.")
    yield {
        "input_ids": ids,
        "labels": [IGNORE_INDEX] * (len(ids) - 1) + [read_class(record, options.label_key)],
        "position_ids": list(range(len(ids))),
        "truncated": len(ids) < len(all_ids) + len(suffix_ids),
    }


def convert_dpo(record: Record, context: SampleContext) -> Iterator[Sample]:
    _reject_media(record)
    values = [record[find_first_key(record, [side])] for side in SIDES]
    prompt, is_raw = read_prompt(record, context.options.text_keys)
    is_raw_pair = is_raw and all(isinstance(value, str) for value in values)
    chosen, rejected = sides = (_build_raw_sides if is_raw_pair else _build_chat_sides)(record, prompt, context)
    for name, side in zip(SIDES, sides, strict=True):
        require_labels(side, f"`{name}`")
    yield {
        "input_ids": chosen["input_ids"] + rejected["input_ids"],
        "labels": chosen["labels"] + rejected["labels"],
        "position_ids": [position for side in sides for position in range(len(side["input_ids"]))],
        "chosen_length": len(chosen["input_ids"]),
        "truncated": chosen["truncated"] or rejected["truncated"],
    }


def _build_raw_sides(record: Record, messages: list[Record], context: SampleContext) -> list[Sample]:
    """Tokenize each side together with the prompt, as a raw prompt is tokenized, so control tokens are parsed."""
    _check_prompt(record, messages)
    tokenizer, prompt = context.tokenizer, messages[0]["content"] if messages else ""
    prefix_ids = tokenizer.special_affixes[0]

    def build_side(text: str) -> Sample:
        ids = tokenizer.encode(text)
        missing_ids = [] if ids[: len(prefix_ids)] == prefix_ids else prefix_ids
        prefix_text = b"".join(map(tokenizer.get_piece, missing_ids)).decode()
        return context.label_spans(
            prefix_text + text, missing_ids + ids, lambda _: [(len(prefix_text + prompt), len(prefix_text + text))]
        )

    return [build_side(prompt + read_text(record, [name])) for name in SIDES]


def _build_chat_sides(record: Record, prompt: list[Record], context: SampleContext) -> list[Sample]:
    def read_side(key: str, role: str) -> list[Record]:
        return (
            [{"role": role, "content": record[key]}] if isinstance(record[key], str) else read_messages(record, [key])
        )

    sides = [prepend_prompt(prompt, read_side(name, "assistant")) for name in SIDES]
    for side in sides:
        _check_prompt(record, side)
    # The common prefix of the two sides is the prompt, and is unlabelled even where the assistant speaks.
    shared_count = 0
    while shared_count < min(map(len, sides)) - 1 and sides[0][shared_count] == sides[1][shared_count]:
        shared_count += 1
    prompt = [{**message, "weight": 0} for message in sides[0][:shared_count]]
    return [context.chat(record, merge_system_prompt(record, prompt + side[shared_count:])) for side in sides]


def _check_prompt(record: Record, messages: list[Record]) -> None:
    if not has_user_message(messages):
        reject_unread_text(record, SIDES, "Name the prompt's field in text_keys, or remove those fields.")


def require_labels(sample: Sample, subject: str) -> None:
    if sample["labels"].count(IGNORE_INDEX) == len(sample["labels"]):
        truncation_note = (
            f" in the {len(sample['labels'])} tokens that max_seq_len keeps" if sample.get("truncated") else ""
        )
        raise ValueError(f"{subject} has no response to label{truncation_note}.")


TYPES: dict[str, SampleType] = {
    "plaintext": convert_plaintext,
    "conversation": convert_conversation,
    "dpo": convert_dpo,
    "classification": convert_classification,
    "multimodal": convert_multimodal,
}


def find_sample_type(name: str, types_file: str) -> SampleType:
    """Return the sample type `name`. The TYPES of the --sample-types file `types_file` extend the built-in ones."""
    types = TYPES | _load_user_types(types_file) if types_file else TYPES
    if name not in types:
        raise InvalidRequestError(f"There is no type {name[:60]!r}. Choose from: {', '.join(types)}.", "type")
    return types[name]


@cache
def _load_user_types(types_file: str) -> dict[str, SampleType]:
    try:
        return dict(runpy.run_path(types_file)["TYPES"])
    except Exception as error:  # user code may raise anything
        cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        raise InternalError(f"Cannot read TYPES from the --sample-types file: {cause}", "type") from None
