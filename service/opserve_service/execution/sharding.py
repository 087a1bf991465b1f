"""Splits a large vmap along its batch axis across workers, and concatenates their results."""

import asyncio
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from opserve_core.ir.node import Node
from opserve_core.ir.traversal import topological_sort
from opserve_core.ir.types import TensorType
from opserve_core.transforms.batching import VmapRecord
from opserve_kernels import cost_model
from opserve_kernels.loop_ir.plan import Plan
from opserve_service.memory.arena import Block, MemoryAccount
from opserve_service.memory.tensors import ResidentOperand, ResidentTensor

# Work that takes less than this on one thread finishes before a second worker could start.
_MIN_SHARDED_SECONDS = 0.02


@dataclass(frozen=True)
class ShardingPlan:
    """The batch axis of each operand (None if it is not batched) and of each output."""

    batch_size: int
    in_axes: Sequence[int | None]
    out_axes: Sequence[int]

    @classmethod
    def from_vmap(
        cls,
        vmap: VmapRecord,
        inputs: Sequence[Node],
        argument_count: int,
        outputs: Sequence[Node],
        plan: Plan,
    ) -> Self | None:
        """Return how to shard the request that computes `outputs` from `inputs` by `plan`.

        Return None unless `vmap` is the whole request and sharding saves more than it costs. The
        inputs after the first `argument_count` are a graph's externals, which the body of `vmap`
        may also read.
        """
        batched = [(x, axis) for x, axis in vmap.inputs if axis is not None]
        in_axes, out_axes = dict(batched), dict(vmap.outputs)
        maps_arguments = set(in_axes) <= set(inputs[:argument_count])
        is_whole_request = maps_arguments and set(outputs) <= set(out_axes)
        has_one_axis_each = len(set(batched)) == len(in_axes)
        read_unbatched = topological_sort(
            [*vmap.example_outputs, *(x for x, axis in vmap.inputs if axis is None)]
        )
        is_only_read_batched = in_axes.keys().isdisjoint(read_unbatched)
        if not (is_whole_request and has_one_axis_each and is_only_read_batched):
            return None
        transfer_bytes = sum(x.type.nbytes for x in [*in_axes, *outputs])
        transfer_seconds = cost_model.estimate_transfer_seconds(transfer_bytes)
        min_seconds = max(_MIN_SHARDED_SECONDS, 2 * transfer_seconds)
        (batch_size,) = {x.shape[axis] for x, axis in batched}
        if batch_size < 2 or cost_model.estimate_compute_seconds(plan) < min_seconds:
            return None
        return cls(batch_size, [in_axes.get(x) for x in inputs], [out_axes[y] for y in outputs])

    async def split_operands(
        self, operands: Sequence[ResidentOperand], max_shards: int, memory: MemoryAccount
    ) -> list[list[ResidentOperand]]:
        """Return the operands of each of up to `max_shards` shards.

        The `operands` that have a batch axis must be in the arena. Their slices go to `memory`.
        """
        shard_count = min(max_shards, self.batch_size)
        bounds = (self.batch_size * index // shard_count for index in range(shard_count + 1))
        return [
            [
                x if axis is None else await _copy_slice(x, axis, slice(start, stop), memory)
                for x, axis in zip(operands, self.in_axes, strict=True)
            ]
            for start, stop in itertools.pairwise(bounds)
        ]

    async def concatenate_outputs(
        self,
        shard_outputs: Sequence[Sequence[ResidentTensor[Block]]],
        outputs: Sequence[ResidentTensor[Block]],
    ) -> None:
        """Fill `outputs` from `shard_outputs`, which has one list of tensors for each shard."""
        for output, axis, *shards in zip(outputs, self.out_axes, *shard_outputs, strict=True):
            await asyncio.to_thread(_concatenate_shards, shards, axis, output)


async def _copy_slice(
    operand: ResidentOperand, axis: int, span: slice, memory: MemoryAccount
) -> ResidentOperand:
    """Return a copy, in a new block of `memory`, of `span` along `axis` of `operand`."""
    assert isinstance(operand.block, Block)
    source = ResidentTensor(operand.type, operand.block)
    view = source.array[(slice(None),) * axis + (span,)]
    shard_type = TensorType(operand.type.dtype, view.shape)
    shard = ResidentTensor(shard_type, *memory.allocate([shard_type.nbytes]))
    # The thread references both blocks, so they stay allocated even if the request is canceled.
    await asyncio.to_thread(lambda _: np.copyto(shard.array, view), source)
    return replace(operand, type=shard_type, block=shard.block, array=None)


def _concatenate_shards(
    shards: Sequence[ResidentTensor[Block]], axis: int, output: ResidentTensor[Block]
) -> None:
    np.concatenate([shard.array for shard in shards], axis, out=output.array)
