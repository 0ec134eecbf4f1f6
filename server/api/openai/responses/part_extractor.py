"""Finds the text and media in the content of items, so that a part of an unknown type loses no text."""

from collections.abc import Iterator
from typing import Any

from ....errors import build_field_error, build_unsupported_error
from ....serving.params import MediaSource
from ...content_parts import ContentPart
from .item_fields import JsonObject

MAX_VALUES = 1 << 17  # in one request; each costs the API server a microsecond, during which no stream is served
ATTACHMENT_TYPES = ("input_image", "input_file", "input_audio", "input_video")
# The fields of an unknown item or part that hold no text for the model.
OPAQUE_FIELDS = {"call_id", "caller", "execution", "id", "phase", "role", "status", "type"}
OPAQUE_FIELDS |= {"encrypted_content", "fingerprint", "prompt_cache_breakpoint"}


class PartExtractor:
    def __init__(self) -> None:
        self._value_count = 0

    def extract_parts(self, content: Any, param: str, is_lenient: bool = False) -> Iterator[ContentPart]:
        """Yield the text and media in any JSON value, in order.

        With `is_lenient`, an unreadable attachment becomes a note: a client cannot take back a tool's result, so an
        error would end its conversation.
        """
        stack = [(content, param)]
        while stack:
            value, path = stack.pop()
            if isinstance(value, list):
                self._count_values(len(value))
                paths = (f"{path}[{index}]" if value is content else path for index in range(len(value)))
                stack += reversed(list(zip(value, paths, strict=True)))
            elif not isinstance(value, dict):
                if value not in (None, ""):
                    yield str(value)
            elif source := find_media_source(value, path):
                yield source
            elif value.get("type") in ATTACHMENT_TYPES:
                if not is_lenient:
                    raise build_unsupported_error(path, "send a file as text, and media as `image_url` or `audio_url`")
                yield "[An attachment that this model cannot read.]"
            elif isinstance(value.get("text"), str) and value.get("type"):
                stack.append((value["text"], path))
            else:
                self._count_values(len(value))
                stack += reversed([(member, path) for name, member in value.items() if name not in OPAQUE_FIELDS])

    def _count_values(self, count: int) -> None:
        self._value_count += count
        if self._value_count > MAX_VALUES:
            raise build_field_error("input", f"has more than {MAX_VALUES} content parts and nested values")


def find_media_source(part: JsonObject, param: str) -> MediaSource | None:
    if isinstance(url := part.get("image_url"), str):
        return MediaSource(param, "image", url, part.get("detail") == "low")
    if isinstance(url := part.get("audio_url"), str):
        return MediaSource(param, "audio", url)
    if isinstance(audio := part.get("input_audio"), dict):
        return MediaSource(param, "audio", f"data:;base64,{audio.get('data')}")
    return None
