"""Flattens and rebuilds pytrees: nested tuples, lists, dicts and dataclasses."""

import dataclasses
import operator
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from opserve_core.errors import RequestError, format_value


class TreeDef(NamedTuple):
    """The structure of a container. `keys` is None for a sequence, and a leaf's treedef is None."""

    container_type: type
    keys: tuple[Hashable, ...] | None
    children: tuple["TreeDef | None", ...]


def flatten(tree: Any) -> tuple[list[Any], TreeDef | None]:
    """Return the leaves of `tree` in depth-first order, and its structure."""
    leaves: list[Any] = []
    return leaves, _collect_leaves(tree, leaves)


def _get_entries(tree: Any) -> dict[Any, Any] | None:
    """Return the items of a dict or the fields of a dataclass, or None for any other `tree`.

    A dataclass that is callable, an array or a resource handle counts as a leaf.
    """
    if isinstance(tree, dict):
        return tree
    if not dataclasses.is_dataclass(tree) or callable(tree):
        return None
    if any(hasattr(tree, name) for name in ("__array__", "__dlpack__", "__del__")):
        return None
    fields = {field.name: getattr(tree, field.name, None) for field in dataclasses.fields(tree)}
    return fields | getattr(tree, "__dict__", {})


def _collect_leaves(tree: Any, leaves: list[Any]) -> TreeDef | None:
    """Append the leaves of `tree` to `leaves`, and return its structure."""
    if isinstance(tree, tuple | list):
        return TreeDef(type(tree), None, tuple(_collect_leaves(child, leaves) for child in tree))
    if (entries := _get_entries(tree)) is None:
        leaves.append(tree)
        return None
    container_type = type(tree)
    if isinstance(tree, dict):
        container_type = OrderedDict if isinstance(tree, OrderedDict) else dict
    children = tuple(_collect_leaves(child, leaves) for child in entries.values())
    return TreeDef(container_type, tuple(entries), children)


def unflatten(treedef: TreeDef | None, leaves: Iterable[Any]) -> Any:
    """Build a tree of structure `treedef`, consuming only as many `leaves` as it needs."""
    return _build_tree(treedef, iter(leaves))


def _build_tree(treedef: TreeDef | None, leaves: Iterator[Any]) -> Any:
    if treedef is None:
        return next(leaves)
    return _build_container(treedef, [_build_tree(child, leaves) for child in treedef.children])


def _build_container(treedef: TreeDef, children: list[Any]) -> Any:
    container_type = treedef.container_type
    if treedef.keys is None:
        is_named_tuple = hasattr(container_type, "_fields")
        return container_type(*children) if is_named_tuple else container_type(children)
    entries = zip(treedef.keys, children, strict=True)
    if issubclass(container_type, dict):
        return container_type(entries)
    instance: Any = object.__new__(container_type)  # `__post_init__` must not run a second time.
    for name, child in entries:
        object.__setattr__(instance, str(name), child)
    return instance


def replace_leaves(tree: Any, leaves: Iterable[Any]) -> Any:
    """Return `tree` with new `leaves`. A container with no changed leaf is reused, not copied."""
    return _rebuild_tree(tree, flatten(tree)[1], iter(leaves))


def _rebuild_tree(tree: Any, treedef: TreeDef | None, leaves: Iterator[Any]) -> Any:
    if treedef is None:
        return next(leaves)
    old_children = list(tree if (entries := _get_entries(tree)) is None else entries.values())
    new_children = [
        _rebuild_tree(child, child_treedef, leaves)
        for child, child_treedef in zip(old_children, treedef.children, strict=True)
    ]
    if all(map(operator.is_, old_children, new_children)):
        return tree
    if isinstance(tree, defaultdict):
        return defaultdict(tree.default_factory, zip(tree, new_children, strict=True))
    return _build_container(treedef, new_children)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to each leaf of `tree`, reusing containers as `replace_leaves` does."""
    leaves, treedef = flatten(tree)
    return _rebuild_tree(tree, treedef, map(function, leaves))


def flatten_up_to(
    treedef: TreeDef | None, tree: Any, name: str, *, broadcast_leaves: bool = False
) -> list[Any]:
    """Return the subtree of `tree` at each leaf of `treedef`. Errors refer to `tree` as `name`.

    With `broadcast_leaves`, `tree` may be a prefix: its leaf applies to a whole subtree.
    """
    if treedef is None:
        return [tree]
    child_count, entries = len(treedef.children), _get_entries(tree)
    if broadcast_leaves and entries is None and not isinstance(tree, tuple | list):
        subtrees = [tree] * child_count
    elif treedef.keys is not None and entries is not None and {*entries} == {*treedef.keys}:
        subtrees = [entries[key] for key in treedef.keys]
    elif treedef.keys is None and isinstance(tree, tuple | list) and len(tree) == child_count:
        subtrees = list(tree)
    else:
        expected = f"{child_count} entries" if treedef.keys is None else f"the keys {treedef.keys}"
        actual = format_value(tree) if broadcast_leaves else type(tree).__name__
        raise RequestError("input_count", f"{name} must have {expected} here, but has {actual}")
    return [
        leaf
        for child, subtree in zip(treedef.children, subtrees, strict=True)
        for leaf in flatten_up_to(child, subtree, name, broadcast_leaves=broadcast_leaves)
    ]
