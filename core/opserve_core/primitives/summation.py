"""Sums and means whose partial sums may overflow although the result does not."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from opserve_core.dtypes import DType
from opserve_core.ir.node import Node
from opserve_core.ir.traversal import topological_sort
from opserve_core.primitives.annotations import Materialize, NanFallback
from opserve_core.primitives.broadcast import Reduce, Sum, reduce_sum
from opserve_core.primitives.constants import full_like
from opserve_core.primitives.elementwise import (
    Convert,
    convert,
    divide,
    is_finite,
    is_nan,
    where,
)
from opserve_core.primitives.overflow import compute_rescaled, mask_nonfinite
from opserve_core.thresholds import MAX_TEMPORARY_BYTES


def compute_sum(x: Node, axes: Sequence[int]) -> Node:
    """Like `reduce_sum`, but a total that fits the float dtype of `x` never overflows."""
    if not x.dtype.is_float:
        return reduce_sum(x, axes)
    return convert(_divide_sum(convert(x, x.dtype.compute_dtype), axes, None), x.dtype)


def compute_mean(x: Node, axes: Sequence[int]) -> Node:
    """Return the mean of `x` (float32 or float64) over `axes`, or NaN if those are empty."""
    return _divide_sum(x, axes, count_elements(x, axes))


def count_elements(x: Node, axes: Sequence[int]) -> int:
    """Return how many elements of `x` a reduction over `axes` combines into each result."""
    return math.prod(x.shape[axis] for axis in axes)


def has_narrow_range(x: Node) -> bool:
    """Return whether `x` was widened from a dtype whose sums and squares cannot leave its range."""
    if not isinstance(x.primitive, Convert):
        return False
    source = x.operands[0].dtype
    is_double = x.dtype is DType.FLOAT64
    return source is DType.FLOAT16 or (is_double and source is not DType.FLOAT64)


def sum_rows(x: Node, axes: tuple[int, ...], *predicate: Node) -> Node:
    """Sum `x` (float32 or float64) over `axes`, only where `predicate`, if given, is true."""
    return Sum(axes)(x, *predicate) if axes else x


def _divide_sum(x: Node, axes: Sequence[int], divisor: int | None) -> Node:
    if axes and x.size and not has_narrow_range(x):
        return GuardedSum(tuple(axes), divisor)(x)
    return _apply_divisor(reduce_sum(x, axes), divisor)


def _apply_divisor(total: Node, divisor: int | None) -> Node:
    return total if divisor is None else divide(total, full_like(total, divisor))


@dataclass(frozen=True)
class GuardedSum(Reduce):
    """The sum over `axes`, divided by `divisor` unless that is None, with no overflow on the way.

    A result that is not finite is recomputed from terms that are scaled down by a power of two.
    """

    divisor: int | None

    def transpose(self, node: Node, index: int, cotangent: Node) -> Node:
        return self.broadcast_result(_apply_divisor(cotangent, self.divisor), node.operands[0])

    def decompose(self, node: Node) -> Node:
        (x,) = node.operands
        unscaled = _apply_divisor(Sum(self.axes)(x), self.divisor)
        if _needs_row_tiles(x):
            # Materialized, because a sum with an epilogue that reads the other cannot be tiled.
            unscaled, scaled = map(Materialize(), (unscaled, self._build_fallback(x)))
            return where(is_finite(unscaled), unscaled, scaled)
        fast_result = mask_nonfinite(unscaled)
        return NanFallback()(fast_result, self._build_fallback(x, is_nan(fast_result)))

    def _build_fallback(self, x: Node, *predicate: Node) -> Node:
        """Return the result from scaled terms, where `predicate`, if given, is true."""
        return compute_rescaled(
            lambda terms: _apply_divisor(Sum(self.axes)(terms, *predicate), self.divisor),
            [x],
            count_elements(x, self.axes).bit_length() + 1,
        )


def _needs_row_tiles(x: Node) -> bool:
    """Return whether `x` derives from a reduction whose result is too large to store whole.

    A conditional fallback would read that result again after its last tile. Summing each tile twice
    costs little next to the reduction.
    """
    return _is_too_large(x) and any(
        isinstance(node.primitive, Reduce) and _is_too_large(node) for node in topological_sort([x])
    )


def _is_too_large(x: Node) -> bool:
    return x.size * x.dtype.itemsize > MAX_TEMPORARY_BYTES
