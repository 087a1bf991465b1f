"""Affine index expressions, by which views become the offsets and strides of loads."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from opserve_core.ir.types import Shape
from opserve_kernels.loop_ir.loops import compute_row_major_strides


class IndexExpression(NamedTuple):
    """An index: the sum of multiples of the loop's counters, `offset`, and an indirect offset.

    `terms` are (loop axis, coefficient) pairs. `indirect_offset` is the index of the instruction
    that computes a data-dependent term, as for a gather.
    """

    terms: tuple[tuple[int, int], ...] = ()
    offset: int = 0
    indirect_offset: int | None = None

    def shift_by(self, amount: int) -> "IndexExpression":
        return IndexExpression(self.terms, self.offset + amount, self.indirect_offset)

    def compute_strides(self, rank: int) -> list[int]:
        """Return the coefficient of each of the `rank` loop axes."""
        strides = [0] * rank
        for axis, coefficient in self.terms:
            strides[axis] += coefficient
        return strides


# The index of one element along each axis of a tensor.
type Coordinates = tuple[IndexExpression, ...]


class OffsetEmitter(Protocol):
    """Emits the arithmetic on indirect offsets, which cannot be folded into strides."""

    def emit_scaled_sum(self, total: int | None, term: int, weight: int) -> int:
        """Emit `total + term * weight`, where `total` and `term` are instruction indices."""


def make_loop_coordinates(rank: int) -> Coordinates:
    """Return the coordinates that equal the counters of a loop with `rank` axes."""
    return tuple(IndexExpression(((axis, 1),)) for axis in range(rank))


def combine_indices(
    emitter: OffsetEmitter, indices: Coordinates, weights: Sequence[int], offset: int = 0
) -> IndexExpression:
    """Return `offset` plus the sum of `indices` times `weights`."""
    terms: list[tuple[int, int]] = []
    indirect_offset = None
    for index, weight in zip(indices, weights, strict=True):
        terms += [(axis, coefficient * weight) for axis, coefficient in index.terms]
        offset += index.offset * weight
        if index.indirect_offset is not None:
            indirect_offset = emitter.emit_scaled_sum(
                indirect_offset, index.indirect_offset, weight
            )
    return IndexExpression(tuple(terms), offset, indirect_offset)


def flatten_coordinates(
    emitter: OffsetEmitter, coordinates: Coordinates, shape: Shape
) -> IndexExpression:
    """Return the row-major index of `coordinates` in a tensor of `shape`."""
    return combine_indices(emitter, coordinates, compute_row_major_strides(shape))
