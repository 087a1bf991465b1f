"""Gather and scatter-add. On an axis of length n, an index outside -n to n - 1 is rejected."""

from opserve_core.dtypes import DType
from opserve_core.errors import RequestError
from opserve_core.ir.node import Node
from opserve_core.ops.registry import op
from opserve_core.primitives import indexing
from opserve_core.primitives.assertions import normalize_checked_indices
from opserve_core.primitives.broadcast import broadcast_to
from opserve_core.primitives.elementwise import convert
from opserve_core.primitives.indexing import Gather, ScatterAddInto
from opserve_core.primitives.promotion import broadcast_checked, broadcast_shapes, result_type
from opserve_core.primitives.type_rules import replace_axis_length
from opserve_core.primitives.validation import (
    check_numeric,
    normalize_axis,
    normalize_optional_axis,
)


@op
def take(x: Node, indices: Node, /, *, axis: int | None = None) -> Node:
    """Return the elements of `x` at `indices` along `axis`, which is optional for a 1-d tensor.

    The axes of `indices` replace `axis` in the result.

    >>> take([10, 20, 30], [2, -3])
    [30, 10]
    """
    axis = normalize_optional_axis(axis, x)
    return indexing.take(x, normalize_checked_indices("take", indices, x.shape[axis]), axis)


@op
def take_along_axis(x: Node, indices: Node, /, *, axis: int = -1) -> Node:
    """Gather from each 1-d slice of `x` along `axis`, at the corresponding slice of `indices`.

    The other axes broadcast.

    >>> take_along_axis([[10, 20], [30, 40]], [[1], [0]])
    [[20], [30]]
    """
    axis = normalize_axis(axis, x.ndim)
    _check_rank(x, indices)
    batch_shape = broadcast_shapes(
        *(replace_axis_length(operand.shape, axis, 1) for operand in (x, indices))
    )
    safe_indices = normalize_checked_indices("take_along_axis", indices, x.shape[axis])
    x, safe_indices = (
        broadcast_to(operand, replace_axis_length(batch_shape, axis, operand.shape[axis]))
        for operand in (x, safe_indices)
    )
    return Gather(axis)(x, safe_indices)


@op
def scatter_add(x: Node, indices: Node, updates: Node, /, *, axis: int = -1) -> Node:
    """Return `x` with `updates` added at `indices` along `axis`.

    This is the transpose of `take_along_axis`. `indices` and `updates` broadcast against each
    other, and on the other axes to the shape of `x`. Updates at the same index are summed
    accurately and in a deterministic order.

    >>> scatter_add([0, 0, 0], [2, 0, 2], [1, 5, 10])
    [5, 0, 11]
    """
    axis, dtype = normalize_axis(axis, x.ndim), check_numeric(result_type(x, updates))
    _check_rank(x, indices)
    update_count = broadcast_shapes(indices.shape, updates.shape)[axis - x.ndim]
    shape = replace_axis_length(x.shape, axis, update_count)
    compute_dtype = dtype.compute_dtype if dtype.is_float else DType.INT64
    safe_indices = broadcast_checked(
        normalize_checked_indices("scatter_add", indices, x.shape[axis]), shape, "indices"
    )
    x, updates = (convert(convert(operand, dtype), compute_dtype) for operand in (x, updates))
    updates = broadcast_checked(updates, shape, "updates")
    return convert(ScatterAddInto(axis)(x, updates, safe_indices), dtype)


def _check_rank(x: Node, indices: Node) -> None:
    if x.ndim != indices.ndim:
        raise RequestError(
            "shape_mismatch", f"indices {indices.shape} must have as many axes as x {x.shape}"
        )
