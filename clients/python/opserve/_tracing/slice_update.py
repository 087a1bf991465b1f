"""Records the steps of `w[key] += operand`, so that it can be repeated after a conflict.

Python runs that statement as three calls, and another thread can write `w` between them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from opserve_core.ir.node import Node


class SliceRead(NamedTuple):
    """`node` is the slice at `key` of the variable with `variable_id`."""

    variable_id: int
    key: Any
    node: Node


class SliceUpdate(NamedTuple):
    """`node` is the result of the in-place `operator` on the slice in `read` and on `operand`."""

    read: SliceRead
    operator: Callable[[Any, Any], Any]
    operand: Any
    node: Node
