"""Encodes the subscript of `x[...]` for the `getitem` and `setitem` ops."""

import operator
from typing import Any

import numpy as np

from opserve_core.errors import RequestError, format_value


def encode_subscript(subscript: Any) -> tuple[list[Any], list[Any]]:
    """Return the `key` attr for `subscript`, and the index tensors that it refers to."""
    key: list[Any] = []
    index_tensors = []
    for item in subscript if isinstance(subscript, tuple) else (subscript,):
        if item is None or item is ...:
            key.append(item and "...")
        elif isinstance(item, slice):
            fields = item.start, item.stop, item.step
            key.append([None if field is None else _to_index(field) for field in fields])
        elif isinstance(item, int | np.integer) and not isinstance(item, bool):
            key.append(int(item))
        elif isinstance(item, bool | list | tuple | range) or hasattr(item, "shape"):
            key.append("tensor")
            is_empty = isinstance(item, list | tuple | range) and not item
            index_tensors.append(np.zeros(0, np.int64) if is_empty else item)
        else:
            key.append(_to_index(item))
    return key, index_tensors


def _to_index(item: Any) -> int:
    if hasattr(item, "__index__"):
        return operator.index(item)
    raise RequestError("invalid_index", f"{format_value(item)} is not an index")
