"""Writes JSON through pydantic_core, which has wheels for every supported Python."""

import enum
import os
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from opserve_core.dtypes import Array, DType

# pydantic_core cannot embed raw JSON, so it writes this string, which is replaced afterwards. It is
# random so that no string in a document equals it.
_PLACEHOLDER = os.urandom(16).hex()
_QUOTED_PLACEHOLDER = f'"{_PLACEHOLDER}"'.encode()


class RawJson:
    """JSON `text` that `encode_json` copies into its output unchanged."""

    __slots__ = ("text",)

    def __init__(self, text: bytes) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text.decode()


_SEQUENCE_TYPES = (list, tuple)
_SCALAR_TYPES = (str, int, float, type(None), enum.Enum, RawJson)
# Every request is checked, and a lookup of the exact type is faster than `isinstance`.
_COMMON_SCALAR_TYPES = frozenset({str, int, float, bool, DType})


def encode_json(document: object) -> bytes:
    """Return `document` as compact UTF-8 JSON. Raise `TypeError` if it has no JSON form.

    A non-finite float is written as null, so convert user data with `to_json_value` first.
    """
    raw_texts: list[bytes] = []

    def defer_raw_json(value: object) -> str:
        if isinstance(value, RawJson):
            raw_texts.append(value.text)
        return _PLACEHOLDER  # `_check_types` rejects any other value

    try:
        text = to_json(document, fallback=defer_raw_json, inf_nan_mode="null")
    except PydanticSerializationError as error:  # invalid Unicode, a cycle, or too much nesting
        raise TypeError(str(error)) from None
    _check_types(document)
    if not raw_texts:
        return text
    first, *suffixes = text.split(_QUOTED_PLACEHOLDER)
    parts = [first]
    for raw_text, suffix in zip(raw_texts, suffixes, strict=True):
        parts += raw_text, suffix
    return b"".join(parts)


def encode_vector(vector: Array) -> bytes:
    """Return the 1-D `vector` as a JSON list, with null for each non-finite value."""
    return to_json(vector.tolist(), inf_nan_mode="null")


def _check_types(document: object) -> None:
    """Raise `TypeError` for a value in the acyclic `document` that is not of a JSON type.

    pydantic_core would coerce it: a set to a list in arbitrary order, or bytes to a string.
    """
    values: list[Any] = [document]
    for value in values:
        if (value_type := type(value)) in _COMMON_SCALAR_TYPES:
            continue
        if value_type in _SEQUENCE_TYPES:
            values += value
        elif value_type is dict or isinstance(value, dict):
            for key in value:
                if type(key) is not str and not isinstance(key, str):
                    raise TypeError(f"a JSON key must be a str, not {type(key).__name__}")
            values += value.values()
        elif isinstance(value, _SEQUENCE_TYPES):
            values += value
        elif not isinstance(value, _SCALAR_TYPES):
            raise TypeError(f"type {type(value).__name__} is not JSON serializable")
