"""The response store, and the conversion of items to messages."""

from server.api.openai.responses.input_items import convert_items
from server.api.openai.responses.item_history import LocatedItem
from server.api.openai.responses.tool_table import ToolTable
from server.serving.params import MediaSource
from server.serving.response_store import ResponseStore, StoredResponse


def make_response(response_id, previous=None):
    return StoredResponse(response_id, previous, b"x" * 1000, {"item": b"y" * 1000})


RESPONSE_BYTES = make_response("").byte_count


def list_stored_ids(store, key_digest, response_ids):
    return "".join(response_id for response_id in response_ids if store.get_response(key_digest, response_id))


def test_the_size_of_a_chain_is_linear():
    store, response = ResponseStore(), None
    for index in range(200):
        store.add_response("", response := make_response(str(index), response))
    assert store.byte_count == 200 * RESPONSE_BYTES


def test_eviction_never_removes_an_ancestor_of_a_stored_response():
    store, root = ResponseStore(3 * RESPONSE_BYTES), make_response("a")
    for response in (root, make_response("b"), make_response("c", root), make_response("d"), make_response("e")):
        store.add_response("", response)
    assert list_stored_ids(store, "", "abcde") == "ade"
    store.add_response("", make_response("f"))
    store.add_response("", make_response("g", root))  # its parent was evicted while it was being generated
    assert (list_stored_ids(store, "", "abcdefg"), store.byte_count) == ("afg", 3 * RESPONSE_BYTES)


def test_a_key_that_fills_the_store_evicts_its_own_responses():
    store = ResponseStore(4 * RESPONSE_BYTES)
    store.add_response("first", make_response("a"))
    for response_id in "bcdefg":
        store.add_response("second", make_response(response_id))
    assert [list_stored_ids(store, key, "abcdefg") for key in ("first", "second")] == ["a", "efg"]


def test_the_items_of_a_turn_become_one_message():
    def make_reasoning(text):
        return {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": text}]}

    image = {"type": "input_image", "image_url": "data:;base64,AA", "detail": "low"}
    items = [
        {"role": "developer", "content": [image]},
        make_reasoning("First."),
        {"role": "assistant", "content": [{"type": "output_text", "text": "Looking.", "annotations": []}]},
        {"type": "function_call", "call_id": "a", "namespace": "files", "name": "view", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": [image]},
        make_reasoning("Second."),
        {"role": "assistant", "content": "A cat."},
    ]
    located_items = [LocatedItem(f"input[{index}]", item) for index, item in enumerate(items)]
    first_image, second_image = (
        MediaSource(param, "image", image["image_url"], True) for param in ("input[0].content[0]", "input[4].output[0]")
    )
    call = {"id": "a", "type": "function", "function": {"name": "files__view", "arguments": "{}"}}
    assert convert_items(located_items, ToolTable()) == [
        {"role": "developer", "content": [first_image]},
        {"role": "assistant", "content": "Looking.", "reasoning_content": "First.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": [second_image]},
        {"role": "assistant", "content": "A cat.", "reasoning_content": "Second.", "tool_calls": None},
    ]
