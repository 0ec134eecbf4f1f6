"""Compares the engine's handling of media with mtmd's helper, which evaluates one prompt at a time."""

import ctypes
import gc
import itertools
from contextlib import closing, contextmanager

import llama_cpp
import numpy as np
import pytest
from llama_cpp import mtmd_cpp as mtmd

from server.backend.batch import ScheduledChunk
from server.backend.llama import ContextConfig, LlamaContext
from server.backend.mtmd import MediaChunk, _InputChunks
from server.engine.runners import media_encoder
from server.engine.runners.media_encoder import MediaEncoder
from server.engine.sampler import compute_logprob
from server.engine.startup import load_projector
from server.ipc.engine_messages import PromptMedia
from server.ipc.tokenizer_messages import DecodeMediaRequest
from server.multimodal.media_decoding import decode_media
from tests.engine.driver import Driver, make_request, make_tokens, open_model
from tests.multimodal.media_inputs import encode_image, make_noise_image, make_tone_wav
from tests.multimodal.tiny_multimodal import write_multimodal_model

MODELS = {
    "non-causal": {"vision": "gemma3"},
    "sliding window": {"vision": "gemma3", "architecture": "gemma3"},
    "M-RoPE": {"vision": "qwen2vl_merger", "architecture": "qwen2vl"},
    "recurrent": {"vision": "qwen2vl_merger", "architecture": "lfm2"},
}


class MediaDriver(Driver):
    """Records the result of each encoder call in `encoded`."""

    def __init__(self, model, **options):
        projector_path = model.weights.shards[0].replace("tiny.gguf", "mmproj-tiny.gguf")
        self.projector = load_projector(projector_path, model, options.get("thread_count", 1))
        self.encoder, self.encoded, encode = MediaEncoder(self.projector), [], self.projector.encode
        self.projector.encode = lambda *arguments: self.encoded.append(encode(*arguments)) or self.encoded[-1]
        super().__init__(model, encoder=self.encoder, **options)

    def step(self):
        outputs = super().step()
        self.encoder.run_time_slice()
        return outputs

    def build_request(self, request_id, items, max_tokens=6, **options):
        """Return a request whose prompt is `items`: lists of tokens, and DecodedMedia."""
        prompt, media = [], []
        for item in items:
            spans = []
            for part in [item] if isinstance(item, list) else self.projector.split_media(item):
                spans += [(len(prompt), part.token_count)] if isinstance(part, MediaChunk) else []
                prompt += [7] * part.token_count if isinstance(part, MediaChunk) else part
            media += [PromptMedia(item, spans)] if spans else []
        return make_request(request_id, prompt, max_tokens, media=media, top_logprob_count=0, **options)

    def assert_matches_reference(self, items, result):
        """Assert that the logprobs of `result` match those that mtmd's helper gives for `items`."""
        parts = [
            part for item in items for part in ([item] if isinstance(item, list) else self.projector.split_media(item))
        ]
        logits, position = [], llama_cpp.llama_pos()
        config = ContextConfig(kv_cache_tokens=2048, max_sequences=1, max_batch_tokens=512, thread_count=1)
        with closing(LlamaContext(self.context.model, config)) as context:
            for part in parts + [[token] for token in result.new_tokens]:
                if isinstance(part, MediaChunk):
                    pointers = self.projector._context, context._context, part.pointer
                    assert not mtmd.mtmd_helper_eval_chunk_single(
                        *pointers, position, 0, 512, False, ctypes.pointer(position)
                    )
                    continue
                context.decode([ScheduledChunk(0, position.value, part, 1)])
                position.value += len(part)
                logits.append(context.get_logits(1)[0].copy())
        rows = logits[-len(result.new_tokens) - 1 : -1]
        expected = [compute_logprob(row, token, 0).value for row, token in zip(rows, result.new_tokens, strict=True)]
        assert result.finish_reason == "length" and [each.value for each in result.logprobs] == pytest.approx(
            expected, abs=0.03
        )


def make_image(seed, size=(160, 96)):
    return decode_media(DecodeMediaRequest("image", encode_image(make_noise_image(seed, size))))


@pytest.fixture
def start_driver(tmp_path):
    @contextmanager
    def start(model_options=None, kernels="stock", **options):
        with (
            open_model(write_multimodal_model(tmp_path, **model_options or {}), kernels) as model,
            MediaDriver(model, **options) as driver,
        ):
            yield driver

    return start


@pytest.fixture
def short_time_slices(monkeypatch):
    """Advance the encoder's clock by a second on each call, so that it yields however fast it runs."""
    monkeypatch.setattr(media_encoder, "time", type("Clock", (), {"perf_counter": itertools.count().__next__}))
    monkeypatch.setattr(media_encoder, "TIME_SLICE_SECONDS", 0)


@pytest.mark.parametrize("kernels", ["stock", "auto"])
@pytest.mark.parametrize("name", MODELS)
def test_requests_that_share_a_batch_and_a_cache_match_the_reference(start_driver, short_time_slices, name, kernels):
    start, image, other_image = make_tokens(1, 20), make_image(1), make_image(2, (96, 200))
    prompts = [
        [make_tokens(5, 30)],
        [start, image, make_tokens(2, 5)],
        [start, image, make_tokens(3, 9), other_image, make_tokens(4, 3)],
        [start, other_image, image, make_tokens(2, 5)],
        [image, make_tokens(2, 1)],
    ]
    with start_driver(MODELS[name], kernels, max_batch_tokens=32, drafts=True) as driver:
        for _ in range(2):
            results = driver.run(
                *(driver.build_request(n, items, 12) for n, items in enumerate(prompts)), steps_between=2
            )
            for items, result in zip(prompts, results, strict=True):
                driver.assert_matches_reference(items, result)


@pytest.mark.parametrize("name", MODELS)
def test_requests_are_preempted_and_resumed_when_the_kv_cache_is_small(start_driver, name):
    prompts = [[make_tokens(1, 4), make_image(n % 3), make_tokens(n, 3)] for n in range(5)]
    with start_driver(MODELS[name], kv_cache_tokens=256, max_batch_tokens=32) as driver:
        results = driver.run(*(driver.build_request(n, items, 90) for n, items in enumerate(prompts)))
        for items, result in zip(prompts, results, strict=True):
            driver.assert_matches_reference(items, result)


@pytest.mark.parametrize("vision", ["gemma3", "qwen2vl_merger"])
def test_custom_kernels_match_ggml_on_the_encoder(start_driver, monkeypatch, vision):
    monkeypatch.setattr("server.kernels.autotune.Autotuner.prefers_custom_gemm", lambda *_: True)
    actual = {}
    for kernels in ("stock", "auto"):
        with start_driver({"vision": vision, "quantized": True}, kernels) as driver:
            driver.run(driver.build_request(1, [make_image(1), make_image(2, (96, 200)), make_tokens(2, 5)]))
            actual[kernels] = np.concatenate(driver.encoded)
    assert 0 < (actual["auto"] - actual["stock"]).std() < 0.03 * actual["stock"].std()


def test_long_audio_is_encoded_in_chunks_and_prefilled_in_several_steps(start_driver):
    items = [make_tokens(1, 4), decode_media(DecodeMediaRequest("audio", make_tone_wav(seconds=31))), make_tokens(2, 3)]
    with start_driver({"vision": None, "with_audio": True}, kv_cache_tokens=2048) as driver:
        driver.assert_matches_reference(items, *driver.run(driver.build_request(1, items)))
        assert len(driver.encoded) == 2


def test_a_follow_up_encodes_nothing_and_another_image_shares_no_cell(start_driver):
    with start_driver() as driver:
        first = driver.build_request(1, [make_tokens(1, 8), make_image(1), make_tokens(2, 5)])
        [(start, count)] = first.media[0].spans
        first.message_boundaries = [start]
        driver.run(first)
        [again] = driver.run(driver.build_request(2, [make_tokens(1, 8), make_image(1), make_tokens(3, 5)]))
        assert again.cached_token_count >= start + count and len(driver.encoded) == 1
        [other] = driver.run(driver.build_request(3, [make_tokens(1, 8), make_image(2), make_tokens(2, 5)]))
        [text_only] = driver.run(make_request(4, first.prompt_tokens, 1))
        assert other.cached_token_count == text_only.cached_token_count == start and len(driver.encoded) == 2
        [other_salt] = driver.run(
            driver.build_request(5, [make_tokens(1, 8), make_image(1), make_tokens(3, 5)], cache_salt="another key")
        )
        assert other_salt.cached_token_count == 0 and len(driver.encoded) == 3


def test_choices_of_one_prompt_encode_it_once(start_driver):
    with start_driver() as driver:
        driver.run(*(driver.build_request(n, [make_tokens(1, 8), make_image(1), make_tokens(2, 5)]) for n in range(4)))
        assert len(driver.encoded) == 1


def test_decodes_advance_and_progress_is_reported_while_a_chunk_is_encoded(start_driver, short_time_slices):
    with start_driver() as driver:
        decoding, output_lengths = driver.submit(make_request(1, make_tokens(1, 4), 900)), []
        driver.submit(driver.build_request(2, [make_image(1), make_tokens(2, 5)]))
        while not driver.encoder.is_encoding:
            driver.step()
        while not driver.encoded:
            assert 2 in [output.id for output in driver.step()]
            output_lengths.append(len(decoding.new_tokens))
        assert output_lengths[-1] - output_lengths[0] >= 5


@pytest.mark.parametrize("kernels", ["stock", "auto"])
def test_time_slices_change_no_embedding(start_driver, short_time_slices, kernels):
    with start_driver({"quantized": True}, kernels, thread_count=2) as driver:
        image = make_image(1)
        driver.run(make_request(1, make_tokens(1, 4), 200), driver.build_request(2, [image, make_tokens(2, 5)]))
        [chunk] = [part for part in driver.projector.split_media(image) if isinstance(part, MediaChunk)]
        np.testing.assert_array_equal(driver.encoded[0], driver.projector.encode(chunk, lambda: True))


def test_cancelling_stops_the_encoder_inside_a_chunk_and_frees_the_image(start_driver, short_time_slices):
    items = [make_image(1), make_tokens(2, 5)]
    with start_driver() as driver:
        driver.submit(driver.build_request(1, items))
        while not driver.encoder.is_encoding:
            driver.step()
        driver.runner.cancel(1)
        assert driver.encoded == [None] and not driver.runner.has_requests
        gc.collect()
        assert not any(isinstance(each, _InputChunks) for each in gc.get_objects())
        driver.assert_matches_reference(items, *driver.run(driver.build_request(2, items)))


def test_an_error_in_the_node_callback_reaches_the_engine_loop(start_driver, short_time_slices):
    with start_driver() as driver:
        driver.submit(driver.build_request(1, [make_image(1), make_tokens(2, 5)]))
        while not driver.encoder.is_encoding:
            driver.step()
        driver.projector.visit_node = lambda _: 1 / 0
        with pytest.raises(ZeroDivisionError):
            driver.run()


@pytest.mark.parametrize("name", ["non-causal", "M-RoPE"])
def test_prompt_logprobs_and_resumption_work_with_media(start_driver, name):
    items = [make_tokens(1, 8), make_image(1), make_tokens(2, 5)]
    with start_driver(MODELS[name], max_batch_tokens=32) as driver:
        [generated] = driver.run(driver.build_request(1, items))
        [scored] = driver.run(
            scoring := driver.build_request(2, [*items, generated.new_tokens], 0, prompt_logprobs=True)
        )
        [resumed] = driver.run(
            driver.build_request(3, items, output_tokens=generated.new_tokens[:2], cache_salt="a new engine")
        )
    assert (
        len(scored.prompt_logprobs) == len(scoring.prompt_tokens) - 1 and resumed.new_tokens == generated.new_tokens[2:]
    )
    values = [each.value for each in scored.prompt_logprobs[-6:]]
    assert values == pytest.approx([each.value for each in generated.logprobs], abs=0.03)


def test_media_that_do_not_match_their_prompt_fail_only_their_request(start_driver):
    with start_driver() as driver:
        image = make_image(1)
        for spans in ([(4, 16)], [(-1, 16)], [(2, 3), (3, 3)]):
            with pytest.raises(ValueError, match="in order, and text must follow"):
                driver.submit(make_request(1, make_tokens(1, 20), 1, media=[PromptMedia(image, spans)]))
        [wrong] = driver.run(make_request(2, make_tokens(1, 20), 1, media=[PromptMedia(image, [(1, 9)])]))
        assert "do not match the projector's layout" in wrong.error
        with pytest.raises(ValueError, match="does not support audio"):
            driver.submit(
                make_request(
                    3,
                    make_tokens(1, 20),
                    1,
                    media=[PromptMedia(decode_media(DecodeMediaRequest("audio", make_tone_wav())), [(1, 16)])],
                )
            )
        image.width += 1
        with pytest.raises(ValueError, match="does not match its size"):
            driver.submit(make_request(4, make_tokens(1, 20), 1, media=[PromptMedia(image, [(1, 16)])]))
