"""Cumulative reductions and differences along an axis."""

import math

from opserve_core.dtypes import DType, cast_scalar
from opserve_core.errors import LimitError
from opserve_core.ir.node import Node
from opserve_core.ops.concatenation import concat
from opserve_core.ops.registry import op
from opserve_core.primitives import transcendental
from opserve_core.primitives.annotations import Materialize, stop_gradient, with_derivative_of
from opserve_core.primitives.cumulative import (
    CumulativeExtremum,
    CumulativeSum,
    Difference,
    Extremum,
    LinearRecurrence,
    apply_to_neighbors,
)
from opserve_core.primitives.elementwise import (
    add,
    bitwise_and,
    bitwise_xor,
    equal,
    invert,
    is_finite,
    minimum,
    subtract,
    where,
)
from opserve_core.primitives.products import CumulativeProduct
from opserve_core.primitives.promotion import (
    apply_floating,
    apply_promoted,
    cast_and_broadcast,
    result_type,
    sum_result_type,
)
from opserve_core.primitives.type_rules import replace_axis_length
from opserve_core.primitives.validation import check_length, normalize_axis, normalize_optional_axis
from opserve_core.primitives.views import Pad, shift_axis, slice_axis

# Limits `n` in `diff`, because each order of difference adds nodes to the graph.
_MAX_DIFFERENCE_ORDER = 10_000


@op
def cummin(x: Node, /, axis: int | None = None) -> tuple[Node, Node]:
    """Return the cumulative minimum of `x` along `axis`, and the int64 index of each minimum.

    `axis` is optional for a 1-d tensor. A tie selects the later index. NaN propagates, and the
    index is that of the latest NaN. The entire gradient flows to the returned index.

    >>> cummin([3, 1, 2, 1])
    ([3, 1, 1, 1], [0, 1, 1, 3])
    """
    return _scan_extremum(Extremum.MIN, x, normalize_optional_axis(axis, x))


@op
def cummax(x: Node, /, axis: int | None = None) -> tuple[Node, Node]:
    """Return the cumulative maximum of `x` along `axis`, and the int64 index of each maximum.

    `axis` is optional for a 1-d tensor. A tie selects the later index. NaN propagates, and the
    index is that of the latest NaN. The entire gradient flows to the returned index.

    >>> cummax([1, 3, 2, 3])
    ([1, 3, 3, 3], [0, 1, 1, 3])
    """
    return _scan_extremum(Extremum.MAX, x, normalize_optional_axis(axis, x))


def _scan_extremum(extremum: Extremum, x: Node, axis: int) -> tuple[Node, Node]:
    values, indices = CumulativeExtremum(axis, extremum)(x).unpack_results()
    return values, indices


@op
def cumulative_sum(
    x: Node,
    /,
    axis: int | None = None,
    *,
    dtype: DType | None = None,
    include_initial: bool = False,
) -> Node:
    """Return the cumulative sum of `x` along `axis`, which is optional for a 1-d tensor.

    `dtype` is as for `sum`. With `include_initial`, the result starts with 0.

    >>> cumulative_sum([1, 2, 3])
    [1, 3, 6]
    """
    axis, dtype = normalize_optional_axis(axis, x), sum_result_type(x, dtype)
    return _prepend_initial(
        apply_promoted(CumulativeSum(axis), x, dtype=dtype), axis, 0, include_initial
    )


@op
def cumulative_prod(
    x: Node,
    /,
    axis: int | None = None,
    *,
    dtype: DType | None = None,
    include_initial: bool = False,
) -> Node:
    """Return the cumulative product of `x` along `axis`, which is optional for a 1-d tensor.

    `dtype` is as for `sum`. With `include_initial`, the result starts with 1.

    >>> cumulative_prod([1, 2, 3], include_initial=True)
    [1, 1, 2, 6]
    """
    scan_axis, dtype = normalize_optional_axis(axis, x), sum_result_type(x, dtype)
    products = apply_promoted(CumulativeProduct(scan_axis), x, dtype=dtype)
    return _prepend_initial(products, scan_axis, 1, include_initial)


def _prepend_initial(x: Node, axis: int, initial: int, include_initial: bool) -> Node:
    """Prepend the value `initial` to `axis` of `x` if `include_initial` is true."""
    pad_widths = tuple((int(include_initial and index == axis), 0) for index in range(x.ndim))
    return Pad(pad_widths, cast_scalar(initial, x.dtype).tobytes())(x)


@op
def logcumsumexp(x: Node, /, axis: int = -1) -> Node:
    """Return `log(cumulative_sum(exp(x)))` along `axis`, without intermediate overflow.

    >>> logcumsumexp([0.0, 0.0, 1000.0])
    [0.0, 0.6931, 1000.0]
    """
    axis = normalize_axis(axis, x.ndim)

    def compute_logcumsumexp(x: Node) -> Node:
        """Accumulate the sum relative to the cumulative maximum of `x`."""
        running_max = stop_gradient(_scan_extremum(Extremum.MAX, x, axis)[0])

        def compute_shifted_exp(y: Node) -> Node:
            is_infinite_max = bitwise_and(equal(y, running_max), invert(is_finite(y)))
            return transcendental.exp(where(is_infinite_max, 0, subtract(y, running_max)))

        # Materialized so that `exp` is vectorized, which the recurrence is not.
        terms = Materialize()(compute_shifted_exp(x))
        factors = Materialize()(compute_shifted_exp(shift_axis(running_max, axis, -math.inf)))
        total = Materialize()(LinearRecurrence(axis)(terms, factors))
        # This is `total - 1`: it omits the maximum's own term, which would round small ones away.
        # A new maximum adds the term of the previous one instead, which equals its factor.
        other_terms = Materialize()(LinearRecurrence(axis)(minimum(terms, factors), factors))
        return add(running_max, transcendental.log1p(with_derivative_of(other_terms, total)))

    return apply_floating(compute_logcumsumexp, x)


@op
def diff(
    x: Node,
    /,
    *,
    axis: int = -1,
    n: int = 1,
    prepend: Node | None = None,
    append: Node | None = None,
) -> Node:
    """Return the `n`-th difference of `x` along `axis`: each element minus its predecessor.

    For bools, the result is whether the two differ. `prepend` and `append` are first concatenated
    to `x` along `axis`. A scalar adds one element on that axis.

    >>> diff([1, 4, 9], prepend=0)
    [1, 3, 5]
    """
    axis = normalize_axis(axis, x.ndim)
    edge_shape = replace_axis_length(x.shape, axis, 1)
    operands = [operand for operand in (prepend, x, append) if operand is not None]
    dtype = result_type(*operands)
    x = concat(
        [cast_and_broadcast(operand, dtype, operand.shape or edge_shape) for operand in operands],
        axis=axis,
    )
    if check_length("n", n) >= x.shape[axis]:
        return slice_axis(x, axis, slice(0))
    if n > _MAX_DIFFERENCE_ORDER:
        raise LimitError("too_large", f"n may be at most {_MAX_DIFFERENCE_ORDER}")
    if dtype.is_float and n > 1:
        return apply_floating(Difference(axis, n), x)
    return apply_to_neighbors(bitwise_xor if dtype is DType.BOOL else subtract, x, axis, n)
