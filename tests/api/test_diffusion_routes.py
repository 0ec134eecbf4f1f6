"""The generation routes on two tiny diffusion models that were trained to reverse digits."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from server.cli import read_settings
from server.errors import StartupError
from server.ipc.engine_messages import MASKED_TOKEN, CanvasState
from server.serving.choice_decoder import decode_canvas
from server.serving.diffusion_params import DENOISING_SETTINGS
from tests import servers
from tests.diffusion import task
from tests.models.checkpoints import make_added_token

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
ONE_TOKEN_PER_STEP = {"diffusion_eb_entropy_bound": 0, "diffusion_eb_confidence": 0}
LONG_REQUEST = {
    "prompt": "1",
    "max_tokens": 360,
    "max_denoising_steps": 120,
    "ignore_eos": True,
    "seed": 1,
    **ONE_TOKEN_PER_STEP,
}
TOOLS = [{"type": "function", "function": {"name": "f"}}]
OUT_OF_RANGE = [
    *[("max_denoising_steps", value) for value in (0, 121, 1.5)],
    *[(name, value) for name in DENOISING_SETTINGS[1:] for value in (-1, 1 << 17)],
]


@pytest.fixture(scope="module")
def shifted_server():
    with servers.start_server(model=task.SHIFTED) as server:
        yield server


@pytest.fixture(scope="module")
def unshifted_server():
    with servers.start_server(model=task.UNSHIFTED) as server:
        yield server


@pytest.fixture(scope="module")
def reasoning_server(tmp_path_factory):
    """Serve the shifted model with a long context and two renamed tokens: output before the first 0 is reasoning."""
    model_directory = tmp_path_factory.mktemp("thinker")
    config, tokenizer = (json.loads((task.SHIFTED / name).read_text()) for name in ("config.json", "tokenizer.json"))
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["</think>"] = vocabulary.pop("0")
    tokenizer["added_tokens"][2]["content"] = "<think>"
    tokenizer["added_tokens"].insert(0, make_added_token(vocabulary["</think>"], "</think>"))
    (model_directory / "model.safetensors").write_bytes((task.SHIFTED / "model.safetensors").read_bytes())
    (model_directory / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2048}))
    (model_directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    (model_directory / "chat_template.jinja").write_text(
        "<begin>{{ messages[-1].content.replace('0', '</think>') }}<think>"
    )
    flags = ["--diffusion-canvas", 12, "--diffusion-max-canvas", 600, "--max-denoising-steps", 2]
    flags += ["--diffusion-eb-entropy-bound", 0, "--diffusion-eb-confidence", 0]
    with servers.start_server(*flags, model=model_directory) as server:
        yield server


def generate_completion(server, prompt, **fields):
    response = server.post("/generate", {"prompt": prompt, **fields})
    assert response.status == 200, response.body
    return response.json()


def build_chat_body(text, **fields):
    return {"messages": [{"role": "user", "content": text}], **fields}


def get_rejected_param(server, body, path="/generate"):
    response = server.post(path, body)
    assert response.status == 400, response.body
    return response.json()["error"]["param"]


@pytest.mark.parametrize("fixture_name", ["shifted_server", "unshifted_server"])
def test_held_out_inputs_are_reversed_alone_and_in_a_batch(request, fixture_name):
    server, texts = request.getfixturevalue(fixture_name), task.sample_held_out(200)
    sequential_texts = [generate_completion(server, text, seed=1)["text"] for text in texts]
    with ThreadPoolExecutor(16) as pool:
        concurrent_texts = list(pool.map(lambda text: generate_completion(server, text, seed=1)["text"], texts))
    # The prompts of one request reach the engine together, so they always share forward passes.
    choices = server.post(COMPLETIONS, {"prompt": list(map(task.build_prompt, texts)), "seed": 1}).json()["choices"]
    for outputs in (sequential_texts, concurrent_texts, [choice["text"] for choice in choices]):
        assert sum(output == text[::-1] for output, text in zip(outputs, texts, strict=True)) >= 0.95 * len(texts)


def test_a_completion_has_no_special_tokens_and_reports_its_denoising_steps(shifted_server):
    completion = generate_completion(shifted_server, "31415", skip_special_tokens=False)
    assert (completion["text"], completion["finish_reason"]) == ("51413", "stop")
    assert completion["usage"] == {"prompt_tokens": 7, "completion_tokens": 5, "cached_tokens": 0}
    assert completion["timings"]["denoising_steps"] == 1
    assert completion["timings"]["tokens_per_second"] > 0
    assert generate_completion(shifted_server, "31415", **ONE_TOKEN_PER_STEP)["timings"]["denoising_steps"] >= 6
    limited = generate_completion(shifted_server, "31415", max_denoising_steps=2, **ONE_TOKEN_PER_STEP)
    assert limited["timings"]["denoising_steps"] == 2


@pytest.mark.parametrize(("length", "text"), [(0, ""), (5, "51413")])
def test_a_full_canvas_ends_with_length(shifted_server, length, text):
    completion = generate_completion(shifted_server, "31415", max_tokens=length)
    assert (completion["text"], completion["finish_reason"]) == (text, "length")


def test_a_stream_sends_the_unmasked_prefix_and_the_canvas_of_each_step(shifted_server):
    body = {
        "prompt": "27182818",
        "max_tokens": 12,
        "diffusion_visual": True,
        "diffusion_block_length": 3,
        **ONE_TOKEN_PER_STEP,
    }
    *events, last = shifted_server.stream("/generate", body)
    text, prefixes, steps = "", set(), 0
    for event in events:
        text += event.get("text", "")
        if canvas := event.get("canvas"):
            pieces, steps = canvas["pieces"], steps + 1
            assert (canvas["step"], canvas["max_steps"]) == (steps, 48)
            assert text == "".join(pieces[: [*pieces, None].index(None)])
            assert all(piece in (None, digit) for piece, digit in zip(pieces, "81828172", strict=False))
            prefixes.add(text)
    assert pieces == list("81828172")
    assert len(prefixes - {""}) >= 3
    assert last["timings"]["denoising_steps"] == steps


def test_the_canvas_shows_only_whole_characters_and_no_control_tokens():
    info = SimpleNamespace(pieces=[b"\xc3", b"\xa9", b"<pad>"], control_token_ids={2})
    tokens = [0, 1, 2, 0, MASKED_TOKEN, 1, 9, 0]
    assert decode_canvas(info, CanvasState(1, tokens, end_index=7)) == ["", "é", "", "", None, "", ""]


def test_a_prompt_and_its_canvas_share_the_context(shifted_server, reasoning_server):
    assert get_rejected_param(shifted_server, {"prompt": [1] * 32}) == "prompt"
    for server, length in [(shifted_server, 32), (reasoning_server, 2048)]:
        completion = generate_completion(server, [1] * (length - 3), ignore_eos=True, max_denoising_steps=1)
        assert (completion["usage"]["completion_tokens"], completion["finish_reason"]) == (3, "length")


def test_chat_completions_with_and_without_streaming(shifted_server):
    completion = shifted_server.post(CHAT, build_chat_body("123", n=2)).json()
    assert [choice["message"]["content"] for choice in completion["choices"]] == ["321", "321"]
    assert completion["timings"]["denoising_steps"] == 1
    for visual in (False, True):
        chunks = list(shifted_server.stream(CHAT, build_chat_body("123", diffusion_visual=visual)))
        assert "".join(choice["delta"].get("content", "") for chunk in chunks for choice in chunk["choices"]) == "321"
        assert [chunk["canvas"]["pieces"] for chunk in chunks if "canvas" in chunk] == [list("321")] * visual


def test_a_stop_string_ends_the_completion_and_the_denoising(shifted_server):
    completion = generate_completion(shifted_server, "12345678", stop="65", diffusion_block_length=1)
    assert (completion["text"], completion["finish_reason"]) == ("87", "stop")
    assert completion["timings"]["denoising_steps"] == 4


def test_seed_and_logit_bias_are_honoured(shifted_server):
    first, repeated, other = (
        generate_completion(shifted_server, "12345678", temperature=5, seed=seed)["text"] for seed in (1, 1, 2)
    )
    assert first == repeated != other
    logit_bias = {task.encode_digits("7")[0]: 100}
    assert generate_completion(shifted_server, "123", max_tokens=4, logit_bias=logit_bias)["text"] == "7777"


@pytest.mark.parametrize("fields", [{"diffusion_eb_t_max": 0}, {"diffusion_eb_t_min": 0.9}, {"repeat_penalty": 1}])
def test_compatible_fields_are_accepted(shifted_server, fields):
    assert generate_completion(shifted_server, "123", seed=1, **fields)["text"] == "321"


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": 1025},
        {"logprobs": 0},
        {"json_schema": {"type": "object"}},
        {"repeat_penalty": 1.1},
        {"presence_penalty": 1},
        {"frequency_penalty": -1},
        {"diffusion_visual": True},
        {"temperature": 1, "diffusion_eb_t_min": 0.1},
        {"diffusion_eb_t_min": 0.5, "diffusion_eb_t_max": 0.4},
    ],
)
def test_an_inapplicable_field_is_rejected_by_name(shifted_server, fields):
    for path, body in [
        ("/generate", build_chat_body("1")),
        (CHAT, build_chat_body("1")),
        (COMPLETIONS, {"prompt": "1"}),
    ]:
        assert get_rejected_param(shifted_server, body | fields, path) == next(iter(fields))


@pytest.mark.parametrize(
    ("fields", "expected_param"),
    [
        ({"grammar": 'root ::= "1"'}, "grammar"),
        ({"guided_grammar": 'root ::= "1"'}, "guided_grammar"),
        ({"ebnf": 'root ::= "1"'}, "ebnf"),
        ({"guided_json": {"const": 1}}, "guided_json"),
        ({"guided_regex": "1"}, "guided_regex"),
        ({"regex": "1"}, "regex"),
        ({"guided_choice": ["1"]}, "guided_choice"),
        ({"structured_outputs": {"choice": ["1"]}}, "structured_outputs.choice"),
        ({"structured_outputs": {"json_object": True}}, "structured_outputs.json_object"),
        ({"repetition_penalty": 1.1}, "repetition_penalty"),
    ],
)
def test_a_constraint_is_rejected_by_the_name_that_the_client_sent(shifted_server, fields, expected_param):
    for path, body in [
        ("/generate", build_chat_body("1")),
        (CHAT, build_chat_body("1")),
        (COMPLETIONS, {"prompt": "1"}),
    ]:
        for stream in (False, True):
            response = shifted_server.post(path, body | fields | {"stream": stream})
            assert response.status == 400, response.body
            error = response.json()["error"]
            assert (error["param"], error["code"]) == (expected_param, "unsupported_parameter")


def test_inapplicable_openai_fields_are_rejected_by_name(reasoning_server):
    for fields, expected_param in [
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"tools": TOOLS, "tool_choice": "required"}, "tools"),
        ({"n": 2, "stream": True, "diffusion_visual": True}, "diffusion_visual"),
    ]:
        assert get_rejected_param(reasoning_server, build_chat_body("1", **fields), CHAT) == expected_param


@pytest.mark.parametrize(("name", "value"), OUT_OF_RANGE)
def test_a_value_out_of_range_is_rejected_as_a_field_and_as_a_flag(shifted_server, name, value):
    assert get_rejected_param(shifted_server, {"prompt": "1", name: value}) == name
    with pytest.raises(StartupError, match=(flag := name.replace("_", "-"))):
        read_settings([f"--{flag}={value}"], {})


def test_a_t_max_flag_below_t_min_is_rejected():
    with pytest.raises(StartupError, match="above --diffusion-eb-t-max"):
        read_settings(["--diffusion-eb-t-max", "0.2"], {})


def test_a_causal_model_rejects_diffusion_fields(server):
    for name, value in [*dict.fromkeys(DENOISING_SETTINGS, 1).items(), ("diffusion_visual", True)]:
        assert get_rejected_param(server, build_chat_body("Hi", stream=True, **{name: value}), CHAT) == name
    assert "denoising_steps" not in generate_completion(server, "Hi", max_tokens=1, diffusion_visual=False)["timings"]
    assert server.get("/info").json()["model"]["diffusion"] is False


def test_flags_set_the_defaults(shifted_server, reasoning_server):
    expected_defaults = dict(zip(DENOISING_SETTINGS, [48, 0, 0.8, 0.4, 0.1, 0.005], strict=True))
    assert shifted_server.get("/info").json()["defaults"].items() >= expected_defaults.items()
    info = reasoning_server.get("/info").json()
    assert (info["model"]["diffusion"], info["limits"]["max_canvas"], info["defaults"]["max_tokens"]) == (True, 600, 12)
    completion = generate_completion(reasoning_server, "123", ignore_eos=True)
    assert (completion["usage"]["completion_tokens"], completion["timings"]["denoising_steps"]) == (12, 2)
    completion = generate_completion(reasoning_server, "123", ignore_eos=True, max_tokens=600)
    assert completion["usage"]["completion_tokens"] == 600
    assert get_rejected_param(reasoning_server, {"prompt": "1", "max_tokens": 601}) == "max_tokens"


def test_reasoning_is_returned_in_reasoning_content(reasoning_server):
    completion = generate_completion(reasoning_server, "12034")
    assert (completion["reasoning_content"], completion["text"]) == ("43", "21")


def test_a_client_disconnect_cancels_the_request(reasoning_server):
    with contextlib.closing(reasoning_server.stream("/generate", LONG_REQUEST | {"diffusion_visual": True})) as events:
        next(events)
    reasoning_server.wait_until(lambda: "outcome=cancelled" in reasoning_server.read_log())
    assert reasoning_server.get_load()["running"] == 0


def test_denoising_resumes_from_its_last_step_after_the_engine_is_killed(reasoning_server):
    body = LONG_REQUEST | {"diffusion_visual": True, "diffusion_block_length": 30, "temperature": 2}
    *expected, _ = reasoning_server.stream("/generate", body)
    (engine,), events = reasoning_server.find_children("engine"), []
    for event in reasoning_server.stream("/generate", body):
        events.append(event)
        if event.get("canvas", {}).get("step") == 12:
            engine.kill()
    assert reasoning_server.get_load()["restarts"] == 1
    assert events[:-1] == expected
