"""Fast JSON codecs for long numeric arrays, which create no Python object per element.

Long arrays are cut out of the text before it is parsed, and are parsed later, once their dtype is
known. They are processed in chunks, so that other threads can take the GIL. Any unusual input falls
back to the strict `parse_array`, which therefore defines every edge case and every error message.
"""

import math
import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
import simdjson

from opserve_core.dtypes import Array, DType
from opserve_core.errors import RequestError
from opserve_core.ir.types import Shape
from opserve_core.protocol.json_parser import NEGATIVE_ZERO_PATTERN, parse_json
from opserve_core.protocol.json_values import (
    MAX_RANK,
    LazyArray,
    check_data_shape,
    encode_array_chunks,
    narrow_float64,
    parse_array,
)

# Extracting a shorter array is slower than parsing it inline.
_MIN_LAZY_BYTES = 1 << 12
# A chunk of this size holds the GIL for less than a millisecond.
_CHUNK_BYTES = 1 << 18
_TENSOR_LIST_FIELDS = "inputs", "sens", "tangents", "outputs"
# Matches before a top-level array, a tensor's data, or a list of tensors (group 1).
_ARRAY_PREFIX = re.compile(
    rb'\A\s*(?=\[)|"(?:data|(%b))"\s*:\s*(?=\[)' % "|".join(_TENSOR_LIST_FIELDS).encode()
)
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b"[],"))
_BRACKETS_TO_SPACES = bytes.maketrans(b"[]", b"  ")


@dataclass(frozen=True, repr=False)
class UnparsedArray(LazyArray):
    """The JSON array at `text[start:stop]`."""

    text: bytes | bytearray
    start: int
    stop: int

    def __repr__(self) -> str:
        return "[...]"

    def parse(self, dtype: DType | None, shape: Shape | None) -> Array:
        try:
            array = _parse_in_chunks(self, dtype or _infer_dtype(self))
        except ValueError:
            return parse_array(parse_json(self.text[self.start : self.stop]), dtype, shape)
        if shape is not None:
            check_data_shape(array.shape, shape)
        return array.reshape(array.shape if shape is None else shape)


def parse_tensor_json(text: bytes | bytearray) -> object:
    """Parse `text`, the JSON of a tensor, a request or a response, like `parse_json`.

    The long arrays of its tensors are returned as `UnparsedArray`.
    """
    if len(text) < _MIN_LAZY_BYTES:
        return parse_json(text)
    arrays_by_placeholder: dict[str, UnparsedArray] = {}
    reduced_text, offset, nonce = bytearray(), 0, secrets.token_hex(8)
    for start, stop in _find_long_arrays(text):
        placeholder = f"{nonce}{start}"
        arrays_by_placeholder[placeholder] = UnparsedArray(text, start, stop)
        reduced_text += text[offset:start] + f'"{placeholder}"'.encode()
        offset = stop

    def restore_array(tensor: Any) -> object:
        if isinstance(tensor, dict) and isinstance(tensor.get("data"), str):
            tensor["data"] = restore_array(tensor["data"])
        return arrays_by_placeholder.pop(tensor, tensor) if isinstance(tensor, str) else tensor

    try:
        document = restore_array(parse_json(reduced_text + text[offset:]))
    except RequestError:
        return parse_json(text)  # reports the error's position in the original text
    for name in _TENSOR_LIST_FIELDS:
        if isinstance(document, dict) and isinstance(document.get(name), list):
            document[name] = [*map(restore_array, document[name])]
    # An array that was not restored is inside a graph, or is not a tensor.
    return parse_json(text) if arrays_by_placeholder else document


def serialize_array_chunks(array: Array) -> Iterator[bytes | memoryview]:
    """Yield `array` as a flat JSON list, like `encode_array_chunks` but through orjson."""
    return encode_array_chunks(array, _serialize_vector)


def make_array_fragment(array: Array) -> orjson.Fragment:
    """Return `array` as a flat JSON list, to embed in a document for `orjson.dumps`."""
    return orjson.Fragment(b"".join(serialize_array_chunks(array)))


def _serialize_vector(vector: Array) -> bytes:
    return orjson.dumps(vector, option=orjson.OPT_SERIALIZE_NUMPY)


def _find_long_arrays(text: bytes | bytearray) -> Iterator[tuple[int, int]]:
    """Yield the start and stop offsets of each long array in `text` that may be a tensor's data."""
    offset = 0
    while prefix := _ARRAY_PREFIX.search(text, offset):
        start, offset = prefix.end(), len(text)
        for terminator in b":", b"{", b"}":  # a numeric array contains none of these
            offset = index if (index := text.find(terminator, start, offset)) >= 0 else offset
        if offset - start >= _MIN_LAZY_BYTES:
            spans = _find_arrays(text, start, offset, target_depth=2 if prefix[1] else 1)
            yield from (span for span in spans if span[1] - span[0] >= _MIN_LAZY_BYTES)


def _find_arrays(
    text: bytes | bytearray, start: int, stop: int, target_depth: int
) -> Iterator[tuple[int, int]]:
    """Yield the offsets of each complete array in `text[start:stop]` nested `target_depth` deep."""
    depth = array_start = 0
    for chunk_start in range(start, stop, _CHUNK_BYTES):
        chunk = np.frombuffer(text[chunk_start : min(chunk_start + _CHUNK_BYTES, stop)], np.uint8)
        bracket_offsets = np.flatnonzero((chunk == ord("[")) | (chunk == ord("]")))
        is_opening = chunk[bracket_offsets] == ord("[")
        depths = depth + np.cumsum(2 * is_opening - 1)
        for i in np.flatnonzero(depths + ~is_opening == target_depth).tolist():
            if is_opening[i]:
                array_start = chunk_start + int(bracket_offsets[i])
            else:
                yield array_start, chunk_start + int(bracket_offsets[i]) + 1
        depth = int(depths[-1]) if bracket_offsets.size else depth


def _iter_chunks(array: UnparsedArray) -> Iterator[bytes | bytearray]:
    """Yield the text of `array` in chunks. Each ends at a comma, which is omitted."""
    text, start, stop = array.text, array.start, array.stop
    while start < stop:
        end = comma if (comma := text.find(b",", start + _CHUNK_BYTES, stop)) >= 0 else stop
        yield text[start:end]
        start = end + 1


def _infer_dtype(array: UnparsedArray) -> DType:
    """Return the dtype of `array` from its characters. Raise `ValueError` if ambiguous."""
    for chunk in _iter_chunks(array):
        if b"." in chunk:
            return DType.FLOAT64
        if chunk.translate(None, b"[],-0123456789 \t\r\n"):
            raise ValueError("the dtype depends on the parsed values")
    return DType.INT64


def _infer_shape(array: UnparsedArray) -> Shape:
    """Return the shape of `array` from its brackets and commas. Raise `ValueError` if ragged."""
    structure = b",".join(
        chunk.translate(None, _NON_STRUCTURAL_BYTES) for chunk in _iter_chunks(array)
    )
    rank = len(structure) - len(structure.lstrip(b"["))
    shape, expected_structure = list[int](), b""
    for depth in range(1, min(rank, MAX_RANK) + 1):
        subarray_bytes = structure.index(b"]" * depth) + 2 * depth - rank
        shape.insert(0, (subarray_bytes - 1) // (len(expected_structure) + 1))
        leading_items = (expected_structure + b",") * (shape[0] - 1)
        expected_structure = b"[" + leading_items + expected_structure + b"]"
    if expected_structure != structure:
        raise ValueError("the array is ragged")
    return tuple(shape)


def _parse_in_chunks(array: UnparsedArray, dtype: DType) -> Array:
    """Parse `array` as `dtype`. Raise `ValueError` if it is invalid or needs the strict parser."""
    shape, parser = _infer_shape(array), simdjson.Parser()
    flat, count, depth = np.empty(math.prod(shape), dtype.numpy), 0, 0
    for chunk in _iter_chunks(array):
        opening_brackets = b"[" * depth
        if b"[" in chunk or b"]" in chunk:
            depth += chunk.count(b"[") - chunk.count(b"]")
        balanced_chunk = b"".join([opening_brackets, chunk, b"]" * depth])
        values = _parse_with_simdjson(parser, balanced_chunk, dtype)
        if values is None:
            if len(shape) > 1:
                parse_json(balanced_chunk)  # detects a misplaced bracket
            flat_chunk = b"[" + chunk.translate(_BRACKETS_TO_SPACES) + b"]"
            values = parse_array(parse_json(flat_chunk), dtype)
        flat[count : count + values.size] = values
        count += values.size
    return flat[:count].reshape(shape)


def _parse_with_simdjson(parser: Any, text: bytes, dtype: DType) -> Array | None:
    """Return the elements of `text`, or None unless all are numbers that certainly fit `dtype`."""
    if dtype is DType.BOOL:
        return None
    is_64_bit_integer = dtype.itemsize == 8 and not dtype.is_float
    try:
        buffer = parser.parse(text).as_buffer(
            of_type=dtype.numpy.kind if is_64_bit_integer else "d"
        )
        values = np.frombuffer(buffer, dtype.numpy if is_64_bit_integer else np.float64)
    except (TypeError, ValueError, RuntimeError):
        return None
    if dtype.is_float and not values.all() and NEGATIVE_ZERO_PATTERN.search(text):
        return None
    return values if is_64_bit_integer else narrow_float64(values, dtype)
