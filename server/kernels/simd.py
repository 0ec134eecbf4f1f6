"""SIMD code generation: a small builder of LLVM IR for vector operations that every ISA has.

This code runs once, while numba compiles a kernel. Python loops unroll, and arithmetic on a `Value` emits instructions.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = FLOAT_TYPES = ir.HalfType(), ir.FloatType(), ir.DoubleType()
CACHE_LINE_BYTES = 64
# AMD's Zen keeps a non-temporal prefetch in the L2 cache, where the next tile finds it. Intel's CPUs do not.
USE_NON_TEMPORAL_PREFETCH = binding.get_host_cpu_name().startswith("znver")


def _define_operator(integer_opcode: str, float_opcode: str = "") -> Callable[["Value", Any], "Value"]:
    def emit_operator(self: "Value", other: Any) -> "Value":
        opcode = float_opcode if self.element_type in FLOAT_TYPES else integer_opcode
        return Value(self.simd, getattr(self.simd.builder, opcode)(*self.simd.broadcast_operands(self, other)))

    return emit_operator


class Value:
    """A scalar or a vector in a register. A scalar or Python number that is combined with a vector is broadcast."""

    def __init__(self, simd: "SimdBuilder", ir_value: Any) -> None:
        self.simd, self.ir = simd, ir_value
        self.lanes: int = getattr(ir_value.type, "count", 0)  # 0 for a scalar
        self.element_type = getattr(ir_value.type, "element", ir_value.type)

    __add__ = _define_operator("add", "fadd")
    __sub__ = _define_operator("sub", "fsub")
    __mul__ = _define_operator("mul", "fmul")
    __truediv__ = _define_operator("", "fdiv")
    __and__ = _define_operator("and_")
    __or__ = _define_operator("or_")
    __lshift__ = _define_operator("shl")
    __rshift__ = _define_operator("lshr")
    shift_right_signed = _define_operator("ashr")

    def __lt__(self, other: Any) -> "Value":
        builder = self.simd.builder
        compare = builder.fcmp_ordered if self.element_type == F32 else builder.icmp_signed
        return Value(self.simd, compare("<", *self.simd.broadcast_operands(self, other)))

    def convert_to(self, target: Any) -> "Value":
        """Convert each lane to the element type target. Integers are signed."""
        builder, source = self.simd.builder, self.element_type
        if target in FLOAT_TYPES and source in FLOAT_TYPES:
            convert = builder.fpext if FLOAT_TYPES.index(target) > FLOAT_TYPES.index(source) else builder.fptrunc
        elif target in FLOAT_TYPES or source in FLOAT_TYPES:
            convert = builder.sitofp if target in FLOAT_TYPES else builder.fptosi
        else:
            convert = builder.sext if target.width > source.width else builder.trunc
        return Value(self.simd, convert(self.ir, ir.VectorType(target, self.lanes) if self.lanes else target))

    def bitcast_to(self, target: Any) -> "Value":
        lanes = self.lanes * getattr(self.element_type, "width", 32) // getattr(target, "width", 32)
        return Value(self.simd, self.simd.builder.bitcast(self.ir, ir.VectorType(target, lanes)))

    def shuffle_lanes(self, indexes: Sequence[int], other: "Value | None" = None) -> "Value":
        """Return the lanes at indexes. An index past this vector's last lane selects from other."""
        mask = ir.Constant(ir.VectorType(I32, len(indexes)), list(indexes))
        return Value(self.simd, self.simd.builder.shuffle_vector(self.ir, (other or self).ir, mask))

    def reduce_lanes(self, combine: Callable[["Value", "Value"], "Value"], result_lanes: int = 0) -> "Value":
        """Reduce to a scalar, or to a vector by combining lanes that are result_lanes apart. The order is fixed."""
        if self.lanes == result_lanes:
            return self
        if self.lanes == 1:
            return Value(self.simd, self.simd.builder.extract_element(self.ir, I32(0)))
        half = self.lanes // 2
        combined = combine(self.shuffle_lanes(range(half)), self.shuffle_lanes(range(half, self.lanes)))
        return combined.reduce_lanes(combine, result_lanes)


class Accumulator:
    """A loop-carried value. LLVM promotes its stack slot to a register."""

    def __init__(self, initial: Value) -> None:
        self._simd, self._stack_slot = initial.simd, cgutils.alloca_once_value(initial.simd.builder, initial.ir)

    @property
    def value(self) -> Value:
        return Value(self._simd, self._simd.builder.load(self._stack_slot))

    @value.setter
    def value(self, new_value: Value) -> None:
        self._simd.builder.store(new_value.ir, self._stack_slot)


class SimdBuilder:
    """Emits vector instructions. An address is a Value of type I64, and `lanes` defaults to a whole register."""

    def __init__(self, builder: Any, lanes: int) -> None:
        self.builder, self.lanes, self.vector_bytes = builder, lanes, 4 * lanes

    def broadcast_operands(self, first: Value, *others: Any) -> list[Any]:
        """Return the IR values of these Values and Python numbers, all with the same number of lanes."""
        values = [first, *(x if isinstance(x, Value) else Value(self, first.element_type(x)) for x in others)]
        lanes = max(value.lanes for value in values)
        return [value.ir if value.lanes == lanes else self.broadcast_scalar(value, lanes).ir for value in values]

    def broadcast_scalar(self, scalar: Value, lanes: int = 0) -> Value:
        vector = self.builder.insert_element(ir.VectorType(scalar.element_type, 1)(None), scalar.ir, I32(0))
        return Value(self, vector).shuffle_lanes([0] * (lanes or self.lanes))

    def broadcast_constant(self, element_type: Any, number: float, lanes: int = 0) -> Value:
        return self.broadcast_scalar(Value(self, element_type(number)), lanes)

    def call_intrinsic(self, name: str, return_type: Any, *arguments: Any) -> Value:
        function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, function_type, f"llvm.{name}")
        return Value(self, self.builder.call(function, arguments))

    def _call_math_intrinsic(self, name: str, first: Value, *others: Any) -> Value:
        arguments = self.broadcast_operands(first, *others)
        vector_type = arguments[0].type
        return self.call_intrinsic(f"{name}.v{vector_type.count}f32", vector_type, *arguments)

    def load_scalar(self, address: Value, value_type: Any) -> Value:
        return Value(self, self.builder.load(self.builder.inttoptr(address.ir, value_type.as_pointer()), align=1))

    def load(self, address: Value, element_type: Any, lanes: int = 0) -> Value:
        return self.load_scalar(address, ir.VectorType(element_type, lanes or self.lanes))

    def store(self, address: Value, value: Value) -> None:
        self.builder.store(value.ir, self.builder.inttoptr(address.ir, value.ir.type.as_pointer()), align=1)

    def prefetch_line(self, address: Value, non_temporal: bool = False) -> None:
        """Prefetch into the L2 cache. non_temporal keeps data that is read once a step from evicting the L3 cache."""
        pointer = self.builder.inttoptr(address.ir, I8.as_pointer())
        locality = 0 if non_temporal and USE_NON_TEMPORAL_PREFETCH else 2
        self.call_intrinsic("prefetch.p0", ir.VoidType(), pointer, I32(0), I32(locality), I32(1))

    def select_where(self, condition: Value, if_true: Value, if_false: Any) -> Value:
        return Value(self, self.builder.select(condition.ir, *self.broadcast_operands(if_true, if_false)))

    def select_max(self, a: Value, b: Value) -> Value:
        return self.select_where(b < a, a, b)

    def compute_abs(self, a: Value) -> Value:
        return self._call_math_intrinsic("fabs", a)

    def round_to_nearest(self, a: Value) -> Value:
        return self._call_math_intrinsic("rint", a)

    def multiply_add(self, a: Value, b: Any, c: Any) -> Value:
        """Return a * b + c, as one FMA."""
        return self._call_math_intrinsic("fma", a, b, c)

    def prevent_reassociation(self, value: Value) -> Value:
        """Pass value through empty inline assembly. LLVM would regroup a long sum until its terms spill."""
        function_type = ir.FunctionType(value.ir.type, [value.ir.type])
        return Value(self, self.builder.asm(function_type, "", "=x,0", [value.ir], side_effect=True))

    def transpose_square(self, rows: list[Value]) -> list[Value]:
        """Transpose lanes x lanes values. Each stage swaps one bit of the row index with that bit of the lane index."""
        indexes = range(self.lanes)
        for bit in (1 << shift for shift in range(self.lanes.bit_length() - 1)):
            low = [self.lanes + lane - bit if lane & bit else lane for lane in indexes]
            high = [self.lanes + lane if lane & bit else lane + bit for lane in indexes]
            rows = [
                rows[row - bit].shuffle_lanes(high, rows[row])
                if row & bit
                else rows[row].shuffle_lanes(low, rows[row + bit])
                for row in indexes
            ]
        return rows

    @contextmanager
    def emit_loop(self, count: Value | int) -> Iterator[Value]:
        """Emit the `with` block as a loop that runs count times. Yields the loop index."""
        with cgutils.for_range(self.builder, count.ir if isinstance(count, Value) else I64(count)) as loop:
            yield Value(self, loop.index)

    def emit_switch(self, selector: Value, max_case: int) -> Iterator[int]:
        """Emit the `for` body once for each case from 1 to max_case. The case that equals selector runs."""
        for case in range(1, max_case + 1):
            with self.builder.if_then(self.builder.icmp_signed("==", selector.ir, I64(case))):
                yield case
