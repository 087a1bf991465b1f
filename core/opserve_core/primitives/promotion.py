"""Type promotion and broadcasting of an op's operands."""

import functools
from collections.abc import Callable, Sequence

from opserve_core.dtypes import DType, exceeds_float32, promote_types
from opserve_core.errors import RequestError, error_context
from opserve_core.ir.node import Node
from opserve_core.ir.types import Shape
from opserve_core.primitives.annotations import Alias, CustomJvp
from opserve_core.primitives.broadcast import broadcast_to
from opserve_core.primitives.constants import WeakScalar
from opserve_core.primitives.elementwise import bitwise_and, convert, is_finite, not_equal, where
from opserve_core.primitives.validation import check_numeric
from opserve_core.primitives.views import reshape


def result_type(*operands: Node) -> DType:
    """Return the promoted dtype of `operands`.

    A weak operand affects it only if its dtype kind ranks above that of every other tensor.
    """
    strong_dtypes = [x.dtype for x in operands if not x.type.weak]
    weak_dtypes = [x.dtype for x in operands if x.type.weak]
    if strong_dtypes:
        kind = max(dtype.kind for dtype in strong_dtypes)
        weak_dtypes = [dtype for dtype in weak_dtypes if dtype.kind > kind]
    return promote_types(*weak_dtypes or strong_dtypes)


def float_result_type(*operands: Node) -> DType:
    """Return the promoted dtype of `operands` if it is a float, and float64 otherwise."""
    dtype = result_type(*operands)
    return dtype if dtype.is_float else DType.FLOAT64


def as_tensor(x: Node) -> Node:
    """Return `x` with a concrete dtype: a weak scalar takes its default dtype."""
    return convert(x, x.dtype)


def broadcast_shapes(a: Shape, b: Shape) -> Shape:
    """Return the shape that `a` and `b` broadcast to, or raise `RequestError` if there is none."""
    rank = max(len(a), len(b))
    pairs = list(zip((1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b, strict=True))
    for axis in range(-1, -rank - 1, -1):
        m, n = pairs[axis]
        if m != n and 1 not in (m, n):
            raise RequestError(
                "shape_mismatch", f"shapes {a} and {b} do not broadcast: axis {axis} is {m} and {n}"
            )
    return tuple(n if m == 1 else m for m, n in pairs)


def promote_and_broadcast(a: Node, b: Node, dtype: DType | None = None) -> tuple[Node, Node]:
    """Return `a` and `b` with one shape and with `dtype`, by default their promoted dtype."""
    dtype, shape = dtype or result_type(a, b), broadcast_shapes(a.shape, b.shape)
    return cast_and_broadcast(a, dtype, shape), cast_and_broadcast(b, dtype, shape)


def cast_and_broadcast(
    x: Node, dtype: DType, shape: Shape, *, compute_dtype: DType | None = None
) -> Node:
    """Convert `x` to `dtype`, then to the wider `compute_dtype`, and broadcast it to `shape`.

    The steps are ordered so that the gradient is summed before it is rounded. A weak scalar is
    converted directly to `compute_dtype`.
    """
    compute_dtype = compute_dtype or dtype
    dtype = compute_dtype if x.type.weak else dtype
    if x.dtype.is_float and x.dtype.itemsize > dtype.itemsize == 2:
        return convert(convert(broadcast_to(as_tensor(x), shape), dtype), compute_dtype)
    return broadcast_to(convert(convert(x, dtype), compute_dtype), shape)


def select_compute_dtype(dtype: DType, *operands: Node) -> DType:
    """Return the dtype in which to compute a result of `dtype` from `operands`.

    That is float32 for a half type, and float64 if a weak scalar is out of float32's range.
    """
    needs_float64 = dtype.is_float and any(map(_is_scalar_beyond_float32, operands))
    return DType.FLOAT64 if needs_float64 else dtype.compute_dtype


def _is_scalar_beyond_float32(x: Node) -> bool:
    while x.type.weak and isinstance(x.primitive, Alias):
        (x,) = x.operands
    return isinstance(x.primitive, WeakScalar) and exceeds_float32(x.primitive.value)


def apply_promoted(
    function: Callable[..., Node], *operands: Node, dtype: DType | None = None
) -> Node:
    """Apply `function` to `operands` after broadcasting them and converting them to `dtype`.

    `dtype` defaults to the promoted dtype. `function` runs in the dtype that `select_compute_dtype`
    returns, so results and gradients are rounded once, and a weak scalar is not rounded to `dtype`.
    """
    dtype = dtype or result_type(*operands)
    compute_dtype = select_compute_dtype(dtype, *operands)
    shape = functools.reduce(broadcast_shapes, (x.shape for x in operands))
    widened = (cast_and_broadcast(x, dtype, shape, compute_dtype=compute_dtype) for x in operands)
    return convert(function(*widened), dtype)


def promote_for_comparison(a: Node, b: Node) -> tuple[Node, Node]:
    """Return `a` and `b` with one shape and one dtype, in which they can be compared.

    A weak scalar is rounded to the promoted dtype, so that it equals an element that was created
    from the same number, unless it would round to 0 or to infinity.
    """
    dtype, shape = result_type(a, b), broadcast_shapes(a.shape, b.shape)
    compute_dtype = select_compute_dtype(dtype, a, b)

    def promote_operand(x: Node) -> Node:
        if not x.type.weak or compute_dtype is dtype:
            return cast_and_broadcast(x, dtype, shape, compute_dtype=compute_dtype)
        unrounded = convert(x, compute_dtype)
        rounded = convert(convert(convert(x, DType.FLOAT64), dtype), compute_dtype)
        is_in_range = bitwise_and(is_finite(rounded), not_equal(rounded, 0))
        value = CustomJvp((lambda t, y, x: t,))(where(is_in_range, rounded, unrounded), unrounded)
        return broadcast_to(value, shape)

    return promote_operand(a), promote_operand(b)


def apply_selection(function: Callable[[Node, Node], Node], a: Node, b: Node) -> Node:
    """Like `apply_promoted`, for a `function` that compares `a` with `b` and returns either."""
    return convert(function(*promote_for_comparison(a, b)), result_type(a, b))


def propagate_weak_type(result: Node, *operands: Node) -> Node:
    """Mark a float `result` as weak if all `operands` are, to match Python scalar arithmetic."""
    is_weak = result.dtype.is_float and all(x.type.weak for x in operands)
    return Alias(weak=True)(result) if is_weak else result


def broadcast_checked(operand: Node, target_shape: Shape, operand_name: str) -> Node:
    """Broadcast `operand` to exactly `target_shape`. Errors are prefixed with `operand_name`."""
    with error_context(operand_name):
        if broadcast_shapes(operand.shape, target_shape) != target_shape:
            raise RequestError(
                "shape_mismatch", f"shape {operand.shape} does not broadcast to {target_shape}"
            )
    return broadcast_to(operand, target_shape)


def sum_result_type(x: Node, dtype: DType | None) -> DType:
    """Return `dtype`, or by default the dtype of a float `x` and a 64-bit integer otherwise."""
    integer_dtype = DType.UINT64 if x.dtype.startswith("uint") else DType.INT64
    return check_numeric(dtype or (x.dtype if x.dtype.is_float else integer_dtype))


def apply_floating(function: Callable[..., Node], *operands: Node) -> Node:
    """Like `apply_promoted`, but convert integer and bool `operands` to float64."""
    return apply_promoted(function, *operands, dtype=float_result_type(*operands))


def apply_keepdims(result: Node, x: Node, axes: Sequence[int], keepdims: bool) -> Node:
    """Restore the reduced `axes` of `x` in `result`, with length 1, if `keepdims` is true."""
    shape = tuple(1 if axis in axes else length for axis, length in enumerate(x.shape))
    return reshape(result, shape) if keepdims else result
