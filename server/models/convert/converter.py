"""Convert a Hugging Face checkpoint to one GGUF file, streaming the weights in chunks of rows."""

import ctypes
import math
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as GgmlType
from gguf.utility import LocalTensor
from tqdm import tqdm

from ...errors import StartupError
from ...ipc.converter_messages import ConvertRequest
from ..hf_config import JsonObject, read_json, read_preprocessor_config
from .architectures import (
    Architecture,
    flatten_text_config,
    get_architecture,
    get_head_size,
    make_unsupported_error,
    read_pooling_type,
)
from .chat_settings import write_chat_settings
from .checkpoint import NUMPY_DTYPES, Float32Array, Tensor, read_tensors
from .projector import PROJECTOR
from .rope import write_rope
from .tokenizer_files import read_tokenizer
from .vocabulary import write_vocabulary

DIRECT_DTYPES = ("f32", "f16", "bf16", "q8_0")  # the other dtypes need llama.cpp's quantizer
EMBEDDING_TENSOR, OUTPUT_TENSOR = "token_embd.weight", "output.weight"
F32_TENSORS = ("position_embd.weight", "token_types.weight", "v.position_embd.weight", "v.patch_embd.weight")
MAX_LAYERS = 512  # llama.cpp's limit


def convert_model(request: ConvertRequest, output_path: Path) -> None:
    directory = Path(request.directory)
    config = flatten_text_config(read_json(directory / "config.json"))
    architecture = get_architecture(config)
    if request.projector_only:
        _convert_projector(request, config | {"preprocessor": read_preprocessor_config(directory)}, output_path)
        return
    tokenizer = read_tokenizer(directory, request.files)
    tensors = _map_tensors(read_tensors(directory, request.files), architecture, config)

    writer = gguf.GGUFWriter(None, gguf.MODEL_ARCH_NAMES[architecture.gguf])
    writer.add_name(request.name)
    architecture.write_metadata(writer, config)
    derived_tensors = {}  # tensors that the checkpoint does not store
    if architecture.rope_types and (divisors := write_rope(writer, architecture, config)) is not None:
        derived_tensors["rope_freqs.weight"] = divisors
    if (pooling := read_pooling_type(directory, architecture)) is not None:
        writer.add_pooling_type(pooling)
    elif OUTPUT_TENSOR not in tensors and not config.get("tie_word_embeddings", architecture.ties_embeddings):
        raise StartupError("its weights lack lm_head.weight, and config.json does not tie it to the embeddings.")
    if OUTPUT_TENSOR in tensors and all(
        map(np.array_equal, tensors[OUTPUT_TENSOR].iter_chunks(), tensors[EMBEDDING_TENSOR].iter_chunks())
    ):
        del tensors[OUTPUT_TENSOR]  # llama.cpp then uses the embeddings for both
    token_ids = write_vocabulary(writer, tokenizer, tensors[EMBEDDING_TENSOR].shape[0])
    write_chat_settings(writer, directory, config, tokenizer, token_ids)

    dtype = request.dtype or architecture.dtype
    if dtype in DIRECT_DTYPES:
        _write_gguf(writer, tensors, derived_tensors, architecture, GgmlType[dtype.upper()], output_path)
        return
    unquantized_path = output_path.with_suffix(".exact")
    try:
        _write_gguf(
            writer,
            tensors,
            derived_tensors,
            architecture,
            GgmlType[tensors[EMBEDDING_TENSOR].stored.dtype],
            unquantized_path,
        )
        _quantize_file(unquantized_path, dtype, output_path)
    finally:
        unquantized_path.unlink(missing_ok=True)


def _convert_projector(request: ConvertRequest, config: JsonObject, output_path: Path) -> None:
    """Write the vision projector. llama.cpp's quantizer rejects projectors, so smaller dtypes produce Q8_0."""
    tensors = _map_tensors(read_tensors(Path(request.directory), request.files), PROJECTOR, config)
    writer = gguf.GGUFWriter(None, gguf.MODEL_ARCH_NAMES[PROJECTOR.gguf])
    writer.add_name(request.name)
    PROJECTOR.write_metadata(writer, config)
    dtype = request.dtype if request.dtype in DIRECT_DTYPES else PROJECTOR.dtype
    _write_gguf(writer, tensors, {}, PROJECTOR, GgmlType[dtype.upper()], output_path)


def _map_tensors(
    stored_tensors: dict[str, LocalTensor], architecture: Architecture, config: JsonObject
) -> dict[str, Tensor]:
    """Map the checkpoint's tensors to llama.cpp's names and layouts, dropping those that it does not use."""
    name_map = gguf.get_tensor_name_map(architecture.gguf, min(len(stored_tensors), MAX_LAYERS))
    tensors = {}
    for name, source in stored_tensors.items():
        name = (
            re.sub(architecture.prefix_pattern or "", "", name).replace(".gamma", ".weight").replace(".beta", ".bias")
        )
        if _matches_pattern(architecture.drop_pattern, name):
            continue
        if not (gguf_name := name_map.get_name(name, try_suffixes=(".weight", ".bias"))):
            raise make_unsupported_error(f"the tensor {name}")
        if source.dtype not in NUMPY_DTYPES:
            raise make_unsupported_error(f"the type {source.dtype} of {name}")
        tensor = Tensor(source, transposed=_matches_pattern(architecture.transpose_pattern, name))
        if _matches_pattern(architecture.interleave_pattern, name):
            halves = np.arange(tensor.shape[0]).reshape(-1, 2, get_head_size(config) // 2)
            tensor = replace(tensor, row_order=halves.swapaxes(1, 2).ravel())
        tensors[gguf_name] = tensor
    return tensors


def _matches_pattern(pattern: str | None, name: str) -> bool:
    return bool(pattern and re.search(pattern, name))


def _select_tensor_type(
    name: str, shape: tuple[int, ...], architecture: Architecture, requested_type: GgmlType
) -> GgmlType:
    if len(shape) == 1 or name in F32_TENSORS:
        return GgmlType.F32
    if requested_type == GgmlType.Q8_0 and (
        shape[-1] % gguf.GGML_QUANT_SIZES[requested_type][0] or name in architecture.f16_tensors
    ):
        return GgmlType.F16
    return requested_type


def _write_gguf(
    writer: gguf.GGUFWriter,
    tensors: dict[str, Tensor],
    derived_tensors: dict[str, Float32Array],
    architecture: Architecture,
    requested_type: GgmlType,
    output_path: Path,
) -> None:
    shapes = {name: tensor.shape for name, tensor in (tensors | derived_tensors).items()}
    types = {name: _select_tensor_type(name, shape, architecture, requested_type) for name, shape in shapes.items()}
    sizes = {
        name: math.prod(gguf.quant_shape_to_byte_shape(shapes[name], tensor_type))
        for name, tensor_type in types.items()
    }
    for name, tensor_type in types.items():
        writer.add_tensor_info(name, shapes[name], np.dtype(np.float32), sizes[name], raw_dtype=tensor_type)
    writer.add_file_type(_get_file_type(requested_type.name))
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.write_header_to_file(output_path)
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()

    # GGUFWriter accepts only whole tensors, so the chunks are appended directly.
    progress_bar = tqdm(
        desc=f"Converting to {requested_type.name}", total=sum(sizes.values()), unit="B", unit_scale=True
    )
    with progress_bar, output_path.open("ab") as file:
        for name, tensor_type in types.items():
            writer.write_padding(file, file.tell())
            max_value = np.finfo(np.float16 if tensor_type == GgmlType.F16 else np.float32).max
            for rows in [derived_tensors[name]] if name in derived_tensors else tensors[name].iter_chunks():
                if not np.abs(rows).max() <= max_value:  # also true for NaN
                    raise StartupError(f"{name} holds values that are not finite as {tensor_type.name}.")
                progress_bar.update(file.write(gguf.quantize(rows, tensor_type).tobytes()))
        writer.write_padding(file, file.tell())


def _get_file_type(dtype: str) -> gguf.LlamaFileType:
    return gguf.LlamaFileType["ALL_F32" if dtype.upper() == "F32" else f"MOSTLY_{dtype.upper()}"]


def _quantize_file(source: Path, dtype: str, output_path: Path) -> None:
    import llama_cpp  # a slow import that DIRECT_DTYPES do not need

    log_lines: list[bytes] = []
    with tqdm(desc=f"Quantizing to {dtype.upper()}", unit=" tensors") as progress_bar:

        def handle_log(_level: int, text: bytes, _data: ctypes.c_void_p) -> None:
            log_lines.append(text)
            if progress := re.match(rb"\[ *(\d+)/ *(\d+)\]", text):
                progress_bar.total = int(progress[2])
                progress_bar.update(int(progress[1]) - progress_bar.n)

        callback = llama_cpp.llama_log_callback(handle_log)
        llama_cpp.llama_log_set(callback, ctypes.c_void_p())
        params = llama_cpp.llama_model_quantize_default_params()
        params.ftype, params.max_buf_size = _get_file_type(dtype), 64 << 20
        # Run in a thread, so that the main thread can still handle signals.
        quantize_model = partial(
            llama_cpp.llama_model_quantize, bytes(source), bytes(output_path), ctypes.pointer(params)
        )
        failed = ThreadPoolExecutor(1).submit(quantize_model).result()
        llama_cpp.llama_log_set(llama_cpp.llama_log_callback(), ctypes.c_void_p())
    if failed:
        raise StartupError(log_lines[-1].decode(errors="replace"))
