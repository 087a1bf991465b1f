"""The search for the Parameters that an object references."""

import contextlib
import dataclasses
import functools
import logging
import types
from collections import deque
from collections.abc import ItemsView, Iterator, KeysView, ValuesView
from typing import Any

import numpy as np

from opserve._transforms.jit import JittedFunction
from opserve.parameter import Parameter
from opserve.tensor import Tensor

_Children = list[tuple[Any, Any]]
# The search does not enter these. Classes, modules and loggers belong to the program, not to one
# model: a logger references every other logger, and the arguments of buffered records.
_LEAF_TYPES = (
    *(type(None), int, float, str, bytes, Tensor),
    *(type, types.ModuleType, logging.Logger, logging.Handler),
)
# Most members of a class have these types. The guards of a jitted call skip them quickly.
_CLASS_DEFINITION_TYPES = {
    types.FunctionType,
    types.GetSetDescriptorType,
    type(None),
    int,
    str,
    tuple,
}


class CellBase:
    """The base class of `Cell`, by which the search recognizes one."""


def iter_parameters(root: object) -> Iterator[tuple[str, Parameter]]:
    """Yield each Parameter that `root` references once, with its dotted path.

    A path through `get_children` takes precedence over one through any other object, so a helper
    object or a callback that shares a Parameter does not change its name in a checkpoint.
    """
    visited: dict[int, Any] = {}  # Holds the objects, so that their ids are not reused.
    pending: deque[tuple[str, Any]] = deque()
    pending_sets: deque[tuple[str, Any]] = deque()

    def visit_children(path: str, children: _Children) -> Iterator[tuple[str, Parameter]]:
        stack = [(path, iter(children))]  # Depth-first, with no limit on the depth.
        while stack:
            path, remaining = stack[-1]
            if (entry := next(remaining, None)) is None:
                stack.pop()
                continue
            key, child = entry
            if id(child) in visited or _is_leaf(child):
                continue
            visited[id(child)] = child
            child_path = f"{path}.{key}" if path else str(key)
            if isinstance(child, Parameter):
                yield child_path, child
                continue
            # The elements of a set have no keys, so any other path to them is preferable.
            queue = pending_sets if isinstance(child, set | frozenset) else pending
            queue.append((child_path, child))
            stack.append((child_path, iter(get_children(child))))

    yield from visit_children("", [("", root)])
    while pending or pending_sets:
        path, value = (pending or pending_sets).popleft()
        yield from visit_children(path, _get_indirect_children(value))


def _is_leaf(value: Any) -> bool:
    """Return whether `value` is not a Parameter, and is not searched for one."""
    try:
        return isinstance(value, _LEAF_TYPES) and not isinstance(value, Parameter)
    except ReferenceError:  # a `weakref.proxy` whose referent is collected
        return True


def get_children(container: Any) -> _Children:
    """Return the (key, value) pairs of a sequence, dict, Cell, namespace or dataclass."""
    if isinstance(container, list | tuple | deque):
        return list(enumerate(container))
    if isinstance(container, dict):
        # The string of a tensor changes with its value, so its index serves as the key.
        items = enumerate(list(container.items()))
        return [(i if isinstance(key, Tensor) else key, value) for i, (key, value) in items]
    if isinstance(container, CellBase | types.SimpleNamespace):
        return list(vars(container).items())
    if dataclasses.is_dataclass(container) and not isinstance(container, type):
        fields = dataclasses.fields(container)
        return [(field.name, getattr(container, field.name, None)) for field in fields]
    return []


def _get_indirect_children(value: Any) -> _Children:
    """Return the (key, value) pairs that `value` references other than by `get_children`."""
    match value:
        case set() | frozenset():
            elements = sorted(value, key=lambda x: x.variable.id if type(x) is Parameter else -1)
            return [((isinstance(x, Parameter) and x.name) or "item", x) for x in elements]
        case types.MappingProxyType():
            return list(value.items())
        case ValuesView() | KeysView() | ItemsView() if type(value).__module__ == "builtins":
            return list(enumerate(value))
        case np.ndarray():
            return list(enumerate(value.flat)) if value.dtype == object else []
        case JittedFunction():  # Its traces also reference the Parameters of other models.
            return [("function", vars(value)["__wrapped__"])]
        case types.MethodType():
            return [("self", value.__self__), ("function", value.__func__)]
        case functools.partial():
            return [("function", value.func), *enumerate(value.args), *value.keywords.items()]
        case types.FunctionType():
            return _get_captured_values(value)
    return _get_attributes(value)


def _get_captured_values(function: types.FunctionType) -> _Children:
    """Return the default arguments, closure variables and attributes of `function`."""
    children: _Children = [
        *enumerate(function.__defaults__ or ()),
        *(function.__kwdefaults__ or {}).items(),
    ]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable is not bound.
            children.append((name, cell.cell_contents))
    return [*children, *vars(function).items()]


def _get_attributes(instance: Any) -> _Children:
    """Return the attributes and slots of `instance`, and the Parameters and Cells of its class."""
    children: _Children = []
    with contextlib.suppress(AttributeError):
        children.extend(object.__getattribute__(instance, "__dict__").items())
    defined_names = {name for name, _ in children}
    for namespace in map(vars, type(instance).__mro__[:-1]):
        for name, member in list(namespace.items()):
            if type(member) in _CLASS_DEFINITION_TYPES:
                continue
            if isinstance(member, types.MemberDescriptorType) and "__slots__" in namespace:
                with contextlib.suppress(AttributeError):  # The slot is empty.
                    children.append((name, member.__get__(instance)))
            elif isinstance(member, Parameter | CellBase) and name not in defined_names:
                children.append((name, member))
        defined_names.update(namespace)
    return children
