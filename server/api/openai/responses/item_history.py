"""Resolves `previous_response_id` and item references from the response store."""

import secrets
from typing import NamedTuple

import orjson

from ....errors import InvalidRequestError, build_field_error
from ....serving.response_store import StoredResponse
from ....serving.served_model import ServerState
from ...chat_fields import MAX_MESSAGES
from .item_fields import JsonObject, dump_field

NOT_STORED = "names no stored response; it was not stored, or it was evicted, or the server restarted"


class LocatedItem(NamedTuple):
    param: str  # the request field that the item came from, for errors
    fields: JsonObject


def create_response_id() -> str:
    """It is not the request id, which is logged: whoever knows a response's id can read its conversation."""
    return f"resp_{secrets.token_hex(16)}"


def format_item_id(prefix: str, response_id: str, output_index: int) -> str:
    """An item's id contains its response's, so the store needs no index of items."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{output_index}"


class ItemHistory:
    """The items of one request. Those from the store are held to the limits of a request that carried them."""

    def __init__(
        self, server: ServerState, key_digest: str, previous_response_id: str | None, input_items: list[JsonObject]
    ) -> None:
        self._store, self._key_digest = server.response_store, key_digest
        self._max_bytes, self._loaded_bytes = server.settings.max_body, 0
        self._previous = self._store.get_response(key_digest, previous_response_id) if previous_response_id else None
        if previous_response_id and not self._previous:
            raise build_field_error("previous_response_id", NOT_STORED, "previous_response_not_found")
        self.items: list[LocatedItem] = []
        for response in reversed(list(self._previous.iter_chain() if self._previous else ())):
            data = b"[%b,[%b]]" % (response.input_json, b",".join(response.output_json.values()))
            self._count_loaded_bytes(data, "previous_response_id")
            self.items += [LocatedItem("previous_response_id", item) for items in orjson.loads(data) for item in items]
        self._input_items = [self._resolve_reference(item, f"input[{index}]") for index, item in enumerate(input_items)]
        self.items += self._input_items
        if len(self.items) > MAX_MESSAGES:
            raise build_overflow_error(f"{MAX_MESSAGES} items", "previous_response_id")

    def dump_input(self) -> bytes:
        return dump_field([item.fields for item in self._input_items], "input")

    def store_response(self, input_json: bytes, response_id: str, output_items: list[JsonObject]) -> None:
        output_json = {item["id"]: bytes(memoryview(orjson.dumps(item))) for item in output_items}
        # These are copies, because orjson's results keep a larger buffer than their length shows.
        response = StoredResponse(response_id, self._previous, bytes(memoryview(input_json)), output_json)
        self._store.add_response(self._key_digest, response)

    def _resolve_reference(self, item: JsonObject, param: str) -> LocatedItem:
        item_type = item.get("type")
        if item_type != "item_reference" and (item_type or "role" in item or "id" not in item):
            return LocatedItem(param, item)
        item_id = str(item.get("id"))
        response_id = "resp_" + item_id.partition("_")[2].partition("_")[0]
        response = self._store.get_response(self._key_digest, response_id)
        if not response or item_id not in response.output_json:
            raise build_field_error(f"{param}.id", "names no output item of a stored response", "item_not_found")
        self._count_loaded_bytes(response.output_json[item_id], param)
        return LocatedItem(param, orjson.loads(response.output_json[item_id]))

    def _count_loaded_bytes(self, data: bytes, param: str) -> None:
        self._loaded_bytes += len(data)
        if self._loaded_bytes > self._max_bytes:
            raise build_overflow_error(f"--max-body, {self._max_bytes} bytes", param)


def build_overflow_error(limit: str, param: str) -> InvalidRequestError:
    message = f"The prompt is too long: with its stored items, the conversation exceeds {limit}."
    return InvalidRequestError(message, param, "context_length_exceeded")
