"""Readers, which get a part of an object without running the user's code or changing the object."""

import array
import contextlib
import os
import pickle
import random
import sys
import types
import weakref
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Mapping, MappingView
from pathlib import Path
from typing import Any

import numpy as np

# Called with an owner and a key.
Reader = Callable[[Any, Any], Any]

MISSING = object()
MAPPING_TYPES = (
    *(dict, types.MappingProxyType, UserDict, ChainMap, type(os.environ)),
    *(weakref.WeakKeyDictionary, weakref.WeakValueDictionary),
)
_COLLECTION_TYPES = (list, tuple, deque, UserList, set, frozenset, MappingView)
CONTAINER_TYPES = (*MAPPING_TYPES, *_COLLECTION_TYPES)
BUFFER_TYPES = (np.ndarray, bytearray, memoryview, array.array)
_STDLIB_DIRECTORY = str(Path(random.__file__).parent)
_LIBRARY_PACKAGES = {*sys.stdlib_module_names, "ml_dtypes", "numpy", "opserve", "opserve_core"}


def is_instance(value: Any, classes: Any) -> bool:
    """Like `isinstance`, but never read `value.__class__`, which a proxy may compute."""
    return issubclass(type(value), classes)


def is_library_module(name: object) -> bool:
    """Return whether the module `name` belongs to the standard library, NumPy or opserve.

    The code of those modules is not monitored. A user's module may shadow a standard one.
    """
    package = str(name).partition(".")[0]
    if package in sys.stdlib_module_names and (module := sys.modules.get(package)):
        path = getattr(module, "__file__", None) or ""
        return not path.endswith(".py") or path.startswith(_STDLIB_DIRECTORY)
    # The constructor of each named tuple has a namespace of its own.
    return package in _LIBRARY_PACKAGES or package.startswith("namedtuple_")


def is_user_function(value: Any) -> bool:
    """Return whether `value` is a Python function whose code is monitored."""
    is_function = type(value) is types.FunctionType
    return is_function and not is_library_module(value.__globals__.get("__name__"))


def get_instance_attributes(owner: Any, _: object = None) -> Mapping[str, Any]:
    """Return the `__dict__` of `owner`, or an empty mapping if it has none."""
    getter: Any = type(owner).__getattribute__
    getter = getter if type(getter) is types.WrapperDescriptorType else object.__getattribute__
    try:
        attributes: Mapping[str, Any] = getter(owner, "__dict__")
    except AttributeError:
        return {}
    return attributes


def get_static_attribute(owner: Any, name: str) -> Any:
    """Return the attribute `name` of `owner`, or `MISSING`. Only a slot's descriptor is invoked."""
    is_class = issubclass(type(owner), type)
    if not is_class and name in (attributes := get_instance_attributes(owner)):
        return attributes[name]
    for base in (owner if is_class else type(owner)).__mro__:
        if (value := base.__dict__.get(name, MISSING)) is MISSING:
            continue
        if is_class or type(value) is not types.MemberDescriptorType:
            return value
        try:
            return value.__get__(owner)
        except AttributeError:
            break
    if is_class and not is_library_module(type(owner).__module__):
        value = get_static_attribute(type(owner), name)  # An attribute of the metaclass.
        return MISSING if hasattr(type(value), "__get__") else value
    return MISSING


def has_user_attribute(owner: Any, name: str) -> bool:
    """Return whether `owner` has an attribute `name` that no class of a library defines."""
    if name in get_instance_attributes(owner) and not is_instance(owner, type):
        return True
    bases = (owner if is_instance(owner, type) else type(owner)).__mro__
    base = next((base for base in bases if name in vars(base)), object)
    return not is_library_module(base.__module__)


def get_item(owner: Any, key: Any) -> Any:
    """Return `owner[key]`, or `MISSING`. A `defaultdict` does not gain the key."""
    if isinstance(owner, dict):
        return dict.get(owner, key, MISSING)
    try:
        return owner[key]
    except (LookupError, TypeError):
        return MISSING


def get_cell_value(cell: types.CellType, _: object = None) -> Any:
    """Return the value of the closure variable in `cell`, or `MISSING` if it is unbound."""
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def get_contents(owner: Any, _: object = None) -> Any:
    """Return a container's elements as a tuple, a buffer as an array, or a generator's state.

    Return `MISSING` if `owner` is none of those.
    """
    if is_instance(owner, MAPPING_TYPES):
        return (*owner.keys(), *owner.values())
    if is_instance(owner, CONTAINER_TYPES):
        return tuple(owner)
    if is_instance(owner, BUFFER_TYPES):
        elements = np.asarray(owner)
        return tuple(elements.flat) if elements.dtype.hasobject else elements
    if hasattr(type(owner), "__dlpack__") and not is_library_module(type(owner).__module__):
        with contextlib.suppress(TypeError, RuntimeError):  # It is on a GPU, or has a gradient.
            return np.asarray(owner)
    if is_instance(owner, random.Random) and not is_instance(owner, random.SystemRandom):
        return pickle.dumps(random.Random.getstate(owner))
    # NumPy imports this module on first use, and it takes as long as the rest of NumPy.
    if (module := sys.modules.get("numpy.random")) and is_instance(
        owner, (module.Generator, module.RandomState, module.BitGenerator, module.SeedSequence)
    ):
        return pickle.dumps(owner)
    return MISSING
