"""Pairwise distances between rows.

These ops are defined over the [..., n, m, d] tensor of differences. The compiler never materializes
a tensor that is computed only from broadcast operands, so neither the ops nor their derivatives
allocate it.
"""

import math

from opserve_core.dtypes import DType
from opserve_core.errors import RequestError, error_context
from opserve_core.ir.node import Node
from opserve_core.ir.types import Shape
from opserve_core.ops.registry import op
from opserve_core.primitives.broadcast import (
    BroadcastInDim,
    broadcast_in_dim,
    broadcast_over_axes,
    reduce_sum,
)
from opserve_core.primitives.constants import Iota, full, full_like
from opserve_core.primitives.elementwise import (
    absolute,
    add,
    convert,
    divide,
    equal,
    less,
    maximum,
    minimum,
    multiply,
    multiply_by_sign,
    negate,
    shift_right,
    sqrt,
    subtract,
    where,
)
from opserve_core.primitives.indexing import take
from opserve_core.primitives.norm import NormGradient, compute_norm
from opserve_core.primitives.promotion import broadcast_shapes, float_result_type, result_type
from opserve_core.primitives.views import reshape


@op
def cdist(x1: Node, x2: Node, /, p: float = 2.0) -> Node:
    """Return the `p`-norm distance between each row of `x1` and each row of `x2`.

    `x1` is [..., n, d], `x2` is [..., m, d], the result is [..., n, m], and the batch axes
    broadcast. `p` ranges from 0, which counts the coordinates that differ, to infinity. Integers
    produce float64. The gradient is 0 where a distance or a coordinate difference is 0. For an
    infinite `p`, tied maxima share the gradient equally.

    >>> cdist([[0, 0], [1, 1]], [[3, 4]])
    [[5.0], [3.606]]
    """
    _check_p(p)
    differences = _compute_differences(x1, x2, float_result_type(x1, x2))
    return convert(compute_norm(differences, (differences.ndim - 1,), p), float_result_type(x1, x2))


@op
def cdist_grad(grad: Node, x1: Node, x2: Node, dist: Node, /, p: float = 2.0) -> Node:
    """Return the gradient of `cdist` for `x1`, given its cotangent `grad` and its result `dist`.

    With `delta` as the differences between the rows of `x1` and `x2`, this is
    `grad * sign(delta) * abs(delta)^(p-1) / dist^(p-1)` summed to the shape of `x1`, omitting the
    pairs whose `dist` is 0. For an infinite `p`, the differences that equal `dist` share the
    gradient equally. `dist` is not recomputed, and both it and `grad` must have exactly the shape
    of the result of `cdist`.

    >>> cdist_grad([[1.0]], [[3.0, 4.0]], [[0.0, 0.0]], [[5.0]])
    [[0.6, 0.8]]
    """
    _check_p(p)
    dtype = float_result_type(grad, x1, x2, dist)
    differences = _compute_differences(x1, x2, dtype)
    for name, operand in (("grad", grad), ("dist", dist)):
        if operand.shape != differences.shape[:-1]:
            raise RequestError(
                "shape_mismatch",
                f"{name} has shape {operand.shape}, but cdist of {x1.shape} and {x2.shape} "
                f"has shape {differences.shape[:-1]}",
            )
    if p == 0:
        return full(x1.shape, 0, dtype)
    feature_axes = (differences.ndim - 1,)

    def broadcast_over_features(pair_values: Node) -> Node:
        return broadcast_over_axes(pair_values, feature_axes, differences.shape)

    weight, distance = convert(grad, differences.dtype), convert(dist, differences.dtype)
    if p == 1:
        terms = multiply_by_sign(
            broadcast_over_features(where(equal(distance, 0), 0, weight)), differences
        )
    elif p == math.inf:
        # `dist` was rounded to its dtype, so the differences must be too if any is to equal it.
        rounded = convert(absolute(differences), dist.dtype if dist.dtype.is_float else dtype)
        is_maximum = equal(convert(rounded, differences.dtype), broadcast_over_features(distance))
        tie_count = maximum(reduce_sum(convert(is_maximum, differences.dtype), feature_axes), 1)
        terms = where(
            is_maximum,
            multiply_by_sign(broadcast_over_features(divide(weight, tie_count)), differences),
            0,
        )
    else:
        terms = NormGradient(p)(
            broadcast_over_features(weight), differences, broadcast_over_features(distance)
        )
    return convert(
        _make_pairwise_broadcast(x1, differences.shape, -2).apply_transpose(terms, x1.shape), dtype
    )


@op
def pdist(x: Node, /, p: float = 2.0) -> Node:
    """Return the `p`-norm distance between each pair of rows of `x` [..., n, d], as in `cdist`.

    The pairs are ordered (0, 1), (0, 2), ..., (1, 2), (1, 3), ...

    >>> pdist([[0, 0], [3, 4], [6, 8]])
    [5.0, 10.0, 5.0]
    """
    distance_matrix = cdist(x, x, p)
    n = x.shape[-2]
    pair_index = Iota(0, n * (n - 1) // 2)()
    # Counted from the end, the last i rows have i * (i + 1) / 2 pairs.
    reverse_index = convert(
        subtract(full_like(pair_index, pair_index.size - 1), pair_index), DType.FLOAT64
    )
    later_row_count = multiply(subtract(sqrt(add(multiply(reverse_index, 8), 1)), 1), 0.5)
    row_number = subtract(full_like(pair_index, n - 1), convert(later_row_count, DType.INT64))
    skipped_count = shift_right(multiply(row_number, add(row_number, 1)), 1)
    return take(
        reshape(distance_matrix, (*distance_matrix.shape[:-2], n * n)),
        add(pair_index, skipped_count),
        x.ndim - 2,
    )


def _check_p(p: float) -> None:
    if not p >= 0:
        raise RequestError("invalid_attr", f"p must be from 0 to infinity, but is {p}")


def _compute_differences(x1: Node, x2: Node, dtype: DType) -> Node:
    """Return `x1[..., n, None, d] - x2[..., None, m, d]`, in the compute dtype of `dtype`."""
    for name, x in (("x1", x1), ("x2", x2)):
        if x.ndim < 2:
            raise RequestError(
                "shape_mismatch", f"{name} has shape {x.shape}, but must be [..., rows, features]"
            )
    if x1.shape[-1] != x2.shape[-1]:
        raise RequestError(
            "shape_mismatch",
            f"x1 {x1.shape} and x2 {x2.shape} differ in their number of features: "
            f"{x1.shape[-1]} and {x2.shape[-1]}",
        )
    with error_context("the batch axes of x1 and x2"):
        batch_shape = broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
    shape = (*batch_shape, x1.shape[-2], *x2.shape[-2:])

    def broadcast_operands(dtype: DType) -> tuple[Node, Node]:
        a, b = (
            broadcast_in_dim(
                convert(x, dtype), shape, _make_pairwise_broadcast(x, shape, axis).source_axes
            )
            for x, axis in ((x1, -2), (x2, -3))
        )
        return a, b

    input_dtype = result_type(x1, x2)
    if input_dtype not in (DType.INT64, DType.UINT64):
        return subtract(*broadcast_operands(dtype.compute_dtype))
    # Subtract before converting, because a float would lose the difference of large integers.
    a, b = broadcast_operands(input_dtype)
    magnitude = convert(subtract(maximum(a, b), minimum(a, b)), DType.UINT64)
    magnitude = convert(magnitude, dtype.compute_dtype)
    return where(less(a, b), negate(magnitude), magnitude)


def _make_pairwise_broadcast(x: Node, shape: Shape, other_row_axis: int) -> BroadcastInDim:
    """Return the primitive that broadcasts `x` to `shape`, over the batch and `other_row_axis`."""
    source_axes: list[int | None] = [None] * (len(shape) - 1 - x.ndim)
    source_axes += [None if length == 1 else axis for axis, length in enumerate(x.shape)]
    source_axes.insert(len(shape) + other_row_axis, None)
    return BroadcastInDim(shape, tuple(source_axes))
