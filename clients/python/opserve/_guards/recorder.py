"""Turns the reads and writes of a traced function into guards.

An object is external if it existed before the call, which is known because a guard reaches it from
a root. Only reads of external objects are guarded, each with the value from before the first write.
"""

import contextvars
import dataclasses
import functools
import io
import queue
import random
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from opserve._guards import readers
from opserve._guards.checks import (
    SCALAR_TYPES,
    Guard,
    Predicate,
    create_contents_predicate,
    create_predicate,
)
from opserve._guards.readers import MISSING, Reader, is_instance

# These methods change a container and return nothing, so they do not read it.
WRITE_METHODS = frozenset(
    {"add", "append", "appendleft", "clear", "discard", "extend", "extendleft", "insert", "update"}
)
# Reading one of these consumes state that cannot be compared.
_VOLATILE_TYPES = (Iterator, random.SystemRandom, queue.Queue, queue.SimpleQueue)
# The attributes of these packages' objects are bookkeeping, or have guards of their own.
_OPAQUE_PACKAGES = {
    "builtins",
    "logging",
    "opserve",
    "opserve_core",
    "pathlib",
    "typing",
    "unittest",
}
# The attributes through which a wrapper reaches the function that it calls.
_WRAPPER_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


@dataclasses.dataclass(eq=False)
class Read:
    """The first access to `reader(owner, key)`, which returned `value`.

    `predicate` is None if that access was a write, so that the earlier value is irrelevant.
    """

    owner: Any
    reader: Reader
    key: Any
    value: Any
    predicate: Predicate | None
    guard_index: int | None = None


class Recorder:
    """Collects the `guards` of one call. `roots` are the function and its static arguments."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self.guards: list[Guard] = []
        # True if the call has read state that no guard can check, such as a clock.
        self.is_volatile = False
        # Containers that the call has changed at unknown keys.
        self.mutated_ids: set[int] = set()
        # As in `check_guards`. These references also stop the ids below from being reused.
        self._values = list(roots)
        self._indices = {id(x): i for i, x in enumerate(roots) if type(x) not in SCALAR_TYPES}
        self._reads: dict[Hashable, Read] = {}
        self._counters: dict[Hashable, list[Read]] = defaultdict(list)
        self._consumed_ids: set[int] = set()
        # External classes and their functions, which become roots only once they are read.
        self._definitions: dict[int, Any] = {}
        self._functions: dict[types.CodeType, list[types.FunctionType]] = defaultdict(list)
        self._closures: dict[str, list[tuple[types.FunctionType, int]]] = defaultdict(list)
        # External objects with attributes, and how many have been searched for each name.
        self._objects: list[Any] = []
        self._search_counts: dict[str, int] = {}
        self._watched_names: set[str] = set()
        for root in roots:
            self._discover_object(root)

    def is_external(self, value: Any) -> bool:
        """Return whether `value` is known to have existed before the call."""
        return id(value) in self._indices or id(value) in self._definitions

    def add_namespace(self, namespace: dict[str, Any]) -> None:
        """Make `namespace`, the globals of a module, external."""
        if id(namespace) not in self._indices:
            self.read_value(self._values[0], _call_key, lambda: namespace)

    def prepare_read(self, owner: Any, reader: Reader, key: Any = None) -> Read | None:
        """Snapshot `reader(owner, key)` if `owner` is external. `commit_read` adds the guard."""
        if not self.is_external(owner):
            return None
        if (location := _get_location(owner, reader, key)) not in self._reads:
            value = reader(owner, key)
            is_contents = reader is readers.get_contents
            predicate = (create_contents_predicate if is_contents else create_predicate)(value)
            self._reads[location] = Read(owner, reader, key, value, predicate)
            for counter in self._counters.get(key, ()):
                # An alias, such as a class's counter that is read through an instance.
                if counter.reader(counter.owner, key) is value:
                    self.commit_read(counter)
        return self._reads[location]

    def commit_read(self, read: Read | None) -> None:
        """Guard `read`, and make its value external."""
        if read is None or read.predicate is None or read.guard_index is not None:
            return
        if id(read.owner) not in self._indices:
            self.read_value(self._values[0], _call_key, weakref.ref(read.owner))
        value, read.guard_index = read.value, len(self._values)
        predicate: Predicate | int = read.predicate
        is_new = not self.is_external(value)
        if type(value) not in SCALAR_TYPES and read.reader is not readers.get_contents:
            predicate = self._indices.get(id(value), predicate)
        reader = getattr if _is_plain_attribute(read) else read.reader
        self.guards.append(Guard(self._indices[id(read.owner)], reader, read.key, predicate))
        if type(value) not in SCALAR_TYPES:
            self._indices.setdefault(id(value), read.guard_index)
        self._values.append(value)
        if is_new:
            self._discover_object(value)

    def read_value(self, owner: Any, reader: Reader, key: Any = None) -> Any:
        """Guard `reader(owner, key)` if `owner` is external, and return its first value."""
        read = self.prepare_read(owner, reader, key)
        self.commit_read(read)
        return read.value if read else MISSING

    def record_write(self, owner: Any, reader: Reader, key: Any, increment: Read | None) -> None:
        """Note an imminent write to `reader(owner, key)`, which may be an `increment` of it."""
        if increment:
            self._counters[key].append(increment)
        elif self.is_external(owner):
            location = _get_location(owner, reader, key)
            self._reads.setdefault(location, Read(owner, reader, key, MISSING, None))

    def record_mutation(self, container: Any) -> None:
        """Note an imminent write to unknown keys of `container`."""
        if self.prepare_read(container, readers.get_contents):
            self.mutated_ids.add(id(container))

    def read_elements(self, owner: Any, reader: Reader = readers.get_contents) -> list[Any]:
        """Guard the elements of the container `owner`, and return those that are not scalars."""
        contents = self.read_value(owner, reader)
        return [
            self.read_value(contents, readers.get_item, index)
            for index, element in enumerate(contents if type(contents) is tuple else ())
            if type(element) not in SCALAR_TYPES
        ]

    def consume_value(self, value: Any) -> None:
        """Guard all that unmonitored code, such as an operator or NumPy, can read from `value`."""
        pending = [value]
        while pending:
            value = pending.pop()
            if id(value) in self._indices and id(value) not in self._consumed_ids:
                self._consumed_ids.add(id(value))
                pending += self._read_consumed_parts(value)
                if _has_library_state(value):
                    pending.append(self.read_value(value, readers.get_instance_attributes))

    def consume_attributes(self, owner: Any) -> None:
        """Guard all attributes of `owner`, for code that inspects it as `vars` does."""
        for value in self._read_attributes(owner):
            self.consume_value(value)

    def consume_attributes_recursively(self, owner: Any) -> None:
        """Like `consume_attributes`, but also for the objects that `owner` holds."""
        pending, visited_ids = [owner], set()
        while pending:
            value = pending.pop()
            if id(value) in self._indices and id(value) not in visited_ids:
                visited_ids.add(id(value))
                self.consume_value(value)
                if is_instance(value, readers.CONTAINER_TYPES):
                    pending += self.read_elements(value)
                elif not readers.is_library_module(type(value).__module__):
                    pending += self._read_attributes(value)

    def get_consumed_objects(self) -> list[Any]:
        """Return the external objects that a value of unknown origin may be, such as a result."""
        return [
            x for x in self._objects if id(x) in self._consumed_ids and x is not self._values[0]
        ]

    def search_attribute(self, name: str) -> None:
        """Guard the attribute `name` of every external object, for a read of an unknown owner."""
        start, self._search_counts[name] = self._search_counts.get(name, 0), len(self._objects)
        for owner in self._objects[start:]:
            if readers.has_user_attribute(owner, name):
                self.consume_value(self.read_value(owner, readers.get_static_attribute, name))

    def watch_attribute(self, name: str) -> None:
        """Like `search_attribute`, but also for the objects that become external later."""
        self._watched_names.add(name)
        self.search_attribute(name)

    def find_cells(self, name: str, value: Any) -> list[types.CellType]:
        """Return the external cells of a closure variable `name` that hold `value`."""
        return [
            self.read_value(function, _get_cell, index)
            for function, index in self._closures.get(name, ())
            if readers.get_cell_value(_get_cell(function, index)) is value
        ]

    def enter_code(self, code: types.CodeType) -> None:
        """Guard the code and the default arguments of the external functions that run `code`."""
        for function in self._functions.pop(code, ()):
            self.read_value(function, getattr, "__code__")
            for name in ("__defaults__", "__kwdefaults__"):
                if getattr(function, name):
                    self.read_elements(self.read_value(function, getattr, name))

    def adopt_guards(self, guards: Sequence[Guard], values: Sequence[Any]) -> None:
        """Add the `guards` of a nested function's cached trace, which have just read `values`."""
        root_count = len(values) - len(guards)
        owners = list(values[:root_count])
        for guard, value in zip(guards, values[root_count:], strict=True):
            owner = self._values[0] if guard.reader is _call_key else owners[guard.owner_index]
            first_value = self.read_value(owner, guard.reader, guard.key)
            owners.append(value if first_value is MISSING else first_value)

    def add_definition(self, value: Any) -> None:
        """Make `value`, a class or a function, external without a guard that reaches it."""
        if not self.is_external(value):
            self._definitions[id(value)] = value
            self._discover_object(value)

    def _read_attributes(self, owner: Any) -> list[Any]:
        """Guard and return the `__dict__` of `owner` and the values of its slots."""
        return [self.read_value(owner, readers.get_instance_attributes)] + [
            self.read_value(owner, readers.get_static_attribute, name)
            for base in type(owner).__mro__
            if "__slots__" in vars(base)
            for name, member in vars(base).items()
            if type(member) is types.MemberDescriptorType
        ]

    def _discover_object(self, value: Any) -> None:
        """Register the functions and classes that the new external object `value` leads to."""
        if type(value) in SCALAR_TYPES or value is MISSING:
            return
        if readers.is_user_function(value):
            self._functions[value.__code__].append(value)
            for index, name in enumerate(value.__code__.co_freevars):
                self._closures[name].append((value, index))
        for name in _WRAPPER_ATTRIBUTES.get(type(value), ()):
            if type(value) in (property, staticmethod, classmethod):  # These are immutable.
                if type(function := getattr(value, name)) is types.FunctionType:
                    self.add_definition(function)
            else:
                self.read_elements(self.read_value(value, getattr, name))
        is_class = is_instance(value, type)
        bases = (value if is_class else type(value)).__mro__
        user_bases = [base for base in bases if not readers.is_library_module(base.__module__)]
        for base in user_bases:
            self.add_definition(base)
        if is_class and user_bases:
            for member in list(vars(value).values()):
                if type(member) is types.FunctionType:
                    self.add_definition(member)
                elif type(member) in (property, staticmethod, classmethod):
                    self._discover_object(member)
                elif callable(member) and "__wrapped__" in readers.get_instance_attributes(member):
                    self.add_definition(member)
        if user_bases or (not is_class and readers.get_instance_attributes(value)):
            self._objects.append(value)
            for name in self._watched_names:
                self.search_attribute(name)
        if not is_class and "__wrapped__" in readers.get_instance_attributes(value):
            self.read_value(value, readers.get_static_attribute, "__wrapped__")

    def _read_consumed_parts(self, value: Any) -> list[Any]:
        """Guard the state of `value` itself, and return the objects that it passes on."""
        if is_instance(value, _VOLATILE_TYPES):
            is_output = is_instance(value, io.IOBase) and (value.closed or value.writable())
            self.is_volatile |= not is_output and readers.is_library_module(type(value).__module__)
        elif is_instance(value, (types.BuiltinMethodType, types.MethodWrapperType)):
            if not is_instance(value.__self__, (types.ModuleType, types.NoneType)):
                owner = self.read_value(value, getattr, "__self__")
                if value.__name__ not in WRITE_METHODS:
                    return [owner]
                self.record_mutation(owner)
        elif type(value) is types.MethodType:
            return [] if readers.is_user_function(value.__func__) else [value.__self__]
        elif type(value) is functools.partial:
            is_monitored = readers.is_user_function(value.func)
            return [] if is_monitored else [value.func, value.args, value.keywords]
        elif type(value) is types.FunctionType:
            if value.__globals__.get("__name__", "").startswith("opserve._transforms."):
                indices = range(len(value.__code__.co_freevars))
                cells = [self.read_value(value, _get_cell, index) for index in indices]
                return [self.read_value(cell, readers.get_cell_value) for cell in cells]
            if value.__globals__ is vars(functools):  # The overloads of `singledispatch`.
                return [self.read_value(value, readers.get_static_attribute, "registry")]
        elif type(value) is contextvars.ContextVar:
            return [self.read_value(value, contextvars.ContextVar.get, MISSING)]
        elif type(value) is weakref.ref:
            return [self.read_value(value, _dereference)]
        elif readers.get_contents(value) is not MISSING:
            return self.read_elements(value)
        elif callable(value):
            if readers.has_user_attribute(value, "__call__"):
                self.read_value(value, readers.get_static_attribute, "__call__")
        elif hasattr(type(value), "__dataclass_fields__") and _has_array_field(value):
            self.consume_attributes(value)  # A transform copies it to replace the arrays.
        return []


def _get_location(owner: Any, reader: Reader, key: Any) -> Hashable:
    """Return a key for `reader(owner, key)` that is the same for both readers of an attribute."""
    return id(owner), readers.get_static_attribute if reader is getattr else reader, key


def _has_library_state(value: Any) -> bool:
    """Return whether the unmonitored methods of `value` read state from its `__dict__`."""
    module = type(value).__module__
    return (
        readers.is_library_module(module)
        and module.partition(".")[0] not in _OPAQUE_PACKAGES
        and not is_instance(value, (type, io.IOBase))
        and bool(readers.get_instance_attributes(value))
    )


def _is_plain_attribute(read: Read) -> bool:
    """Return whether `getattr`, which is faster, is equivalent to the reader of `read`."""
    return (
        read.reader is readers.get_static_attribute
        and not is_instance(read.owner, type)
        and type(type(read.owner).__getattribute__) is types.WrapperDescriptorType
        and read.key in readers.get_instance_attributes(read.owner)
        and readers.get_static_attribute(type(read.owner), read.key) is MISSING
    )


def _call_key(_: object, get_root: Callable[[], Any]) -> Any:
    """Read a root that is not an argument, such as a class or a module's globals."""
    return get_root()


def _dereference(reference: weakref.ref[Any], _: object) -> Any:
    return reference()


def _get_cell(function: Any, index: int) -> Any:
    return function.__closure__[index]


def _has_array_field(instance: Any) -> bool:
    names = instance.__dataclass_fields__
    values = (readers.get_static_attribute(instance, name) for name in names)
    return any(hasattr(type(x), "__array__") and not is_instance(x, np.generic) for x in values)
