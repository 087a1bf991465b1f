"""Primitives with no operands: constants, weak scalars and iota."""

from dataclasses import dataclass

import numpy as np

from opserve_core.dtypes import DType, Number, cast_scalar
from opserve_core.ir.node import Node, Primitive
from opserve_core.ir.types import Shape, TensorType


@dataclass(frozen=True)
class Constant(Primitive):
    """A tensor filled with one value, stored as `bits` so that -0.0 and NaN compare exactly.

    With `is_literal`, the value is compiled into the kernel. Otherwise it is a kernel argument, so
    that a new value needs no compilation.
    """

    bits: bytes
    dtype: DType
    shape: Shape
    is_literal: bool

    def __str__(self) -> str:
        value = np.frombuffer(self.bits, self.dtype.numpy)[0]
        return f"{'Literal' if self.is_literal else 'Constant'}({value!s})"

    def infer_type(self, *operands: Node) -> TensorType:
        return TensorType(self.dtype, self.shape)


def full(shape: Shape, value: Number, dtype: DType, *, is_literal: bool = False) -> Node:
    """Return a constant of `shape` filled with `value`, which must be in range for `dtype`."""
    return Constant(cast_scalar(value, dtype).tobytes(), dtype, shape, is_literal)()


def full_like(x: Node, value: Number) -> Node:
    """Return a constant filled with `value` that has the shape and dtype of `x`."""
    return full(x.shape, value, x.dtype)


def zeros_like(x: Node) -> Node:
    return full_like(x, 0)


@dataclass(frozen=True, eq=False)
class WeakScalar(Primitive):
    """A Python scalar, whose dtype is determined by the tensors that it is combined with."""

    value: Number

    def infer_type(self, *operands: Node) -> TensorType:
        return TensorType(DType.from_scalar(self.value), (), weak=True)

    def decompose(self, node: Node) -> Node:
        return full_like(node, self.value)


@dataclass(frozen=True)
class Iota(Primitive):
    """The int64 vector `start, start + 1, ...` of `length` elements."""

    start: int
    length: int

    def infer_type(self, *operands: Node) -> TensorType:
        return TensorType(DType.INT64, (self.length,))
