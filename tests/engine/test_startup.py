import ctypes
from unittest import mock

import llama_cpp
import numpy as np
import pytest
from msgspec.structs import replace

from server.backend.llama import LlamaModel
from server.engine import model_loader, startup
from server.errors import StartupError
from server.ipc.engine_messages import EngineConfig
from server.kernels import ggml, packed_weights, workspace
from tests.engine.driver import Driver, make_request, make_tokens, open_model
from tests.models.tiny import write_tiny_model


def generate_tokens(model):
    with Driver(model) as driver:
        (result,) = driver.run(make_request(0, make_tokens(1, 10), 10, top_logprob_count=1))
    return replace(result, queue_seconds=0)


def make_faulty_packer(change):
    """Return a faulty packing function, which applies `change` to the Q8_0 scales of the output matrix."""
    pack = packed_weights.pack_rows

    def pack_wrongly(form, instructions, rows, *destination):
        if len(rows) == 384:
            scales = rows.reshape(-1, 34).view(np.float16)[:, 0]
            scales[:] = change(scales)
        pack(form, instructions, rows, *destination)

    return pack_wrongly


def raise_permission_error(*_):
    raise PermissionError(13, "Permission denied", "/home/someone/model.gguf")


@pytest.mark.parametrize(
    ("pack", "cause"),
    [
        (make_faulty_packer(lambda scales: np.where(np.arange(len(scales)) % 4, scales, 0)), "differ from stock's"),
        (make_faulty_packer(lambda scales: 2 * scales), "differ from stock's by"),
        (make_faulty_packer(lambda scales: np.append(scales[1:], np.nan)), "not finite"),
        (raise_permission_error, "PermissionError"),
    ],
    ids=["a block left out", "wrong scale", "one NaN", "an exception"],
)
def test_faulty_custom_kernels_fall_back_to_ggml(tiny_path, monkeypatch, pack, cause):
    monkeypatch.setattr(packed_weights, "pack_rows", pack)
    with open_model(tiny_path, "auto") as model, open_model(tiny_path) as ggml_model:
        assert model.kernel_name == "stock" and cause in model.kernel_note
        assert "/" not in model.kernel_note, "clients read it"
        assert generate_tokens(model) == generate_tokens(ggml_model)


@pytest.mark.parametrize(
    ("target", "value", "note"),
    [
        ("platform.machine", lambda: "aarch64", "need Linux on x86-64"),
        ("server.kernels.isa.list_supported_isas", list, "need AVX2"),
        ("llama_cpp.__version__", "9.9", "need llama-cpp-python"),
    ],
)
def test_ggml_kernels_run_where_custom_ones_cannot_and_the_note_says_why(tiny_path, monkeypatch, target, value, note):
    monkeypatch.setattr(target, value)
    with open_model(tiny_path, "auto") as model:
        assert model.kernel_name == "stock" and note in model.kernel_note


@pytest.fixture
def other_backend():
    """Register a second ggml backend, as a BLAS build has. Yields a function that returns whether it is loaded."""
    name = ctypes.create_string_buffer(b"Other")
    functions = [ctypes.CFUNCTYPE(ctypes.c_int64)(lambda n=n: n) for n in (ctypes.addressof(name), 0)]
    record = (ctypes.c_void_p * 6)(None, *(ctypes.cast(function, ctypes.c_void_p) for function in functions))
    ggml.call_function("ggml_backend_register", record)
    yield lambda: bool(ggml.call_function("ggml_backend_reg_by_name", name))
    ggml.call_function("ggml_backend_unload", record)


@pytest.mark.parametrize("kernels", ["stock", "auto"])
def test_other_backends_are_unloaded_for_the_custom_kernels(tiny_path, other_backend, kernels):
    with open_model(tiny_path, kernels) as model:
        assert other_backend() == (kernels == "stock") == (model.kernel_name == "stock")


def test_the_note_promises_batch_invariance_only_when_ggml_runs_no_matmul_or_attention(tiny_model, tmp_path):
    assert "do not depend on the batch" in tiny_model.kernel_note
    with open_model(write_tiny_model(tmp_path / "capped.gguf", "gemma2", dtype="q8_0"), "auto") as model:
        assert "stock runs 2 other operations" in model.kernel_note


@pytest.mark.parametrize("damage", ["missing", "empty", "truncated", "a shard missing"])
def test_a_load_error_is_one_line_without_the_directory(tmp_path, damage):
    write_tiny_model(tmp_path / "model.gguf", tensors_per_shard=12 if damage == "a shard missing" else 0)
    path, *others = sorted(tmp_path.iterdir())
    if damage in ("empty", "truncated"):
        path.write_bytes(path.read_bytes()[: 0 if damage == "empty" else -5000])
    else:
        [path, *others][-1].unlink()
    with pytest.raises(StartupError, match=f"cannot load {path.name}: .{{10}}") as caught:
        LlamaModel([str(path)])
    assert str(tmp_path) not in str(caught.value) and "\n" not in str(caught.value)


def test_a_causal_model_is_rejected_as_an_embedding_model(tiny_path):
    with pytest.raises(StartupError, match="--embedding-model needs"):
        startup.start_runners(
            EngineConfig([str(tiny_path)], [str(tiny_path)], thread_count=1, kv_cache_tokens=256, kernels="stock")
        )


@pytest.mark.parametrize("low_memory", [False, True])
def test_the_vocabulary_is_indexed_at_startup_unless_memory_is_low(tiny_path, low_memory):
    runners = startup.start_runners(
        EngineConfig([str(tiny_path)], thread_count=1, kv_cache_tokens=256, kernels="stock", low_memory=low_memory)
    )
    assert ("_tokenizer" in vars(runners.generation_runner.grammar_compiler)) != low_memory


def test_a_default_kv_cache_shrinks_until_it_fits_but_an_explicit_one_does_not(tiny_path, monkeypatch):
    create_context = model_loader.LoadedModel.create_context

    def create_on_small_device(self, config):
        if config.kv_cache_tokens > 3000:
            raise StartupError("out of memory")
        return create_context(self, config)

    monkeypatch.setattr(model_loader.LoadedModel, "create_context", create_on_small_device)
    assert (
        startup.start_runners(EngineConfig([str(tiny_path)], thread_count=1, kernels="stock")).info.kv_cache_tokens
        == 2048
    )
    with pytest.raises(StartupError, match="out of memory"):
        startup.start_runners(EngineConfig([str(tiny_path)], thread_count=1, kv_cache_tokens=4096, kernels="stock"))


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
@pytest.mark.parametrize(
    "options",
    [{"max_sequences": 256, "low_memory": True}, {"max_sequences": 1, "kv_cache_tokens": 8}],
    ids=["max", "min"],
)
def test_extreme_settings_serve_a_full_batch(tmp_path, architecture, options):
    config = EngineConfig(
        [str(write_tiny_model(tmp_path / "model.gguf", architecture))], thread_count=1, kernels="stock", **options
    )
    runner, finish_reasons = startup.start_runners(config).generation_runner, []
    for request_id in range(config.max_sequences):
        runner.submit(make_request(request_id, make_tokens(request_id, 3), 4))
    while runner.has_requests:
        runner.step()
        finish_reasons += [output.finish_reason for output in runner.take_outputs() if output.finish_reason]
    assert finish_reasons == ["length"] * config.max_sequences


def test_a_model_that_llama_cpp_saved_with_no_pooling_generates(tmp_path):
    with open_model(write_tiny_model(tmp_path / "model.gguf", pooling=2**32 - 1)) as model:
        assert not model.weights.is_embedding_model and len(generate_tokens(model).new_tokens) == 10


def test_a_model_with_too_many_attention_masks_runs_on_ggml_kernels(tmp_path, monkeypatch):
    monkeypatch.setattr(workspace, "MAX_ATTENTION_MASKS", 3)
    with open_model(write_tiny_model(tmp_path / "model.gguf", "gemma4"), "auto") as model:
        assert (model.kernel_name, model.kernel_note) == ("stock", "the custom kernels take at most 3 attention masks")


def test_a_recurrent_state_is_copied_with_no_range_since_some_hybrids_abort_on_one(tmp_path):
    with open_model(write_tiny_model(tmp_path / "model.gguf", "lfm2")) as model, Driver(model) as driver:
        with mock.patch.object(llama_cpp, "llama_memory_seq_cp", wraps=llama_cpp.llama_memory_seq_cp) as copy:
            driver.run(make_request(0, make_tokens(1, 30), 2), make_request(1, make_tokens(1, 30), 2))
        assert {call.args[3:] for call in copy.call_args_list} == {(0, -1)}


def test_architectures_that_llama_cpp_mishandles_are_rejected_or_limited_to_one_sequence(tiny_path, monkeypatch):
    def create_context_as(architecture):
        monkeypatch.setattr(LlamaModel, "_get_metadata", lambda _, key: architecture * (key == "general.architecture"))
        return startup.start_runners(
            EngineConfig([str(tiny_path)], thread_count=1, kernels="stock", low_memory=True)
        ).contexts[0]

    assert (create_context_as("llama").max_sequences, create_context_as("plamo2").max_sequences) == (36, 1)
    with pytest.raises(StartupError, match="cogvlm models cannot be served"):
        create_context_as("cogvlm")


def test_recurrent_models_get_as_many_sequences_as_memory_allows(tmp_path, monkeypatch):
    path = write_tiny_model(tmp_path / "model.gguf", "mamba")
    state_bytes = 2 * 4 * 128 * (16 + 3)  # layers, bytes, channels, and each one's state and past inputs

    def get_max_sequences(free_bytes):
        monkeypatch.setattr(startup.resources, "get_free_memory", lambda: path.stat().st_size + free_bytes)
        return (
            startup.start_runners(EngineConfig([str(path)], thread_count=1, kernels="stock")).contexts[0].max_sequences
        )

    assert [
        get_max_sequences(free_bytes) for free_bytes in (1 << 30, 4 * 10 * state_bytes + state_bytes, -1 << 20)
    ] == [36, 10, 1]
