"""The real SmolVLM-256M against transformers. Each tile takes seconds to encode, so there are few."""

import json

import pytest

from server.models.resolver import resolve_model
from server.multimodal.placeholders import load_smolvlm_layout
from server.workers.tokenizer_worker import load_tokenizer
from tests import servers
from tests.multimodal.make_reference import CHATS, MODEL, QUESTION, REFERENCE, SIZES, run_length_encode
from tests.multimodal.media_inputs import draw_shape, encode_image, make_image_part, make_user_message, to_data_url

EXPECTED = json.loads(REFERENCE.read_text())


@pytest.fixture(scope="module")
def vision_server():
    with servers.start_server("--tokens", 2048, "-t", 2, model=MODEL) as running:
        yield running


def generate_response(server, *messages):
    body = {"messages": messages, "max_tokens": 12, "temperature": 0, "logprobs": True}
    return server.post("/generate", body).json()


@pytest.mark.parametrize("name", CHATS)
def test_ids_equal_those_of_transformers(vision_server, name):
    tiled, turns = CHATS[name]

    def build_part(text_or_size):
        return (
            text_or_size
            if isinstance(text_or_size, str)
            else make_image_part(encode_image(draw_shape(size=text_or_size), "JPEG"), detail=None if tiled else "low")
        )

    messages = [make_user_message(*map(build_part, parts)) | {"role": role} for role, parts in turns]
    assert (
        run_length_encode(vision_server.post("/tokenize", {"messages": messages}).json()["ids"])
        == EXPECTED["ids"][name]
    )


def test_placeholders_computed_from_the_config_equal_those_of_transformers():
    model = resolve_model(MODEL, with_weights=False)
    layout, tokenizer = load_smolvlm_layout(model.config_directory), load_tokenizer(model)
    grids = {f"{width}x{height}": layout.compute_grid(width, height) for width, height in SIZES}
    for name, grid in (grids | {"low": layout.compute_grid(640, 480, low=True)}).items():
        text = f"<|im_start|>User:{layout.render_placeholder(grid)}Describe it.<end_of_utterance>\nAssistant:"
        assert run_length_encode(tokenizer.encode(text)) == EXPECTED["ids"][name]


def test_placeholder_text_from_a_user_stays_text(vision_server):
    text = "<image><fake_token_around_image><|media|goes|here|>"
    result = vision_server.post(
        "/tokenize",
        {"messages": [make_user_message(make_image_part(draw_shape(), detail="low"), text)], "pieces": True},
    ).json()
    assert (result["ids"].count(49190), result["ids"].count(49189)) == (64, 2) and text in "".join(result["pieces"])


def test_an_image_description_matches_transformers_with_custom_and_ggml_kernels(vision_server):
    question, expected = (
        make_user_message(make_image_part(draw_shape(), detail="low"), QUESTION),
        EXPECTED["red circle"],
    )
    with servers.start_server("--tokens", 2048, "-t", 2, "--kernels", "stock", model=MODEL) as ggml_server:
        responses = [generate_response(server, question) for server in (vision_server, ggml_server)]
    for response in responses:
        assert response["text"] == expected["text"] and "red" in response["text"].lower()
        assert [token["logprob"] for token in response["logprobs"]] == pytest.approx(expected["logprobs"][:-1], abs=0.3)
    follow_up = generate_response(
        vision_server,
        question,
        {"role": "assistant", "content": expected["text"].strip()},
        make_user_message("What shape is it?"),
    )
    assert "circle" in follow_up["text"].lower()
    assert follow_up["usage"]["cached_tokens"] >= responses[0]["usage"]["prompt_tokens"]


def test_a_tiled_image_is_described(vision_server):
    response = generate_response(
        vision_server, make_user_message(make_image_part(draw_shape("green", "square", (800, 200))), QUESTION)
    )
    assert "green" in response["text"].lower() and response["usage"]["prompt_tokens"] > 5 * 64


def test_video_frames_are_described(vision_server):
    frames = [to_data_url(draw_shape("blue", "square")), to_data_url(draw_shape("blue", "circle"))]
    assert (
        "blue"
        in generate_response(vision_server, make_user_message({"type": "video", "video": frames}, QUESTION))[
            "text"
        ].lower()
    )
