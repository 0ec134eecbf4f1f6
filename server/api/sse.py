"""Server-sent events."""

from typing import Any

import orjson

DONE_EVENT = b"data: [DONE]\n\n"
KEEP_ALIVE_COMMENT = b": keep-alive\n\n"


def encode_sse(fields: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(fields)


def encode_named_sse(fields: dict[str, Any]) -> bytes:
    """The event's name is its `type` field, as in the Responses and Messages APIs."""
    return b"event: %b\ndata: %b\n\n" % (fields["type"].encode(), orjson.dumps(fields))
