"""Softmax, normalization layers and cross entropy. Half types are rounded once."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from opserve_core.errors import RequestError
from opserve_core.ir.node import Node
from opserve_core.ops.registry import op
from opserve_core.primitives import transcendental
from opserve_core.primitives.annotations import stop_gradient, with_derivative_of
from opserve_core.primitives.assertions import normalize_checked_indices
from opserve_core.primitives.broadcast import broadcast_over_axes, reduce_sum
from opserve_core.primitives.elementwise import (
    add,
    bitwise_and,
    contractible_multiply,
    convert,
    equal,
    is_finite,
    multiply,
    subtract,
    where,
)
from opserve_core.primitives.indexing import broadcast_iota
from opserve_core.primitives.log_softmax import (
    ShiftedLogSoftmax,
    ShiftedLogSumExp,
    normalize_exponentials,
)
from opserve_core.primitives.moments import Standardize
from opserve_core.primitives.promotion import (
    apply_floating,
    apply_keepdims,
    broadcast_checked,
    float_result_type,
)
from opserve_core.primitives.reductions import reduce_max
from opserve_core.primitives.summation import compute_mean, compute_sum
from opserve_core.primitives.validation import normalize_axis, normalize_reduction_axes


@op
def softmax(x: Node, /, axis: int | Sequence[int] = -1) -> Node:
    """Return `exp(x)`, normalized to sum to 1 over `axis`.

    A row in which every element is negative infinity produces NaN.

    >>> softmax([0.0, 0.0, 0.6931])
    [0.25, 0.25, 0.5]
    """
    axes = normalize_reduction_axes(axis, x)
    return apply_floating(lambda x: normalize_exponentials(_subtract_row_max(x, axes), axes), x)


@op
def log_softmax(x: Node, /, axis: int | Sequence[int] = -1) -> Node:
    """Return the logarithm of `softmax(x, axis)`, computed accurately for tiny probabilities.

    >>> log_softmax([0.0, -1000.0])
    [0.0, -1000.0]
    """
    return apply_floating(lambda x: _compute_log_softmax(x, normalize_reduction_axes(axis, x)), x)


@op
def logsumexp(x: Node, /, axis: int | Sequence[int] | None = -1, *, keepdims: bool = False) -> Node:
    """Return `log(sum(exp(x)))` over `axis`, without intermediate overflow.

    An empty reduction returns negative infinity. With `keepdims`, the reduced axes remain with
    length 1.

    >>> logsumexp([1000.0, 1000.0])
    1001.0
    """
    axes = normalize_reduction_axes(axis, x)

    def compute_logsumexp(x: Node) -> Node:
        if not x.size:
            return transcendental.log(reduce_sum(x, axes))
        row_max = _compute_row_max(x, axes)
        row_max = where(is_finite(row_max), row_max, 0)
        shifted = subtract(x, broadcast_over_axes(row_max, axes, x.shape))
        return add(row_max, ShiftedLogSumExp(axes)(shifted))

    return apply_keepdims(apply_floating(compute_logsumexp, x), x, axes, keepdims)


def _compute_row_max(x: Node, axes: Sequence[int]) -> Node:
    """Return the maximum of `x` over `axes`, as a constant, because the shift cancels out."""
    return stop_gradient(reduce_max(x, axes) if x.size else reduce_sum(x, axes))


def _subtract_row_max(x: Node, axes: Sequence[int]) -> Node:
    return subtract(x, broadcast_over_axes(_compute_row_max(x, axes), axes, x.shape))


def _compute_log_softmax(x: Node, axes: Sequence[int]) -> Node:
    return ShiftedLogSoftmax(tuple(axes))(_subtract_row_max(x, axes)) if x.size else x


@op
def layer_norm(
    x: Node,
    /,
    weight: Node | None = None,
    bias: Node | None = None,
    *,
    axis: int | Sequence[int] = -1,
    eps: float = 1e-5,
) -> Node:
    """Return `(x - mean) / sqrt(variance + eps) * weight + bias`, with statistics over `axis`.

    `weight` and `bias` are optional, and broadcast to the shape of `x`.

    >>> layer_norm([1.0, 2.0, 3.0])
    [-1.225, 0.0, 1.225]
    """
    axes = normalize_reduction_axes(axis, x)
    dtype = float_result_type(*filter(None, (x, weight, bias)))
    upcast = convert(convert(x, dtype), dtype.compute_dtype)
    return convert(_normalize_rows(upcast, Standardize(axes, eps=eps), weight, bias), dtype)


@op
def rms_norm(
    x: Node,
    /,
    weight: Node | None = None,
    *,
    axis: int | Sequence[int] = -1,
    eps: float | None = None,
) -> Node:
    """Return `x / sqrt(mean(x ** 2) + eps) * weight`, with the mean over `axis`.

    `weight` is optional, and broadcasts to the shape of `x`. `eps` defaults to the machine epsilon
    of float32, or of float64 if the result has that dtype.

    >>> rms_norm([3.0, 4.0])
    [0.8485, 1.131]
    """
    axes, dtype = normalize_reduction_axes(axis, x), float_result_type(*filter(None, (x, weight)))
    upcast = convert(convert(x, dtype), dtype.compute_dtype)
    eps = float(np.finfo(upcast.dtype.numpy).eps) if eps is None else eps
    standardize = Standardize(axes, eps=eps, is_centered=False)
    return convert(_normalize_rows(upcast, standardize, weight, None), dtype)


def _normalize_rows(
    x: Node, standardize: Standardize, weight: Node | None, bias: Node | None
) -> Node:
    """Apply `standardize` to `x`, then any `weight` and `bias`."""
    if not standardize.eps >= 0:
        raise RequestError("invalid_attr", f"eps must not be negative, but is {standardize.eps}")
    result = standardize(x) if x.size else x
    for name, operand, combine in (("weight", weight, multiply), ("bias", bias, add)):
        if operand is not None:
            result = combine(result, broadcast_checked(convert(operand, x.dtype), x.shape, name))
    return result


@op
def cross_entropy(
    logits: Node,
    targets: Node,
    /,
    *,
    axis: int = -1,
    reduction: Literal["mean", "sum", "none"] = "mean",
) -> Node:
    """Return the negative `log_softmax` of `logits` at `targets`, with the classes along `axis`.

    `targets` holds either class indices, with the shape of `logits` without `axis`, or
    probabilities, with the shape of `logits`. `reduction` selects the mean of the losses, their
    sum, or the individual losses.

    >>> cross_entropy([[0.0, 0.0], [0.0, 5.0]], [0, 1], reduction="none")
    [0.6931, 0.006715]
    """
    axis, has_soft_targets = normalize_axis(axis, logits.ndim), targets.dtype.is_float
    expected_shape = (
        logits.shape if has_soft_targets else (*logits.shape[:axis], *logits.shape[axis + 1 :])
    )
    if targets.shape != expected_shape:
        raise RequestError(
            "shape_mismatch",
            f"{targets.dtype} targets for logits {logits.shape} need shape {expected_shape}, "
            f"but have shape {targets.shape}",
        )
    dtype = float_result_type(logits, targets)
    logits = convert(convert(logits, dtype), dtype.compute_dtype)
    if has_soft_targets:
        targets = convert(targets, logits.dtype)
    else:
        targets = normalize_checked_indices("cross_entropy", targets, logits.shape[axis])

    def compute_loss(log_probabilities: Node) -> Node:
        losses = subtract(0, reduce_sum(_apply_targets(log_probabilities, targets, axis), [axis]))
        if reduction == "none":
            return losses
        return (compute_mean if reduction == "mean" else compute_sum)(losses, range(losses.ndim))

    # A log-probability can overflow although its weighted sum or mean does not. Its half cannot.
    loss = multiply(compute_loss(_compute_half_log_softmax(logits, axis)), 2)
    formula = compute_loss(_compute_log_softmax(logits, [axis]))
    return convert(with_derivative_of(loss, formula), dtype)


def _compute_half_log_softmax(x: Node, axis: int) -> Node:
    """Return `log_softmax(x, axis) / 2`, which is finite if `x` is."""
    if not x.size:
        return x

    def broadcast_half(row_values: Node) -> Node:
        return broadcast_over_axes(multiply(row_values, 0.5), [axis], x.shape)

    log_total = ShiftedLogSumExp((axis,))(_subtract_row_max(x, [axis]))
    shifted = subtract(contractible_multiply(x, 0.5), broadcast_half(_compute_row_max(x, [axis])))
    return subtract(shifted, broadcast_half(log_total))


def _apply_targets(log_probabilities: Node, targets: Node, axis: int) -> Node:
    """Weight `log_probabilities` by `targets`: probabilities, or class indices along `axis`."""
    if targets.dtype.is_float:
        is_zero_times_infinity = bitwise_and(equal(targets, 0), equal(log_probabilities, -math.inf))
        return multiply(targets, where(is_zero_times_infinity, 0, log_probabilities))
    shape = log_probabilities.shape
    is_target = equal(broadcast_over_axes(targets, [axis], shape), broadcast_iota(shape, axis))
    return where(is_target, log_probabilities, 0)
