"""Detects `x[i][j] = value`, whose target is a temporary copy, by its reference count."""

import opcode
import sys

_STORE_OPCODES = (opcode.opmap["STORE_SUBSCR"], opcode.opmap["STORE_SLICE"])


def _measure_temporary_refcount() -> int:
    """Return the count that `__setitem__` sees for a temporary. It differs between versions."""
    refcounts = []

    class Probe:
        def __setitem__(self, key: int, value: int) -> None:
            refcounts.append(sys.getrefcount(self))

    Probe()[0] = 0
    return refcounts[0]


_TEMPORARY_REFCOUNT = _measure_temporary_refcount()


def is_chained_assignment(refcount: int, target_id: int) -> bool:
    """Return whether the calling `__setitem__` writes to an object that nothing else references.

    `refcount` and `target_id` are `sys.getrefcount(self)` and `id(self)` in that method.
    """
    if refcount > _TEMPORARY_REFCOUNT or (frame := sys._getframe(1).f_back) is None:
        return False
    # An explicit call of `__setitem__` holds fewer references than an assignment statement.
    if frame.f_code.co_code[frame.f_lasti] not in _STORE_OPCODES:
        return False
    # From Python 3.14, the stack borrows a local variable's reference, and does not count it.
    return target_id not in map(id, frame.f_locals.values())
