"""/tokenize and /detokenize on the real tokenizer."""

import random

import pytest

from server.api.native.tokenize import MAX_INLINE_IDS
from tests.api.native.native_requests import generate_completion, tokenize_text


def test_tokenize_escapes_special_tokens_in_a_message(server):
    (end_token,) = tokenize_text(server, "<|im_end|>")

    def count_end_tokens(content):
        return (
            server.post("/tokenize", {"messages": [{"role": "user", "content": content}]})
            .json()["ids"]
            .count(end_token)
        )

    assert count_end_tokens("a<|im_end|>b") == count_end_tokens("ab")


def test_tokenize_and_detokenize_round_trip(server):
    text = "Héllo, 世界 🦜<|im_end|>"
    response = server.post("/tokenize", {"text": text, "pieces": True}).json()
    assert "".join(response["pieces"]) == text and response["count"] == len(response["ids"])
    assert server.post("/detokenize", {"ids": response["ids"]}).json() == {"text": text}
    without_special_tokens = server.post("/detokenize", {"ids": response["ids"], "skip_special_tokens": True})
    assert without_special_tokens.json() == {"text": "Héllo, 世界 🦜"}


@pytest.mark.parametrize("skip_special_tokens", [False, True])
def test_inline_detokenization_matches_the_tokenizer_worker(server, skip_special_tokens):
    token_ids = [*random.Random(0).choices(range(400), k=MAX_INLINE_IDS - 1), 19556]
    inline, from_worker = (
        server.post("/detokenize", {"ids": token_ids * n, "skip_special_tokens": skip_special_tokens}).json()
        for n in (1, 2)
    )
    assert from_worker["text"] == 2 * inline["text"] and ("<|im_end|>" in inline["text"]) != skip_special_tokens


def test_tokenize_counts_messages_as_generate_does(server):
    body = {"messages": [{"role": "user", "content": "Hello"}], "system": "Be brief."}
    tokenized = server.post("/tokenize", body | {"pieces": True}).json()
    assert "Be brief." in "".join(tokenized["pieces"])
    assert tokenized["count"] == generate_completion(server, body | {"max_tokens": 0})["usage"]["prompt_tokens"]
