from contextlib import closing

import gguf
import numpy as np
import pytest

from server.backend.llama import LlamaContext, LlamaModel
from server.engine.runners.pooling import PoolingRunner
from server.errors import StartupError
from server.ipc.converter_messages import ConvertRequest
from server.ipc.engine_messages import EngineEmbedRequest
from server.models.convert.converter import convert_model
from tests import servers
from tests.engine.driver import POOLING_CONFIG, make_tokens, open_model
from tests.models.checkpoints import BERT, GENERATORS, write_checkpoint
from tests.models.loaded import load_llama
from tests.models.tiny import write_tiny_model

CONFIGS = {"mean": BERT, "cls": BERT, "lasttoken": GENERATORS["qwen3"]}


def write_embedding_model(directory, pooling):
    modules = [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]
    files = {"modules.json": modules, "1_Pooling/config.json": {"pooling_mode": pooling}}
    names = [file.name for file in write_checkpoint(directory, CONFIGS[pooling], files=files).iterdir()]
    convert_model(ConvertRequest("tiny", str(directory), names, "f32"), directory / "model.gguf")
    return directory / "model.gguf"


@pytest.fixture(scope="module", params=CONFIGS)
def path(request, tmp_path_factory):
    return write_embedding_model(tmp_path_factory.mktemp("embedder"), request.param)


@pytest.fixture(params=["stock", "auto"])
def runner(request, path):
    with open_model(path, request.param) as model:
        assert (model.kernel_name == "stock") == (request.param == "stock"), model.kernel_note
        with closing(model.create_context(POOLING_CONFIG)) as context:
            yield PoolingRunner(context)


def compute_reference_embedding(path, tokens):
    with load_llama(path, embedding=True) as model:
        model.tokenize = lambda *_, **__: tokens
        return model.embed("", normalize=True)


def test_sliding_window_layers_and_global_layers_each_keep_their_own_mask(tmp_path):
    path, tokens = (
        write_tiny_model(tmp_path / "model.gguf", "gemma-embedding", pooling=gguf.PoolingType.MEAN),
        make_tokens(1, 100),
    )
    with (
        open_model(path, "auto") as model,
        closing(model.create_context(POOLING_CONFIG)) as context,
    ):
        assert model.kernel_name != "stock", model.kernel_note
        (runner := PoolingRunner(context)).submit(EngineEmbedRequest(0, tokens))
        runner.step()
        actual = np.frombuffer(runner.take_outputs()[0].embedding, np.float32)
    assert actual @ compute_reference_embedding(path, tokens) > 0.9999


def test_batched_inputs_match_the_reference(path, runner):
    random = np.random.default_rng(0)
    inputs = [random.integers(256, size=length).tolist() for length in (1, 2, 9, 5, 7, 60, 61, 3, 128, 4)]
    for request_id, tokens in enumerate(inputs):
        runner.submit(EngineEmbedRequest(request_id, tokens))
    runner.cancel(1)
    batches = []
    while runner.has_requests:
        runner.step()
        batches.append(runner.take_outputs())
    assert [[output.id for output in batch] for batch in batches] == [[0, 2, 3, 4], [5, 6, 7], [8], [9]]
    for output in (output for batch in batches for output in batch):
        assert (output.finish_reason, output.prefilled_token_count) == ("stop", len(inputs[output.id]))
        actual = np.frombuffer(output.embedding, np.float32)
        np.testing.assert_allclose(actual, compute_reference_embedding(path, inputs[output.id]), atol=3e-3)


def test_inputs_that_would_crash_llama_cpp_are_rejected(runner):
    for tokens, message in ([], "1 to 128"), ([1] * 129, "1 to 128"), ([288], "0 to 287"):
        with pytest.raises(ValueError, match=message):
            runner.submit(EngineEmbedRequest(0, tokens))
    assert not runner.has_requests


def test_a_non_finite_embedding_is_an_error(runner, monkeypatch):
    monkeypatch.setattr(LlamaContext, "get_embedding", lambda _, seq_id: np.float32([np.nan if seq_id else 0, 0]))
    for request_id in range(2):
        runner.submit(EngineEmbedRequest(request_id, [5]))
    runner.step()
    assert [(each.finish_reason, each.embedding) for each in runner.take_outputs()] == [
        ("stop", bytes(8)),
        ("error", b""),
    ]


def test_a_reranker_is_rejected_because_its_scores_are_not_embeddings(tmp_path):
    path = write_embedding_model(tmp_path, "cls")
    field = gguf.GGUFReader(path, "r+").fields["bert.pooling_type"]
    field.parts[-1][0] = gguf.PoolingType.RANK
    with pytest.raises(StartupError, match="is a reranker"):
        LlamaModel([str(path)])


def test_minilm_truncates_at_its_max_seq_length():
    with servers.start_server(model="sentence-transformers/all-MiniLM-L6-v2") as server:
        words = ["cat"] * 254 + ["dog"] * 146
        truncated = server.post("/v1/embeddings", {"input": " ".join(words), "truncate": True}).json()
        expected = server.post("/v1/embeddings", {"input": " ".join(words[:254])}).json()
        assert truncated["usage"]["prompt_tokens"] == expected["usage"]["prompt_tokens"] == 256
        assert truncated["data"][0]["embedding"] == pytest.approx(expected["data"][0]["embedding"], abs=1e-4)
        rejected = server.post("/v1/embeddings", {"input": " ".join(words)})
        assert (rejected.status, rejected.json()["error"]["code"]) == (400, "context_length_exceeded")
