"""/v1/embeddings on a real embedding model, through the openai client."""

import asyncio
import base64
import json
import math
from array import array
from pathlib import Path

import openai
import pytest

from tests import servers
from tests.api.small_server import EMBEDDING_MODEL, FIRST_KEY

REFERENCES = json.loads((Path(__file__).parents[2] / "models" / "references.json").read_text())


@pytest.fixture
def create_embeddings(small_server):
    with openai.OpenAI(base_url=f"{small_server.url}/v1", api_key="first-secret", max_retries=0) as client:
        yield lambda texts, **fields: client.embeddings.create(model=EMBEDDING_MODEL, input=texts, **fields)


def compute_cosine_similarity(a, b):
    return sum(x * y for x, y in zip(a, b, strict=True)) / math.hypot(*a) / math.hypot(*b)


def test_embeddings_match_sentence_transformers(small_server, create_embeddings):
    response = create_embeddings(REFERENCES["sentences"])  # the client requests base64 by default
    assert (response.model, [item.index for item in response.data]) == (EMBEDDING_MODEL, [0, 1, 2, 3])
    assert all(
        compute_cosine_similarity(a.embedding, b) > 0.999
        for a, b in zip(response.data, REFERENCES[EMBEDDING_MODEL], strict=True)
    )
    models = small_server.get("/v1/models", FIRST_KEY).json()["data"]
    assert [model["id"] for model in models] == [servers.MODEL, EMBEDDING_MODEL]


def test_embeddings_through_the_async_client(small_server):
    async def request_embedding():
        async with openai.AsyncOpenAI(base_url=f"{small_server.url}/v1", api_key="first-secret") as client:
            return await client.embeddings.create(model="any", input=REFERENCES["sentences"][0])

    embedding = asyncio.run(request_embedding()).data[0].embedding
    assert compute_cosine_similarity(embedding, REFERENCES[EMBEDDING_MODEL][0]) > 0.999


def test_embedding_formats_dimensions_and_token_ids(create_embeddings):
    floats = create_embeddings("hello", encoding_format="float")
    vector = floats.data[0].embedding
    assert floats.usage.prompt_tokens == 3
    encoded = create_embeddings("hello", encoding_format="base64").data[0].embedding
    assert array("f", base64.b64decode(encoded)).tolist() == vector
    assert create_embeddings([101, 7592, 102]).data[0].embedding == vector
    shortened = create_embeddings("hello", dimensions=32).data[0].embedding
    assert math.hypot(*shortened) == pytest.approx(1) == compute_cosine_similarity(shortened, vector[:32])
    with pytest.raises(openai.BadRequestError, match="384"):
        create_embeddings("hello", dimensions=385)


def test_embeddings_keep_their_order_with_more_inputs_than_the_queue_capacity(create_embeddings):
    data = create_embeddings(["a cat", "taxes", "the sea"] * 40).data
    assert all(compute_cosine_similarity(item.embedding, data[item.index % 3].embedding) > 0.999 for item in data)
    assert len(data) == 120 and compute_cosine_similarity(data[0].embedding, data[1].embedding) < 0.9


def test_an_embedding_input_is_truncated_only_with_truncate(create_embeddings):
    with pytest.raises(openai.BadRequestError, match="602 tokens"):
        create_embeddings("a " * 600)
    response = create_embeddings("a " * 600, extra_body={"truncate": True})
    assert response.truncated["tokens"] + response.usage.prompt_tokens == 602
