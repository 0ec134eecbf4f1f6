"""The Ollama API through the ollama package, with only its host changed."""

import json
import math

import gguf
import ollama
import pytest

from server.models.description import FILE_TYPE_NAMES
from tests import servers
from tests.api.canned_server import CONTEXT_LENGTH, KEEP_ALIVE_SECONDS, format_tool_call
from tests.servers import MODEL

EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
QUESTION = {"role": "user", "content": "What is the weather in Oslo?"}


def get_weather(city: str) -> str:
    """The weather in a city."""
    return f"Snow in {city}"


def test_a_real_model_chats_generates_and_follows_a_format(server):
    client, options = ollama.Client(server.url), {"temperature": 0, "num_predict": 30, "num_ctx": 8192}
    chat = client.chat(MODEL, [{"role": "user", "content": "Name the capital of France."}], options=options)
    assert "Paris" in chat.message.content and chat.done_reason == "stop" and chat.eval_duration > 0
    parts = list(client.generate(MODEL, "Name the capital of France.", stream=True, options=options))
    assert "".join(part.response for part in parts) == chat.message.content
    assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
    assert parts[-1].prompt_eval_count == chat.prompt_eval_count
    raw = client.generate(MODEL, "1, 2, 3,", raw=True, options=options | {"num_predict": 2}, logprobs=True)
    assert (raw.response, raw.done_reason, len(raw.logprobs)) == (" 4", "length", 2)
    schema = {"type": "object", "properties": {"cold": {"type": "boolean"}}, "required": ["cold"]}
    assert list(json.loads(client.chat(MODEL, [QUESTION], format=schema).message.content)) == ["cold"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop(canned, stream):
    server, engine = canned
    client = ollama.Client(server.url)
    engine.enqueue("<think>A tool knows.</think>" + format_tool_call("get_weather", {"city": "Oslo"}))
    response = client.chat(MODEL, [QUESTION], tools=[get_weather], think=True, stream=stream)
    messages = [part.message for part in (response if stream else [response])]
    (call,) = (call for message in messages for call in message.tool_calls or ())
    assert "".join(message.thinking or "" for message in messages) == "A tool knows."
    result = {"role": "tool", "tool_name": call.function.name, "content": get_weather(**call.function.arguments)}
    engine.enqueue("It is snowing.")
    history = [QUESTION, {"role": "assistant", "tool_calls": [call]}, result]
    assert client.chat(MODEL, history, tools=[get_weather]).message.content == "It is snowing."
    first_prompt, second_prompt = (engine.get_request(index)["prompt"] for index in (-2, -1))
    assert second_prompt.startswith(first_prompt) and "Snow in Oslo" in second_prompt


def test_a_truncated_call_is_not_offered_for_running(canned):
    server, engine = canned
    engine.enqueue(format_tool_call("get_weather", {"city": "Oslo " * 50}))
    response = ollama.Client(server.url).chat(MODEL, [QUESTION], tools=[get_weather], options={"num_predict": 30})
    assert (response.message.tool_calls, response.done_reason) == (None, "length")
    assert "Oslo" in response.message.content


def test_it_streams_by_default_with_keep_alives_and_reports_a_failure(canned):
    server, engine = canned
    engine.enqueue("Hello", delay=4 * KEEP_ALIVE_SECONDS, error=True)
    response = server.post("/api/generate", {"model": MODEL, "prompt": "Hi", "options": {"top_k": 7, "seed": 3}})
    keep_alive, *_, text, failure = map(json.loads, response.body.splitlines())
    assert response.headers["Content-Type"] == "application/x-ndjson"
    assert (keep_alive["response"], text["response"], failure["code"]) == ("", "Hello", "engine_error")
    assert (engine.get_request()["top_k"], engine.get_request()["seed"]) == (7, 3)


def test_the_models_are_listed_and_described(canned):
    client = ollama.Client(canned[0].url)
    (listed,), (loaded,), shown = client.list().models, client.ps().models, client.show("smollm2-135m-instruct:latest")
    assert (listed.model, listed.details.family, listed.details.quantization_level) == (MODEL, "llama", "Q8_0")
    assert listed.size > 135e6 and listed.details.parameter_size == "135M"
    assert loaded.context_length == shown.modelinfo["llama.context_length"] == CONTEXT_LENGTH
    assert shown.capabilities == ["completion", "tools"]
    assert client.generate(MODEL).done_reason == client.chat(MODEL).done_reason == "load"
    assert canned[0].get("/api/version").json()["version"].count(".") == 2


@pytest.mark.parametrize(
    ("path", "body", "status", "code"),
    [
        ("/api/chat", {"model": "llama3.2", "messages": [QUESTION]}, 404, "model_not_found"),
        ("/api/show", {"name": "llama3.2"}, 404, "model_not_found"),
        ("/api/pull", {"model": "llama3.2"}, 403, "pull_not_allowed"),
        ("/api/generate", {"prompt": "Hi", "options": {"mirostat": 2}}, 400, "unsupported_parameter"),
        ("/api/generate", {"prompt": "Hi", "context": [1, 2]}, 400, "unsupported_parameter"),
        ("/api/generate", {"prompt": "Hi", "images": ["AAAA"]}, 400, "modality_not_supported"),
        ("/api/embed", {"input": "Hi"}, 400, "model_not_supported"),
    ],
)
def test_errors_have_ollamas_shape(canned, path, body, status, code):
    response = canned[0].post(path, body)
    assert (response.status, response.json()["code"]) == (status, code)
    assert isinstance(response.json()["error"], str)


def test_file_type_names_are_those_of_the_gguf_package():
    for number, name in FILE_TYPE_NAMES.items():
        assert gguf.LlamaFileType(number).name.partition("_")[2] == name


def test_embeddings_equal_those_of_the_openai_route_and_truncate_by_default():
    with servers.start_server("--kernels", "stock", model=EMBEDDING_MODEL) as server:
        client = ollama.Client(server.url)
        expected = server.post("/v1/embeddings", {"input": "hello"}).json()["data"][0]["embedding"]
        assert client.embed(EMBEDDING_MODEL, "hello").embeddings == [expected]
        assert client.embeddings(EMBEDDING_MODEL, "hello").embedding == expected
        truncated = client.embed(EMBEDDING_MODEL, ["a " * 600], dimensions=16)
        assert truncated.prompt_eval_count == 256 and math.hypot(*truncated.embeddings[0]) == pytest.approx(1)
        with pytest.raises(ollama.ResponseError) as raised:
            client.embed(EMBEDDING_MODEL, "a " * 600, truncate=False)
        assert raised.value.status_code == 400
        assert client.show(EMBEDDING_MODEL).capabilities == ["embedding"]
