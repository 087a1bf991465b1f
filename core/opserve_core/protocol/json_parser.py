"""Strict JSON parsing, which keeps the sign of `-0` and never rounds a number to infinity."""

import json
import math
import re
from typing import Any

from pydantic_core import from_json

from opserve_core.errors import LimitError, RequestError, format_value
from opserve_core.protocol.json_values import NegativeZero

# Upper bounds on the bytes of memory that parsing takes, per byte, list and object of the text.
# An object is expensive because it may become a graph node.
PARSE_MEMORY_PER_BYTE = 16
_MEMORY_PER_LIST = 64
_MEMORY_PER_OBJECT = 512
# Text is scanned in chunks of this size, so that other threads can take the GIL.
_CHUNK_BYTES = 1 << 18

_NEGATIVE_ZERO = NegativeZero()

_END_OF_NUMBER = rb"(?=[\s,\]}]|$)"
NEGATIVE_ZERO_PATTERN = re.compile(rb"-0" + _END_OF_NUMBER)
# A float above 1e308 has at least 3 exponent digits or 200 integer digits. Both are found after
# every digit is replaced by 0.
_DIGITS_TO_ZEROS = bytes.maketrans(b"123456789E", b"000000000e")
_LONG_EXPONENT_PATTERN = re.compile(rb"e000+" + _END_OF_NUMBER)


def estimate_parse_memory(text: bytes | bytearray) -> int:
    """Return an upper bound on the bytes of memory that parsing the JSON `text` takes."""
    chunks = (text[start : start + _CHUNK_BYTES] for start in range(0, len(text), _CHUNK_BYTES))
    container_bytes = sum(
        _MEMORY_PER_LIST * chunk.count(b"[") + _MEMORY_PER_OBJECT * chunk.count(b"{")
        for chunk in chunks
    )
    return PARSE_MEMORY_PER_BYTE * len(text) + container_bytes


def parse_json(body: bytes | bytearray) -> object:
    """Parse `body`. `-0` becomes a `NegativeZero`, and a float that overflows is rejected."""
    try:
        text = body.decode(json.detect_encoding(body))
        if not _may_have_special_numbers(text.encode()):
            return from_json(text)
        from_json(text)  # limits the nesting depth, and reports errors as the fast path does
        return json.loads(text, parse_int=_parse_integer, parse_float=_parse_float)
    except RequestError:
        raise
    except ValueError as error:
        if str(error).startswith("recursion limit"):
            raise LimitError("too_large", "the JSON is nested too deeply") from None
        raise RequestError("invalid_json", f"not valid JSON: {error}") from None


def exceeds_depth(document: object, max_depth: int) -> bool:
    """Return whether `document` nests lists and objects more than `max_depth` deep."""
    containers: list[Any] = [[document]]
    for _ in range(max_depth + 1):
        members = (x.values() if isinstance(x, dict) else x for x in containers)
        containers = [x for values in members for x in values if isinstance(x, (list, dict))]
        if not containers:
            return False
    return True


def _may_have_special_numbers(body: bytes | bytearray) -> bool:
    """Return whether `body` may contain `-0` or a huge float. A false positive costs only time."""
    zeroed = body.translate(_DIGITS_TO_ZEROS, b"+")
    return bool(
        NEGATIVE_ZERO_PATTERN.search(body)
        or _LONG_EXPONENT_PATTERN.search(zeroed)
        or b"0" * 200 in zeroed
    )


def _parse_integer(literal: str) -> int:
    return _NEGATIVE_ZERO if literal == "-0" else int(literal)


def _parse_float(literal: str) -> float:
    if math.isinf(number := float(literal)):
        raise RequestError(
            "value_out_of_range",
            f"the number {format_value(literal)} does not fit in float64; "
            'write infinity as "Infinity"',
        )
    return number
