"""Binds named tensors to the inputs of an op or a graph, for protocols and files with names."""

import itertools
import re
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple, Self

from opserve_core.errors import RequestError, format_value
from opserve_core.ops.registry import GIVEN, Op

_SEED_NAME_PATTERN = re.compile(r"(sens|tangent)s?([0-9]{0,9})")


class InputSignature(NamedTuple):
    """The input names of an op or a graph. `variadic` is the prefix of numbered names."""

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    variadic: str | None = None

    @classmethod
    def from_op(cls, op: Op) -> Self:
        return cls(op.required_inputs, op.optional_inputs, op.variadic_input)

    def list_positional_names(self, count: int, attrs: Mapping[str, Any]) -> list[str]:
        """Return the names of the first `count` positional inputs of a call with `attrs`."""
        optional_names = _get_given_names(attrs) or [
            name for name in self.optional if attrs.get(name) is None
        ]
        variadic_names = [f"{self.variadic}{index}" for index in range(count) if self.variadic]
        return [*self.required, *optional_names, *variadic_names][:count]


def bind_inputs(
    signature: InputSignature, names: Sequence[str], attrs: dict[str, Any]
) -> tuple[list[int], dict[str, Any]]:
    """Return the indices in `names` in the order of `signature`, and the attrs of that call.

    If all `names` are in `signature`, they bind by name, and `GIVEN` is added to `attrs` to select
    the optional ones. Otherwise they bind by position, and `RequestError` is raised if
    that contradicts a name. The variadic prefix alone stands for its next numbered name.
    """
    counter = itertools.count()
    names = [f"{name}{next(counter)}" if name == signature.variadic else name for name in names]
    indices_by_name = _find_declared_names(signature, names)
    if len(indices_by_name) < len(names) or not names:
        _check_positions(indices_by_name, signature.list_positional_names(len(names), attrs))
        return list(range(len(names))), attrs
    optional_names = [name for name in signature.optional if name in indices_by_name]
    given_names = _get_given_names(attrs) if signature.optional else []
    if given_names and sorted(given_names) != sorted(optional_names):
        raise RequestError(
            "invalid_request",
            f"attr {GIVEN} is {format_value(given_names)}, "
            f"but the optional inputs are named {format_value(optional_names)}",
        )
    if len(signature.optional) > 1 and optional_names:
        attrs = {**attrs, GIVEN: optional_names}
    expected_names = signature.list_positional_names(
        max(len(names), len(signature.required)), {GIVEN: optional_names}
    )
    for name in expected_names:
        if name not in indices_by_name:
            message = f"input {format_value(name)} is missing from {format_value(names)}"
            raise RequestError("input_count", message)
    return [indices_by_name[name] for name in expected_names], attrs


def group_indices_by_field(
    names: Sequence[str], input_names: Container[str] = ()
) -> dict[str, list[int]]:
    """Return the indices in `names` of a request's `inputs`, `sens` and `tangents`.

    `sens0`, `sens1`... and `tangent0`, `tangent1`... are ordered by their numbers, unless they are
    in `input_names`. Every other name is an input, and keeps its order.
    """
    indices_by_field: dict[str, list[int]] = {"inputs": []}
    seeds_by_field: dict[str, list[tuple[int, int]]] = {}
    for index, name in enumerate(names):
        if (match := _SEED_NAME_PATTERN.fullmatch(name)) and name not in input_names:
            field = "sens" if match[1] == "sens" else "tangents"
            seeds_by_field.setdefault(field, []).append((int(match[2] or 0), index))
        else:
            indices_by_field["inputs"].append(index)
    for field, seeds in sorted(seeds_by_field.items()):
        seeds.sort()
        if [suffix for suffix, _ in seeds] != list(range(len(seeds))):
            message = f"the inputs named {field}0, {field}1... must count up from 0, once each"
            raise RequestError("invalid_request", message)
        indices_by_field[field] = [index for _, index in seeds]
    return indices_by_field


def _get_given_names(attrs: Mapping[str, Any]) -> list[str]:
    """Return the attr `GIVEN`, or an empty list if it is absent. The op validates it later."""
    names = attrs.get(GIVEN)
    return [*map(str, names)] if isinstance(names, list) else []


def _find_declared_names(signature: InputSignature, names: Sequence[str]) -> dict[str, int]:
    """Return the index of each of `names` that `signature` declares. Reject a duplicate."""
    fixed_names = {*signature.required, *signature.optional}
    indices_by_name: dict[str, int] = {}
    for index, name in enumerate(names):
        is_variadic = signature.variadic and re.fullmatch(f"{signature.variadic}[0-9]+", name)
        if not (is_variadic or name in fixed_names):
            continue
        if name in indices_by_name:
            message = f"more than one input is named {format_value(name)}"
            raise RequestError("invalid_request", message)
        indices_by_name[name] = index
    return indices_by_name


def _check_positions(indices_by_name: Mapping[str, int], expected_names: Sequence[str]) -> None:
    """Raise `RequestError` unless each name has the same index in `expected_names`."""
    for name, index in indices_by_name.items():
        if index >= len(expected_names) or expected_names[index] != name:
            raise RequestError(
                "invalid_request",
                f"input {format_value(name)} is out of order at index {index}; name every input, "
                f"or pass them in the order {format_value(expected_names)}",
            )
