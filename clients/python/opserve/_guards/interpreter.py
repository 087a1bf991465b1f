"""Follows a frame's bytecode on a shadow stack, and reports its reads and writes to a recorder.

Only the instructions that load, store and call are modeled. Any other consumes the whole shadow
stack, which guards more than necessary but never less, on any version of Python.
"""

import dis
import functools
import importlib.util
import inspect
import operator
import os
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opserve._guards import bytecode, readers
from opserve._guards.checks import SCALAR_TYPES
from opserve._guards.readers import MISSING, Reader, is_instance
from opserve._guards.recorder import WRITE_METHODS, Read, Recorder

_UNKNOWN = object()
_IGNORED_OPNAMES = {"EXTENDED_ARG", "NOP", "NOT_TAKEN", "PUSH_NULL", "RESUME"}
_FUNCTION_TYPES = (types.FunctionType, types.BuiltinFunctionType, type)
_MEMOIZED_TYPE = type(functools.cache(int))
_ARRAY_METADATA = {"dtype", "ndim", "shape", "size"}
# Each call of these returns a new value. The keys are modules, or classes with those methods.
_CLOCKS = ("time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime")
_VOLATILE_FUNCTIONS = {
    "time": {*_CLOCKS, *(f"{name}_ns" for name in _CLOCKS), "gmtime", "localtime", "strftime"},
    "datetime": {"now", "today", "utcnow"},
    "date": {"today"},
    "os": {"urandom", "getrandom"},
    "secrets": {"choice", "randbelow", "randbits", "token_bytes", "token_hex", "SystemRandom"},
    "random": {"SystemRandom"},
    "uuid": {"uuid1", "uuid4", "uuid6", "uuid7"},
    # The reads of another thread are not recorded.
    "concurrent.futures.thread": {"ThreadPoolExecutor"},
    "threading": {"Thread"},
}
# These take their seed from the operating system unless they are given one.
_SEEDED_FUNCTIONS = {"default_rng", "seed", "Random", "RandomState", "SeedSequence"}
_SEEDED_FUNCTIONS |= {"MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"}
# The functions of these modules read attributes that no instruction names.
_REFLECTION_MODULES = {"copy", "dataclasses", "inspect", "operator", "pickle", "_pickle"}
_REFLECTION_FUNCTIONS = {"getattr", "hasattr", "vars", "__getattribute__"}
# These also read the attributes of the objects that their argument holds.
_RECURSIVE_FUNCTIONS = {"asdict", "astuple", "deepcopy", "dumps"}


class _Entry(NamedTuple):
    """A value on the shadow stack.

    `pending_reads` are the reads of numbers that it derives from. They are not guarded yet, since
    the value may only be stored back, as in `count += 1`. `receiver` is the owner of a method.
    """

    value: Any = _UNKNOWN
    pending_reads: tuple[Read, ...] = ()
    receiver: Any = _UNKNOWN


class FrameInterpreter:
    """Reports the accesses of `frame` to `recorder`."""

    def __init__(self, recorder: Recorder, frame: types.FrameType) -> None:
        self._recorder, self._frame = recorder, frame
        self._stack: list[_Entry] = []
        self._imported_name = ""
        self._keyword_names: tuple[str, ...] = ()
        recorder.enter_code(frame.f_code)
        if frame.f_code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
            arguments = inspect.getargs(frame.f_code)
            for name in filter(None, (arguments.varargs, arguments.varkw)):
                if type(packed := frame.f_locals.get(name)) in (tuple, dict):
                    self._consume_values(readers.get_contents(packed))

    def execute(self, instruction: dis.Instruction) -> None:
        """Apply `instruction`, which the frame is about to run, to the shadow stack."""
        opname, argument, stack = instruction.opname, instruction.argval, self._stack
        match opname:
            case "LOAD_CONST" | "LOAD_SMALL_INT":
                stack.append(_Entry(argument))
            case "LOAD_FAST" | "LOAD_FAST_BORROW" | "LOAD_FAST_CHECK":
                self._load_locals(argument)
            case "LOAD_FAST_LOAD_FAST" | "LOAD_FAST_BORROW_LOAD_FAST_BORROW":
                self._load_locals(*argument)
            case "LOAD_NAME" if self._get_local(argument) is not MISSING:
                self._load_locals(argument)
            case "LOAD_GLOBAL" | "LOAD_NAME":
                self._load_global(argument)
            case "LOAD_DEREF":
                self._load_closure_variable(argument)
            case "LOAD_ATTR":
                self._load_attribute(self._pop_value(), argument)
            case "LOAD_SUPER_ATTR":
                del stack[-3:]
                self._load_attribute(_UNKNOWN, argument)
            case "BINARY_SUBSCR" | "BINARY_OP" if instruction.argrepr in ("", "[]"):
                key = self._pop_value()
                self._load_item(self._pop_value(), key)
            case "BINARY_OP":
                if instruction.argrepr == "+=" and len(stack) > 1 and type(stack[-2].value) is list:
                    self._recorder.record_mutation(stack[-2].value)  # Like `extend`.
                    stack[-2] = _Entry()
                self._combine_entries(2)
            case "FORMAT_SIMPLE" | "FORMAT_VALUE" if not instruction.arg:
                self._combine_entries(1)
            case "BUILD_STRING":
                self._combine_entries(argument)
            case "STORE_FAST" | "POP_TOP" | "POP_JUMP_IF_NONE" | "POP_JUMP_IF_NOT_NONE":
                self._pop_value()
            case "IS_OP":
                self._pop_value()
                self._pop_value()
                stack.append(_Entry())
            case "STORE_FAST_LOAD_FAST":
                value = self._pop_value()
                is_same = argument[0] == argument[1]
                stack.append(_Entry(value if is_same else self._get_local(argument[1])))
            case "STORE_GLOBAL":
                self._recorder.add_namespace(self._frame.f_globals)
                self._store_value([self._frame.f_globals], readers.get_item, argument)
            case "STORE_DEREF":
                self._store_value(self._find_cells(argument), readers.get_cell_value, None)
            case "STORE_ATTR":
                owner, reader = self._resolve_attribute(self._pop_value(), argument)
                self._store_value([owner], reader, argument)
            case "STORE_SUBSCR":
                self._store_item()
            case "COPY":
                stack.append(stack[-argument] if len(stack) >= argument else _Entry())
            case "SWAP":
                stack[:0] = [_Entry()] * (argument - len(stack))
                stack[-1], stack[-argument] = stack[-argument], stack[-1]
            case "KW_NAMES":
                self._keyword_names = argument
            case "CALL" | "CALL_KW":
                names = self._pop_value() if opname == "CALL_KW" else self._keyword_names
                self._keyword_names = ()
                if len(stack) > argument and stack[-argument - 1].value is print:
                    stack[-argument - 1 :] = [_Entry()]  # The result does not depend on a message.
                else:
                    self._call_function([self._pop_value() for _ in range(argument)][::-1], names)
            case "BUILD_LIST" | "BUILD_SET" | "BUILD_TUPLE":
                self._consume_values([self._pop_value() for _ in range(argument)])
                stack.append(_Entry())
            case "LIST_EXTEND":
                self._recorder.consume_value(self._pop_value())
            case bytecode.ENTER_LOOP:
                self._load_locals(*argument)
                self._consume_stack()
            case "MATCH_CLASS":
                self._match_class()
            case "IMPORT_NAME":
                level = stack[-2].value if len(stack) > 1 else 0
                self._imported_name = "." * level + argument
                self._consume_stack()
            case "IMPORT_FROM":
                package = self._frame.f_globals.get("__package__")
                module = sys.modules.get(importlib.util.resolve_name(self._imported_name, package))
                self._load_attribute(module, argument)
            case _ if opname not in _IGNORED_OPNAMES:
                self._consume_stack()

    def _match_class(self) -> None:
        """Guard the attributes that a class pattern reads from its subject."""
        names, pattern_class, subject = (self._pop_value() for _ in range(3))
        positional_names = readers.get_static_attribute(pattern_class, "__match_args__")
        self._consume_values((subject,))
        self._consume_stack()
        for name in (*names, *(() if positional_names is MISSING else positional_names)):
            self._load_attribute(subject, name)
            self._consume_stack()

    def _pop_entry(self) -> _Entry:
        return self._stack.pop() if self._stack else _Entry()

    def _pop_value(self) -> Any:
        """Pop a value and guard its identity, but not its contents."""
        entry = self._pop_entry()
        for read in entry.pending_reads:
            self._recorder.commit_read(read)
        self._recorder.consume_value(entry.receiver)
        return entry.value

    def _consume_values(self, values: Iterable[Any]) -> None:
        for value in values:
            self._recorder.consume_value(value)

    def _consume_stack(self) -> None:
        while self._stack:
            self._recorder.consume_value(self._pop_value())

    def _push_read(self, owners: Sequence[Any], reader: Reader, key: Any, value: Any) -> None:
        """Push `value`, which is the current result of `reader` on each of `owners` and `key`."""
        reads = [read for x in owners if (read := self._recorder.prepare_read(x, reader, key))]
        self._stack.append(_Entry(value, tuple(reads)))
        if not (type(value) in SCALAR_TYPES or value is MISSING):
            self._stack.append(_Entry(self._pop_value()))

    def _get_local(self, name: str) -> Any:
        return self._frame.f_locals.get(name, MISSING)

    def _load_locals(self, *names: str) -> None:
        self._stack += [_Entry(self._get_local(name)) for name in names]

    def _load_global(self, name: str) -> None:
        namespace = self._frame.f_globals
        self._recorder.add_namespace(namespace)
        value = namespace.get(name, self._frame.f_builtins.get(name, MISSING))
        self._push_read([namespace], readers.get_item, name, value)
        self._detect_volatile_function(value)

    def _find_cells(self, name: str) -> list[types.CellType]:
        is_free = name in self._frame.f_code.co_freevars
        return self._recorder.find_cells(name, self._get_local(name)) if is_free else []

    def _load_closure_variable(self, name: str) -> None:
        self._push_read(self._find_cells(name), readers.get_cell_value, None, self._get_local(name))

    def _resolve_attribute(self, owner: Any, name: str) -> tuple[Any, Reader]:
        """Return the object that stores the attribute `name` of `owner`, and its fastest reader."""
        if is_instance(owner, types.ModuleType):
            self._recorder.add_namespace(vars(owner))
            return vars(owner), readers.get_item
        if is_instance(owner, np.ndarray) and name in _ARRAY_METADATA:
            return owner, getattr
        return owner, readers.get_static_attribute

    def _load_attribute(self, owner: Any, name: str) -> None:
        recorder = self._recorder
        if owner is _UNKNOWN or owner is MISSING or type(owner) is super:
            recorder.search_attribute(name)
            self._stack.append(_Entry())
            return
        storage, reader = self._resolve_attribute(owner, name)
        value = reader(storage, name)
        if name == "__dict__":
            self._stack.append(_Entry(recorder.read_value(owner, readers.get_instance_attributes)))
        elif reader is getattr:
            recorder.consume_value(recorder.read_value(owner, reader, name))
            self._stack.append(_Entry(value))
        elif name == "__class__":
            self._stack.append(_Entry(type(owner)))
        elif storage is not owner or not _is_descriptor(owner, name, value):
            if value is MISSING and hasattr(type(owner), "__getattr__"):
                recorder.consume_value(owner)  # As for `__getattr__ = dict.get`.
            if not recorder.is_external(storage) and name not in _get_own_attributes(storage):
                storage = type(storage)  # A new instance may inherit from an external class.
            self._push_read([storage], reader, name, value)
            self._detect_volatile_function(value)
        else:
            self._load_descriptor(owner, name, value)

    def _load_descriptor(self, owner: Any, name: str, descriptor: Any) -> None:
        """Push the method or the property `name` of `owner`."""
        recorder = self._recorder
        holder = owner if recorder.is_external(owner) else type(owner)
        if readers.has_user_attribute(owner, name):
            recorder.read_value(holder, readers.get_static_attribute, name)
            if not is_instance(descriptor, (types.FunctionType, property)):
                recorder.consume_value(owner)  # It may be written in C, as for a named tuple.
            self._stack.append(self._bind_descriptor(owner, descriptor))
        elif name in WRITE_METHODS and is_instance(owner, readers.CONTAINER_TYPES):
            recorder.record_mutation(owner)
            self._stack.append(_Entry())
        else:
            if is_instance(owner, type) and name in _VOLATILE_FUNCTIONS.get(owner.__name__, ()):
                recorder.is_volatile = True
            self._stack.append(_Entry(descriptor if callable(descriptor) else _UNKNOWN, (), owner))

    def _bind_descriptor(self, owner: Any, descriptor: Any) -> _Entry:
        """Return the entry for a user's `descriptor`. Only a memoized method needs a receiver."""
        is_wrapped = type(descriptor) in (classmethod, staticmethod)
        function = descriptor.__func__ if is_wrapped else descriptor
        if type(function) is not _MEMOIZED_TYPE:
            return _Entry(descriptor if callable(descriptor) else _UNKNOWN)
        self._recorder.add_definition(function)
        if type(descriptor) is classmethod:
            return _Entry(function, (), owner if is_instance(owner, type) else type(owner))
        return _Entry(function, (), _UNKNOWN if is_wrapped or is_instance(owner, type) else owner)

    def _detect_volatile_function(self, value: Any) -> None:
        if is_instance(value, _FUNCTION_TYPES):
            module = "os" if value.__module__ == os.name else value.__module__
            self._recorder.is_volatile |= value.__name__ in _VOLATILE_FUNCTIONS.get(module, ())

    def _load_item(self, owner: Any, key: Any) -> None:
        if _is_item_readable(owner, key) and id(owner) not in self._recorder.mutated_ids:
            value = readers.get_item(owner, key)
            self._push_read([owner], readers.get_item, key, value)
            if is_instance(value, np.ndarray) and is_instance(owner, np.ndarray):
                # The frame gets another view, which would not be recognized as external.
                self._recorder.consume_value(
                    self._recorder.read_value(owner, readers.get_item, key)
                )
        else:
            self._consume_values((owner, key))
            self._stack.append(_Entry())

    def _combine_entries(self, count: int) -> None:
        """Replace `count` operands with their result, which inherits their pending reads."""
        operands = [self._pop_entry() for _ in range(count)]
        self._consume_values(x for entry in operands for x in (entry.value, entry.receiver))
        reads = tuple(read for entry in operands for read in entry.pending_reads)
        self._stack.append(_Entry(_UNKNOWN, reads))

    def _store_value(self, owners: Sequence[Any], reader: Reader, key: Any) -> None:
        """Pop the value that is assigned to `reader(owner, key)` for each of `owners`."""
        entry = self._pop_entry()
        pending_reads = list(entry.pending_reads)
        for owner in owners:
            increment = next((x for x in pending_reads if x.owner is owner and x.key == key), None)
            pending_reads = [read for read in pending_reads if read is not increment]
            self._recorder.record_write(owner, reader, key, increment)
        self._stack.append(entry._replace(pending_reads=tuple(pending_reads)))
        self._recorder.consume_value(self._pop_value())

    def _store_item(self) -> None:
        key, owner = self._pop_value(), self._pop_value()
        self._recorder.prepare_read(owner, readers.get_contents)
        if _is_item_readable(owner, key):
            self._store_value([owner], readers.get_item, key)
        else:
            self._recorder.record_mutation(owner)
            self._recorder.consume_value(self._pop_value())

    def _call_function(self, arguments: list[Any], keyword_names: tuple[str, ...]) -> None:
        callee = self._pop_entry()
        function, receiver = callee.value, callee.receiver
        for read in callee.pending_reads:
            self._recorder.commit_read(read)
        match arguments:
            case [] if function is globals:
                self._recorder.add_namespace(self._frame.f_globals)
                self._stack.append(_Entry(self._frame.f_globals))
            case _ if type(function) is _MEMOIZED_TYPE:
                args = arguments if receiver is _UNKNOWN else [receiver, *arguments]
                self._load_memoized_result(function, args, keyword_names)
            case [str(name)] if function is importlib.import_module:
                self._stack.append(_Entry(sys.modules.get(name, _UNKNOWN)))
            case [*paths] if function is operator.attrgetter:
                for name in ".".join(x for x in paths if type(x) is str).split("."):
                    self._recorder.watch_attribute(name)
                self._stack.append(_Entry())
            case [value] if function is type and value is not _UNKNOWN and value is not MISSING:
                self._stack.append(_Entry(type(value)))
            case [owner, str(name), *defaults] if function is getattr:
                self._load_attribute(owner, name)
                self._consume_values(defaults)
            case [owner, str(name)] if function is hasattr:
                self._load_attribute(owner, name)
                self._pop_value()
                self._stack.append(_Entry())
            case [key, *defaults] if function is dict.get or function is Mapping.get:
                self._load_item(receiver, key)
                self._consume_values(defaults)
            case [key, *_] if function is os.getenv:
                self._load_attribute(os, "environ")
                self._load_item(self._pop_value(), key)
            case _:
                # The frame of a user's function reports its own reads.
                if not (readers.is_user_function(function) or function is isinstance):
                    self._call_unmonitored(function, receiver, arguments)
                self._stack.append(_Entry())

    def _load_memoized_result(
        self, function: Any, args: list[Any], keyword_names: tuple[str, ...]
    ) -> None:
        """Push the object that the cache of `function` holds for `args`, if a guard can get it."""
        recorder = self._recorder
        self._consume_values(args)
        is_repeatable = all(type(x) in SCALAR_TYPES or recorder.is_external(x) for x in args)
        value = _UNKNOWN
        if is_repeatable and recorder.is_external(function) and function.cache_info().maxsize != 0:
            key = tuple(args), keyword_names, tuple(map(type, args))
            value = recorder.read_value(function, _call_memoized, key)
        self._stack.append(_Entry(value))

    def _call_unmonitored(
        self, function: Callable[..., Any], receiver: Any, args: list[Any]
    ) -> None:
        recorder = self._recorder
        is_named = is_instance(function, (type, types.MethodType)) or inspect.isroutine(function)
        definition = function if is_named else type(function)
        module, name = getattr(definition, "__module__", ""), getattr(definition, "__name__", "")
        if name in _SEEDED_FUNCTIONS and all(x is None for x in args):
            recorder.is_volatile = True
        is_reflective = module in _REFLECTION_MODULES or name in (*_REFLECTION_FUNCTIONS, "format")
        is_recursive = (is_reflective and name in _RECURSIVE_FUNCTIONS) or any(
            x is getattr
            for x in args  # As in `reduce(getattr, names, owner)`.
        )
        self._detect_volatile_function(function)
        self._consume_values((function, receiver, *args))
        if args and args[0] is _UNKNOWN and (is_recursive or name in _REFLECTION_FUNCTIONS):
            args = [*args, *recorder.get_consumed_objects()]
        for value in args:
            if is_recursive:
                recorder.consume_attributes_recursively(value)
            elif is_reflective:
                recorder.consume_attributes(value)


def _call_memoized(function: Callable[..., Any], key: tuple[Any, ...]) -> Any:
    """Read the object that `function` has cached for the arguments and keyword names in `key`."""
    args, names, _ = key
    positional_count = len(args) - len(names)
    kwargs = dict(zip(names, args[positional_count:], strict=True))
    return function(*args[:positional_count], **kwargs)


def _get_own_attributes(owner: Any) -> Any:
    return vars(owner) if is_instance(owner, type) else readers.get_instance_attributes(owner)


def _is_descriptor(owner: Any, name: str, value: Any) -> bool:
    """Return whether reading the attribute `name` of `owner` invokes `value`, as for a method."""
    if not hasattr(type(value), "__get__"):
        return False
    return is_instance(owner, type) or value is readers.get_static_attribute(type(owner), name)


def _is_item_readable(owner: Any, key: Any) -> bool:
    """Return whether `get_item(owner, key)` is what the frame gets, and has no side effect."""
    if is_instance(owner, (dict, type(os.environ))):
        is_valid_key = type(key) in SCALAR_TYPES
    else:
        is_valid_key = type(key) is int and is_instance(owner, (list, tuple, np.ndarray))
    return is_valid_key and not readers.has_user_attribute(owner, "__getitem__")
