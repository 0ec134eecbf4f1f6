"""The text and media of one message, as a protocol adapter collects them."""

from ..serving.params import MediaSource

ContentPart = str | MediaSource


def join_parts(parts: list[ContentPart]) -> str | list[dict[str, str] | MediaSource]:
    """Put a line break between adjacent texts."""
    joined: list[dict[str, str] | MediaSource] = []
    for previous, part in zip([None, *parts], parts, strict=False):
        separator = "\n" if isinstance(previous, str) else ""
        joined.append({"type": "text", "text": separator + part} if isinstance(part, str) else part)
    texts = [part["text"] for part in joined if isinstance(part, dict)]
    return "".join(texts) if len(texts) == len(joined) else joined
