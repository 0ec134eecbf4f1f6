"""JSON decoding of request bodies."""

import gc
import json
import random

import pytest
from msgspec import Struct

from server.api.request_body import parse_json, read_body
from server.errors import RequestError


class Body(Struct):
    number: int


def test_parsing_many_small_values_does_not_trigger_repeated_garbage_collections():
    def count_collections():
        return sum(generation["collections"] for generation in gc.get_stats())

    before = count_collections()
    assert read_body(b'{"number": 1, "other": [%b[]]}' % (b"[]," * 100_000), Body) == Body(1)
    assert count_collections() - before <= 1 and gc.isenabled()


@pytest.mark.parametrize("data", [b"{", b"{}"])
def test_garbage_collection_is_enabled_again_after_an_invalid_body(data):
    with pytest.raises(RequestError):
        read_body(data, Body)
    assert gc.isenabled()


def test_lone_surrogates_become_replacement_characters_as_in_a_utf16_decoder():
    rng = random.Random(1)
    for _ in range(2000):
        text = "".join(rng.choices(["\ud83d", "\ude00", "\\", "ud83d", "ude00", "a", '"'], k=rng.randrange(7)))
        expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        assert parse_json(json.dumps(text).encode()) == expected
