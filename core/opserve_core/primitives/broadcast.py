"""Broadcasting with permutation, and summation. Each is the transpose of the other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from opserve_core.ir.node import LinearPrimitive, Node, Primitive
from opserve_core.ir.types import Shape, TensorType
from opserve_core.primitives.constants import Constant, zeros_like
from opserve_core.primitives.elementwise import Elementwise, convert, negate, subtract


@dataclass(frozen=True)
class BroadcastInDim(LinearPrimitive):
    """Permutes and broadcasts the operand to `shape`. The compiler lowers it to strides.

    `source_axes` gives, for each result axis, the operand axis that it reads, or None if it is a
    broadcast axis. Operand axes that are not listed have length 1.
    """

    shape: Shape
    source_axes: tuple[int | None, ...]

    def infer_type(self, *operands: Node) -> TensorType:
        return TensorType(operands[0].dtype, self.shape)

    def transpose(self, node: Node, index: int, cotangent: Node) -> Node:
        return self.apply_transpose(cotangent, node.operands[0].shape)

    def apply_transpose(self, x: Node, shape: Shape) -> Node:
        """Sum `x` over the broadcast axes, and permute the others back to the operand's `shape`."""
        summed_axes = self.broadcast_axes
        remaining_axes = [
            source for axis, source in enumerate(self.source_axes) if axis not in summed_axes
        ]
        inverse_axes = [
            remaining_axes.index(axis) if axis in remaining_axes else None
            for axis in range(len(shape))
        ]
        return broadcast_in_dim(reduce_sum(x, summed_axes), shape, inverse_axes)

    @property
    def broadcast_axes(self) -> tuple[int, ...]:
        """The result axes along which the operand is repeated."""
        return tuple(
            axis
            for axis, (source, length) in enumerate(zip(self.source_axes, self.shape, strict=True))
            if source is None and length != 1
        )

    def batch(self, size: int) -> Primitive:
        shifted = (None if source is None else source + 1 for source in self.source_axes)
        return BroadcastInDim((size, *self.shape), (0, *shifted))

    def simplify(self, node: Node) -> Node:
        return broadcast_in_dim(node.operands[0], self.shape, self.source_axes)


def broadcast_in_dim(x: Node, shape: Sequence[int], source_axes: Sequence[int | None]) -> Node:
    """Apply `BroadcastInDim` to `x`, folding constants, nested broadcasts and the identity.

    An axis in `source_axes` that has length 1 may also broadcast.
    """
    shape = tuple(shape)
    if isinstance(x.primitive, Constant):
        return replace(x.primitive, shape=shape)()
    source_axes = [None if axis is None or x.shape[axis] == 1 else axis for axis in source_axes]
    if isinstance(x.primitive, BroadcastInDim):
        inner_axes = x.primitive.source_axes
        return broadcast_in_dim(
            x.operands[0],
            shape,
            [None if source is None else inner_axes[source] for source in source_axes],
        )
    if shape == x.shape and all(
        source == axis or shape[axis] == 1 for axis, source in enumerate(source_axes)
    ):
        return x
    return BroadcastInDim(shape, tuple(source_axes))(x)


def broadcast_to(x: Node, shape: Shape) -> Node:
    """Broadcast `x` to `shape` by NumPy's rule. The shapes must be compatible."""
    return broadcast_in_dim(x, shape, [*[None] * (len(shape) - x.ndim), *range(x.ndim)])


def broadcast_over_axes(x: Node, axes: Sequence[int], shape: Shape) -> Node:
    """Broadcast `x` to `shape` by inserting `axes`, which restores the shape before a reduction."""
    operand_axes = iter(range(x.ndim))
    return broadcast_in_dim(
        x, shape, [None if axis in axes else next(operand_axes) for axis in range(len(shape))]
    )


def move_axis(x: Node, source: int, target: int) -> Node:
    """Move the axis `source` of `x` to the index `target`."""
    order = [axis for axis in range(x.ndim) if axis != source]
    order.insert(target, source)
    return permute_axes(x, order)


def permute_axes(x: Node, order: Sequence[int]) -> Node:
    """Transpose `x` so that axis i of the result is its axis `order[i]`."""
    return broadcast_in_dim(x, [x.shape[axis] for axis in order], order)


def get_broadcast_axes(x: Node) -> set[int]:
    """Return the axes along which `x` is statically known to be constant."""
    if isinstance(x.primitive, Constant):
        return {axis for axis, length in enumerate(x.shape) if length != 1}
    return set(x.primitive.broadcast_axes) if isinstance(x.primitive, BroadcastInDim) else set()


def unbroadcast_axes(x: Node, axes: set[int]) -> Node:
    """Return `x` with length 1 on `axes`, which must be among its broadcast axes."""
    shape = [1 if axis in axes else length for axis, length in enumerate(x.shape)]
    return broadcast_in_dim(x, shape, [None if axis in axes else axis for axis in range(x.ndim)])


def apply_before_broadcast(function: Callable[..., Node], *operands: Node) -> Node:
    """Apply the elementwise `function` to `operands` once per value instead of once per copy."""
    common_axes = set.intersection(*map(get_broadcast_axes, operands))
    return broadcast_to(
        function(*(unbroadcast_axes(x, common_axes) for x in operands)), operands[0].shape
    )


@dataclass(frozen=True)
class Reduce(LinearPrimitive):
    """Base class of reductions of the first operand over `axes`, which the result omits.

    On the fallback path of a `NanFallback` there is a second operand, a bool predicate with the
    result's shape. Where it is false, the result is unspecified and is not computed.
    """

    axes: tuple[int, ...]

    def infer_type(self, *operands: Node) -> TensorType:
        x = operands[0]
        shape = (length for axis, length in enumerate(x.shape) if axis not in self.axes)
        return TensorType(x.dtype, tuple(shape))

    def batch(self, size: int) -> Self:
        return replace(self, axes=tuple(axis + 1 for axis in self.axes))

    def broadcast_result(self, result: Node, operand: Node) -> Node:
        """Broadcast `result` over the reduced axes, to the shape of `operand`."""
        return broadcast_over_axes(result, self.axes, operand.shape)


@dataclass(frozen=True)
class Sum(Reduce):
    """Summation, as accurate as pairwise summation."""

    def transpose(self, node: Node, index: int, cotangent: Node) -> Node:
        return self.broadcast_result(cotangent, node.operands[0])

    def simplify(self, node: Node) -> Node:
        (x,) = node.operands
        if x.size == 0:
            return zeros_like(node)
        if x.primitive == negate:
            return subtract(0, self.simplify(self(*x.operands)))
        return (
            x.primitive.rewrite_sum(x, self)
            if isinstance(x.primitive, SupportsSumRewrite)
            else node
        )


class SupportsSumRewrite(Elementwise):
    """An elementwise primitive whose sum can be rewritten as a cheaper graph."""

    def rewrite_sum(self, node: Node, reduction: Sum) -> Node:
        """Return a graph that is equivalent to `reduction(node)`."""
        raise NotImplementedError


def reduce_sum(x: Node, axes: Sequence[int]) -> Node:
    """Sum `x` over `axes`, in its own dtype. Half types accumulate in float32 and round once."""
    if not axes:
        return x
    return convert(Sum(tuple(axes))(convert(x, x.dtype.compute_dtype)), x.dtype)
