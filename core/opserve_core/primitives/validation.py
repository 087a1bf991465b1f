"""Validation of the axes, lengths and dtypes that an op receives. Failures raise `RequestError`."""

from collections.abc import Sequence

from opserve_core.dtypes import DType
from opserve_core.errors import RequestError, format_value
from opserve_core.ir.node import Node
from opserve_core.ir.types import Shape

# Keeps every index on an axis, and the sum of two indices, within int64.
MAX_AXIS_LENGTH = 2**60


def check_numeric(dtype: DType) -> DType:
    """Return `dtype`, or reject it if it is bool."""
    if dtype is DType.BOOL:
        raise RequestError("dtype_mismatch", "bool is not supported; convert it with astype first")
    return dtype


def normalize_reduction_axes(axes: int | Sequence[int] | None, x: Node) -> tuple[int, ...]:
    """Return `axes` as sorted, non-negative axes of `x`. None selects all axes."""
    return tuple(sorted(normalize_axes(axes, x.ndim)))


def normalize_axes(axes: int | Sequence[int] | None, ndim: int) -> tuple[int, ...]:
    """Return `axes` as distinct, non-negative axes of an `ndim`-d tensor. None selects all axes."""
    if axes is None:
        return tuple(range(ndim))
    normalized = tuple(normalize_axis(axis, ndim) for axis in as_sequence(axes))
    if len(set(normalized)) != len(normalized):
        raise RequestError("invalid_axis", f"axes {format_value(axes)} list the same axis twice")
    return normalized


def normalize_axis(axis: int, ndim: int) -> int:
    """Return `axis` as a non-negative axis of an `ndim`-d tensor."""
    if not -ndim <= axis < ndim:
        valid_range = f"axes are {-ndim} to {ndim - 1}" if ndim else "it has no axes"
        raise RequestError(
            "invalid_axis",
            f"axis {format_value(axis)} is out of range for a {ndim}-d tensor: {valid_range}",
        )
    return axis % ndim


def check_integral(dtype: DType, *, allow_bool: bool = False) -> DType:
    """Return `dtype`, or reject it unless it is an integer or, with `allow_bool`, a bool."""
    if dtype.is_float or (dtype is DType.BOOL and not allow_bool):
        expected = "integers or bools" if allow_bool else "integers"
        raise RequestError("dtype_mismatch", f"takes {expected}, not {dtype}")
    return dtype


def check_length(name: str, length: int) -> int:
    """Return `length`, or reject it as the attr `name` if it is not a valid axis length."""
    if not 0 <= length <= MAX_AXIS_LENGTH:
        raise RequestError(
            "invalid_attr", f"{name} must be from 0 to 2^60, but is {format_value(length)}"
        )
    return length


def normalize_shape(shape: int | Sequence[int]) -> Shape:
    """Return the attr `shape` as a tuple of valid axis lengths."""
    return tuple(check_length("each length", n) for n in as_sequence(shape))


def as_sequence(value: int | Sequence[int]) -> Sequence[int]:
    return [value] if isinstance(value, int) else value


def normalize_optional_axis(axis: int | None, x: Node) -> int:
    """Return `axis` as a non-negative axis of `x`. It may be None only if `x` is 1-d."""
    if x.ndim == 0:
        raise RequestError("invalid_axis", "x is 0-d, so it has no axis")
    if axis is None and x.ndim > 1:
        raise RequestError("missing_attr", f"attr 'axis' is required, as x has shape {x.shape}")
    return normalize_axis(axis or 0, x.ndim)
