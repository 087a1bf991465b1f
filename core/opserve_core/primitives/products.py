"""Products, cumulative products and their derivatives, which are correct at zeros.

A partial product can overflow or underflow although the result does not. Each fast path marks such
results with NaN, and its fallback path recomputes them as `ExtendedFloat`s.
"""

import math
from dataclasses import dataclass

import numpy as np

from opserve_core.dtypes import DType
from opserve_core.ir.node import Node, Primitive
from opserve_core.primitives.annotations import NanFallback
from opserve_core.primitives.broadcast import Reduce, broadcast_over_axes, reduce_sum
from opserve_core.primitives.constants import full_like
from opserve_core.primitives.cumulative import MAX_UNDERFLOW_ERROR, LinearRecurrence, PrefixScan
from opserve_core.primitives.elementwise import (
    Convert,
    absolute,
    add,
    bitcast_to_integer,
    bitwise_and,
    bitwise_or,
    convert,
    divide,
    equal,
    is_finite,
    is_nan,
    less,
    less_equal,
    multiply,
    multiply_no_nan,
    subtract,
    where,
)
from opserve_core.primitives.extended_range import ExtendedFloat, solve_recurrence
from opserve_core.primitives.indexing import broadcast_iota
from opserve_core.primitives.reductions import reduce_any
from opserve_core.primitives.type_rules import TypePreservingPrimitive
from opserve_core.primitives.views import flatten_axes, flip_axes, reshape, shift_axis, slice_axis

# Two thirds of the 1022 binary orders of magnitude by which a normal float64 can differ from 1.
_MAX_SAFE_LOG_SUM = 680


@dataclass(frozen=True)
class CumulativeProduct(PrefixScan):
    """The prefix product of integers, float32 or float64."""

    def jvp(self, node: Node, index: int, tangent: Node) -> Node:
        return CumulativeProductTangent(self.axis)(tangent, *node.operands)

    def simplify(self, node: Node) -> Node:
        (x,) = node.operands
        if not x.dtype.is_float:
            return _scan_products(LinearRecurrence(self.axis), x)
        fast = _scan_products(LinearRecurrence(self.axis, checks_range=True), x)
        (x,) = _mask_unneeded_lines(fast, self.axis, x)
        return NanFallback()(fast, _scan_extended_products(x, self.axis).to_float(x.dtype))


@dataclass(frozen=True)
class CumulativeProductTangent(PrefixScan):
    """For operands (tangent, x): the tangent of the cumulative product of x."""

    def jvp(self, node: Node, index: int, tangent: Node) -> Node:
        first_tangent, x = node.operands
        if index == 0:
            return self(tangent, x)
        terms = add(
            multiply_no_nan(shift_axis(self(tangent, x), self.axis), first_tangent),
            multiply_no_nan(tangent, shift_axis(node, self.axis)),
        )
        return LinearRecurrence(self.axis, zero_absorbs=True)(terms, x)

    def transpose(self, node: Node, index: int, cotangent: Node) -> Node:
        return CumulativeProductGradient(self.axis)(cotangent, node.operands[1])

    def simplify(self, node: Node) -> Node:
        (tangent, x), axis = node.operands, self.axis
        recurrence = LinearRecurrence(axis, checks_range=True)
        prefix = shift_axis(_scan_products(recurrence, x), axis, 1)
        terms = multiply(tangent, prefix)
        is_accurate = bitwise_or(_have_no_underflow(prefix, terms), equal(tangent, 0))
        fast = recurrence(where(is_accurate, terms, math.nan), x)

        tangent, x = _mask_unneeded_lines(fast, axis, tangent, x)
        extended_terms = ExtendedFloat.from_float(tangent).multiply(
            _scan_extended_products(x, axis).shift_products(axis), multiply_no_nan
        )
        fallback = solve_recurrence(LinearRecurrence(axis, zero_absorbs=True), extended_terms, x)
        return NanFallback()(fast, fallback.to_float(x.dtype))


@dataclass(frozen=True)
class CumulativeProductGradient(PrefixScan):
    """For operands (cotangent, x): the gradient of the cumulative product of x.

    It is `prefix * suffix`. `prefix` is the product of the earlier elements of x, and
    `suffix[i] = cotangent[i] + x[i + 1] * suffix[i + 1]`.
    """

    def jvp(self, node: Node, index: int, tangent: Node) -> Node:
        (cotangent, x), axis = node.operands, self.axis
        if index == 0:
            return self(tangent, x)
        suffix = LinearRecurrence(axis, zero_absorbs=True).apply_transpose(cotangent, x)
        prefix_tangent = shift_axis(CumulativeProductTangent(axis)(tangent, x), axis)
        reversed_terms = shift_axis(flip_axes(multiply_no_nan(tangent, suffix), [axis]), axis)
        return add(
            multiply_no_nan(prefix_tangent, suffix), self(flip_axes(reversed_terms, [axis]), x)
        )

    def transpose(self, node: Node, index: int, cotangent: Node) -> Node:
        return CumulativeProductTangent(self.axis)(cotangent, node.operands[1])

    def simplify(self, node: Node) -> Node:
        (cotangent, x), axis = node.operands, self.axis
        recurrence = LinearRecurrence(axis, checks_range=True)
        prefix = shift_axis(_scan_products(recurrence, x), axis, 1)
        fast = _multiply_checked(prefix, recurrence.apply_transpose(cotangent, x))

        cotangent, x = _mask_unneeded_lines(fast, axis, cotangent, x)
        recurrence = LinearRecurrence(axis, zero_absorbs=True)
        reversed_suffix = solve_recurrence(recurrence, *recurrence.reverse_operands(cotangent, x))
        fallback = reversed_suffix.apply_view(lambda y: flip_axes(y, [axis])).multiply(
            _scan_extended_products(x, axis).shift_products(axis), multiply_no_nan
        )
        return NanFallback()(fast, fallback.to_float(x.dtype))


@dataclass(frozen=True)
class Product(Reduce):
    """The product over `axes`, of integers or float64."""

    def jvp(self, node: Node, index: int, tangent: Node) -> Node:
        x, tangent = flatten_axes(node.operands[0], self.axes), flatten_axes(tangent, self.axes)
        return reduce_sum(ProductGradient()(tangent, x), [x.ndim - 1])

    def simplify(self, node: Node) -> Node:
        (x,), axis = node.operands, node.ndim
        if x.size == 0:
            return full_like(node, 1)
        if not x.dtype.is_float or x.size == node.size:
            return node
        fast = _mask_unsafe_product(node)
        x = flatten_axes(where(self.broadcast_result(is_nan(fast), x), x, 1), self.axes)
        fallback = _scan_extended_products(x, axis).apply_view(
            lambda y: reshape(slice_axis(y, axis, slice(-1, None)), node.shape)
        )
        return NanFallback()(fast, fallback.to_float(x.dtype))


@dataclass(frozen=True)
class ProductGradient(TypePreservingPrimitive):
    """For operands (weight, x): weight times the product of the other elements on x's last axis."""

    def batch(self, size: int) -> Primitive:
        return self

    def jvp(self, node: Node, index: int, tangent: Node) -> Node:
        (weight, x), axis = node.operands, node.ndim - 1
        if index == 0:
            return self(tangent, x)

        def differentiate_prefix(x: Node, tangent: Node) -> Node:
            reversed_suffix = shift_axis(CumulativeProduct(axis)(flip_axes(x, [axis])), axis, 1)
            prefix_tangent = shift_axis(CumulativeProductTangent(axis)(tangent, x), axis)
            return multiply_no_nan(prefix_tangent, flip_axes(reversed_suffix, [axis]))

        reversed_term = differentiate_prefix(flip_axes(x, [axis]), flip_axes(tangent, [axis]))
        terms = add(differentiate_prefix(x, tangent), flip_axes(reversed_term, [axis]))
        return multiply_no_nan(terms, weight)

    def transpose(self, node: Node, index: int, cotangent: Node) -> Node:
        return self(cotangent, node.operands[1])

    def simplify(self, node: Node) -> Node:
        """Divide the total product by each element, unless it is zero or may be inaccurate."""
        (weight, x), axis = node.operands, node.ndim - 1
        total = _mask_unsafe_product(Product((axis,))(x))
        total = where(equal(total, 0), math.nan, total)
        fast = multiply(weight, divide(broadcast_over_axes(total, [axis], x.shape), x))

        weight, x = _mask_unneeded_lines(fast, axis, weight, x)
        prefix, reversed_suffix = (
            _scan_extended_products(factors, axis).shift_products(axis)
            for factors in (x, flip_axes(x, [axis]))
        )
        others = prefix.multiply(reversed_suffix.apply_view(lambda y: flip_axes(y, [axis])))
        fallback = ExtendedFloat.from_float(weight).multiply(others, multiply_no_nan)
        return NanFallback()(fast, fallback.to_float(x.dtype))


def _scan_products(recurrence: LinearRecurrence, x: Node) -> Node:
    """Return the cumulative product of `x`, as computed by `recurrence`."""
    return recurrence(_build_product_terms(x, recurrence.axis), x)


def _scan_extended_products(x: Node, axis: int) -> ExtendedFloat:
    """Return the cumulative product of `x` along `axis`, without overflow or underflow."""
    return solve_recurrence(LinearRecurrence(axis), _build_product_terms(x, axis), x)


def _build_product_terms(x: Node, axis: int) -> Node:
    """Return the terms with which a `LinearRecurrence` multiplies the factors `x` along `axis`."""
    # The later terms are -0.0, the additive identity that preserves the sign of a zero.
    return where(equal(broadcast_iota(x.shape, axis), 0), x, -0.0)


def _mask_unneeded_lines(fast: Node, axis: int, *operands: Node) -> list[Node]:
    """Return `operands` with ones on the lines along `axis` in which `fast` has no NaN.

    A fallback path that starts from these shares no node with another one. A shared node would be
    computed unconditionally.
    """
    is_needed = broadcast_over_axes(reduce_any(is_nan(fast), [axis]), [axis], fast.shape)
    return [where(is_needed, x, 1) for x in operands]


def _have_no_underflow(a: Node, b: Node) -> Node:
    """Return where neither `a` nor `b` is zero, subnormal or NaN."""
    min_normal = float(np.finfo(a.dtype.numpy).tiny)
    return bitwise_and(*(less_equal(min_normal, absolute(x)) for x in (a, b)))


def _multiply_checked(a: Node, b: Node) -> Node:
    """Return `a * b`, or NaN where it is not finite or may amplify a factor's underflow."""
    product = multiply(a, b)
    are_small = less_equal(add(absolute(a), absolute(b)), MAX_UNDERFLOW_ERROR)
    is_accurate = bitwise_and(is_finite(product), bitwise_or(_have_no_underflow(a, b), are_small))
    return where(is_accurate, product, math.nan)


def _mask_unsafe_product(product: Node) -> Node:
    """Return the float64 `product`, or NaN where the order of its factors could matter.

    Any order is safe if every partial product is normal or zero. The test sums the factors' bit
    patterns minus that of 1.0, each of which is at least two thirds of a binary logarithm.
    """
    (x,), reduction = product.operands, product.primitive
    assert isinstance(reduction, Product)
    if isinstance(x.primitive, Convert) and x.operands[0].dtype is DType.FLOAT32:
        x = x.operands[0]  # A vector holds twice as many float32 elements.
    info, magnitude = np.finfo(x.dtype.numpy), absolute(x)
    log = subtract(bitcast_to_integer(magnitude), info.maxexp - 1 << info.nmant)
    log = absolute(convert(log, x.dtype))
    log_sum = reduce_sum(where(equal(x, 0), 0, log), reduction.axes)
    is_safe = less(log_sum, _MAX_SAFE_LOG_SUM * 2.0**info.nmant)
    return where(bitwise_and(is_safe, is_finite(product)), product, math.nan)
