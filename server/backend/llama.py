"""The one wrapper of llama.cpp: a model's weights, and a context that runs batches on them."""

import ctypes
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import llama_cpp as lib
import numpy as np
from numpy.typing import NDArray

from ..errors import StartupError
from .batch import ScheduledChunk

LOG_ERROR = 4
logged_errors: deque[str] = deque(maxlen=8)


@lib.llama_log_callback  # type: ignore[untyped-decorator]
def record_log_message(level: int, text: bytes, _: int) -> None:
    if level == LOG_ERROR:
        logged_errors.append(text.decode(errors="replace").strip())


lib.llama_log_set(record_log_message, ctypes.c_void_p())
lib.llama_backend_init()


def get_error_cause() -> str:
    """Return the first of `logged_errors`: llama.cpp logs the cause first, and then each caller's failure."""
    return logged_errors[0].split(": ", 1)[-1].partition("\n")[0] if logged_errors else "no reason given"


def will_offload_to_gpu(gpu_layers: int | None) -> bool:
    return gpu_layers != 0 and bool(lib.llama_supports_gpu_offload())


def unload_non_cpu_backends() -> None:
    """Unload all ggml backends but the CPU. BLAS or an idle GPU would take over the operations of large batches."""
    ggml = lib.llama_cpp._lib  # llama_cpp._ggml is a second copy, with its own backend registry
    get_backend, get_name = ggml["ggml_backend_reg_get"], ggml["ggml_backend_reg_name"]
    get_backend.restype, get_name.restype = ctypes.c_void_p, ctypes.c_char_p
    indices = map(ctypes.c_size_t, range(ggml.ggml_backend_reg_count()))
    for backend in [ctypes.c_void_p(get_backend(index)) for index in indices]:
        if get_name(backend) != b"CPU":
            ggml.ggml_backend_unload(backend)


class GraphHook(Protocol):
    """llama.cpp's `cb_eval` callback, which gets each graph node before it runs, and its `user_data`."""

    callback: Any  # the address of a C function
    data: int

    def finish_batch(self) -> None:
        """Called after each batch. Raises if the batch's results are invalid."""


class LlamaModel:
    def __init__(self, shards: list[str], gpu_layers: int | None = None, repack_weights: bool = True) -> None:
        params = lib.llama_model_default_params()
        params.use_extra_bufts = repack_weights  # repack some types for ggml's CPU kernels
        params.n_gpu_layers = (-1 if gpu_layers is None else gpu_layers) if will_offload_to_gpu(gpu_layers) else 0
        logged_errors.clear()
        model = lib.llama_model_load_from_file(shards[0].encode(), params)
        if not model:
            path = Path(shards[0])
            raise StartupError(f"llama.cpp cannot load {path.name}: {get_error_cause().replace(f'{path.parent}/', '')}")
        self.shards, self.pointer = shards, model
        self.vocabulary: Any = lib.llama_model_get_vocab(model)
        self.vocabulary_size = lib.llama_vocab_n_tokens(self.vocabulary)
        self.trained_context_length = lib.llama_model_n_ctx_train(model)
        self.size_bytes = lib.llama_model_size(model)
        self.sliding_window: int = lib.llama_model_n_swa(model)  # positions, or 0
        self.is_recurrent = lib.llama_model_is_recurrent(model) or lib.llama_model_is_hybrid(model)
        layer_count = lib.llama_model_n_layer(model) + 1  # the output counts as one
        self.gpu_layers: int = layer_count if params.n_gpu_layers < 0 else min(layer_count, params.n_gpu_layers)
        self.architecture = self._get_metadata("general.architecture")
        self.is_diffusion: bool = lib.llama_model_is_diffusion(model)
        self.shifts_logits = self._get_metadata("diffusion.shift_logits") != "false"  # a row predicts the next position
        self.bos_token: int = lib.llama_vocab_bos(self.vocabulary)
        self.mask_token: int = lib.llama_vocab_mask(self.vocabulary)
        pooling = self._get_integer_metadata("pooling_type")
        self.has_pooling = 0 < pooling < 2**31  # llama.cpp saves "unspecified" as an unsigned -1
        is_bidirectional = self._get_metadata(f"{self.architecture}.attention.causal") == "false"
        self.is_embedding_model = not self.is_diffusion and (self.has_pooling or is_bidirectional)
        if self.architecture == "cogvlm":
            raise StartupError("cogvlm models cannot be served: llama.cpp gives the logits of the wrong tokens")
        if lib.llama_model_has_encoder(model) and not self.is_embedding_model:
            raise StartupError(f"{self.architecture} models cannot be served: choose a causal or an embedding model")
        if pooling == lib.LLAMA_POOLING_TYPE_RANK:
            raise StartupError(f"{Path(shards[0]).name} is a reranker: choose a causal or an embedding model")
        if self.is_diffusion and self.mask_token < 0:
            raise StartupError(f"{Path(shards[0]).name} is a diffusion model, but it names no mask token")

    def _get_metadata(self, key: str) -> str:
        text = ctypes.create_string_buffer(256)
        lib.llama_model_meta_val_str(self.pointer, key.encode(), text, len(text))
        return text.value.decode()

    def _get_integer_metadata(self, key: str) -> int:
        text = self._get_metadata(f"{self.architecture}.{key}")
        return int(text) if text.isdigit() else 0

    @property
    def end_tokens(self) -> frozenset[int]:
        return frozenset(t for t in range(self.vocabulary_size) if lib.llama_vocab_is_eog(self.vocabulary, t))

    @property
    def kv_bytes_per_token(self) -> int:
        """The KV cache size of one token. It is an upper bound if some layers have no attention."""
        head_count = max(1, lib.llama_model_n_head(self.pointer))
        head_size = lib.llama_model_n_embd(self.pointer) // head_count
        key_size = self._get_integer_metadata("attention.key_length") or head_size
        value_size = self._get_integer_metadata("attention.value_length") or head_size
        kv_head_count = lib.llama_model_n_head_kv(self.pointer) or head_count
        return int(2 * (key_size + value_size) * kv_head_count * lib.llama_model_n_layer(self.pointer))

    def validate_token_ids(self, tokens: list[int]) -> None:
        if min(tokens) < 0 or max(tokens) >= self.vocabulary_size:
            raise ValueError(f"Token ids must be from 0 to {self.vocabulary_size - 1}.")

    def close(self) -> None:
        lib.llama_model_free(self.pointer)


@dataclass(frozen=True, kw_only=True)
class ContextConfig:
    """The size of a llama.cpp context, for serving and for the kernels' self-check."""

    kv_cache_tokens: int  # KV cells, which all sequences share
    max_sequences: int
    max_batch_tokens: int
    thread_count: int
    max_logit_rows: int = 32  # of one batch

    @property
    def batch_capacity(self) -> int:
        """`max_batch_tokens`, raised so that a batch can hold one token of each sequence."""
        return max(self.max_batch_tokens, self.max_sequences)


class LlamaContext:
    """A unified KV cache, and the buffers to run batches of `model` on it."""

    def __init__(self, model: LlamaModel, config: ContextConfig, hook: GraphHook | None = None) -> None:
        self.model, self._hook = model, hook
        self.kv_cache_tokens = config.kv_cache_tokens
        self.max_sequences = config.max_sequences
        self.max_batch_tokens = capacity = config.batch_capacity
        row_count = capacity if model.is_embedding_model else max(config.max_sequences, config.max_logit_rows)
        self.max_logit_rows = min(capacity, row_count)
        self.query_block = 1 if hook or model.gpu_layers else 64  # ggml's CPU attention is slow on fewer queries
        self.supports_rollback = not model.is_recurrent  # a recurrent state cannot return to an earlier position
        # With M-RoPE, a media chunk takes fewer positions than cells. By seq_id: each chunk's end offset and delta.
        self._position_deltas: dict[int, list[tuple[int, int]]] = {}

        params = lib.llama_context_default_params()
        params.n_ctx = max(config.kv_cache_tokens, capacity)
        params.n_seq_max = config.max_sequences
        params.n_outputs_max = self.max_logit_rows
        params.n_batch = params.n_ubatch = capacity
        params.n_threads = params.n_threads_batch = config.thread_count
        params.kv_unified = params.no_perf = True
        params.embeddings = model.is_embedding_model
        params.op_offload = model.gpu_layers > 0  # otherwise long prompts would run on a GPU that has no layer
        if model.is_embedding_model and not model.has_pooling:
            params.pooling_type = lib.LLAMA_POOLING_TYPE_MEAN
        if hook:
            params.cb_eval = ctypes.cast(hook.callback, lib.ggml_backend_sched_eval_callback)
            params.cb_eval_user_data = hook.data
        logged_errors.clear()
        context = lib.llama_init_from_model(model.pointer, params)
        if not context:
            raise StartupError(
                f"llama.cpp cannot allocate a context of {config.kv_cache_tokens} tokens ({get_error_cause()}): "
                "lower --tokens"
            )
        self._context = context
        self._memory: Any = lib.llama_get_memory(context)

        # The arrays of one reusable llama_batch. The rows are token, pos, seq_id and n_seq_id, which is always 1.
        self._batch_rows = np.ones((4, capacity), np.int32)
        self._logit_flags = np.zeros(capacity, np.int8)
        self._seq_id_pointers = self._batch_rows[2].ctypes.data + 4 * np.arange(capacity, dtype=np.uintp)
        token, pos, _, n_seq_id = (row.ctypes.data_as(ctypes.POINTER(ctypes.c_int32)) for row in self._batch_rows)
        seq_id = self._seq_id_pointers.ctypes.data_as(ctypes.POINTER(ctypes.POINTER(ctypes.c_int32)))
        logits = self._logit_flags.ctypes.data_as(ctypes.POINTER(ctypes.c_int8))
        self._batch = lib.llama_batch(0, token, None, pos, n_seq_id, seq_id, logits)

    def decode(self, chunks: Sequence[ScheduledChunk]) -> None:
        """Run `chunks` as one batch."""
        tokens: list[int] = []
        positions: list[int] = []
        seq_ids: list[int] = []
        logit_flags = bytearray()
        if self._position_deltas:
            chunks = [chunk._replace(start=self.get_position(chunk.seq_id, chunk.start)) for chunk in chunks]
        for seq_id, start, chunk_tokens, logit_rows in chunks:
            tokens += chunk_tokens
            positions += range(start, start + len(chunk_tokens))
            seq_ids += [seq_id] * len(chunk_tokens)
            logit_flags += (b"\1" * logit_rows).rjust(len(chunk_tokens), b"\0")
        self._batch.n_tokens = count = len(tokens)
        self._batch_rows[:3, :count] = tokens, positions, seq_ids
        self._logit_flags.data[:count] = memoryview(logit_flags).cast("b")
        self._decode_batch(self._batch)

    def decode_embeddings(
        self, seq_id: int, embeddings: NDArray[np.float32], positions: NDArray[np.int32], is_causal: bool
    ) -> None:
        """Run a batch of input `embeddings`, with no logits. `positions` has a row for each RoPE axis."""
        count, positions, batch = len(embeddings), np.ascontiguousarray(positions), self._batch
        self._batch_rows[2, :count], self._logit_flags[:count] = seq_id, 0
        embd = embeddings.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        pos = positions.ctypes.data_as(ctypes.POINTER(ctypes.c_int32))
        lib.llama_set_causal_attn(self._context, is_causal)
        self._decode_batch(lib.llama_batch(count, None, embd, pos, batch.n_seq_id, batch.seq_id, batch.logits))
        lib.llama_set_causal_attn(self._context, True)

    def add_position_delta(self, seq_id: int, end: int, delta: int) -> None:
        """Record that the media chunk that ends at offset `end` takes `delta` fewer M-RoPE positions than cells."""
        if delta:
            self._position_deltas.setdefault(seq_id, []).append((end, delta))

    def get_position(self, seq_id: int, offset: int) -> int:
        """Return the RoPE position of the token at `offset` in sequence `seq_id`."""
        return offset - sum(delta for end, delta in self._position_deltas.get(seq_id, ()) if end <= offset)

    def _copy_position_deltas(self, source_id: int, target_id: int, length: int) -> None:
        deltas = [(end, delta) for end, delta in self._position_deltas.get(source_id, ()) if end <= length]
        self._position_deltas.pop(target_id, None)
        if deltas:
            self._position_deltas[target_id] = deltas

    def _decode_batch(self, batch: lib.llama_batch) -> None:
        if status := lib.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}: {get_error_cause()}")
        if self._hook:
            self._hook.finish_batch()

    def get_logits(self, row_count: int) -> NDArray[np.float32]:
        """Return a view of the last batch's `row_count` rows of logits, which is valid until the next batch."""
        if not row_count:
            return NO_LOGITS
        size = self.model.vocabulary_size
        return view_floats(lib.llama_get_logits(self._context), row_count * size).reshape(row_count, size)

    @property
    def embedding_dimensions(self) -> int:
        return int(lib.llama_model_n_embd_out(self.model.pointer))

    def get_embedding(self, seq_id: int) -> NDArray[np.float32]:
        return view_floats(lib.llama_get_embeddings_seq(self._context, seq_id), self.embedding_dimensions)

    def copy_prefix(self, source_id: int, target_id: int, length: int) -> None:
        """Share the first `length` cells of sequence `source_id` with the empty sequence `target_id`."""
        # Some hybrid models abort on any range but the whole sequence.
        end = self.get_position(source_id, length) if self.supports_rollback else -1
        lib.llama_memory_seq_cp(self._memory, source_id, target_id, 0, end)
        self._copy_position_deltas(source_id, target_id, length)

    def truncate_sequence(self, seq_id: int, length: int) -> None:
        if self._memory and not lib.llama_memory_seq_rm(self._memory, seq_id, self.get_position(seq_id, length), -1):
            raise RuntimeError(f"llama.cpp cannot roll back sequence {seq_id} to {length} tokens")
        self._copy_position_deltas(seq_id, seq_id, length)

    def can_resume_at(self, seq_id: int, length: int) -> bool:
        """Return whether `seq_id` has every cell that offset `length` attends to. A sliding window evicts old cells."""
        window = self.model.sliding_window
        first_position = max(0, self.get_position(seq_id, length) - window) if window else 0
        return not self.supports_rollback or 0 <= lib.llama_memory_seq_pos_min(self._memory, seq_id) <= first_position

    def get_state_bytes(self, seq_id: int) -> int:
        return int(lib.llama_state_seq_get_size(self._context, seq_id))

    def set_thread_count(self, count: int) -> None:
        """Use `count` compute threads, which must not exceed the `thread_count` of the context's config."""
        lib.llama_set_n_threads(self._context, count, count)

    def close(self) -> None:
        lib.llama_free(self._context)


NO_LOGITS = np.empty((0, 0), np.float32)
_UnboundedFloats = ctypes.c_float * (1 << 40)  # one type for all sizes, because ctypes never frees an array type


def view_floats(pointer: Any, count: int) -> NDArray[np.float32]:
    """Return the `count` floats at `pointer` as an array, without copying them."""
    buffer = memoryview(_UnboundedFloats.from_address(ctypes.addressof(pointer.contents)))
    return np.frombuffer(buffer, np.float32, count)
