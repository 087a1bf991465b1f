"""Converts array-likes and Python literals to NumPy arrays, and NumPy arrays to PyTorch tensors."""

import sys
from typing import Any

import numpy as np

from opserve_core.dtypes import Array, DType
from opserve_core.errors import RequestError
from opserve_core.protocol.json_values import parse_array

# Descriptions for error messages, keyed by `numpy.dtype.kind`.
_NON_NUMERIC_KINDS = {
    **dict.fromkeys("SUT", "strings, not numbers"),
    **dict.fromkeys("Mm", "dates or durations, not numbers"),
    "O": "Python objects, or integers beyond 64 bits",
}
_SUPPORTED_DTYPES = {dtype.numpy for dtype in DType}
_DLPACK_CPU = 1


class CopyRequiredError(RequestError, BufferError):
    """`copy=False` cannot be satisfied. The standard specifies `ValueError` and `BufferError`."""


def to_numpy_array(value: object) -> Array:
    """Return `value` as a C-contiguous array of a supported dtype, in native byte order."""
    if type(value) is np.ndarray and value.dtype in _SUPPORTED_DTYPES:
        return np.asarray(value, order="C")
    if isinstance(value, np.ma.MaskedArray):
        raise RequestError("invalid_data", "a mask cannot be sent; call .filled() first")
    try:
        array = import_array(value)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise RequestError("invalid_data", f"not a tensor: {error}") from None
    if description := _NON_NUMERIC_KINDS.get(array.dtype.kind):
        subject = (
            "it"
            if isinstance(value, str | list | tuple | np.ndarray)
            else f"this {type(value).__name__}"
        )
        raise RequestError("invalid_data", f"not a tensor: {subject} holds {description}")
    if isinstance(value, list | tuple) and array.dtype == np.float64 and np.any(array >= 2**63):
        # NumPy converts integers to float64 if no single integer dtype can represent them all.
        array = parse_array(np.array(value, object).tolist())
    return np.asarray(array, DType.from_name(array.dtype.name).numpy, order="C")


def import_array(value: Any) -> Array:
    """Convert `value` through `__array__`, DLPack or the sequence protocol."""
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        # PyTorch exports only detached CPU tensors, and NumPy cannot import bfloat16.
        value = value.detach().cpu().resolve_neg()
        if value.dtype is torch.bfloat16:
            return np.from_dlpack(value.view(torch.int16)).view(DType.BFLOAT16.numpy)
    if not hasattr(value, "__dlpack__"):
        return np.asarray(value)
    if hasattr(value, "__array__"):  # Unlike DLPack in NumPy, this supports bfloat16.
        try:
            return np.asarray(value)
        except (TypeError, RuntimeError):
            if _is_on_cpu(value):  # Only an array on another device rejects an implicit transfer.
                raise
    # A producer for an earlier revision of the standard does not accept a device.
    return np.from_dlpack(value, device=None if _is_on_cpu(value) else "cpu")


def _is_on_cpu(producer: Any) -> bool:
    """Return whether the DLPack `producer` is on the CPU. Like NumPy, assume so by default."""
    has_device = hasattr(producer, "__dlpack_device__")
    return not has_device or producer.__dlpack_device__()[0] == _DLPACK_CPU


def to_torch(array: Array) -> Any:
    """Return a PyTorch tensor that shares memory with `array`. PyTorch must be imported already."""
    torch = sys.modules["torch"]
    if array.dtype == DType.BFLOAT16.numpy:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def convert_literals(literals: Any, dtype: DType) -> Array:
    """Convert a scalar or nested sequence to an array, checking that each value fits `dtype`.

    Python numbers are converted directly, because the dtype that NumPy infers may not represent
    them. A conversion to or from bool has no range check, and is left to the caller.
    """
    if dtype is not DType.BOOL and _is_numeric_literal(literals):
        return parse_array(_convert_tuples_to_lists(literals), dtype)
    array = to_numpy_array(literals)
    if DType.BOOL in (dtype, array.dtype.name):
        return array
    return parse_array(array.tolist(), dtype, array.shape)


def _convert_tuples_to_lists(value: Any) -> Any:
    if isinstance(value, list | tuple) and not {*map(type, value)} <= {int, float}:
        return [*map(_convert_tuples_to_lists, value)]
    return list(value) if isinstance(value, tuple) else value


def _is_numeric_literal(value: Any) -> bool:
    """Return whether `value` is an int, a float, or a nested list or tuple of those."""
    if not isinstance(value, list | tuple):
        return type(value) in (int, float)
    return {*map(type, value)} <= {int, float} or all(map(_is_numeric_literal, value))
