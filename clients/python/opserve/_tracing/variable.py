"""`Variable`, the state of a Parameter, and the concurrency control of its updates.

An update that the SDK runs from read to write holds the variable's lock. One that the caller
computes first, as in `w.assign(w + 1)`, is optimistic: each tensor records the versions of the
variables that it was computed from, and the assignment fails if another thread has written since.
"""

import contextlib
import itertools
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping

from opserve._tracing.graph import Concrete, evaluate_node
from opserve_core.errors import RequestError
from opserve_core.ir.node import Node

_variable_ids = itertools.count()
_variables: weakref.WeakSet["Variable"] = weakref.WeakSet()


class _VariableValue(Concrete):
    """A value that a variable has or had. Assigning it restores a snapshot, and never conflicts."""


class Variable:
    """The state of a Parameter. In a trace it is an input and an output, never a constant."""

    def __init__(self, node: Node) -> None:
        self.id = next(_variable_ids)
        self.lock = threading.RLock()
        self.node = _VariableValue(evaluate_node(node), {self.id: 0})()
        self._version = 0
        self._writer = threading.current_thread()
        self._previous_writer_version = 0  # The last version that `_writer` did not write.
        _variables.add(self)

    def store(self, node: Node) -> None:
        """Make `node` the current value, unless that would discard an update of another thread."""
        storage = evaluate_node(node)
        with self.lock:
            self.check_no_conflict(node)
            self._previous_writer_version = self._get_foreign_version()
            self._writer = threading.current_thread()
            self._version += 1
            self.node = _VariableValue(storage, {self.id: self._version})()

    def has_conflict(self, node: Node) -> bool:
        """Return whether another thread has written this variable since `node` read it."""
        if type(node.primitive) is not Concrete:
            return False
        read_version = node.primitive.variable_versions.get(self.id, self._version)
        return read_version < self._get_foreign_version()

    def check_no_conflict(self, node: Node) -> None:
        """Raise if assigning `node` would discard an update of another thread."""
        if self.has_conflict(node):
            raise RequestError(
                "concurrent_update",
                "another thread updated this Parameter after the assigned value was computed from "
                "it, and that update would be lost. Update it atomically, in a jitted function or "
                "as in `weight += step`, or assign value.numpy() to overwrite it",
            )

    def _get_foreign_version(self) -> int:
        """Return the last version that a thread other than the current one wrote."""
        is_last_writer = self._writer is threading.current_thread()
        return self._previous_writer_version if is_last_writer else self._version


def merge_variable_versions(operands: Iterable[Node]) -> Mapping[int, int]:
    """Return the latest version of each variable that `operands` were computed from, by its id."""
    merged: dict[int, int] = {}
    for operand in operands:
        if isinstance(operand.primitive, Concrete):
            versions = operand.primitive.variable_versions
            if not merged:
                merged.update(versions)
                continue
            for variable_id, version in versions.items():
                if merged.get(variable_id, -1) < version:
                    merged[variable_id] = version
    return merged


@contextlib.contextmanager
def lock_variables(variables: Iterable[Variable]) -> Iterator[None]:
    """Hold the locks of `variables`. They are acquired in the order of ids, to avoid deadlock."""
    acquired_locks = []
    try:
        for variable in sorted(variables, key=lambda variable: variable.id):
            variable.lock.acquire()
            acquired_locks.append(variable.lock)
        yield
    finally:
        for lock in acquired_locks:
            lock.release()


def _reset_locks_after_fork() -> None:
    """Replace every lock, since the thread that holds it does not exist in the child."""
    for variable in _variables:
        variable.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_locks_after_fork)
