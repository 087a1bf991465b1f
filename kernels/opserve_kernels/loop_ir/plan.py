"""A plan, which the compiler hands to a back end: loops, library calls and control flow."""

import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from opserve_core.dtypes import DType
from opserve_core.ir.types import TensorType
from opserve_kernels.loop_ir.loops import Access, Axis, Buffer, Loop, Operation


class ExternFunction(enum.Enum):
    """A library routine. Each back end's runtime has a table of those that it implements."""

    SORT = "sort"  # (n), in place
    MATMUL = "matmul"  # (m, k), (k, n) -> (m, n)


class ExternOperand(NamedTuple):
    """An array argument of a library routine. `core_axes` indexes the call's `core_axes`."""

    dtype: DType
    core_axes: tuple[int, ...]
    is_read: bool = True
    is_written: bool = False


@dataclass(frozen=True)
class ExternCall(Operation):
    """Calls a library routine, in the manner of a NumPy generalized ufunc.

    `function` works on `core_axes` and is batched over `parallel_axes`. `operands` describes the
    array at each of `accesses`.
    """

    function: ExternFunction
    parallel_axes: tuple[Axis, ...]
    core_axes: tuple[Axis, ...]
    accesses: tuple[Access, ...]
    operands: tuple[ExternOperand, ...]

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.parallel_axes + self.core_axes

    @property
    def read_accesses(self) -> list[int]:
        return [index for index, operand in enumerate(self.operands) if operand.is_read]

    @property
    def written_accesses(self) -> list[int]:
        return [index for index, operand in enumerate(self.operands) if operand.is_written]

    def get_itemsize(self, access: int) -> int:
        return self.operands[access].dtype.itemsize


@dataclass(frozen=True)
class NanFlag:
    """True if the loop that reports NaNs, and whose first store is to `buffer`, stored a NaN.

    The flag is false at the start of a run, and of each iteration of a `While` around that loop.
    """

    buffer: Buffer


@dataclass(frozen=True)
class If:
    """Runs `then_steps` if `predicate` is true, and otherwise `else_steps`.

    A `Buffer` predicate holds one bool. The kernels of a branch are compiled when it first runs.
    """

    predicate: Buffer | NanFlag
    then_steps: "Region"
    else_steps: "Region" = ()


@dataclass(frozen=True)
class While:
    """Runs `body` for as long as the bool in `predicate` is true, testing it before each iteration.

    State is carried between iterations in buffers that are written before the loop.
    """

    predicate: Buffer
    body: "Region"


type Step = Loop | ExternCall | If | While
type Region = tuple[Step, ...]


@dataclass(frozen=True)
class Plan:
    """`steps` compute `outputs` from `inputs`. Every other buffer is a temporary."""

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    output_types: tuple[TensorType, ...]
    steps: Region


def make_sort_call(buffer: Buffer, dtype: DType, row_count: int, row_length: int) -> ExternCall:
    """Return the call that sorts each contiguous row of `buffer` in place, in ascending order."""
    return ExternCall(
        ExternFunction.SORT,
        parallel_axes=(Axis(row_count, (row_length,)),),
        core_axes=(Axis(row_length, (1,)),),
        accesses=(Access(buffer, 0),),
        operands=(ExternOperand(dtype, (0,), is_written=True),),
    )


def get_nan_flag(operation: Operation) -> NanFlag | None:
    """Return the flag that `operation` sets if it stores a NaN, or None if it reports none."""
    if isinstance(operation, Loop) and operation.body.reports_nan:
        return NanFlag(operation.written_buffers[0])
    return None


def iterate_steps(steps: Iterable[Step]) -> Iterator[Step]:
    """Yield `steps` in order, each followed by the steps that are nested in it."""
    for step in steps:
        yield step
        if isinstance(step, If):
            yield from iterate_steps(step.then_steps + step.else_steps)
        elif isinstance(step, While):
            yield from iterate_steps(step.body)


def iterate_operations(steps: Iterable[Step]) -> Iterator[Loop | ExternCall]:
    """Yield the loops and extern calls of `steps` in order, including nested ones."""
    return (step for step in iterate_steps(steps) if isinstance(step, Operation))
