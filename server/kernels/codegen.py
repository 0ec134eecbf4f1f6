"""numba extensions for the kernels: decorators, raw pointers and atomics."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import cgutils, types
from numba.extending import intrinsic

from ..backend.numba_jit import compile_callback
from .isa import ISAS, IsaBuilder
from .simd import I64, Value

KernelFunction = TypeVar("KernelFunction", bound=Callable[..., Any])


def jit_kernel(function: KernelFunction) -> KernelFunction:
    """Compile a function that only compiled code calls. It allocates nothing and never takes the GIL."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return cast(KernelFunction, numba.njit(error_model="numpy", **options)(function))


def compile_custom_op(function: Callable[[int, int, int, int], None], *variant: str) -> Any:
    """Compile a ggml custom operation. Each thread calls function(node, thread, thread_count, workspace)."""
    function.__qualname__ = "_".join([function.__name__, *variant])  # cached variants must not share a symbol
    return compile_callback(function, "void(int64, int32, int32, int64)")


def simd_function(body: Callable[..., Value | None]) -> Any:
    """Make body, which emits IR through an IsaBuilder, callable from compiled code, where it is inlined.

    The caller passes an ISA's name for the IsaBuilder. A string must be a compile-time constant, and arrives as a str.
    A number arrives as a Value, and a NamedTuple of integers as that NamedTuple of Values. body returns None or an F32.
    """

    def infer_signature(_: Any, *argument_types: Any) -> Any:
        if any(isinstance(each, types.UnicodeType) for each in argument_types):
            return None  # numba then tries again with string literals
        parameter_types = [types.int64 if isinstance(each, types.Integer) else each for each in argument_types]

        def emit_body(context: Any, builder: Any, _: Any, ir_values: Any) -> Any:
            simd = IsaBuilder(builder, ISAS[parameter_types[0].literal_value])
            pairs = zip(parameter_types[1:], ir_values[1:], strict=True)
            result = body(simd, *(_wrap_argument(simd, *pair) for pair in pairs))
            return result.ir if result else context.get_dummy_value()

        return_type = types.void if signature.return_annotation is None else types.float32
        return return_type(*parameter_types), emit_body

    signature = inspect.signature(body)
    parameters = [inspect.Parameter("_", inspect.Parameter.POSITIONAL_ONLY), *signature.parameters.values()]
    infer_signature.__name__ = body.__name__
    infer_signature.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return intrinsic(prefer_literal=True)(infer_signature)


def _wrap_argument(simd: IsaBuilder, numba_type: Any, ir_value: Any) -> Any:
    if isinstance(numba_type, types.StringLiteral):
        return numba_type.literal_value
    if isinstance(numba_type, types.BaseNamedTuple):
        fields = cgutils.unpack_tuple(simd.builder, ir_value, len(numba_type))
        return numba_type.instance_class(*(Value(simd, field) for field in fields))
    return Value(simd, ir_value)


def define_pointer_cast(dtype: Any) -> Any:
    """Return a compiled function that casts an address to a record of dtype or, for a number type, to a pointer."""
    result_type = numba.from_dtype(np.dtype(dtype))
    result_type = result_type if isinstance(result_type, types.Record) else types.CPointer(result_type)

    def cast_pointer(_: Any, address: Any) -> Any:
        def emit_cast(context: Any, builder: Any, _: Any, ir_values: Any) -> Any:
            return builder.inttoptr(ir_values[0], context.get_value_type(result_type))

        return result_type(types.int64), emit_cast

    return intrinsic(cast_pointer)


float32_at, int32_at, int64_at, uint16_at = map(define_pointer_cast, (np.float32, np.int32, np.int64, np.uint16))


@intrinsic  # type: ignore[untyped-decorator]
def atomic_fetch_add(_: Any, address: Any, amount: Any) -> Any:
    """Add amount to the int64 at address, and return its previous value."""

    def emit_atomic_add(context: Any, builder: Any, _: Any, ir_values: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(ir_values[0], I64.as_pointer()), ir_values[1], "acq_rel")

    return types.int64(types.int64, types.int64), emit_atomic_add


sched_yield = types.ExternalFunction("sched_yield", types.int32())


@jit_kernel
def ceil_divide(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor
