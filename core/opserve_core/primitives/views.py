"""Reshape, pad and slice. They only move elements, so the compiler lowers them to indexing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from opserve_core.dtypes import Number, cast_scalar
from opserve_core.ir.node import LinearPrimitive, Node, Primitive
from opserve_core.ir.types import Shape, TensorType
from opserve_core.primitives.broadcast import (
    broadcast_in_dim,
    broadcast_to,
    get_broadcast_axes,
    permute_axes,
    unbroadcast_axes,
)
from opserve_core.primitives.constants import Constant, full


def flatten_axes(x: Node, axes: Sequence[int]) -> Node:
    """Merge `axes` of `x` into one axis, which becomes the last."""
    other_axes = [axis for axis in range(x.ndim) if axis not in axes]
    shape = (*(x.shape[axis] for axis in other_axes), math.prod(x.shape[axis] for axis in axes))
    return reshape(permute_axes(x, [*other_axes, *axes]), shape)


@dataclass(frozen=True)
class Reshape(LinearPrimitive):
    """Returns the operand's elements, in row-major order, with the new `shape`."""

    shape: Shape

    def get_axis_groups(self, operand_shape: Shape) -> list[slice] | None:
        """Return, for each axis of `operand_shape`, the slice of result axes that it splits into.

        Return None if the reshape merges axes. The compiler then materializes the operand.
        """
        groups, stop = [], 0
        for length in operand_shape:
            start = stop
            while math.prod(self.shape[start:stop]) < length and stop < len(self.shape):
                stop += 1
            if math.prod(self.shape[start:stop]) != length:
                return None
            groups.append(slice(start, stop))
        return groups

    def infer_type(self, *operands: Node) -> TensorType:
        return TensorType(operands[0].dtype, self.shape)

    def transpose(self, node: Node, index: int, cotangent: Node) -> Node:
        return reshape(cotangent, node.operands[0].shape)

    def batch(self, size: int) -> Primitive:
        return Reshape((size, *self.shape))

    def simplify(self, node: Node) -> Node:
        return reshape(node.operands[0], self.shape)


def reshape(x: Node, shape: Shape) -> Node:
    """Reshape `x` to `shape`, using `BroadcastInDim` if only axes of length 1 change."""
    if isinstance(x.primitive, Reshape):
        x = x.operands[0]
    non_unit_axes = [axis for axis, length in enumerate(x.shape) if length != 1]
    if [x.shape[axis] for axis in non_unit_axes] == [length for length in shape if length != 1]:
        return broadcast_in_dim(
            x, shape, [None if length == 1 else non_unit_axes.pop(0) for length in shape]
        )
    if isinstance(x.primitive, Constant):
        return replace(x.primitive, shape=shape)()
    return Reshape(shape)(x)


@dataclass(frozen=True)
class Pad(LinearPrimitive):
    """Pads the operand with the value `fill_bits`.

    `pad_widths` has one (before, after) pair per axis. A negative width crops.
    """

    pad_widths: tuple[tuple[int, int], ...]
    fill_bits: bytes

    def infer_type(self, *operands: Node) -> TensorType:
        (x,) = operands
        shape = (length + sum(pair) for length, pair in zip(x.shape, self.pad_widths, strict=True))
        return TensorType(x.dtype, tuple(shape))

    def jvp(self, node: Node, index: int, tangent: Node) -> Node:
        return pad_zeros(tangent, self.pad_widths)

    def transpose(self, node: Node, index: int, cotangent: Node) -> Node:
        return pad_zeros(cotangent, [(-before, -after) for before, after in self.pad_widths])

    def batch(self, size: int) -> Primitive:
        return Pad(((0, 0), *self.pad_widths), self.fill_bits)

    def simplify(self, node: Node) -> Node:
        if not any(map(any, self.pad_widths)):
            return node.operands[0]
        if node.operands[0].size == 0:
            return Constant(self.fill_bits, node.dtype, node.shape, is_literal=False)()
        return node


def pad_zeros(x: Node, pad_widths: Sequence[tuple[int, int]]) -> Node:
    """Pad `x` with zeros, by one (before, after) pair of `pad_widths` per axis."""
    return Pad(tuple(pad_widths), bytes(x.dtype.itemsize))(x)


def split_into_blocks(x: Node, axis: int, block_size: int, fill_value: Number = 0) -> Node:
    """Split `axis` of `x` into [block count, `block_size`], padding the end with `fill_value`."""
    leading_shape, (length, *trailing_shape) = x.shape[:axis], x.shape[axis:]
    pad_widths = tuple((0, -length % block_size * (index == axis)) for index in range(x.ndim))
    padded = Pad(pad_widths, cast_scalar(fill_value, x.dtype).tobytes())(x)
    return reshape(padded, (*leading_shape, -(-length // block_size), block_size, *trailing_shape))


@dataclass(frozen=True)
class Slice(LinearPrimitive):
    """A strided slice. `ranges` has the selected indices of each axis."""

    ranges: tuple[range, ...]

    def infer_type(self, *operands: Node) -> TensorType:
        return TensorType(operands[0].dtype, tuple(map(len, self.ranges)))

    def jvp(self, node: Node, index: int, tangent: Node) -> Node:
        """Slice `tangent` before its broadcast, so that the transpose sums before it pads."""
        axes = get_broadcast_axes(tangent)
        if not axes or node.size == 0:
            return self(tangent)
        ranges = (range(1) if axis in axes else span for axis, span in enumerate(self.ranges))
        return broadcast_to(Slice(tuple(ranges))(unbroadcast_axes(tangent, axes)), node.shape)

    def transpose(self, node: Node, index: int, cotangent: Node) -> Node:
        return self.apply_transpose(cotangent, node.operands[0].shape)

    def apply_transpose(self, x: Node, shape: Shape) -> Node:
        """Return zeros of the operand's `shape`, with the elements of `x` at the sliced indices."""
        if x.size == 0:
            return full(shape, 0, x.dtype)
        x = flip_axes(x, [axis for axis, indices in enumerate(self.ranges) if indices.step < 0])
        outer_widths, interior_widths = [], []
        for indices, length in zip(self.ranges, shape, strict=True):
            step = abs(indices.step) if len(indices) > 1 else 1
            before, phase = divmod(min(indices[0], indices[-1]), step)
            outer_widths.append((before, -(-length // step) - before - len(indices)))
            interior_widths += [(0, 0), (phase, step - 1 - phase)]
        x = pad_zeros(x, outer_widths)
        if not any(map(any, interior_widths)):
            return x
        # Interior padding: add a unit axis after each axis, pad it to the step, and merge the two.
        x = pad_zeros(
            reshape(x, tuple(n for length in x.shape for n in (length, 1))), interior_widths
        )
        merged_shape = tuple(n * step for n, step in zip(x.shape[::2], x.shape[1::2], strict=True))
        return Slice(tuple(map(range, shape)))(reshape(x, merged_shape))

    def batch(self, size: int) -> Primitive:
        return Slice((range(size), *self.ranges))

    def simplify(self, node: Node) -> Node:
        (x,) = node.operands
        return x if self.ranges == tuple(map(range, x.shape)) else node


def slice_axis(x: Node, axis: int, selection: slice) -> Node:
    """Apply `selection` to `axis` of `x`."""
    ranges = (range(n)[selection] if index == axis else range(n) for index, n in enumerate(x.shape))
    return Slice(tuple(ranges))(x)


def flip_axes(x: Node, axes: Sequence[int]) -> Node:
    """Reverse `x` along `axes`."""
    ranges = (range(n)[:: -1 if axis in axes else 1] for axis, n in enumerate(x.shape))
    return Slice(tuple(ranges))(x) if axes else x


def shift_axis(x: Node, axis: int, fill_value: Number = 0) -> Node:
    """Shift `x` one index forward along `axis`, with `fill_value` at index 0."""
    pad_widths = tuple((1, -1) if index == axis else (0, 0) for index in range(x.ndim))
    return Pad(pad_widths, cast_scalar(fill_value, x.dtype).tobytes())(x)
