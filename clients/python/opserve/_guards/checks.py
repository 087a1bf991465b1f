"""The flat list of guards that a warm call evaluates, and the predicates that compare values."""

import operator
import types
import weakref
from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from opserve._guards.readers import CONTAINER_TYPES, Reader, is_instance, is_library_module

Predicate = Callable[[Any], bool]
# Immutable types that compare by value.
SCALAR_TYPES = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range}
    | {np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]}
)


class Guard(NamedTuple):
    """Requires that `reader(owner, key)` satisfies `predicate`.

    The owner is `values[owner_index]` in `check_guards`, so a guard does not keep it alive. If
    `predicate` is an index, the result must be the same object as the value at that index.
    """

    owner_index: int
    reader: Reader
    key: Any
    predicate: Predicate | int


def check_guards(guards: Sequence[Guard], roots: Sequence[Any]) -> list[Any] | None:
    """Return `roots` followed by the value that each of `guards` reads, or None if one fails."""
    values = list(roots)
    try:
        for owner_index, reader, key, predicate in guards:
            value = reader(values[owner_index], key)
            if not (value is values[predicate] if isinstance(predicate, int) else predicate(value)):
                return None
            values.append(value)
    except AttributeError:  # An attribute that is read with `getattr` has been deleted.
        return None
    return values


def create_predicate(expected: Any) -> Predicate:
    """Return a test for `expected` that does not keep other objects alive.

    A scalar is compared by value and other objects by identity. A container need only have the same
    type, because separate guards check the elements that were read.
    """
    expected_type, expected_id = type(expected), id(expected)
    if expected_type in SCALAR_TYPES:
        return lambda value: value is expected or _is_same_scalar(value, expected)
    if is_instance(expected, (*CONTAINER_TYPES, np.ndarray, types.CellType)):
        return lambda value: type(value) is expected_type
    if expected_type.__weakrefoffset__:
        reference = weakref.ref(expected)
        return lambda value: value is reference() and value is not None
    is_record = not (is_library_module(expected_type.__module__) or isinstance(expected, Number))
    if is_record or expected_type is types.SimpleNamespace:
        # If another instance reuses the id, the guards on its attributes still apply.
        return lambda value: id(value) == expected_id and type(value) is expected_type
    return lambda value: value is expected


def create_contents_predicate(contents: Any) -> Predicate:
    """Return a test for a result of `get_contents`. Of a tuple, it compares only the scalars."""
    if type(contents) is np.ndarray:
        dtype, shape, data = contents.dtype, contents.shape, bytearray(contents.tobytes())
        # A bytearray compares with `memcmp`, and a contiguous array is not copied.
        return lambda value: (
            value.shape == shape and value.dtype == dtype and data == value.ravel().view("u1").data
        )
    if type(contents) is not tuple:
        return create_predicate(contents)
    length = len(contents)
    indices = [i for i, element in enumerate(contents) if type(element) in SCALAR_TYPES]
    scalars = [contents[i] for i in indices]

    def has_same_scalars(value: tuple[Any, ...]) -> bool:
        return len(value) == length and any(
            all(map(compare, map(value.__getitem__, indices), scalars))
            for compare in (operator.is_, _is_same_scalar)
        )

    return has_same_scalars


def _is_same_scalar(a: Any, b: Any) -> bool:
    """Compare floats by `repr`, which matches NaN and distinguishes -0.0 from 0.0."""
    if type(a) is not type(b):
        return False
    return repr(a) == repr(b) if isinstance(a, float | complex | np.inexact) else bool(a == b)
