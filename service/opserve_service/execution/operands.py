"""Resolves refs to stored tensors, and loads a request's operands into blocks."""

import asyncio
from collections.abc import Sequence

import numpy as np

from opserve_core.dtypes import Array
from opserve_core.errors import RequestError, error_context, format_value
from opserve_core.protocol.framing import CHUNK_BYTES
from opserve_core.protocol.operands import Operand, OperandReference
from opserve_kernels.allocator import align_size
from opserve_service.execution.request import InputSource
from opserve_service.memory.arena import Block, MemoryAccount
from opserve_service.memory.tensors import AnyBlock, ResidentOperand, ResidentTensor
from opserve_service.store.leased_tensors import LEASED_REF_PREFIX
from opserve_service.store.owners import OwnerStore
from opserve_service.workers.base import Worker


async def fetch_to_host(
    tensor: ResidentTensor[AnyBlock], memory: MemoryAccount
) -> ResidentTensor[Block]:
    """Return `tensor` in the arena, copying it to `memory` if it is on a GPU or a Ray node."""
    block = tensor.block
    host_block = block if isinstance(block, Block) else await block.owner.fetch_block(block, memory)
    return ResidentTensor(tensor.type, host_block)


async def fetch_stored_tensor(owner_store: OwnerStore, name: str) -> ResidentTensor[Block]:
    """Return the named or leased tensor `name` of `owner_store`, in the arena."""
    tensor = await _find_tensor(owner_store, name, None)
    assert isinstance(tensor.block, Block)
    return ResidentTensor(tensor.type, tensor.block)


async def resolve_reference(
    owner_store: OwnerStore, reference: OperandReference, worker: Worker | None = None
) -> ResidentOperand:
    """Return the tensor of `owner_store` that `reference` names now.

    It is in the arena, or in memory that `worker` can access. The operand remains valid if the name
    is later deleted or reassigned.
    """
    with error_context(reference.name):
        declared = reference.tensor
        tensor = await _find_tensor(owner_store, declared.ref, worker)
        dtype, shape = tensor.type.dtype, tensor.type.shape
        if declared.dtype not in (None, dtype) or declared.shape not in (None, shape):
            raise RequestError(
                "shape_mismatch",
                f"{format_value(declared.ref)} is {dtype} of shape {shape}, "
                "not as the request describes it",
            )
    return ResidentOperand(reference.name, tensor.type, block=tensor.block)


async def load_operands(
    memory: MemoryAccount,
    operands: Sequence[Operand],
    source: InputSource | None,
    extra_sizes: Sequence[int] = (),
) -> tuple[list[AnyBlock], list[Block]]:
    """Return a block with the data of each of `operands`, and an empty one for each extra size.

    The new blocks are allocated together in `memory`, so a request never holds only part of its
    memory. `source` fills those of the framed operands; it is None if it has been read already.
    If it is incomplete, call `receive_operands` first.
    """
    pending = [x for x in operands if not isinstance(x, ResidentOperand)]
    sizes = [*[x.type.nbytes for x in pending], *extra_sizes]
    held_bytes = source.held_bytes if source else 0
    if held_bytes or len(pending) < len(operands):
        _check_request_size(memory, operands, [*extra_sizes, held_bytes])
    blocks, framed_blocks = memory.allocate(sizes), {}
    for operand, block in zip(pending, blocks, strict=False):
        if operand.array is None:
            framed_blocks[operand.name] = block
        elif block.nbytes > CHUNK_BYTES:
            await asyncio.to_thread(_copy_array, operand.array, ResidentTensor(operand.type, block))
        else:
            _copy_array(operand.array, ResidentTensor(operand.type, block))
    if source:
        source.copy_payloads(framed_blocks)
    new_blocks = iter(blocks)
    inputs = [x.block if isinstance(x, ResidentOperand) else next(new_blocks) for x in operands]
    return inputs, list(new_blocks)


async def receive_operands(
    memory: MemoryAccount,
    operands: Sequence[Operand],
    source: InputSource,
    extra_sizes: Sequence[int] = (),
) -> list[ResidentOperand]:
    """Return `operands` in blocks of `memory`, once the incomplete `source` has supplied them.

    Raise `LimitError` before waiting if they and blocks of `extra_sizes` could never fit.
    """
    _check_request_size(memory, operands, extra_sizes)
    # The operands in the JSON have arrived, so they are charged during the wait.
    inline_blocks, _ = await load_operands(memory, [x for x in operands if not x.is_framed], None)
    framed_blocks = await source.receive_payloads(sum(map(align_size, extra_sizes)))
    blocks = iter(inline_blocks)
    return [
        ResidentOperand.from_operand(x, framed_blocks[x.name] if x.is_framed else next(blocks))
        for x in operands
    ]


def _check_request_size(
    memory: MemoryAccount, operands: Sequence[Operand], extra_sizes: Sequence[int]
) -> None:
    """Raise `LimitError` if `operands` and blocks of `extra_sizes` could never fit in `memory`."""
    resident = {x.block for x in operands if isinstance(x, ResidentOperand)}
    sizes = [block.nbytes for block in resident if isinstance(block, Block)]
    sizes += [x.type.nbytes for x in operands if not isinstance(x, ResidentOperand)]
    memory.check_size(sum(sizes) + sum(extra_sizes), "the request")


async def _find_tensor(
    owner_store: OwnerStore, name: str, worker: Worker | None
) -> ResidentTensor[AnyBlock]:
    """Return the tensor `name`, copied to the arena unless `worker` can access its block."""
    if not name.startswith(LEASED_REF_PREFIX):
        return await owner_store.named_tensors.get_tensor(name)
    tensor = owner_store.leased_tensors.get_tensor(name)
    if isinstance(block := tensor.block, Block):
        return tensor
    with error_context(f"tensor {format_value(name)}"):
        block.check_not_lost()
        if worker and worker.can_access(block):
            return tensor
        return await fetch_to_host(tensor, owner_store.memory)


def _copy_array(array: Array, destination: ResidentTensor[Block]) -> None:
    """Copy `array`. On a thread, the argument keeps the block alive after a cancellation."""
    np.copyto(destination.array, array)
