"""`Parameter`, a tensor that traced functions can read and assign."""

import contextlib
from typing import Any, Self

from opserve._tracing.differentiation import is_differentiated
from opserve._tracing.slice_update import SliceRead
from opserve._tracing.trace import get_active_trace, lock_for_update, read_variable, write_variable
from opserve._tracing.variable import Variable
from opserve.tensor import Tensor, asarray
from opserve_core.dtypes import Array
from opserve_core.errors import RequestError
from opserve_core.ir.node import Node
from opserve_core.ir.types import TensorType


class Parameter(Tensor):
    """A model weight. `value` is uploaded once, and then read and updated in the service."""

    def __init__(self, value: Any, name: str | None = None) -> None:
        self.name = name
        node = asarray(value)._read_node()
        self.variable = Variable(node)
        if is_differentiated(node):  # The derivative flows through a recorded assignment.
            self._write_node(node)

    def _read_node(self) -> Node:
        return read_variable(self.variable)

    @property
    def _type(self) -> TensorType:
        return self.variable.node.type

    def assign(self, value: Any) -> Self:
        """Replace the contents with `value`, which must have this shape and is cast to this dtype.

        In a traced function, later ops see the new value, which persists if the call succeeds.
        Tensors that were computed from the old value do not change. If another thread has updated
        this Parameter since `value` was computed from it, raise rather than discard that update.
        """
        tensor = asarray(value, dtype=self.dtype)
        if tensor.shape != self.shape:
            raise RequestError(
                "shape_mismatch",
                f"assign: parameter {self.name or ''!r} has shape {self.shape}, "
                f"but the value has shape {tensor.shape}",
            )
        write_variable(self.variable, tensor._read_node())
        return self

    @property
    def _is_writable(self) -> bool:
        return True

    def _write_node(self, node: Node) -> None:
        write_variable(self.variable, node)

    def _lock_for_update(self) -> contextlib.AbstractContextManager[object]:
        return lock_for_update([self.variable])

    def __getitem__(self, key: Any, /) -> Tensor:
        result = super().__getitem__(key)
        if not get_active_trace():
            result._slice_read = SliceRead(self.variable.id, key, result._read_node())
        return result

    def _resolve_conflict(self, key: Any, value: Any) -> Any:
        if not isinstance(value, Tensor) or get_active_trace():
            return value
        node, update = value._read_node(), value._slice_update
        if (
            update
            and update.node is node
            and update.read.variable_id == self.variable.id
            # `w[i:j] += v` builds one slice object for the read and another for the write.
            and (update.read.key is key or _are_equal_slices(update.read.key, key))
            and self.variable.has_conflict(update.read.node)
        ):
            return update.operator(self[key], update.operand)
        self.variable.check_no_conflict(node)
        return value

    def _share_memory(self) -> Array:
        raise BufferError("a Parameter stays in the service, so it can only be copied")

    def __repr__(self) -> str:
        return super().__repr__()[:-1] + (f", name={self.name!r})" if self.name else ")")

    def __reduce__(self) -> tuple[Any, ...]:
        return Parameter, (self._fetch_implicitly("pickle"), self.name)

    def __copy__(self) -> "Parameter":
        return Parameter(self, self.name)


def _are_equal_slices(first: object, second: object) -> bool:
    return isinstance(first, slice) and isinstance(second, slice) and first == second
