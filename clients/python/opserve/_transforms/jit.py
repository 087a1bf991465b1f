"""`jit`, which traces a function once per signature and runs each call as one request."""

import enum
import functools
import inspect
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np

from opserve import _pytree
from opserve._guards.monitor import record_reads
from opserve._tracing.trace import Trace
from opserve._transforms.subgraph import OutputTree
from opserve._transforms.trace_cache import CachedTrace, TracedCall, add_variant
from opserve.parameter import Parameter
from opserve.tensor import Tensor, is_array, to_node
from opserve_core.errors import RequestError, format_unknown_name, format_value
from opserve_core.ir.node import Node
from opserve_core.lru import LRUCache

_MAX_CACHED_TRACES = 1024
# Arguments of these types are static without being declared so.
_STATIC_TYPES = (
    type(None),
    int,
    np.integer,
    str,
    bytes,
    enum.Enum,
    np.dtype,
    slice,
    range,
    type(...),
    Parameter,
)


# Holds the traces of each signature, one for each state that the function read, newest first.
_TraceCache = LRUCache[Hashable, Sequence[CachedTrace]]


class _StaticArgument:
    """Marks an argument whose `value` is part of the signature. It is a single pytree leaf."""

    def __init__(self, value: Any) -> None:
        self.value = value


class _FlatArguments:
    """The flattened arguments of a call. Leaves that satisfy `is_input` are the graph's inputs."""

    def __init__(self, args: Any, kwargs: Any, is_input: Callable[[Any], bool]) -> None:
        self._tree = args, kwargs
        self.leaves, self._treedef = _pytree.flatten(self._tree)
        self._inputs = {i: to_node(leaf) for i, leaf in enumerate(self.leaves) if is_input(leaf)}

    def build_cache_key(self) -> Hashable:
        """Return the signature: the structure, each input's type, and each static leaf's key."""
        inputs = self._inputs
        return self._treedef, *(
            inputs[i].type if i in inputs else _build_static_key(leaf)
            for i, leaf in enumerate(self.leaves)
        )

    def get_inputs(self) -> list[Node]:
        """Return the nodes of the leaves that are the graph's inputs."""
        return list(self._inputs.values())

    def get_static_values(self) -> list[Any]:
        """Return the other leaves, including those inside static arguments."""
        leaves = [leaf for i, leaf in enumerate(self.leaves) if i not in self._inputs]
        return _pytree.flatten(_unwrap_static_arguments(leaves))[0] if leaves else []

    def trace_function(self, function: Callable[..., Any]) -> TracedCall:
        """Trace a call of `function` on these arguments."""
        with Trace(allows_concretization=False).activate() as trace:
            leaves = _unwrap_static_arguments(self.leaves)
            for i, node in self._inputs.items():
                leaves[i] = Tensor(trace.add_argument(node))
            args, kwargs = _pytree.replace_leaves(self._tree, leaves)
            output_tree, outputs = OutputTree.flatten(function(*args, **kwargs))
        tensor_guards = list(trace.tensor_guards.values())
        return TracedCall(trace.finish(outputs), output_tree, tensor_guards, trace.named_tensors)


def _unwrap_static_arguments(leaves: Sequence[Any]) -> list[Any]:
    return [leaf.value if isinstance(leaf, _StaticArgument) else leaf for leaf in leaves]


def _iter_container_types(treedef: _pytree.TreeDef | None) -> Iterator[type]:
    if treedef:
        yield treedef.container_type
        for child in treedef.children:
            yield from _iter_container_types(child)


def _is_tensor_input(leaf: Any) -> bool:
    return is_array(leaf) and not isinstance(leaf, Parameter | np.integer)


def trace_and_run[R](function: Callable[..., R], args: Any, kwargs: Any) -> R:
    """Trace `function(*args, **kwargs)` without caching, and run it as one request."""
    arguments = _FlatArguments(args, kwargs, _is_tensor_input)
    result: R = arguments.trace_function(function).run(arguments.get_inputs())
    return result


class JittedFunction[**P, R]:
    """The result of `jit`: a function with a cache of its traces."""

    def __init__(
        self,
        function: Callable[P, R],
        static_argnums: Sequence[int],
        static_argnames: Sequence[str],
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._static_indices, self._static_names = set(static_argnums), set(static_argnames)
        if static_argnums or static_argnames:
            self._resolve_static_parameters(inspect.signature(function).parameters)
        self._reset_caches()

    def _reset_caches(self) -> None:
        # Keyed by the id of the instance if this is a method, or else by None.
        self._caches: dict[int | None, _TraceCache] = {None: LRUCache(_MAX_CACHED_TRACES)}

    def _resolve_static_parameters(self, parameters: Mapping[str, inspect.Parameter]) -> None:
        """Check the static `parameters`, and record each by index and name, as calls use either."""
        kinds = {parameter.kind for parameter in parameters.values()}
        positional_names = [name for name, p in parameters.items() if p.kind < p.VAR_POSITIONAL]
        unknown_names = self._static_names - {*parameters}
        if unknown_names and inspect.Parameter.VAR_KEYWORD not in kinds:
            message = format_unknown_name("argument", min(unknown_names), parameters)
            raise RequestError("invalid_request", f"jit: static_argnames: {message}")
        if inspect.Parameter.VAR_POSITIONAL not in kinds:
            arg_count = len(positional_names)
            if not all(-arg_count <= index < arg_count for index in self._static_indices):
                raise RequestError(
                    "invalid_request",
                    f"jit: static_argnums is {sorted(self._static_indices)}, but the function has "
                    f"{arg_count} positional arguments",
                )
            self._static_indices = {index % arg_count for index in self._static_indices}
        for index, name in enumerate(positional_names):
            if index in self._static_indices or name in self._static_names:
                self._static_indices.add(index)
                self._static_names.add(name)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the traces from a copy, because they read the original's Parameters."""
        return {name: value for name, value in vars(self).items() if name != "_caches"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset_caches()

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._call_cached((), *args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Callable[..., R]:
        """Bind to `instance`, which has a trace cache of its own until it is collected."""
        if instance is None:
            return self
        cache_owner = _get_cache_owner(instance)
        if id(cache_owner) not in self._caches:
            self._caches[id(cache_owner)] = LRUCache(_MAX_CACHED_TRACES)
            weakref.finalize(cache_owner, self._caches.pop, id(cache_owner))
        method = functools.partial(self._call_cached, (instance,))
        return functools.update_wrapper(method, self._function)

    def _call_cached(self, bound_args: tuple[Any, ...], /, *args: Any, **kwargs: Any) -> R:
        """Run the trace for this call's signature. `bound_args` holds a method's instance."""
        arg_count = len(bound_args) + len(args)
        static_indices = {i + arg_count if i < 0 else i for i in self._static_indices}
        arguments = _FlatArguments(
            [
                _StaticArgument(arg) if i in static_indices else arg
                for i, arg in enumerate(args, len(bound_args))
            ],
            {
                name: _StaticArgument(arg) if name in self._static_names else arg
                for name, arg in kwargs.items()
            },
            lambda leaf: _is_tensor_input(leaf) or isinstance(leaf, float),
        )
        key = arguments.build_cache_key()
        cache = self._caches[id(_get_cache_owner(bound_args[0])) if bound_args else None]
        static_values = arguments.get_static_values()
        roots = [self._function, *bound_args, *static_values]
        variants = cache.get(key) or ()
        traced_call = next(filter(None, (x.match_state(roots) for x in variants)), None)
        if traced_call is None:
            with record_reads(roots) as recorder:
                for container_type in _iter_container_types(_pytree.flatten((args, kwargs))[1]):
                    recorder.add_definition(container_type)
                function = functools.partial(self._function, *bound_args)
                traced_call = arguments.trace_function(function)
            if not recorder.is_volatile and traced_call.is_reusable(recorder.guards, roots):
                eviction_refs = _create_eviction_refs(static_values, weakref.ref(cache), key)
                variant = CachedTrace(traced_call, recorder.guards, eviction_refs)
                cache.put(key, add_variant(variants, variant))
        result: R = traced_call.run(arguments.get_inputs())
        return result


def _get_cache_owner(instance: Any) -> Any:
    """Return `instance`, or else its class if it has `__slots__` that allow no weak reference."""
    return instance if type(instance).__weakrefoffset__ else type(instance)


def _create_eviction_refs(
    values: Sequence[Any], cache_ref: weakref.ref[_TraceCache], key: Hashable
) -> list[weakref.ref[Any]]:
    """Return weak references that evict `key` when one of `values` that it identifies is freed."""

    def evict_trace(_: object) -> None:
        if cache := cache_ref():
            cache.pop(key)

    return [weakref.ref(value, evict_trace) for value in values if _is_keyed_by_identity(value)]


def _is_keyed_by_identity(value: Any) -> bool:
    """Return whether a key holds only the id of `value`, so that it does not keep `value` alive.

    That applies to tensors, Cells and functions.
    """
    value_type: Any = type(value)
    if isinstance(value, Tensor):
        return True
    compares_by_identity = value_type.__eq__ is object.__eq__ or not isinstance(value, Hashable)
    return callable(value) and compares_by_identity and value_type.__weakrefoffset__ != 0


def _build_static_key(leaf: Any) -> object:
    """Return the cache key of a `leaf` that is not an input of the graph."""
    if isinstance(leaf, _StaticArgument):
        values, treedef = _pytree.flatten(leaf.value)
        if all(isinstance(value, Hashable) or _is_keyed_by_identity(value) for value in values):
            return treedef, *map(_build_value_key, values)
        message = f"jit: static {format_value(leaf.value)} is not hashable"
        raise RequestError("invalid_request", message)
    if isinstance(leaf, _STATIC_TYPES) or callable(leaf):
        return _build_value_key(leaf)
    raise RequestError(
        "invalid_request",
        f"jit: a {type(leaf).__name__} is neither a tensor nor a static value; pass its tensors "
        "in a tuple, list, dict or dataclass, or name it in static_argnames if it never changes",
    )


def _build_value_key(value: Any) -> object:
    if isinstance(value, float | slice):  # `==` would confuse 0.0 with -0.0, and never match NaN.
        return type(value), repr(value)
    return type(value), id(value) if _is_keyed_by_identity(value) else value


@overload
def jit[**P, R](
    function: Callable[P, R],
    /,
    *,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
) -> JittedFunction[P, R]: ...
@overload
def jit[**P, R](
    *, static_argnums: int | Sequence[int] = (), static_argnames: str | Sequence[str] = ()
) -> Callable[[Callable[P, R]], JittedFunction[P, R]]: ...
def jit(
    function: Any = None,
    /,
    *,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
) -> Any:
    """Trace `function`, which may be a Cell, once per signature. Each call is one fused request.

    The signature is the arguments' structure, each tensor's dtype and shape, and the values of
    integers, bools, strings and the arguments in `static_argnums` or `static_argnames`. A float is
    an input, like a tensor, and so is every Parameter that the function reads. The function is
    traced again when a global, a closure variable or an attribute that it read has changed.
    """
    indices = [static_argnums] if isinstance(static_argnums, int) else static_argnums
    names = [static_argnames] if isinstance(static_argnames, str) else static_argnames
    decorator = functools.partial(JittedFunction, static_argnums=indices, static_argnames=names)
    return decorator if function is None else decorator(function)
