"""An LLVM IR builder, with which a kernel is written as loops and vector arithmetic.

A `Value` is a scalar or a vector, and its operators emit instructions. A scalar operand of a vector
operation is broadcast across the lanes. A `Variable` is a stack slot, which LLVM promotes to a
register.
"""

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from opserve_core.dtypes import DType, Number, cast_scalar
from opserve_kernels.cpu.target import Target
from opserve_kernels.scalar.value import Value as AbstractValue

I64 = DType.INT64
_FLOAT_TYPES = {DType.FLOAT16: "half", DType.FLOAT32: "float", DType.FLOAT64: "double"}


def format_llvm_type(dtype: DType, lanes: int = 0) -> str:
    """Return the LLVM type of a vector of `lanes` elements of `dtype`, or of a scalar for 0."""
    element = "i1" if dtype is DType.BOOL else _FLOAT_TYPES.get(dtype, f"i{8 * dtype.itemsize}")
    return f"<{lanes} x {element}>" if lanes else element


# Each operator's instruction for floats, for signed integers and for unsigned integers.
_INSTRUCTIONS = {
    "+": ("fadd", "add", "add"),
    "-": ("fsub", "sub", "sub"),
    "*": ("fmul", "mul", "mul"),
    "/": ("fdiv", "sdiv", "udiv"),
    "%": ("frem", "srem", "urem"),
    "&": ("", "and", "and"),
    "|": ("", "or", "or"),
    "^": ("", "xor", "xor"),
    "<<": ("", "shl", "shl"),
    ">>": ("", "ashr", "lshr"),
    "<": ("fcmp olt", "icmp slt", "icmp ult"),
    "<=": ("fcmp ole", "icmp sle", "icmp ule"),
    ">": ("fcmp ogt", "icmp sgt", "icmp ugt"),
    ">=": ("fcmp oge", "icmp sge", "icmp uge"),
    "==": ("fcmp oeq", "icmp eq", "icmp eq"),
    "!=": ("fcmp une", "icmp ne", "icmp ne"),
}


@dataclass(frozen=True, eq=False)
class Value(AbstractValue):
    """An LLVM register or constant: a vector of `lanes` elements, or a scalar if `lanes` is 0."""

    builder: "FunctionBuilder"
    name: str
    dtype: DType
    lanes: int = 0

    def __str__(self) -> str:
        return f"{format_llvm_type(self.dtype, self.lanes)} {self.name}"

    def apply_operator(self, symbol: str, other: "Value | Number") -> "Value":
        a, b = self.builder.broadcast_operands(self, other)
        opcode = _INSTRUCTIONS[symbol][0 if a.dtype.is_float else 1 if a.dtype.is_signed else 2]
        dtype = DType.BOOL if "cmp" in opcode else a.dtype
        return self.builder.emit_value(f"{opcode} {a}, {b.name}", dtype, a.lanes)

    def __neg__(self) -> "Value":
        if self.dtype.is_float:
            return self._emit_same_type(f"fneg {self}")
        return self.constant_like(0) - self

    @property
    def has_float16_conversion(self) -> bool:
        return self.builder.target.has_float16_conversion

    def select_unlikely(self, condition: "Value", fallback: Callable[[], "Value"]) -> "Value":
        result = Variable(self.splat(condition.lanes))
        with self.builder.emit_if(condition.any(), unlikely=True):
            result.set(condition.select(fallback(), self))
        return result.get()

    def constant_like(self, number: Number) -> "Value":
        return self.builder.constant(number, self.dtype, self.lanes)

    def call(self, function: str, *others: "Value | Number") -> "Value":
        args = self.builder.broadcast_operands(self, *others)
        return args[0]._emit_same_type(_format_intrinsic_call(args[0], function, *args))

    def min(self, other: "Value | Number") -> "Value":
        return self._emit_extremum("min", other)

    def max(self, other: "Value | Number") -> "Value":
        return self._emit_extremum("max", other)

    def _emit_extremum(self, kind: str, other: "Value | Number") -> "Value":
        if self.dtype.is_float and self.builder.target.triple.startswith("x86"):
            return self._emit_x86_extremum(kind, self.builder.broadcast_operands(self, other)[1])
        if self.dtype.is_float:
            return self.call(f"{kind}imum", other)
        return self.call(f"{'s' if self.dtype.is_signed else 'u'}{kind}", other)

    def _emit_x86_extremum(self, kind: str, other: "Value") -> "Value":
        """Emit a floating-point "min" or "max", selected by `kind`, in 3 instructions instead of 6.

        x86 returns the second operand for a tie or a NaN, so this merges both operand orders.
        """
        first, second = (
            (a < b if kind == "min" else a > b).select(a, b).to_bits()
            for a, b in ((self, other), (other, self))
        )
        if kind == "min":
            return (first | second).reinterpret(self.dtype)
        sign_bit = -(1 << 8 * self.dtype.itemsize - 1)
        return ((first & second) | ((first | second) & ~sign_bit)).reinterpret(self.dtype)

    def select(self, if_true: "Value | Number", if_false: "Value | Number") -> "Value":
        a, b = self.builder.broadcast_operands(if_true, if_false, lanes=self.lanes)
        return a._emit_same_type(f"select {self}, {a}, {b}")

    def to(self, dtype: DType) -> "Value":
        if dtype is DType.BOOL:
            return self.not_equal(0)
        if format_llvm_type(dtype) == format_llvm_type(self.dtype):
            return Value(self.builder, self.name, dtype, self.lanes)
        is_widening = dtype.itemsize > self.dtype.itemsize or self.dtype is DType.BOOL
        if self.dtype.is_float and not dtype.is_float:
            return self._emit_saturating_cast(dtype)
        if self.dtype.is_float:
            opcode = "fpext" if is_widening else "fptrunc"
        elif dtype.is_float:
            opcode = "sitofp" if self.dtype.is_signed else "uitofp"
        else:
            opcode = ("sext" if self.dtype.is_signed else "zext") if is_widening else "trunc"
        return self._emit_cast(opcode, dtype)

    def _emit_saturating_cast(self, dtype: DType) -> "Value":
        """Convert to the integer `dtype`. LLVM's saturating intrinsics would be scalarized."""
        min_value, max_value = dtype.bounds
        in_range = self._emit_cast("fptosi" if dtype.is_signed else "fptoui", dtype)
        below_range = self.is_nan().select(in_range.constant_like(0), min_value)
        is_above_range = self >= max_value + 1.0
        return is_above_range.select(max_value, (self > min_value).select(in_range, below_range))

    def truncate(self, dtype: DType) -> "Value":
        return self._emit_cast("fptosi", dtype)

    def reinterpret(self, dtype: DType) -> "Value":
        return self._emit_cast("bitcast", dtype)

    def _emit_cast(self, opcode: str, dtype: DType) -> "Value":
        instruction = f"{opcode} {self} to {format_llvm_type(dtype, self.lanes)}"
        return self.builder.emit_value(instruction, dtype, self.lanes)

    def splat(self, lanes: int) -> "Value":
        """Broadcast a scalar to `lanes` lanes. A vector is returned unchanged."""
        if self.lanes or not lanes:
            return self
        if not self.name.startswith("%"):
            return Value(self.builder, f"splat ({self})", self.dtype, lanes)
        instruction = f"insertelement {format_llvm_type(self.dtype, 1)} poison, {self}, i32 0"
        return self.builder.emit_value(instruction, self.dtype, 1).shuffle([0] * lanes)

    def shuffle(self, indices: Sequence[int], other: "Value | None" = None) -> "Value":
        """Return the lanes at `indices` in the concatenation of this vector and `other`."""
        mask = f"<{len(indices)} x i32> <{', '.join(f'i32 {index}' for index in indices)}>"
        instruction = f"shufflevector {self}, {other or self}, {mask}"
        return self.builder.emit_value(instruction, self.dtype, len(indices))

    def extract_lane(self, index: "Value | int") -> "Value":
        """Return the lane at `index`. A scalar is returned unchanged."""
        if not self.lanes:
            return self
        instruction = f"extractelement {self}, {self.builder.as_index(index)}"
        return self.builder.emit_value(instruction, self.dtype)

    def any(self) -> "Value":
        """Return whether any lane is true."""
        if not self.lanes:
            return self
        return self.builder.emit_value(f"call i1 @llvm.vector.reduce.or({self})", DType.BOOL)

    def all(self) -> "Value":
        """Return whether every lane is true."""
        return ~(~self).any()

    def reduce_lanes(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Reduce the lanes to a scalar with a binary tree of `combine`."""
        value = self
        while (half := value.lanes // 2) >= 1:
            value = combine(value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
        return value.extract_lane(0)

    def _emit_same_type(self, instruction: str) -> "Value":
        return self.builder.emit_value(instruction, self.dtype, self.lanes)


def _format_intrinsic_call(like: Value, intrinsic: str, *args: object) -> str:
    """Return a call of `intrinsic` on `args`, whose result has the type of `like`.

    LLVM's parser declares the intrinsic and appends the type suffixes to its name.
    """
    result_type = format_llvm_type(like.dtype, like.lanes)
    return f"call {result_type} @llvm.{intrinsic}({', '.join(map(str, args))})"


@dataclass(frozen=True)
class Pointer:
    """The address of a `dtype` element, or a vector of `lanes` such addresses."""

    builder: "FunctionBuilder"
    name: str
    dtype: DType
    lanes: int = 0

    def __str__(self) -> str:
        pointer_type = f"<{self.lanes} x ptr>" if self.lanes else "ptr"
        return f"{pointer_type} align {self.dtype.itemsize} {self.name}"

    def __add__(self, offset: Value | int) -> "Pointer":
        offset = self.builder.as_index(offset)
        instruction = f"getelementptr {format_llvm_type(self.dtype)}, ptr {self.name}, {offset}"
        name = self.builder.emit_assignment(instruction)
        return Pointer(self.builder, name, self.dtype, offset.lanes)

    def __getitem__(self, offset: Value | int) -> Value:
        return (self + offset).load()

    def cast(self, dtype: DType) -> "Pointer":
        """Return the same address as a pointer to `dtype`."""
        return Pointer(self.builder, self.name, dtype, self.lanes)

    def load(self, lanes: int = 0, mask: Value | None = None) -> Value:
        """Load a scalar or `lanes` consecutive elements, or gather from a vector of addresses.

        Lanes where `mask` is false are not read, and are zero.
        """
        lanes = lanes or self.lanes
        if mask is None and not self.lanes:
            instruction = f"load {format_llvm_type(self.dtype, lanes)}, {self._memory_operand}"
            return self.builder.emit_value(instruction, self.dtype, lanes)
        zero = self.builder.constant(0, self.dtype, lanes)
        intrinsic = "masked.gather" if self.lanes else "masked.load"
        call = _format_intrinsic_call(zero, intrinsic, self, self._splat_mask(mask, lanes), zero)
        return self.builder.emit_value(call, self.dtype, lanes)

    def store(self, value: Value, mask: Value | None = None) -> None:
        """Store the lanes of `value` where `mask` is true. A vector of addresses scatters them."""
        if mask is None and not self.lanes:
            self.builder.emit_statement(f"store {value}, {self._memory_operand}")
        else:
            intrinsic = "masked.scatter" if self.lanes else "masked.store"
            mask = self._splat_mask(mask, value.lanes)
            self.builder.emit_statement(f"call void @llvm.{intrinsic}({value}, {self}, {mask})")

    def store_nontemporal(self, value: Value) -> None:
        """Store the vector `value`, bypassing the caches.

        The address must be aligned to the size of `value` or to a cache line.
        """
        alignment = min(value.lanes * self.dtype.itemsize, 64)
        operands = f"{value}, ptr {self.name}, align {alignment}"
        # Unless it is volatile, LLVM merges it with a store on another branch and drops the hint.
        self.builder.emit_statement(f"store volatile {operands}, !nontemporal !{{i32 1}}")

    def prefetch(self) -> None:
        """Prefetch this address into every cache level, for reading."""
        instruction = f"call void @llvm.prefetch(ptr {self.name}, i32 0, i32 3, i32 1)"
        self.builder.emit_statement(instruction)

    def copy_from(self, source: "Pointer", nbytes: Value) -> None:
        """Copy `nbytes` bytes from `source` to this address."""
        self.builder.emit_statement(f"call void @llvm.memcpy({self}, {source}, {nbytes}, i1 false)")

    def to_address(self) -> Value:
        """Return this address as an integer."""
        return self.builder.emit_value(f"ptrtoint ptr {self.name} to i64", I64)

    @property
    def _memory_operand(self) -> str:
        return f"ptr {self.name}, align {self.dtype.itemsize}"

    def _splat_mask(self, mask: Value | None, lanes: int) -> Value:
        return (mask or self.builder.constant(True, DType.BOOL)).splat(lanes)


class Variable:
    """A mutable stack slot, which has the type of its `initial` value."""

    def __init__(self, initial: Value) -> None:
        self._slot = initial.builder.allocate_stack(initial.dtype, initial.lanes)
        self._lanes = initial.lanes
        self.set(initial)

    def get(self) -> Value:
        return self._slot.load(self._lanes)

    def set(self, value: Value) -> None:
        self._slot.store(value.splat(self._lanes))


class FunctionBuilder:
    """Accumulates the LLVM IR of one function for `target`."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._name_ids = itertools.count()
        self._allocas: list[str] = []
        self._lines: list[str] = []

    def format_function(self, signature: str) -> str:
        """Return the definition of the function with `signature` and the emitted body."""
        return "\n".join([f"define {signature} nounwind {{", *self._allocas, *self._lines, "}"])

    def emit_statement(self, instruction: str) -> None:
        """Append `instruction`, which has no result."""
        self._lines.append(instruction)

    def emit_assignment(self, instruction: str) -> str:
        """Append `instruction`, and return the name of the new register that holds its result."""
        name = f"%v{next(self._name_ids)}"
        self.emit_statement(f"{name} = {instruction}")
        return name

    def emit_value(self, instruction: str, dtype: DType, lanes: int = 0) -> Value:
        """Append `instruction`, and return its result, which has `lanes` lanes of `dtype`."""
        return Value(self, self.emit_assignment(instruction), dtype, lanes)

    def constant(self, number: Number, dtype: DType = I64, lanes: int = 0) -> Value:
        """Return `number` as a constant with `lanes` lanes of `dtype`."""
        if dtype.is_float:
            literal = "0x" + struct.pack(">d", float(cast_scalar(number, dtype))).hex()
        else:
            literal = str(int(number))
        return Value(self, literal, dtype).splat(lanes)

    def as_index(self, index: Value | int) -> Value:
        return index if isinstance(index, Value) else self.constant(index)

    def iota(self, lanes: int, dtype: DType = I64) -> Value:
        """Return the constant vector of `dtype` that counts from 0 to `lanes - 1`."""
        elements = ", ".join(f"{format_llvm_type(dtype)} {lane}" for lane in range(lanes))
        return Value(self, f"<{elements}>", dtype, lanes)

    def broadcast_operands(self, *operands: Value | Number, lanes: int = 0) -> list[Value]:
        """Return `operands` as values with one dtype and one lane count, of at least `lanes`."""
        values = [x for x in operands if isinstance(x, Value)]
        lanes = max(lanes, *(x.lanes for x in values))
        return [
            (x if isinstance(x, Value) else self.constant(x, values[0].dtype)).splat(lanes)
            for x in operands
        ]

    def allocate_stack(self, dtype: DType, lanes: int = 0, count: int = 1) -> Pointer:
        """Allocate `count` values with `lanes` lanes of `dtype`, aligned to a cache line."""
        name, value_type = f"%s{next(self._name_ids)}", format_llvm_type(dtype, lanes)
        self._allocas.append(f"{name} = alloca [{count} x {value_type}], align 64")
        return Pointer(self, name, dtype)

    def emit_pointer(self, address: Value, dtype: DType) -> Pointer:
        """Convert the integer `address` to a pointer to `dtype`."""
        return Pointer(self, self.emit_assignment(f"inttoptr {address} to ptr"), dtype)

    @contextmanager
    def emit_if(self, condition: Value, *, unlikely: bool = False) -> Iterator[None]:
        """Emit the `with` block to run if `condition` holds. `unlikely` is a branch hint."""
        if unlikely:
            condition = condition.call("expect", False)
        body, end = self._create_label(), self._create_label()
        self.emit_statement(f"br {condition}, label %{body}, label %{end}\n{body}:")
        yield
        self.emit_statement(f"br label %{end}\n{end}:")

    @contextmanager
    def emit_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        """Emit the `with` block as a loop that runs while `condition()` holds.

        The loop is rotated: the test is emitted twice, so that LLVM can hoist invariant code.
        """
        body, end = self._create_label(), self._create_label()
        self.emit_statement(f"br {condition()}, label %{body}, label %{end}\n{body}:")
        yield
        self.emit_statement(f"br {condition()}, label %{body}, label %{end}\n{end}:")

    @contextmanager
    def emit_for(self, start: Value | int, stop: Value, step: Value | int = 1) -> Iterator[Value]:
        """Emit the `with` block as a loop over `range(start, stop, step)`, and yield the index."""
        counter = Variable(self.as_index(start))
        with self.emit_while(lambda: counter.get() < stop):
            yield counter.get()
            counter.set(counter.get() + step)

    def emit_return(self, result: Value) -> None:
        """Emit an early return of `result`."""
        self.emit_statement(f"ret {result}\n{self._create_label()}:")

    def _create_label(self) -> str:
        return f"b{next(self._name_ids)}"
