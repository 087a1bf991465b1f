"""Gather and its transpose, scatter-add, along one axis. Indices are int64 and in range."""

import math
from dataclasses import dataclass

from opserve_core.ir.node import LinearPrimitive, Node, Primitive
from opserve_core.ir.types import Shape, TensorType
from opserve_core.primitives.assertions import ControlDependency
from opserve_core.primitives.broadcast import (
    Sum,
    apply_before_broadcast,
    broadcast_in_dim,
    broadcast_to,
    get_broadcast_axes,
    permute_axes,
    unbroadcast_axes,
)
from opserve_core.primitives.constants import Iota, zeros_like
from opserve_core.primitives.elementwise import add, convert, minimum
from opserve_core.primitives.overflow import guard_linear_overflow
from opserve_core.primitives.type_rules import replace_axis_length
from opserve_core.primitives.views import reshape, split_into_blocks

# The fewest elements per block of a split scatter-add. Smaller blocks expose more parallelism,
# but each one adds a partial result to sum.
_MIN_SCATTER_BLOCK_SIZE = 1 << 17


@dataclass(frozen=True)
class Gather(LinearPrimitive):
    """For operands (x, indices): `result[..., i, ...] = x[..., indices[..., i, ...], ...]`."""

    axis: int

    def infer_type(self, *operands: Node) -> TensorType:
        x, indices = operands
        return TensorType(x.dtype, indices.shape)

    def jvp(self, node: Node, index: int, tangent: Node) -> Node:
        indices = node.operands[1]
        if get_broadcast_axes(tangent) and 0 < indices.size < tangent.size:
            return self._gather_unbroadcast(tangent, indices)
        return self(tangent, indices)

    def _gather_unbroadcast(self, x: Node, indices: Node) -> Node:
        """Gather from one copy of the broadcast `x`, so that the transpose scatters into one copy.

        The axes of `indices` along which `x` is broadcast are merged into the gathered axis.
        """
        broadcast_axes = get_broadcast_axes(x)
        if self.axis in broadcast_axes:
            # Every index is 0, but reading `indices` keeps the assertion that they are in range.
            indices = apply_before_broadcast(lambda values: minimum(values, 0), indices)
        merged_axes = sorted({*broadcast_axes, self.axis})
        leading_axes = [axis for axis in range(self.axis) if axis not in merged_axes]
        trailing_axes = [axis for axis in range(self.axis, x.ndim) if axis not in merged_axes]
        order = [*leading_axes, *merged_axes, *trailing_axes]

        def merge_axes(y: Node) -> Node:
            shape = (
                *(y.shape[axis] for axis in leading_axes),
                math.prod(y.shape[axis] for axis in merged_axes),
                *(y.shape[axis] for axis in trailing_axes),
            )
            return reshape(permute_axes(y, order), shape)

        source, axis = merge_axes(unbroadcast_axes(x, broadcast_axes)), len(leading_axes)
        # Merging stores the indices, so their other broadcasts are applied afterward.
        merged = merge_axes(unbroadcast_axes(indices, get_broadcast_axes(indices) - {*merged_axes}))
        merged = broadcast_to(merged, replace_axis_length(source.shape, axis, merged.shape[axis]))
        gathered = reshape(Gather(axis)(source, merged), tuple(indices.shape[i] for i in order))
        return permute_axes(gathered, [order.index(i) for i in range(x.ndim)])

    def transpose(self, node: Node, index: int, cotangent: Node) -> Node:
        x, indices = node.operands
        scatter = ScatterAdd(self.axis, x.shape[self.axis])
        return convert(scatter(convert(cotangent, x.dtype.compute_dtype), indices), x.dtype)

    def batch(self, size: int) -> Primitive:
        return Gather(self.axis + 1)


@dataclass(frozen=True)
class ScatterAdd(LinearPrimitive):
    """For operands (x, indices): adds each element of x into zeros, at its index on `axis`.

    The result has `length` elements on that axis.
    """

    axis: int
    length: int

    def infer_type(self, *operands: Node) -> TensorType:
        x = operands[0]
        return TensorType(x.dtype, replace_axis_length(x.shape, self.axis, self.length))

    def transpose(self, node: Node, index: int, cotangent: Node) -> Node:
        return Gather(self.axis)(cotangent, node.operands[1])

    def batch(self, size: int) -> Primitive:
        return ScatterAdd(self.axis + 1, self.length)

    def simplify(self, node: Node) -> Node:
        """Split an axis much longer than the result into blocks, which can run in parallel."""
        x, indices = node.operands
        block_size = max(
            _MIN_SCATTER_BLOCK_SIZE, 16 * self.length, math.isqrt(x.shape[self.axis] * self.length)
        )
        if x.size == 0 or x.shape[self.axis] < 2 * block_size:
            return node if x.size else zeros_like(node)
        blocks = (split_into_blocks(operand, self.axis, block_size) for operand in (x, indices))
        return Sum((self.axis,))(ScatterAdd(self.axis + 1, self.length)(*blocks))


@dataclass(frozen=True)
class ScatterAddInto(Primitive):
    """For operands (x, updates, indices): x plus the `ScatterAdd` of the others along `axis`.

    A partial sum that overflows does not affect a result that is in range.
    """

    axis: int

    def infer_type(self, *operands: Node) -> TensorType:
        return TensorType(operands[0].dtype, operands[0].shape)

    def jvp(self, node: Node, index: int, tangent: Node) -> Node:
        indices = node.operands[2]
        if index == 0:
            # This derivative reads no index, but an invalid index must still be rejected.
            return ControlDependency()(tangent, indices)
        return ScatterAdd(self.axis, node.shape[self.axis])(tangent, indices)

    def batch(self, size: int) -> Primitive:
        return ScatterAddInto(self.axis + 1)

    def simplify(self, node: Node) -> Node:
        x, updates, indices = node.operands
        scatter = ScatterAdd(self.axis, x.shape[self.axis])

        def add_updates(x: Node, updates: Node) -> Node:
            return add(x, scatter.simplify(scatter(updates, indices)))

        if not x.dtype.is_float:
            return add_updates(x, updates)
        return guard_linear_overflow(
            add_updates, (x, updates), updates.shape[self.axis].bit_length()
        )


def broadcast_along_axis(vector: Node, shape: Shape, axis: int) -> Node:
    """Broadcast `vector` to `shape`, except that `axis` takes its length and its elements."""
    shape = replace_axis_length(shape, axis, vector.size)
    return broadcast_in_dim(
        vector, shape, [0 if index == axis else None for index in range(len(shape))]
    )


def broadcast_iota(shape: Shape, axis: int) -> Node:
    """Return an int64 tensor of `shape` in which each element is its own index on `axis`."""
    return broadcast_along_axis(Iota(0, shape[axis])(), shape, axis)


def take(x: Node, indices: Node, axis: int) -> Node:
    """Gather `indices` along `axis` of `x`. The axes of `indices` replace that axis."""
    gathered = Gather(axis)(
        x, broadcast_along_axis(reshape(indices, (indices.size,)), x.shape, axis)
    )
    return reshape(gathered, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
