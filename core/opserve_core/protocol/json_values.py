"""Converts tensor elements and attrs from JSON values strictly, and to JSON exactly."""

import abc
import itertools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opserve_core.dtypes import (
    MAX_EXACT_INTEGER,
    Array,
    DType,
    Number,
    cast_scalar,
    check_exact_integer,
    round_floats,
)
from opserve_core.errors import LimitError, RequestError, error_context, format_value
from opserve_core.ir.types import Shape
from opserve_core.protocol.json_encoder import RawJson, encode_vector

MAX_RANK = 64
NON_FINITE_STRINGS = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_INTEGER_PATTERN = re.compile(r"-?[0-9]{1,20}")
# The service encodes this many elements in less than a millisecond.
_CHUNK_ELEMENTS = 1 << 14


class NegativeZero(int):
    """JSON's `-0`. It is the integer 0, but among floats it is how some languages write -0.0."""

    def __repr__(self) -> str:
        return "-0"


class LazyArray:
    """A JSON array that a parser has left as text, to be converted once its dtype is known."""

    @abc.abstractmethod
    def parse(self, dtype: DType | None, shape: Shape | None) -> Array:
        """Return what `parse_array` would for the parsed list, `dtype` and `shape`."""


def parse_number(value: object) -> Number:
    """Return the JSON `value` as a number. A string may be an integer or a non-finite float."""
    if isinstance(value, NegativeZero):
        return 0
    if isinstance(value, int | float):
        return value
    if isinstance(value, str):
        if value in NON_FINITE_STRINGS:
            return NON_FINITE_STRINGS[value]
        if _INTEGER_PATTERN.fullmatch(value):
            return int(value)
        message = f'{format_value(value)} is not a number; a string must be "NaN", "Infinity", '
        message += '"-Infinity" or a decimal integer'
    elif value is None:
        message = 'null is not a number; write NaN as "NaN", and infinity as "Infinity"'
    else:
        message = f"{format_value(value)} is not a number"
    raise RequestError("invalid_data", message)


def encode_number(number: Number) -> Number | str:
    """Return `number` as a JSON value: itself, or a string if it is not finite."""
    if isinstance(number, float) and not math.isfinite(number):
        return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"
    return number


def to_json_value(value: Any, wrap_raw: Callable[[bytes], object] = RawJson) -> Any:
    """Convert `value`, recursively, to Python types that a JSON serializer writes exactly.

    `wrap_raw` wraps the text of `-0` and of integers wider than 64 bits for that serializer. The
    default suits `encode_json`. A value of an unknown type is returned unchanged.
    """
    if isinstance(value, str | bool):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return to_json_value(value.tolist(), wrap_raw)
    if isinstance(value, dict):
        return {key: to_json_value(item, wrap_raw) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [to_json_value(item, wrap_raw) for item in value]
    if isinstance(value, NegativeZero):
        return wrap_raw(b"-0")
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        return wrap_raw(b"%d" % value)
    if isinstance(value, np.dtype | type):
        return np.dtype(value).name
    return encode_number(value) if isinstance(value, float) else value


def parse_array(data: object, dtype: DType | None = None, shape: Shape | None = None) -> Array:
    """Return flat or nested `data` as an array. `dtype` and `shape` are inferred if None."""
    if isinstance(data, LazyArray):
        return data.parse(dtype, shape)
    values, data_shape, types = _flatten_data(data)
    if shape is not None:
        check_data_shape(data_shape, shape)
    if not types <= {bool, int, float, NegativeZero}:
        values = [_parse_element(i, value) for i, value in enumerate(values)]
        types = set(map(type, values))
    if dtype is None:
        is_integer = bool(types) and types <= {int, NegativeZero}
        dtype = DType.BOOL if types == {bool} else DType.INT64 if is_integer else DType.FLOAT64
    if NegativeZero in types:
        zero = -0.0 if dtype.is_float else 0
        values = [zero if type(value) is NegativeZero else value for value in values]
        types = set(map(type, values))
    array = _convert_vectorized(values, types, dtype)
    if array is None:
        array = np.array([_cast_element(i, v, dtype) for i, v in enumerate(values)], dtype.numpy)
    return array.reshape(data_shape if shape is None else shape)


def _flatten_data(data: object) -> tuple[list[Any], Shape, set[type]]:
    """Return the elements of the nested lists `data`, their shape, and the elements' types."""
    values: list[Any] = [data]
    shape: list[int] = []
    while list in (types := set(map(type, values))):
        lengths = set(map(len, values)) if types == {list} else None
        if lengths is None or len(lengths) > 1:
            contents = "lists and numbers"
            if lengths:
                contents = f"lists of lengths {format_value(sorted(lengths))}"
            raise RequestError("invalid_data", f"data is ragged: axis {len(shape)} has {contents}")
        shape += lengths
        check_rank(len(shape))
        values = values[0] if len(values) == 1 else list(itertools.chain.from_iterable(values))
    return values, tuple(shape), types


def check_data_shape(data_shape: Shape, shape: Shape) -> None:
    """Raise `RequestError` unless data nested as `data_shape` has the elements of `shape`."""
    if len(data_shape) <= 1 and math.prod(data_shape) != math.prod(shape):
        raise RequestError(
            "shape_mismatch",
            f"data has {math.prod(data_shape)} values, but shape {shape} needs {math.prod(shape)}",
        )
    # An empty list has no nested lists, so it does not show the axes that follow its own.
    if len(data_shape) > 1 and data_shape != (
        shape[: len(data_shape)] if 0 in data_shape else shape
    ):
        raise RequestError(
            "shape_mismatch", f"data is nested as {data_shape}, but shape is {shape}"
        )


def _convert_vectorized(values: list[Any], types: set[type], dtype: DType) -> Array | None:
    """Return `values` as a `dtype` array, or None if the elements must be checked one by one."""
    if dtype is DType.BOOL or bool in types:
        return np.array(values, bool) if dtype is DType.BOOL and types <= {bool} else None
    try:
        if not dtype.is_float and float not in types:
            return np.array(values, dtype.numpy)
        return narrow_float64(np.array(values, np.float64), dtype)
    except OverflowError:
        return None


def narrow_float64(values: Array, dtype: DType) -> Array | None:
    """Convert the float64 `values` to the numeric `dtype`. Return None if one may not fit."""
    if dtype.is_float:
        array = round_floats(values, dtype)
        return array if np.array_equal(np.isinf(array), np.isinf(values)) else None
    min_value, max_value = dtype.bounds
    fits = (values == np.rint(values)) & (min_value <= values) & (values <= max_value)
    return values.astype(dtype.numpy) if (fits & (abs(values) < MAX_EXACT_INTEGER)).all() else None


def _parse_element(index: int, value: object) -> Number:
    if isinstance(value, int | float):
        return value
    with error_context(f"element {index}"):
        return parse_number(value)


def _cast_element(index: int, value: Number, dtype: DType) -> Array:
    with error_context(f"element {index}"):
        if isinstance(value, bool) and dtype is not DType.BOOL:
            raise RequestError("invalid_data", f"{str(value).lower()} is a bool, not {dtype}")
        element = cast_scalar(value, dtype)
        check_exact_integer(value, dtype)
        return element


def check_rank(rank: int) -> None:
    """Raise `LimitError` if `rank` exceeds `MAX_RANK`."""
    if rank > MAX_RANK:
        raise LimitError("too_large", f"a tensor may have at most {MAX_RANK} axes")


def check_shape(shape: Shape) -> None:
    """Reject a `shape` with too many axes, or an empty one whose other axes overflow an index.

    The memory limits cannot reject the latter, since an empty tensor takes no memory.
    """
    check_rank(len(shape))
    if 0 in shape and math.prod(filter(None, shape)) >= 2**60:
        raise RequestError("invalid_shape", f"the axes of shape {format_value(shape)} are too long")


def encode_array(array: Array) -> RawJson:
    """Return `array` as a flat JSON list, to embed in a document for `encode_json`."""
    return RawJson(b"".join(encode_array_chunks(array)))


def encode_array_chunks(
    array: Array, serialize_vector: Callable[[Array], bytes] = encode_vector
) -> Iterator[bytes | memoryview]:
    """Yield `array` as a flat JSON list, in chunks between which other threads can take the GIL.

    A float is written as its exact float64 value, which every JSON parser preserves.
    `serialize_vector` returns the JSON list of a 1-D array, with null for a non-finite value.
    """
    flat, is_float = array.reshape(-1), DType.from_array(array).is_float
    yield b"["
    for start in range(0, flat.size, _CHUNK_ELEMENTS):
        chunk = flat[start : start + _CHUNK_ELEMENTS]
        text = _encode_floats(chunk, serialize_vector) if is_float else serialize_vector(chunk)
        yield b"," if start else b""
        yield memoryview(text)[1:-1]
    yield b"]"


def _encode_floats(vector: Array, serialize_vector: Callable[[Array], bytes]) -> bytes:
    """Return `vector` as a JSON list of float64 values, with strings for the non-finite ones."""
    with np.errstate(invalid="ignore"):
        vector = vector.astype(np.float64)
    text = serialize_vector(vector)
    if b"n" in text:  # only null has this letter
        non_finite = vector[~np.isfinite(vector)]
        strings = np.array([b'"NaN"', b'"Infinity"', b'"-Infinity"'], object)
        replacements = strings[(non_finite > 0) + 2 * (non_finite < 0)]
        text = text.replace(b"null", b"%b") % tuple(replacements)
    return text
