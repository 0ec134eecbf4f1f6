"""Images, video and audio in requests, and fetching them from URLs, on a tiny multimodal model."""

import asyncio
import contextlib
import http.server
import threading
from types import SimpleNamespace

import pytest
from PIL import Image

from server.errors import RequestError
from server.http.http_errors import get_error_status
from server.multimodal.media_decoding import decode_media
from server.serving import media_fetch, media_loader
from server.serving.params import MediaSource
from server.serving.served_model import ServerState
from server.settings import Settings
from tests import servers
from tests.multimodal.media_inputs import (
    encode_image,
    make_audio_part,
    make_image_part,
    make_noise_image,
    make_tone_wav,
    make_user_message,
    to_data_url,
)
from tests.multimodal.tiny_multimodal import write_multimodal_model

GREEDY = {"max_tokens": 8, "temperature": 0, "ignore_eos": True, "logprobs": True}


class MediaHostHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requested_paths.append(self.path)
        name, _, target = self.path[1:].partition("?")
        self.send_response({"to": 302, "loop": 302, "missing": 404}.get(name, 200))
        self.send_header("Location", target or self.path)
        self.end_headers()
        with contextlib.suppress(OSError):
            for _ in range(21 if name == "large" else 0):
                self.wfile.write(bytes(1 << 20))
            if name == "slow":
                self.rfile.read()  # blocks until the client closes the connection
            self.wfile.write(encode_image(make_noise_image(1)))

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def start_media_host():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), MediaHostHandler) as media_host:
        media_host.requested_paths, media_host.host = [], f"127.0.0.1:{media_host.server_port}"
        threading.Thread(target=media_host.serve_forever, args=[0.01], daemon=True).start()
        yield media_host
        media_host.shutdown()


@pytest.fixture(scope="module")
def media_hosts():
    with start_media_host() as allowed, start_media_host() as other:
        yield allowed, other


@pytest.fixture(scope="module")
def media_server(tmp_path_factory, media_hosts):
    model = write_multimodal_model(tmp_path_factory.mktemp("multimodal"), with_audio=True)
    with servers.start_server("--allow-media-host", media_hosts[0].host, model=model) as server:
        yield server
        assert server.get_load()["media_bytes"] == 0


def post_messages(server, *messages, **fields):
    return server.post("/generate", {"messages": messages, **GREEDY, **fields})


def get_logprobs(server, *parts):
    response = post_messages(server, make_user_message(*parts))
    assert response.status == 200, response.body
    return [token["logprob"] for token in response.json()["logprobs"]]


def approximate_logprobs(server, *parts):
    return pytest.approx(get_logprobs(server, *parts), abs=0.02)


def get_error(server, *parts, **fields):
    response = post_messages(server, make_user_message(*parts), **fields)
    assert response.status == 400, response.body
    return response.json()["error"]


def test_every_route_accepts_an_image_and_counts_the_same_tokens(media_server):
    messages = [make_user_message("What is ", make_image_part(make_noise_image(1)), "?")]
    generated = post_messages(media_server, *messages).json()
    chat = media_server.post("/v1/chat/completions", {"messages": messages, "n": 2, **GREEDY}).json()
    streamed = "".join(
        event.get("text", "") for event in media_server.stream("/generate", {"messages": messages, **GREEDY})
    )
    assert {choice["message"]["content"] for choice in chat["choices"]} == {generated["text"], streamed} == {streamed}
    tokenized = media_server.post("/tokenize", {"messages": messages, "pieces": True}).json()
    assert tokenized["count"] == len(tokenized["pieces"]) == generated["usage"]["prompt_tokens"]
    assert media_server.get("/info").json()["model"]["modalities"] == ["text", "image", "video", "audio"]


def test_logprobs_depend_on_the_image_and_the_audio(media_server):
    image_logprobs = get_logprobs(media_server, make_image_part(make_noise_image(1)))
    same_image_as_bmp = make_image_part(encode_image(make_noise_image(1), "BMP"))
    assert image_logprobs == approximate_logprobs(media_server, same_image_as_bmp)
    assert image_logprobs != approximate_logprobs(media_server, make_image_part(make_noise_image(2)))
    audio_logprobs = get_logprobs(media_server, make_audio_part(make_tone_wav(440)))
    assert audio_logprobs != approximate_logprobs(media_server, make_audio_part(make_tone_wav(2000)))


def test_a_video_is_its_frames_in_order(media_server):
    frames = [to_data_url(make_noise_image(seed)) for seed in (3, 4)]
    video = get_logprobs(media_server, {"type": "video", "video": frames})
    assert video == approximate_logprobs(media_server, *(make_image_part(frame, detail="low") for frame in frames))
    assert video != approximate_logprobs(media_server, {"type": "video", "video": frames[::-1]})


def test_the_next_turn_reuses_the_image_from_the_prefix_cache(media_server):
    first = make_user_message(make_image_part(make_noise_image(5)), "What is it?")
    first_prompt_length = post_messages(media_server, first).json()["usage"]["prompt_tokens"]
    history = [first, {"role": "assistant", "content": "Noise."}, make_user_message("Sure?")]
    usage = post_messages(media_server, *history).json()["usage"]
    assert usage["cached_tokens"] >= first_prompt_length


def test_a_prompt_whose_images_exceed_the_context_is_rejected_or_truncated(media_server):
    old_message = make_user_message(*[make_image_part(make_noise_image(6))] * 50)
    error = get_error(media_server, *old_message["content"], stream=True)
    assert error["code"] == "context_length_exceeded"
    truncated = post_messages(
        media_server,
        old_message,
        {"role": "assistant", "content": "Yes."},
        make_user_message(make_image_part(make_noise_image(7))),
        truncate=True,
    ).json()
    assert truncated["truncated"]["messages"] == 2
    expected = approximate_logprobs(media_server, make_image_part(make_noise_image(7)))
    assert [token["logprob"] for token in truncated["logprobs"]] == expected


def test_a_rejection_names_the_content_part(media_server):
    error = get_error(
        media_server,
        "Look",
        {"type": "video", "video": [to_data_url(make_noise_image(1)), to_data_url(b"no")]},
        system="Hi",
    )
    assert (error["param"], error["code"]) == ("messages[0].content[1].video[1]", "invalid_media")
    assert "needs image_url" in get_error(media_server, {"type": "image_url"})["message"]
    assert "limit is 256" in get_error(media_server, {"type": "video", "video": ["data:,"] * 257})["message"]
    assert "not a WAV" in get_error(media_server, make_audio_part(b"OggS"))["message"]


def test_a_request_above_its_limit_of_decoded_bytes_is_rejected(media_server):
    large_image = make_image_part(make_noise_image(1, (1, 1)).resize((2048, 2048)))
    response = media_server.post("/v1/chat/completions", {"messages": [make_user_message(large_image)], "n": 32})
    assert response.status == 400 and response.json()["error"]["code"] == "too_much_media"


def test_media_is_rejected_while_the_media_buffers_are_full(monkeypatch):
    async def decode_in_process(call, client):
        return decode_media(call)

    monkeypatch.setattr(media_loader, "MAX_TOTAL_MEDIA_BYTES", 64 * 48 * 3)
    source = MediaSource("part", "image", to_data_url(make_noise_image(1)))
    model = SimpleNamespace(
        server=ServerState(Settings()),
        tokenizer_pool=SimpleNamespace(decode_media=decode_in_process),
        engine=SimpleNamespace(info=SimpleNamespace(audio_sample_rate=0)),
    )
    first, second = media_loader.MediaLoader(model, ""), media_loader.MediaLoader(model, "")
    decoded_image = asyncio.run(first._decode(source))
    with pytest.raises(RequestError) as raised:
        asyncio.run(second._decode(source))
    first.release()
    assert not decoded_image.data
    assert (get_error_status(raised.value), raised.value.code) == (503, "server_busy")
    assert asyncio.run(second._decode(source)).width == 64


def test_media_are_released_when_the_client_disconnects(media_server):
    body = {"messages": [make_user_message(make_image_part(make_noise_image(8)))], **GREEDY, "max_tokens": -1, "n": 128}
    events = media_server.stream("/v1/chat/completions", body)
    next(events)
    assert media_server.get_load()["media_bytes"] == 64 * 48 * 3 * 32
    events.close()
    servers.wait_until(lambda: media_server.get_load()["media_bytes"] == media_server.get_load()["kv_used"] == 0)


def test_a_request_with_an_image_resumes_after_the_engine_is_killed(media_server):
    body = {
        "messages": [make_user_message(make_image_part(make_noise_image(9)), "Go on")],
        **GREEDY,
        "max_tokens": 1900,
        "logit_bias": {300: 100},
    }
    events, [engine] = media_server.stream("/generate", body), media_server.find_children("engine")
    first = next(events)
    engine.kill()
    resumed = [token["logprob"] for event in (first, *events) for token in event.get("logprobs", [])]
    uninterrupted = [token["logprob"] for token in media_server.post("/generate", body).json()["logprobs"]]
    assert resumed == pytest.approx(uninterrupted, abs=0.02) and media_server.get_load()["restarts"] == 1


def test_an_allowed_host_is_fetched_through_redirects(media_server, media_hosts):
    expected = get_logprobs(media_server, make_image_part(make_noise_image(1)))
    for path in ("image", "to?/image", f"to?http://{media_hosts[0].host}/image"):
        assert approximate_logprobs(media_server, make_image_part(f"http://{media_hosts[0].host}/{path}")) == expected


@pytest.mark.parametrize(
    "url",
    [
        "http://{other}/image",
        "http://{allowed}@{other}/image",
        "http://{other}/{allowed}",
        "http://{allowed}/to?http://{other}/image",
        "http://{allowed}/to?//{other}/image",
        "http://{allowed}/to?file://{file}",
        "file://{file}",
        "file://{allowed}{file}",
        "{file}",
    ],
)
def test_other_hosts_and_local_files_are_not_fetched(media_server, media_hosts, tmp_path, url):
    (file := tmp_path / "image.png").write_bytes(encode_image(make_noise_image(1)))
    error = get_error(
        media_server, make_image_part(url.format(allowed=media_hosts[0].host, other=media_hosts[1].host, file=file))
    )
    assert error["code"] == "media_not_allowed" and not media_hosts[1].requested_paths


@pytest.mark.parametrize(
    ("path", "reason"),
    [("missing", "answered 404"), ("loop", "more than 3 times"), ("large", "larger than the limit"), ("\n", "valid")],
)
def test_a_failed_fetch_reports_its_cause(media_server, media_hosts, path, reason):
    assert reason in get_error(media_server, make_image_part(f"http://{media_hosts[0].host}/{path}"))["message"]
    assert media_hosts[0].host not in media_server.read_log()


def test_a_fetch_times_out_and_a_bare_host_allows_only_default_ports(media_hosts, monkeypatch):
    monkeypatch.setattr(media_fetch, "FETCH_TIMEOUT", 0.2)
    with pytest.raises(RequestError, match="longer than the limit"):
        asyncio.run(media_fetch.fetch_media(f"http://{media_hosts[0].host}/slow", [media_hosts[0].host]))
    with pytest.raises(RequestError) as raised:
        asyncio.run(media_fetch.fetch_media(f"http://{media_hosts[0].host}/image", ["127.0.0.1"]))
    assert raised.value.code == "media_not_allowed"


def test_an_unsupported_modality_is_rejected(tmp_path, media_hosts):
    parts = [
        make_image_part(make_noise_image(1)),
        {"type": "video", "video": [to_data_url(make_noise_image(1))]},
        make_audio_part(make_tone_wav()),
    ]
    with servers.start_server("--mmproj", "none", model=write_multimodal_model(tmp_path)) as text_server:
        assert text_server.get("/info").json()["model"]["modalities"] == ["text"]
        assert {get_error(text_server, part)["code"] for part in parts} == {"modality_not_supported"}
    projector = (tmp_path / "mmproj-tiny.gguf").rename(tmp_path / "projector.bin")
    with servers.start_server("--mmproj", projector, "--low", model=tmp_path / "tiny.gguf") as vision_server:
        assert [post_messages(vision_server, make_user_message(part)).status for part in parts] == [200, 200, 400]
        remote_image = make_image_part(f"http://{media_hosts[0].host}/image")
        assert get_error(vision_server, remote_image)["code"] == "media_not_allowed"


def test_a_large_noncausal_image_is_scaled_to_fit_one_batch(tmp_path):
    with servers.start_server("--tokens", 2048, model=write_multimodal_model(tmp_path, "gemma4uv")) as server:
        for size in [(1920, 1080), (2048, 2048), (4000, 40)]:
            response = post_messages(server, make_user_message(make_image_part(Image.new("RGB", size, "red"))))
            assert response.status == 200, response.body
            assert 300 < response.json()["usage"]["prompt_tokens"] < 600
