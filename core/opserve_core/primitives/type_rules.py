"""Type and shape rules that several primitives share."""

from opserve_core.ir.node import Node, Primitive
from opserve_core.ir.types import Shape, TensorType


class TypePreservingPrimitive(Primitive):
    """A primitive whose result has the dtype and shape of its first operand, and is never weak."""

    def infer_type(self, *operands: Node) -> TensorType:
        return TensorType(operands[0].dtype, operands[0].shape)


def replace_axis_length(shape: Shape, axis: int, length: int) -> Shape:
    """Return `shape` with `length` on `axis`, which must not be negative."""
    return (*shape[:axis], length, *shape[axis + 1 :])
