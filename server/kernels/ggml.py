"""The struct layouts and functions of ggml that the kernels use. They hold for one version of llama-cpp-python."""

import ctypes
from typing import Any

import numpy as np
from llama_cpp.llama_cpp import _lib

VERSION = "0.3.38"

TENSOR = np.dtype(  # struct ggml_tensor
    [
        ("type", "i4"),
        ("buffer", "i8"),
        ("ne", "i8", 4),  # element counts, innermost axis first
        ("nb", "i8", 4),  # strides in bytes
        ("op", "i4"),
        ("op_params", "i4", 16),
        ("flags", "i4"),
        ("src", "i8", 10),
        ("view_src", "i8"),
        ("view_offs", "i8"),
        ("address", "i8"),  # ggml's `data`, a name that numpy's records reserve
        ("name", "S64"),
        ("extra", "i8"),
        # ggml's padding, zero in a new tensor. The kernels store an address here: a weight matrix's packed copy,
        # a mask's attention metadata, or the indexes of the cells that this step writes to a KV cache.
        ("user_data", "i8"),
    ],
    align=True,
)
OP_PARAMS_OFFSET = TENSOR.fields["op_params"][1]  # type: ignore[index]
CUSTOM_PARAMS = np.dtype(  # the op_params of a custom operation. ggml reads the first three fields.
    [
        ("function", "i8"),
        ("thread_count", "i4"),
        ("workspace", "i8"),
        ("scale", "f4"),  # attention: the factor of the QK product
        ("builds_metadata", "i4"),  # attention: this node is the first to use its mask
        ("fuses_add", "i4"),  # RMS norm: this node also computes the residual sum
    ],
    align=True,
)
ATTENTION_PARAMS = np.dtype([("scale", "f4"), ("alibi", "f4"), ("soft_cap", "f4")])  # the op_params of FLASH_ATTN_EXT
ALL_THREADS = -1
# A bit of `flags` that ggml does not use: the tensor's data was released, and now reads as zeros.
FLAG_ZEROED = 1 << 30
EVAL_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_int64, ctypes.c_bool, ctypes.c_int64)
CUSTOM_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int32, ctypes.c_int32, ctypes.c_int64)


class _GgmlInitParams(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


class _GgufInitParams(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("context", ctypes.c_void_p))


def call_function(name: str, *arguments: Any, return_type: Any = ctypes.c_int64) -> Any:
    """Call a function of ggml. An int argument may also be a pointer: x86-64 passes both in the same registers."""
    function = _lib[name]
    function.restype = return_type
    return function(*(ctypes.c_int64(int(x)) if isinstance(x, int | np.integer) else x for x in arguments))


def _get_string(function_name: str, *arguments: Any) -> bytes:
    return bytes(call_function(function_name, *arguments, return_type=ctypes.c_char_p) or b"")


def _find_enum_value(name_function: str, name: str) -> int:
    """Return the value for which name_function returns name. Values change between versions, and names do not."""
    return next(value for value in range(128) if _get_string(name_function, value) == name.encode())


def get_type_id(name: str) -> int:
    return _find_enum_value("ggml_type_name", name)


def _get_op_id(name: str) -> int:
    return _find_enum_value("ggml_op_name", name)


F32, F16 = map(get_type_id, ("f32", "f16"))
NONE, CUSTOM, ADD, MUL, RMS_NORM = map(_get_op_id, ("NONE", "CUSTOM", "ADD", "MUL", "RMS_NORM"))
MUL_MAT, MUL_MAT_ID, ARGSORT = map(_get_op_id, ("MUL_MAT", "MUL_MAT_ID", "ARGSORT"))
SET_ROWS, FLASH_ATTN_EXT = map(_get_op_id, ("SET_ROWS", "FLASH_ATTN_EXT"))


def view_memory(address: int, dtype: Any, count: int = 1) -> Any:
    size = np.dtype(dtype).itemsize * count
    return np.frombuffer((ctypes.c_char * size).from_address(int(address)), dtype)


def view_tensor(address: int) -> Any:
    return view_memory(address, TENSOR).view(np.recarray)[0]


def get_tensor_name(address: int) -> bytes:
    return bytes(view_tensor(address)["name"]).partition(b"\0")[0]


def is_file_mapped(address: int) -> bool:
    """Whether a tensor's data is a mapping of its file, whose pages are read again after they are released."""
    buffer = view_tensor(address).buffer
    return bool(buffer) and _get_string("ggml_backend_buffer_name", buffer) == b"CPU_Mapped"


def read_tensor_offsets(path: str) -> dict[bytes, int]:
    """Return the byte offset of each tensor in the GGUF file at path, by name."""
    file = call_function("gguf_init_from_file", path.encode(), _GgufInitParams(True, None))
    data_offset, offsets = call_function("gguf_get_data_offset", file), {}
    for index in range(call_function("gguf_get_n_tensors", file)):
        name = _get_string("gguf_get_tensor_name", file, index)
        offsets[name] = data_offset + call_function("gguf_get_tensor_offset", file, index)
    call_function("gguf_free", file)
    return offsets


class GraphBuilder:
    """Builds and runs ggml graphs outside any model, to time and test the kernels as llama.cpp would run them."""

    def __init__(self, size_bytes: int) -> None:
        self._context = call_function("ggml_init", _GgmlInitParams(size_bytes + (1 << 20), None, False))

    def __enter__(self) -> "GraphBuilder":
        return self

    def __exit__(self, *_: object) -> None:
        call_function("ggml_free", self._context)

    def add_node(self, operation: str, *arguments: Any) -> int:
        return int(call_function(f"ggml_{operation}", self._context, *arguments))

    def add_constant(self, type_id: int, shape: tuple[int, ...], values: Any) -> int:
        """Add a tensor with these values. shape is in numpy's order, and counts weights even if they are quantized."""
        node = self.add_node("new_tensor_4d", type_id, *(*shape[::-1], 1, 1, 1)[:4])
        view_memory(view_tensor(node).address, np.uint8, values.nbytes)[:] = np.frombuffer(values.tobytes(), np.uint8)
        return node

    def build_graph(self, *outputs: int) -> int:
        graph = self.add_node("new_graph")
        for output in outputs:
            call_function("ggml_build_forward_expand", graph, output)
        return graph

    def run(self, graph: int, thread_count: int) -> None:
        call_function("ggml_graph_compute_with_ctx", self._context, graph, thread_count)
