"""Match a record's images, videos and audio clips to their placeholders in the messages, and read their bytes."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..ipc.tokenizer_messages import MAX_MEDIA_BYTES
from ..multimodal.media_decoding import read_data_url
from ..tokenization.chat_history import MEDIA_PART_TYPES
from .record_fields import Record, quote_value

MODALITY_BY_PART_TYPE = {modality: modality for modality in MEDIA_PART_TYPES} | {
    "image_url": "image",
    "input_audio": "audio",
}
MEDIA_TAG = re.compile(f"<({'|'.join(MEDIA_PART_TYPES)})>")
DEFAULT_FPS = 2.0


@dataclass
class MediaItem:
    modality: str
    name: str  # for error messages, such as "image 2"
    sources: list[Any]  # one source, or one for each frame of a video
    fps: float


def extract_media_items(record: Record, messages: list[Record]) -> tuple[list[Record], list[MediaItem]]:
    """Return `messages` with a part such as {"type": "image"} for each media item, and the items in that order."""
    record_sources = {modality: _read_sources(record, modality) for modality in MEDIA_PART_TYPES}
    contents = [_split_content(message.get("content")) for message in messages]
    placeholder_counts = Counter(
        part["type"] for parts in contents for part in parts if _is_media_part(part) and part["source"] is None
    )
    first_user_index = next((index for index, message in enumerate(messages) if message.get("role") == "user"), 0)
    # Items of a modality that has no placeholder go at the start of the first user message.
    contents[first_user_index][:0] = [
        {"type": modality, "source": None}
        for modality in MEDIA_PART_TYPES
        if not placeholder_counts[modality]
        for _ in record_sources[modality]
    ]
    for modality, count in placeholder_counts.items():
        if count != len(record_sources[modality]):
            raise ValueError(
                f"The messages have placeholders for {count} of `{modality}s`, "
                f"but the record lists {len(record_sources[modality])}."
            )

    items: list[MediaItem] = []
    item_counts = Counter[str]()
    remaining_sources = {modality: iter(record_sources[modality]) for modality in MEDIA_PART_TYPES}
    fps = _read_fps(record)
    for part in (part for parts in contents for part in parts if _is_media_part(part)):
        modality, inline_source = part["type"], part.pop("source")
        source = next(remaining_sources[modality]) if inline_source is None else inline_source
        item_counts[modality] += 1
        if modality == "video" and not (isinstance(source, list) and source):
            raise ValueError(f"A video must be a list of frames, not {quote_value(source)}.")
        items.append(
            MediaItem(modality, f"{modality} {item_counts[modality]}", source if modality == "video" else [source], fps)
        )
    pairs = zip(messages, contents, strict=True)
    return [
        {**message, "content": parts} if any(map(_is_media_part, parts)) else message for message, parts in pairs
    ], items


def read_source(source: Any, directory: str | None) -> bytes:
    """Read a `data:` URL, or a path relative to `directory` unless that is None.

    Either may be wrapped in an object, as in Hugging Face datasets.
    """
    if isinstance(source, dict):
        encoded = source.get("data") or source.get("bytes")
        source = f"data:;base64,{encoded}" if encoded else source.get("url") or source.get("path")
    if not isinstance(source, str):
        raise ValueError(f"The source must be a path or a data: URL, not {quote_value(source)}.")
    if source[:5].lower() == "data:":
        return read_data_url(source)
    if directory is None:
        raise ValueError("The source must be a data: URL. Only `tokenweir transform` reads files.")
    if "://" in source:
        raise ValueError(f"{quote_value(source)} is not fetched. Download it and pass its path.")
    path = Path(directory, source)
    if not path.is_file():
        raise ValueError(f"There is no file {str(path)!r}.")
    if path.stat().st_size > MAX_MEDIA_BYTES:
        raise ValueError(f"{str(path)!r} is larger than the limit of {MAX_MEDIA_BYTES >> 20} MiB.")
    return path.read_bytes()


def _read_sources(record: Record, modality: str) -> list[Any]:
    if value := record.get(f"{modality}s"):
        return value if isinstance(value, list) else [value]
    value = record.get(modality) or []  # LLaVA's key
    return value if isinstance(value, list) and (modality != "video" or not value) else [value]


def _read_fps(record: Record) -> float:
    fps = DEFAULT_FPS if record.get("fps") is None else record["fps"]
    if type(fps) not in (int, float) or not 0.001 <= fps <= 1000:
        raise ValueError(f"`fps` must be a number from 0.001 to 1000, not {quote_value(fps)}.")
    return float(fps)


def _split_content(content: Any) -> list[Any]:
    """Normalize a message's content to a list of parts. In a string, each tag such as <image> becomes a media part."""
    if isinstance(content, str):
        return [
            {"type": segment, "source": None} if index % 2 else {"type": "text", "text": segment}
            for index, segment in enumerate(MEDIA_TAG.split(content))  # odd indices hold the tags' modalities
            if segment
        ]
    return list(map(_normalize_part, content if isinstance(content, list) else [content] if content else []))


def _normalize_part(part: Any) -> Any:
    if not isinstance(part, dict) or not (modality := MODALITY_BY_PART_TYPE.get(str(part.get("type")))):
        return part
    return {"type": modality, "source": part.get(part["type"]) or part.get("url") or part.get("path") or None}


def _is_media_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in MEDIA_PART_TYPES
