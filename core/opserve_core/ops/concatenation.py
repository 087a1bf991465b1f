"""Concatenating, stacking and unstacking tensors."""

from collections.abc import Sequence

from opserve_core.dtypes import DType
from opserve_core.errors import LimitError, RequestError
from opserve_core.ir.node import Node
from opserve_core.ops.manipulation import expand_dims, squeeze
from opserve_core.ops.registry import op
from opserve_core.primitives import concatenate
from opserve_core.primitives.elementwise import convert
from opserve_core.primitives.promotion import result_type
from opserve_core.primitives.type_rules import replace_axis_length
from opserve_core.primitives.validation import normalize_axis
from opserve_core.primitives.views import reshape, slice_axis

_MAX_UNSTACK_OUTPUTS = 100_000


@op
def concat(arrays: Sequence[Node], /, *, axis: int | None = 0) -> Node:
    """Concatenate `arrays` along `axis`. If `axis` is None, each tensor is flattened first.

    >>> concat([1, 2], [3])
    [1, 2, 3]
    """
    if not arrays:
        raise RequestError("input_count", "takes 1 or more inputs, but got 0")
    dtype = result_type(*arrays)
    operands = [convert(x, dtype) for x in arrays]
    if axis is None:
        operands = [reshape(x, (x.size,)) for x in operands]
    axis, first_shape = normalize_axis(axis or 0, operands[0].ndim), operands[0].shape
    for index, x in enumerate(operands):
        if x.ndim != len(first_shape) or x.shape != replace_axis_length(
            first_shape, axis, x.shape[axis]
        ):
            raise RequestError(
                "shape_mismatch",
                f"input {index} has shape {x.shape}, which differs from {first_shape} "
                f"outside axis {axis}",
            )
    return concatenate.concat(operands, axis)


@op
def stack(arrays: Sequence[Node], /, *, axis: int = 0) -> Node:
    """Stack `arrays`, which must have the same shape, along a new axis at index `axis`.

    >>> stack([1, 2], [3, 4], axis=1)
    [[1, 3], [2, 4]]
    """
    if len(shapes := list(dict.fromkeys(x.shape for x in arrays))) > 1:
        raise RequestError("shape_mismatch", f"shapes {shapes[0]} and {shapes[1]} differ")
    dtype = result_type(*arrays) if arrays else DType.BOOL
    return concat([expand_dims(convert(x, dtype), axis) for x in arrays], axis=axis)


@op
def unstack(x: Node, /, *, axis: int = 0) -> tuple[Node, ...]:
    """Split `x` into one tensor for each index along `axis`. The results omit that axis.

    >>> unstack([[1, 2], [3, 4]], axis=1)
    ([1, 3], [2, 4])
    """
    axis = normalize_axis(axis, x.ndim)
    if x.shape[axis] > _MAX_UNSTACK_OUTPUTS:
        raise LimitError(
            "too_large", f"cannot unstack an axis of more than {_MAX_UNSTACK_OUTPUTS:,} elements"
        )
    return tuple(squeeze(slice_axis(x, axis, slice(i, i + 1)), axis) for i in range(x.shape[axis]))
