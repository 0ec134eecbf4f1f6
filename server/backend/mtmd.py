"""The one wrapper of mtmd: splits an image or audio item into chunks, and encodes a chunk into input embeddings."""

import ctypes
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llama_cpp as lib
import numpy as np
from llama_cpp import mtmd_cpp as mtmd
from numpy.typing import NDArray

from ..errors import StartupError
from ..ipc.engine_messages import DecodedMedia, EngineLayoutRequest
from . import llama

DRY_RUN_IMAGE_SIZE = 224  # pixels per side
PROBE_SIZE = (2730, 1536)  # 16:9, with about the largest area that image decoding produces
GLOBAL_IMAGE_TOKEN = b"<global-img>"  # precedes SmolVLM's downscaled copy of the whole image

mtmd.mtmd_helper_log_set(llama.record_log_message, ctypes.c_void_p())


class _InputChunks:
    """Owns the mtmd_input_chunks of one media item."""

    def __init__(self) -> None:
        self.pointer: Any = mtmd.mtmd_input_chunks_init()
        weakref.finalize(self, mtmd.mtmd_input_chunks_free, self.pointer)


@dataclass
class MediaChunk:
    """The part of an image or audio item that one encoder call processes."""

    owner: _InputChunks
    pointer: Any
    token_count: int  # each token is one embedding, and takes one KV cell
    position_count: int  # less than `token_count` with M-RoPE
    is_causal: bool  # otherwise its tokens attend to each other, so they must share a batch
    axis_count: int  # of a RoPE position

    def build_positions(self, start: int) -> NDArray[np.int32]:
        """Return the RoPE positions of the chunk's tokens from position `start` on, with a row for each axis."""
        if self.axis_count == 1 or not (image := mtmd.mtmd_input_chunk_get_tokens_image(self.pointer)):
            return np.tile(np.arange(start, start + self.token_count, dtype=np.int32), (self.axis_count, 1))
        positions = (mtmd.mtmd_decoder_pos * self.token_count)()
        mtmd.mtmd_helper_image_get_decoder_pos(image, start, positions)
        return np.frombuffer(bytes(positions), np.int32).reshape(-1, 4).T[[0, 2, 1, 3]]  # llama.cpp takes y before x


MediaParts = list[list[int] | MediaChunk]  # runs of text tokens, and the media chunks between them


class Projector:
    def __init__(self, path: str, model: llama.LlamaModel, thread_count: int, image_max_tokens: int = -1) -> None:
        """Images are scaled down to `image_max_tokens`; -1 keeps the model's own limit."""
        self.visit_node: Callable[[int], None] = lambda _: None  # gets each graph node's address before it runs
        self._model = model
        self._should_continue: Callable[[], bool] = lambda: True
        self._is_stopped = False
        self._callback_error: BaseException | None = None
        self._callback = lib.ggml_backend_sched_eval_callback(self._handle_node)
        params = mtmd.mtmd_context_params_default()
        params.n_threads = thread_count
        params.use_gpu = model.gpu_layers > 0
        params.print_timings = params.warmup = False
        params.cb_eval = self._callback
        params.image_max_tokens = image_max_tokens
        llama.logged_errors.clear()
        self._context: Any = mtmd.mtmd_init_from_file(os.fsencode(path), model.pointer, params)
        if not self._context:
            raise StartupError(
                f"llama.cpp cannot use the projector {Path(path).name} with this model: {llama.get_error_cause()}. "
                "Name another with --mmproj, or none with --mmproj none."
            )
        self.modalities = ["text"]
        if mtmd.mtmd_support_vision(self._context):
            self.modalities += ["image", "video"]
        if mtmd.mtmd_support_audio(self._context):
            self.modalities.append("audio")
        self.audio_sample_rate = max(0, mtmd.mtmd_get_audio_sample_rate(self._context))

    def close(self) -> None:
        mtmd.mtmd_free(self._context)
        self._context = None

    def measure_noncausal_tokens(self) -> int:
        """Return the token count of a large image's longest non-causal chunk, or 0 if images are causal."""
        if "image" not in self.modalities or not mtmd.mtmd_decode_use_non_causal(self._context, None):
            return 0
        parts = self.split_media(EngineLayoutRequest(0, "image", *PROBE_SIZE, False))
        return max(part.token_count for part in parts if isinstance(part, MediaChunk))

    def split_media(self, item: DecodedMedia | EngineLayoutRequest) -> MediaParts:
        """Preprocess `item`, on any thread. The chunks of an EngineLayoutRequest have no data to encode."""
        data: Any = item.data if isinstance(item, DecodedMedia) else None
        if item.modality == "audio":
            bitmap = mtmd.mtmd_bitmap_init_from_audio(item.width, ctypes.cast(data, ctypes.POINTER(ctypes.c_float)))
        else:
            bitmap = mtmd.mtmd_bitmap_init(item.width, item.height, ctypes.cast(data, ctypes.POINTER(ctypes.c_uint8)))
        assert bitmap
        chunks = _InputChunks()
        inputs = (ctypes.POINTER(mtmd.mtmd_input_part) * 1)(ctypes.pointer(mtmd.mtmd_input_part(None, bitmap)))
        status = mtmd.mtmd_tokenize_from_parts(self._context, chunks.pointer, inputs, 1, False)
        mtmd.mtmd_bitmap_free(bitmap)
        if status:
            raise ValueError(f"The model's projector cannot preprocess this {item.modality}.")
        parts = [self._get_part(chunks, index) for index in range(mtmd.mtmd_input_chunks_size(chunks.pointer))]
        # SmolVLM also accepts the global image alone, and transformers never gives it a single crop before that.
        if len(parts) >= 5 and (item.low_detail or len(parts) == 5) and isinstance(prefix := parts[-3], list):
            is_global_image = lib.llama_vocab_get_text(self._model.vocabulary, prefix[-1]) == GLOBAL_IMAGE_TOKEN
            return [prefix[-2:], *parts[-2:]] if is_global_image else parts
        return parts

    def _get_part(self, chunks: _InputChunks, index: int) -> list[int] | MediaChunk:
        chunk: Any = mtmd.mtmd_input_chunks_get(chunks.pointer, index)
        token_count = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
        if mtmd.mtmd_input_chunk_get_type(chunk) != mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
            position_count = mtmd.mtmd_input_chunk_get_n_pos(chunk)
            is_causal = not mtmd.mtmd_decode_use_non_causal(self._context, chunk)
            axis_count = 4 if mtmd.mtmd_decode_use_mrope(self._context) else 1
            return MediaChunk(chunks, chunk, token_count, position_count, is_causal, axis_count)
        token_pointer: Any = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.pointer(ctypes.c_size_t()))
        if min(tokens := list(token_pointer[:token_count])) < 0:
            raise ValueError("The model's vocabulary lacks a token that its projector needs.")
        return tokens

    def encode(self, chunk: MediaChunk, should_continue: Callable[[], bool]) -> NDArray[np.float32] | None:
        """Return the embeddings of `chunk`, or None if `should_continue`, called after each graph node, is false."""
        self._should_continue, self._is_stopped = should_continue, False
        status = mtmd.mtmd_encode_chunk(self._context, chunk.pointer)
        self._should_continue = lambda: True
        if self._callback_error:
            raise self._callback_error
        if status:
            raise RuntimeError(f"mtmd_encode_chunk returned {status}: {llama.get_error_cause()}")
        if self._is_stopped:
            return None
        size = chunk.token_count * lib.llama_model_n_embd_inp(self._model.pointer)
        return llama.view_floats(mtmd.mtmd_get_output_embd(self._context), size).reshape(chunk.token_count, -1).copy()

    def dry_run(self, visit_node: Callable[[int], None]) -> None:
        """Encode a black image, and pass each graph node to `visit_node` before it runs."""
        if "image" in self.modalities:
            size = DRY_RUN_IMAGE_SIZE
            parts = self.split_media(DecodedMedia("image", size, size, True, bytes(3 * size * size), b""))
            previous_visitor, self.visit_node = self.visit_node, visit_node
            self.encode(next(part for part in parts if isinstance(part, MediaChunk)), lambda: True)
            self.visit_node = previous_visitor

    def _handle_node(self, node: int, is_before: bool, _user_data: int) -> bool:
        """The `cb_eval` callback. Returns whether to be called after `node` too, and then whether to continue."""
        try:
            if is_before:
                self.visit_node(node)
            elif not self._is_stopped:
                self._is_stopped = not self._should_continue()
        except BaseException as error:  # ctypes would only print it
            self._is_stopped, self._callback_error = True, error
        return is_before or not self._is_stopped
