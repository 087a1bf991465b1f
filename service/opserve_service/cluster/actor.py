"""The Ray actor that runs on a node, with its own arena and worker.

The worker is a supervised process, as it is without a cluster, so the actor survives its crashes.
"""

import asyncio
import contextlib
import os
import pickle
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ray.exceptions import (
    ActorUnavailableError,
    NodeDiedError,
    ObjectLostError,
    OutOfMemoryError,
    RayActorError,
)

from opserve_core.dtypes import Array
from opserve_core.errors import Error, NotFoundError, UnavailableError
from opserve_core.lru import LRUCache
from opserve_core.protocol.framing import CHUNK_BYTES
from opserve_service.memory.arena import Arena, Block, MemoryAccount
from opserve_service.memory.tensors import AnyBlock, DeviceBlock
from opserve_service.settings import Settings
from opserve_service.store.quota import Quota, create_kept_share
from opserve_service.workers.base import DeviceStatus
from opserve_service.workers.cpu import CpuWorker
from opserve_service.workers.gpu import GpuWorker
from opserve_service.workers.local_devices import get_worker_status
from opserve_service.workers.messages import JobResult
from opserve_service.workers.remote_blocks import RemoteBlockStore
from opserve_service.workers.serialization import SerializedProgram
from opserve_service.workers.supervisor import MAX_LOADED_PROGRAMS

# Data up to this size is sent inline with a call, and is neither cached nor kept on a node.
MAX_INLINE_BYTES = 1 << 16
# What a call raises after its actor terminates. Ray kills actors when a node runs out of memory.
# `ActorUnavailableError` is a `RayActorError` that does not imply termination, so match it first.
ACTOR_FAILURES = RayActorError, ObjectLostError, OutOfMemoryError, NodeDiedError


class NodeUnavailableError(UnavailableError):
    """Ray could not reach an actor, which may still be alive and may have executed the call."""


def make_node_unavailable_error() -> NodeUnavailableError:
    """Return the error for a call that failed with Ray's `ActorUnavailableError`."""
    return NodeUnavailableError("busy", "a Ray node is temporarily unreachable; try again")


class Payload(NamedTuple):
    """An input tensor or a plan, as it is sent to an actor.

    `content` is bytes, or an `ObjectRef` that is fetched only if nothing is cached under `key`.
    If `content` is None, `key` identifies an output that the actor kept.
    """

    key: int | None
    content: Any


class RemoteTask(NamedTuple):
    """A request to run `plan` on `inputs`, for `owner`.

    Each of `outputs` is a key and a size in bytes. The actor keeps an output that has a key, and
    returns one whose key is None.
    """

    plan: Payload
    inputs: Sequence[Payload]
    outputs: Sequence[tuple[int | None, int]]
    owner: str


class WorkerActor:
    """Runs tasks on one node's CPUs or on one of its GPUs.

    Methods return an `Error` instead of raising it, so an exception from Ray is a cluster failure.
    """

    def __init__(self) -> None:
        self._programs = LRUCache[int | None, SerializedProgram](MAX_LOADED_PROGRAMS)
        self._blocks = RemoteBlockStore[AnyBlock]()
        # The owner and the arena bytes of each kept output, by its key.
        self._kept_charges: dict[int, tuple[str, int]] = {}
        self._build_locks = defaultdict[str, asyncio.Lock](asyncio.Lock)
        # The output keys of running tasks. The caller frees them early if it loses the connection.
        self._pending_keys = set[int]()
        self._exit_stack = contextlib.AsyncExitStack()

    async def get_version(self) -> str:
        return version("opserve")

    async def start_worker(
        self,
        is_gpu: bool,
        thread_count: int,
        memory_bytes: int,
        owners: Collection[str],
        owner_limits: str | None,
    ) -> DeviceStatus:
        """Create an arena of `memory_bytes`, start the worker, and return its status.

        With `is_gpu`, the worker uses GPU 0, because Ray exposes only the actor's own GPU. `owners`
        share the node, within `owner_limits`, as in `Settings`.
        """
        settings = Settings(
            threads=thread_count, memory_bytes=memory_bytes, owner_limits=owner_limits
        )
        if cache_dir := os.environ.get("OPSERVE_CACHE_DIR"):
            settings = replace(settings, cache_dir=Path(cache_dir))
        self._arena = Arena(memory_bytes, owners, settings.get_owner_limits("memory_bytes", owners))
        self._kept_share = create_kept_share(settings, owners)
        self._arena.evict_caches = lambda owner, nbytes: self._blocks.evict_copies()
        self._worker: GpuWorker | CpuWorker = (
            GpuWorker(0, settings, self._arena) if is_gpu else CpuWorker(settings, self._arena)
        )
        await self._exit_stack.enter_async_context(self._worker.supervisor.run_in_background())
        self._exit_stack.callback(asyncio.create_task(self._arena.run_trim_loop()).cancel)
        return get_worker_status(self._worker, thread_count)

    async def get_state(self) -> tuple[bool, int, int]:
        """Return whether the worker is ready, its restart count, and the arena bytes in use."""
        supervisor = self._worker.supervisor
        return supervisor.is_ready, supervisor.generation, self._arena.used_bytes

    async def run_task(
        self, message: RemoteTask | bytes
    ) -> tuple[list[Any], JobResult] | bytes | Error:
        """Run the task in `message`, and return the outputs that are not kept, with the timings.

        A small task or result is a single pickle, which is faster than Ray's own serialization.
        """
        task: RemoteTask = pickle.loads(message) if isinstance(message, bytes) else message
        keys = [key for key, _ in task.outputs if key is not None]
        self._pending_keys.update(keys)
        try:
            contents, result = await self._execute_task(task)
        except Error as error:
            return error
        finally:
            self._pending_keys.difference_update(keys)
        if sum(map(len, contents)) <= MAX_INLINE_BYTES:
            return pickle.dumps(([*map(bytes, contents)], result))
        return contents, result

    async def export_block(self, key: int) -> Array | Error:
        """Return the bytes of the output that is kept under `key`."""
        try:
            block = self._blocks.get_block(key)
            owner, _ = self._kept_charges[key]
            return await _read_block(block, self._arena.accounts[owner])
        except Error as error:
            return error

    async def free_blocks(self, keys: Sequence[int]) -> None:
        """Free the kept outputs and cached inputs that are stored under `keys`."""
        self._pending_keys.difference_update(keys)
        self._blocks.free_blocks(keys)
        for key in keys:
            if key in self._kept_charges:
                owner, nbytes = self._kept_charges.pop(key)
                self._kept_share.add_usage(owner, -nbytes)

    async def _execute_task(self, task: RemoteTask) -> tuple[list[Array], JobResult]:
        program = await self._get_program(task.plan, task.owner)
        memory = self._arena.accounts[task.owner]
        inputs = [await self._resolve_input(payload, memory) for payload in task.inputs]
        keys, sizes = zip(*task.outputs, strict=True)
        keep = any(key is not None for key in keys)
        arena_sizes = self._worker.get_arena_sizes(sizes, program.workspace_bytes, keep)
        kept_bytes = sum(
            nbytes for key, nbytes in zip(keys, arena_sizes, strict=False) if key is not None
        )
        with Quota("kept", self._kept_share, task.owner).reserve_bytes(kept_bytes):
            input_bytes = sum(block.nbytes for block in set(inputs) if isinstance(block, Block))
            memory.check_size(input_bytes + sum(arena_sizes), "on its node, the request")
            arena_blocks = memory.allocate(arena_sizes)
            blocks, result = await self._worker.run_program(
                program, inputs, sizes, arena_blocks, task.owner
            )
        outputs = list(zip(keys, blocks, strict=True))
        contents = [await _read_block(block, memory) for key, block in outputs if key is None]
        for key, block in outputs:
            if key is not None and key in self._pending_keys:
                self._blocks.keep_output(key, block)
                nbytes = block.nbytes if isinstance(block, Block) else 0
                self._kept_charges[key] = task.owner, nbytes
                self._kept_share.add_usage(task.owner, nbytes)
        return contents, result

    async def _get_program(self, plan: Payload, owner: str) -> SerializedProgram:
        """Return the program of `plan`, building it on a thread unless it is cached.

        The builds of one `owner` run one at a time, so that they do not occupy every thread.
        """
        if (program := self._programs.get(plan.key)) is None:
            data = await _fetch_payload(plan)
            async with self._build_locks[owner]:
                program = self._programs.get(plan.key) or await asyncio.to_thread(
                    lambda: self._worker.build_program(pickle.loads(data))
                )
            self._programs.put(plan.key, program)
        return program

    async def _resolve_input(self, payload: Payload, memory: MemoryAccount) -> AnyBlock:
        """Return the block of `payload`, copying it into `memory` unless it is stored."""
        key = payload.key
        if key is not None and (payload.content is None or key in self._blocks):
            stored_block = self._blocks.get_block(key)
            if isinstance(stored_block, DeviceBlock):
                stored_block.check_not_lost()
            return stored_block
        content = await _fetch_payload(payload)
        (block,) = memory.allocate([len(content)])
        await copy_into_block(block, content)
        return block if key is None else self._blocks.cache_copy(key, block)


async def _read_block(block: AnyBlock, memory: MemoryAccount) -> Array:
    """Return the bytes of `block`, first copying them to `memory` if they are on a GPU."""
    if isinstance(block, DeviceBlock):
        block.check_not_lost()
        block = await block.owner.fetch_block(block, memory)
    return view_as_array(block)


async def _fetch_payload(payload: Payload) -> Any:
    """Return `payload.content`, fetching it from Ray's object store if it is an `ObjectRef`.

    Raise `NotFoundError` if its owner has terminated, `NodeUnavailableError` if it is unreachable,
    or the `Error` that its export returned.
    """
    try:
        content = payload.content if isinstance(payload.content, bytes) else await payload.content
    except ActorUnavailableError:
        raise make_node_unavailable_error() from None
    except ACTOR_FAILURES:
        raise NotFoundError(
            "tensor_lost", "an input tensor was lost when the Ray node that stored it terminated"
        ) from None
    if isinstance(content, Error):
        raise content
    return content


def view_as_array(block: Block) -> Array:
    """Return the bytes of `block` as an array, which Ray transfers without pickling."""
    return np.frombuffer(block.pin_bytes(), np.uint8)


async def copy_into_block(block: Block, content: bytes | Array) -> None:
    """Copy `content` into `block`. A large copy runs on a thread, off the event loop."""

    def copy_bytes() -> None:
        np.copyto(np.frombuffer(block.bytes, np.uint8), np.frombuffer(content, np.uint8))

    if block.nbytes > CHUNK_BYTES:
        await asyncio.to_thread(copy_bytes)
    else:
        copy_bytes()
