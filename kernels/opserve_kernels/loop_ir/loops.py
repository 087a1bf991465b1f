"""Buffers, strided accesses to them, and the loop nests that run a scalar `Body` over them."""

import abc
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from opserve_core.dtypes import DType
from opserve_kernels.loop_ir.instructions import UNMASKED_LOAD, Body, Instruction, Store


@dataclass(frozen=True, eq=False)
class Buffer:
    """A range of device memory. It is compared by identity, and gets its address at run time."""

    nbytes: int


class Access(NamedTuple):
    """An offset in elements that advances with a loop's axes. Without a buffer it is an index."""

    buffer: Buffer | None
    offset: int


class Axis(NamedTuple):
    """One axis of a loop, with the stride of each access along it, in elements."""

    size: int
    strides: tuple[int, ...]


class Operation(abc.ABC):
    """A step that reads and writes buffers through strided accesses: a loop or an extern call.

    Iterations that differ in their index along one of `parallel_axes` are independent.
    """

    parallel_axes: tuple[Axis, ...]
    accesses: tuple[Access, ...]

    @property
    @abc.abstractmethod
    def axes(self) -> tuple[Axis, ...]:
        """All axes, starting with `parallel_axes`."""

    @property
    @abc.abstractmethod
    def read_accesses(self) -> list[int]:
        """The indices of the accesses that are read."""

    @property
    @abc.abstractmethod
    def written_accesses(self) -> list[int]:
        """The indices of the accesses that are written."""

    @abc.abstractmethod
    def get_itemsize(self, access: int) -> int:
        """Return the size in bytes of an element at the access with index `access`."""

    @property
    def iteration_count(self) -> int:
        return count_iterations(self.axes)

    @property
    def buffers(self) -> list[Buffer]:
        """The distinct buffers of `accesses`, in order."""
        return list(dict.fromkeys(buffer for buffer, _ in self.accesses if buffer))

    @property
    def written_buffers(self) -> list[Buffer]:
        return [self.get_buffer(access) for access in self.written_accesses]

    def get_buffer(self, access: int) -> Buffer:
        """Return the buffer of the access with index `access`, which must have one."""
        buffer = self.accesses[access].buffer
        assert buffer
        return buffer


@dataclass(frozen=True)
class Loop(Operation):
    """Runs `body` at every index of `parallel_axes` and `reduction_axes`, each outermost first.

    For a prefix scan or a scatter, `reduction_axes` holds its sequential axis. `scatter_length` is
    the length of a scatter's result along that axis. A loop that is `in_row_tile` runs once for
    each tile, so it is scheduled as a large loop whatever its own size.
    """

    body: Body
    parallel_axes: tuple[Axis, ...]
    reduction_axes: tuple[Axis, ...]
    accesses: tuple[Access, ...]
    scalars: tuple[bytes, ...] = ()
    scatter_length: int = 0
    in_row_tile: bool = False

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.parallel_axes + self.reduction_axes

    @property
    def read_accesses(self) -> list[int]:
        return [load.slot for load in self.body.instructions if load.opcode == "load"]

    @property
    def written_accesses(self) -> list[int]:
        return [store.access for store in self.body.stores]

    def get_itemsize(self, access: int) -> int:
        return self.body.get_itemsize(access)

    def append_access(self, buffer: Buffer, *, per_result: bool = False) -> "Loop":
        """Return this loop with one more access, to `buffer`.

        With `per_result` the access is row-major over `parallel_axes`; otherwise its strides are 0.
        """
        result_strides = compute_row_major_strides([axis.size for axis in self.parallel_axes])
        parallel_axes = tuple(
            Axis(axis.size, (*axis.strides, stride if per_result else 0))
            for axis, stride in zip(self.parallel_axes, result_strides, strict=True)
        )
        return replace(
            self,
            parallel_axes=parallel_axes,
            reduction_axes=tuple(
                Axis(size, (*strides, 0)) for size, strides in self.reduction_axes
            ),
            accesses=(*self.accesses, Access(buffer, 0)),
        )

    def split_reduction(self, split_count: int) -> tuple["Loop", "Loop"]:
        """Return the two stages of this reduction, split into `split_count` partial reductions.

        The first loop stores one split's partial results at its last access, which the caller
        offsets for each split. The second combines the partial results and runs the epilogue.
        """
        body, partials_access = self.body, len(self.accesses)
        dtype, appended_index = body.instructions[body.operand].dtype, len(body.instructions)
        result_count = count_iterations(self.parallel_axes)
        partials = Buffer(split_count * result_count * dtype.itemsize)
        loop = self.append_access(partials, per_result=True)
        partial_body = replace(
            body,
            instructions=(*body.instructions, Instruction("combiner_result", dtype)),
            stores=(Store(partials_access, appended_index),),
            reports_nan=False,
        )
        load = Instruction("load", dtype, UNMASKED_LOAD, partials_access)
        final_body = replace(body, instructions=(*body.instructions, load), operand=appended_index)
        split_axis = Axis(split_count, (*[0] * partials_access, result_count))
        return (
            replace(loop, body=partial_body),
            replace(loop, body=final_body, reduction_axes=(split_axis,)),
        )


def count_iterations(axes: Sequence[Axis]) -> int:
    """Return the product of the sizes of `axes`."""
    return math.prod(axis.size for axis in axes)


def compute_row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Return the strides, in elements, of a contiguous array of `shape`."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def merge_axes(axes: Sequence[Axis]) -> tuple[Axis, ...]:
    """Return `axes` without those of size 1, merging neighbors that all accesses treat as one."""
    merged: list[Axis] = []
    for axis in axes:
        if merged and merged[-1].strides == tuple(axis.size * stride for stride in axis.strides):
            merged[-1] = Axis(merged[-1].size * axis.size, axis.strides)
        elif axis.size != 1:
            merged.append(axis)
    return tuple(merged)


def make_copy_loop(dtype: DType, source: Access, target: Access, axes: Sequence[Axis]) -> Loop:
    """Return a loop that copies `source` to `target`, whose strides `axes` holds in that order."""
    body = Body((Instruction("load", dtype, UNMASKED_LOAD),), (Store(1, 0),))
    return Loop(body, merge_axes(axes), (), (source, target))
