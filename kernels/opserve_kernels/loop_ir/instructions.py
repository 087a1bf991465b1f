"""The scalar program inside a loop.

A `Body` contains no size, stride or user-supplied value, so one kernel serves every shape.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from opserve_core.dtypes import DType
from opserve_core.ir.node import Primitive


class Instruction(NamedTuple):
    """One scalar operation in SSA form. `args` are the indices of earlier instructions.

    `opcode` is the name of an elementwise function, `convert`, or one of:

    - `load`: the element at access `slot`. `args` are a mask and an indirect offset, or None.
    - `index`: the offset of access `slot` itself.
    - `scalar`: the loop's run-time scalar `slot`.
    - `literal`: the value in `bits`.
    - `combiner_result`: the result of the loop's combiner.
    - `position`: the index at which a prefix scan found that result.
    """

    opcode: str
    dtype: DType
    args: tuple[int | None, ...] = ()
    slot: int = 0
    bits: bytes = b""


# The `args` of a load that has neither a mask nor an indirect offset.
UNMASKED_LOAD = (None, None)


class Store(NamedTuple):
    """Writes the value of the instruction at index `instruction` to the access at `access`."""

    access: int
    instruction: int


@dataclass(frozen=True)
class Body:
    """The instructions of a loop, and the stores of their results.

    `combiner` is the primitive that combines `operand` over the reduction axes, with its own axes
    and sizes cleared. `second_operand` is a scatter's target index, or a recurrence's coefficient.
    The loop may skip a result for which `predicate` is false. These three are instruction indices.
    With `reports_nan`, the loop sets a flag if its first store writes a NaN.
    """

    instructions: tuple[Instruction, ...]
    stores: tuple[Store, ...]
    combiner: Primitive | None = None
    operand: int = 0
    second_operand: int = 0
    predicate: int | None = None
    reports_nan: bool = False

    def get_dependencies(self, *indices: int) -> list[Instruction]:
        """Return the instructions at `indices` and all that they depend on, in program order."""
        required = set(indices)
        for index in range(max(indices), -1, -1):
            if index in required:
                required.update(arg for arg in self.instructions[index].args if arg is not None)
        return [self.instructions[index] for index in sorted(required)]

    def get_itemsize(self, access: int) -> int:
        """Return the size in bytes of the elements that are stored or loaded at `access`."""
        stored = (self.instructions[index] for target, index in self.stores if target == access)
        loads = (load for load in self.instructions if load.opcode == "load")
        loaded = (load for load in loads if load.slot == access)
        return next(itertools.chain(stored, loaded)).dtype.itemsize

    @property
    def operand_loads(self) -> dict[int, Instruction]:
        """The loads that `operand` depends on, by access index."""
        dependencies = self.get_dependencies(self.operand)
        return {load.slot: load for load in dependencies if load.opcode == "load"}
