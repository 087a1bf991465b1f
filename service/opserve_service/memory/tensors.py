"""Tensors that the service stores, in the arena or in the memory of a GPU or a Ray node."""

from dataclasses import dataclass, field
from typing import Protocol, Self

import numpy as np

from opserve_core.dtypes import Array
from opserve_core.errors import NotFoundError
from opserve_core.ir.types import TensorType
from opserve_core.protocol.operands import Operand
from opserve_service.memory.arena import Block, MemoryAccount


class BlockOwner(Protocol):
    """A GPU or a Ray node that stores `DeviceBlock`s."""

    name: str

    @property
    def generation(self) -> int:
        """A counter that increases whenever the owner loses all of its blocks."""

    async def fetch_block(self, block: "DeviceBlock", memory: MemoryAccount) -> Block:
        """Return a copy of `block` in the arena, charged to `memory`."""


@dataclass(eq=False)
class DeviceBlock:
    """Memory that `owner` stores under `key`, freed when this object is garbage-collected.

    The block is valid only while `generation` equals that of its owner.
    """

    owner: BlockOwner
    key: int
    nbytes: int
    generation: int = 0
    offset = None

    def check_not_lost(self) -> None:
        """Raise `NotFoundError` if the owner has lost this block's contents."""
        if self.generation != self.owner.generation:
            raise make_tensor_lost_error(self)


AnyBlock = Block | DeviceBlock


def make_tensor_lost_error(block: DeviceBlock) -> NotFoundError:
    """Return the error for a use of `block` after its owner has terminated."""
    return NotFoundError(
        "tensor_lost", f"it was lost when the {block.owner.name} worker that stored it terminated"
    )


@dataclass(eq=False, frozen=True, slots=True)
class ResidentTensor[B: AnyBlock]:
    """A tensor's type, and the block that stores its elements."""

    type: TensorType
    block: B

    @property
    def array(self: "ResidentTensor[Block]") -> Array:
        """A NumPy view of the elements, valid only while the block is alive."""
        return np.frombuffer(self.block.bytes, self.type.dtype.numpy).reshape(self.type.shape)


@dataclass(frozen=True)
class ResidentOperand(Operand):
    """An operand whose data is already in `block`, such as a resolved ref.

    It is a subclass so that an operand sent in the request needs no conversion.
    """

    block: AnyBlock = field(kw_only=True)

    @property
    def is_framed(self) -> bool:
        return False

    @classmethod
    def from_operand(cls, operand: Operand, block: AnyBlock) -> Self:
        """Return a copy of `operand` whose data is in `block`."""
        return cls(operand.name, operand.type, operand.array, operand.static_value, block=block)
