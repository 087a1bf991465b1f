"""The parts of the array API standard other than ops: constants, dtypes and inspection."""

import builtins
import functools
import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from opserve._arrays import CopyRequiredError, import_array
from opserve._client.default import get_current_client
from opserve._context import get_context
from opserve.tensor import Tensor, asarray, is_python_scalar, to_node
from opserve_core.dtypes import DType, DTypeKind
from opserve_core.errors import RequestError, format_unknown_name
from opserve_core.ir.node import make_placeholder
from opserve_core.ir.types import TensorType
from opserve_core.primitives import promotion
from opserve_core.protocol.json_values import MAX_RANK, to_json_value

__all__ = [
    "__array_api_version__",
    "__array_namespace_info__",
    "bfloat16",
    "bool",
    "broadcast_shapes",
    "can_cast",
    "e",
    "finfo",
    "float16",
    "float32",
    "float64",
    "from_dlpack",
    "iinfo",
    "inf",
    "int8",
    "int16",
    "int32",
    "int64",
    "isdtype",
    "nan",
    "newaxis",
    "pi",
    "result_type",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
]

__array_api_version__ = "2025.12"
e, inf, nan, pi, newaxis = math.e, math.inf, math.nan, math.pi, None

bool = DType.BOOL.numpy
int8, uint8 = DType.INT8.numpy, DType.UINT8.numpy
int16, uint16 = DType.INT16.numpy, DType.UINT16.numpy
int32, uint32 = DType.INT32.numpy, DType.UINT32.numpy
int64, uint64 = DType.INT64.numpy, DType.UINT64.numpy
float16, bfloat16 = DType.FLOAT16.numpy, DType.BFLOAT16.numpy
float32, float64 = DType.FLOAT32.numpy, DType.FLOAT64.numpy

_DTYPES_BY_KIND: dict[str, set[DType]] = {
    "bool": {DType.BOOL},
    "signed integer": {dtype for dtype in DType if dtype.is_signed},
    "unsigned integer": {dtype for dtype in DType if dtype.startswith("uint")},
    "integral": {dtype for dtype in DType if dtype.kind is DTypeKind.INTEGER},
    "real floating": {dtype for dtype in DType if dtype.is_float},
    "complex floating": set(),
    "numeric": {*DType} - {DType.BOOL},
}


def _resolve_dtype(value: Any) -> DType:
    """Return the dtype of `value` if it is an array, or else the dtype that it names."""
    is_array = not isinstance(value, type) and hasattr(value, "dtype")
    return DType.from_name(str(to_json_value(value.dtype if is_array else value)))


def result_type(*arrays_and_dtypes: Any) -> np.dtype[Any]:
    """Return the promoted dtype of the arguments. A Python number can only raise its kind."""
    if not arrays_and_dtypes:
        raise RequestError("input_count", "result_type takes 1 or more arguments")
    nodes = (
        to_node(x)
        if is_python_scalar(x) or isinstance(x, Tensor)
        else make_placeholder(TensorType(_resolve_dtype(x), ()))
        for x in arrays_and_dtypes
    )
    return promotion.result_type(*nodes).numpy


def can_cast(from_: Any, to: Any, /) -> builtins.bool:
    """Return whether `from_` casts safely to `to`. As in NumPy, every dtype casts to float64."""
    return builtins.bool(np.can_cast(_resolve_dtype(from_).numpy, _resolve_dtype(to).numpy))


def isdtype(dtype: Any, kind: Any) -> builtins.bool:
    """Return whether `dtype` is of `kind`: a dtype, a name like "integral", or a tuple."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, alternative) for alternative in kind)
    if isinstance(kind, str) and kind not in _DTYPES_BY_KIND:
        raise RequestError("unknown_dtype", format_unknown_name("kind", kind, _DTYPES_BY_KIND))
    members = _DTYPES_BY_KIND[kind] if isinstance(kind, str) else {_resolve_dtype(kind)}
    return _resolve_dtype(dtype) in members


@dataclass(frozen=True)
class FloatInfo:
    """The result of `finfo`."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class IntegerInfo:
    """The result of `iinfo`."""

    bits: int
    max: int
    min: int
    dtype: np.dtype[Any]


def finfo(type: Any, /) -> FloatInfo:
    """Return the limits of `type`, which is a floating-point dtype or tensor."""
    dtype = _resolve_dtype(type).numpy
    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    eps, max_value, smallest_normal = map(float, (limits.eps, limits.max, limits.smallest_normal))
    return FloatInfo(limits.bits, eps, max_value, -max_value, smallest_normal, dtype)


def iinfo(type: Any, /) -> IntegerInfo:
    """Return the limits of `type`, which is an integer dtype or tensor."""
    limits = np.iinfo(_resolve_dtype(type).numpy)
    return IntegerInfo(limits.bits, limits.max, limits.min, limits.dtype)


def broadcast_shapes(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape that `shapes` broadcast to."""
    return functools.reduce(promotion.broadcast_shapes, map(tuple, shapes), ())


def from_dlpack(
    x: Any, /, *, device: str | None = None, copy: builtins.bool | None = None
) -> Tensor:
    """Convert the DLPack object `x` to a tensor. It is copied unless it is already a tensor.

    If `x` is on another device, its library transfers it to the CPU first.
    """
    if not hasattr(x, "__dlpack__"):
        raise AttributeError(f"a {type(x).__name__} has no __dlpack__")
    if copy is False and not isinstance(x, Tensor):
        message = "from_dlpack: the elements are sent to the service, so they can only be copied"
        raise CopyRequiredError("invalid_request", message)
    if not isinstance(x, Tensor | np.ndarray):
        x = import_array(x)  # The producer's BufferError propagates, as the standard requires.
    return asarray(x, device=device, copy=copy)


class NamespaceInfo:
    """The standard's inspection API. Every device supports every dtype."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> str:
        return get_context().device

    def devices(self) -> tuple[str, ...]:
        return tuple(device["name"] for device in get_current_client().devices())

    def default_dtypes(self, *, device: str | None = None) -> dict[str, np.dtype[Any] | None]:
        return {
            "real floating": float64,
            "complex floating": None,
            "integral": int64,
            "indexing": int64,
        }

    def dtypes(self, *, device: str | None = None, kind: Any = None) -> dict[str, np.dtype[Any]]:
        """Return the dtypes of `kind` that the standard defines. It has no half-precision ones."""
        return {
            str(dtype): dtype.numpy
            for dtype in DType
            if dtype.compute_dtype is dtype and (kind is None or isdtype(dtype.numpy, kind))
        }


def __array_namespace_info__() -> NamespaceInfo:
    return NamespaceInfo()
