"""Loads a model with the custom kernels if they can run here and pass their self-check, and with ggml's otherwise."""

import hashlib
import os
import platform
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import llama_cpp

from ..backend.llama import ContextConfig, LlamaContext, LlamaModel, unload_non_cpu_backends, will_offload_to_gpu
from ..backend.numba_jit import open_cache_directory
from ..backend.resources import get_free_memory
from ..ipc.engine_messages import EngineConfig
from .kernel_self_check import SelfCheckError, check_kernels, create_kernel_hook, run_reference

if TYPE_CHECKING:
    from ..kernels.packed_weights import PackedWeights

CACHE_DIRECTORY = open_cache_directory(__file__)
MAX_PACKED_MEMORY_FRACTION = 0.8  # of the free memory


@dataclass
class LoadedModel:
    weights: LlamaModel
    kernel_note: str  # what the custom kernels cover, or why they are off. Clients read it.
    packed_weights: "PackedWeights | None" = None
    batch_invariant: bool = False  # no matmul or attention is left to ggml

    @property
    def kernel_name(self) -> str:
        return self.packed_weights.isa_name if self.packed_weights else "stock"

    def create_context(self, config: ContextConfig) -> LlamaContext:
        hook = create_kernel_hook(self.packed_weights, config) if self.packed_weights else None
        return LlamaContext(self.weights, config, hook)


def load_model(shards: list[str], config: EngineConfig, thread_count: int) -> LoadedModel:
    if reason := _find_fallback_reason(config):
        return LoadedModel(LlamaModel(shards, config.gpu_layers), reason)
    unload_non_cpu_backends()  # another backend aborts on a custom operation
    marker = _get_skip_repack_marker(shards[0])
    skip_repack = bool(marker and marker.exists())
    model = LlamaModel(shards, repack_weights=not skip_repack)
    try:
        loaded = _enable_custom_kernels(model, thread_count, config.engines_per_host)
    except ImportError:  # a broken installation, which a fallback would hide
        raise
    except Exception as error:
        # Any other error's text may hold a path.
        cause = str(error) if isinstance(error, SelfCheckError) else type(error).__name__
        print(f"The custom kernels are off: {type(error).__name__}: {error}".splitlines()[0], file=sys.stderr)
        model.close()  # packing has released its matrices
        loaded = LoadedModel(LlamaModel(shards), f"the custom kernels failed their check: {cause}")
    if marker and loaded.batch_invariant and not skip_repack:
        marker.touch()
    elif marker and not loaded.batch_invariant:
        marker.unlink(missing_ok=True)
    return loaded


def _get_skip_repack_marker(model_path: str) -> Path | None:
    """The file exists if the last start left no matrix to ggml, whose repacked copies take seconds to make."""
    path_hash = hashlib.sha256(os.fsencode(model_path)).hexdigest()[:16]
    return CACHE_DIRECTORY and CACHE_DIRECTORY / f"{path_hash}.skip-repack"


def _find_fallback_reason(config: EngineConfig) -> str:
    """Return why ggml's kernels must run, or "" if the custom ones may."""
    if config.kernels == "stock":
        return "llama.cpp's own kernels were asked for"
    if will_offload_to_gpu(config.gpu_layers):
        return "a GPU is in use"
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return "the custom kernels need Linux on x86-64"
    try:
        from ..kernels import isa
    except ModuleNotFoundError as error:
        if error.name != f"{__name__.partition('.')[0]}.kernels":  # only the whole package is optional
            raise
        return "the custom kernels are not installed"
    return "" if isa.list_supported_isas() else "the custom kernels need AVX2"


def _enable_custom_kernels(model: LlamaModel, thread_count: int, engines_per_host: int) -> LoadedModel:
    from ..kernels import ggml, isa
    from ..kernels.packed_weights import GraphInspector, PackedWeights
    from ..kernels.workspace import MAX_ATTENTION_MASKS

    if llama_cpp.__version__ != ggml.VERSION:
        return LoadedModel(model, f"the custom kernels need llama-cpp-python {ggml.VERSION}")
    # An MoE that outgrows memory can still run from its file, but packed experts cannot be evicted and read again.
    fits_in_memory = engines_per_host * model.size_bytes < MAX_PACKED_MEMORY_FRACTION * get_free_memory()
    inspector = GraphInspector(include_experts=fits_in_memory)
    reference = run_reference(model, inspector, thread_count)
    if reference.mask_count > MAX_ATTENTION_MASKS:
        return LoadedModel(model, f"the custom kernels take at most {MAX_ATTENTION_MASKS} attention masks")
    packed_weights = PackedWeights(isa.list_supported_isas()[0], inspector.matrices, model.shards, thread_count)
    ggml_node_count = check_kernels(model, packed_weights, reference, thread_count)

    note = f"{packed_weights.matrix_count} matrices ({', '.join(packed_weights.format_names) or 'other types'}); "
    note += (
        f"stock runs {ggml_node_count} other operations" if ggml_node_count else "replies do not depend on the batch"
    )
    return LoadedModel(model, note, packed_weights, batch_invariant=not ggml_node_count)
