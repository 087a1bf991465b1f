"""The API process's proxy for one Ray actor."""

import asyncio
import contextlib
import itertools
import pickle
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import ray
from ray.exceptions import ActorUnavailableError, ObjectStoreFullError, OutOfDiskError

from opserve_core.errors import Error, UnavailableError
from opserve_kernels import cost_model
from opserve_kernels.loop_ir.plan import Plan
from opserve_service.cluster.actor import (
    ACTOR_FAILURES,
    MAX_INLINE_BYTES,
    NodeUnavailableError,
    Payload,
    RemoteTask,
    copy_into_block,
    make_node_unavailable_error,
    view_as_array,
)
from opserve_service.memory.arena import Block, MemoryAccount
from opserve_service.memory.tensors import AnyBlock, DeviceBlock, make_tensor_lost_error
from opserve_service.workers.base import DeviceStatus
from opserve_service.workers.messages import JobResult
from opserve_service.workers.remote_blocks import RemoteBlockTracker
from opserve_service.workers.serialization import pickle_with_budget

# Frees are batched, and sent after this delay or before the next task.
_FREE_DELAY_SECONDS = 0.1
_POLL_INTERVAL_SECONDS = 0.5
# The delays between the attempts of an idempotent call to an unreachable actor.
_RETRY_DELAYS_SECONDS = 0.05, 0.2, 0.5, 1, 2


class ActorDiedError(Exception):
    """The actor or its node has terminated."""


class SerializedPlan:
    """A pickled `plan`, from which each node builds its own program.

    `single_thread_seconds` is its run time on one thread: first estimated, then measured.
    """

    workspace_bytes = 0
    _key_counter = itertools.count()

    def __init__(self, plan: Plan) -> None:
        self.key, self.data = next(self._key_counter), pickle_with_budget(plan)
        self.nbytes = len(self.data)
        self.single_thread_seconds = cost_model.estimate_compute_seconds(plan)


# The `ObjectRef`s of data in Ray's object store, which stays there while its source is alive.
_upload_tasks = weakref.WeakKeyDictionary[Block | SerializedPlan, asyncio.Task[list[Any]]]()
_exported_refs = weakref.WeakKeyDictionary[DeviceBlock, Any]()


async def _put_in_object_store(source: Block | SerializedPlan) -> Any:
    """Return an `ObjectRef` of the bytes of `source`, which are uploaded only once."""
    if source not in _upload_tasks:
        array = (
            view_as_array(source)
            if isinstance(source, Block)
            else np.frombuffer(source.data, np.uint8)
        )
        _upload_tasks[source] = asyncio.create_task(asyncio.to_thread(lambda: [ray.put(array)]))
    try:
        return (await asyncio.shield(_upload_tasks[source]))[0]
    except (ObjectStoreFullError, OutOfDiskError):
        _upload_tasks.pop(source, None)
        raise UnavailableError("busy", "Ray's object store is full; try again") from None


class ActorHandle:
    """Sends tasks to `actor`, and owns the `DeviceBlock`s that it keeps.

    `backlog_seconds` is the estimated duration of its unfinished tasks.
    """

    def __init__(self, actor: Any, status: DeviceStatus) -> None:
        self.status, self.name = status, status.name
        self.generation, self.backlog_seconds = 0, 0.0
        self._thread_count = status.threads or cost_model.GPU_EQUIVALENT_THREADS
        self._actor = actor
        self._tracker = RemoteBlockTracker(self, self._send_frees, _FREE_DELAY_SECONDS)
        # The keys and `ObjectRef` of each `free_blocks` call that `poll_status` has yet to check.
        self._unconfirmed_frees: list[tuple[list[int], Any]] = []
        self._terminated: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @property
    def is_alive(self) -> bool:
        return self.generation == 0

    def kill_actor(self) -> None:
        """Terminate the actor, which invalidates its blocks and fails its pending calls."""
        if self.is_alive:
            self.generation = 1
            self._terminated.set_result(None)
            ray.kill(self._actor)

    async def poll_status(self, record_restarts: Callable[[int], None]) -> None:
        """Update `status` until the actor terminates. An unreachable actor is not ready.

        `record_restarts` receives the number of worker restarts since the previous poll.
        """
        recorded_count = 0
        with contextlib.suppress(ActorDiedError):
            while self.is_alive:
                try:
                    is_ready, restart_count, used_bytes = await self._wait_for_response(
                        self._actor.get_state.remote()
                    )
                except NodeUnavailableError:
                    self.status = self.status._replace(ready=False)
                else:
                    self.status = self.status._replace(ready=is_ready, used_bytes=used_bytes)
                    record_restarts(restart_count - recorded_count)
                    recorded_count = restart_count
                    await self._resend_lost_frees()
                await asyncio.wait([self._terminated], timeout=_POLL_INTERVAL_SECONDS)

    def estimate_seconds(self, plan: SerializedPlan, inputs: Sequence[AnyBlock]) -> float:
        """Return the estimated time to transfer those `inputs` that are missing and run `plan`."""
        missing_bytes = sum(
            block.nbytes
            for block in inputs
            if not (self._tracker.owns_block(block) or self._tracker.has_copy(block))
        )
        compute_seconds = plan.single_thread_seconds / self._thread_count
        transfer_seconds = cost_model.estimate_transfer_seconds(missing_bytes)
        return cost_model.ACTOR_CALL_SECONDS + transfer_seconds + compute_seconds

    async def run_plan(
        self,
        plan: SerializedPlan,
        inputs: Sequence[AnyBlock],
        output_sizes: Sequence[int],
        arena_blocks: Sequence[Block],
        owner: str,
    ) -> tuple[Sequence[AnyBlock], JobResult]:
        """Run `plan` on the actor, as `Worker.run_program` describes.

        An output stays on the node if its block in `arena_blocks` is empty. Raise `ActorDiedError`
        if the actor terminates, and `NodeUnavailableError` if a node is unreachable.
        """
        self.backlog_seconds += (seconds := self.estimate_seconds(plan, inputs))
        try:
            return await self._send_task(plan, inputs, output_sizes, arena_blocks, owner)
        finally:
            self.backlog_seconds = round(self.backlog_seconds - seconds, 9)

    async def fetch_block(self, block: DeviceBlock, memory: MemoryAccount) -> Block:
        try:
            content = await self._export_block(block.key)
        except ActorDiedError:
            raise make_tensor_lost_error(block) from None
        (copy,) = memory.allocate([block.nbytes])
        await copy_into_block(copy, content)
        return copy

    async def _export_block(self, key: int) -> Any:
        """Return the bytes that the actor keeps under `key`, retrying while it is unreachable."""
        for delay_seconds in _RETRY_DELAYS_SECONDS:
            with contextlib.suppress(NodeUnavailableError):
                return await self._wait_for_response(self._actor.export_block.remote(key))
            await asyncio.sleep(delay_seconds)
        return await self._wait_for_response(self._actor.export_block.remote(key))

    def _send_frees(self, keys: list[int]) -> None:
        if self.is_alive:
            self._unconfirmed_frees.append((keys, self._actor.free_blocks.remote(keys)))

    async def _resend_lost_frees(self) -> None:
        """Repeat each `free_blocks` call that failed because the actor was unreachable."""
        calls, self._unconfirmed_frees = self._unconfirmed_frees, []
        for keys, ref in calls:
            try:
                await self._wait_for_response(ref)
            except NodeUnavailableError:
                self._send_frees(keys)

    async def _send_task(
        self,
        plan: SerializedPlan,
        inputs: Sequence[AnyBlock],
        output_sizes: Sequence[int],
        arena_blocks: Sequence[Block],
        owner: str,
    ) -> tuple[Sequence[AnyBlock], JobResult]:
        outputs = self._tracker.create_outputs(output_sizes, arena_blocks)
        is_inline = len(plan.data) <= MAX_INLINE_BYTES
        task = RemoteTask(
            Payload(plan.key, plan.data if is_inline else await _put_in_object_store(plan)),
            [await self._make_payload(block) for block in inputs],
            [(None if isinstance(block, Block) else block.key, block.nbytes) for block in outputs],
            owner,
        )
        self._tracker.flush_frees()  # A separate call, so that cancelling the task loses no frees.
        has_refs = any(
            isinstance(payload.content, ray.ObjectRef) for payload in (task.plan, *task.inputs)
        )
        ref = self._actor.run_task.remote(task if has_refs else pickle.dumps(task))
        try:
            response = await self._wait_for_response(ref)
        except asyncio.CancelledError:
            # Retain the blocks, so that their keys are not freed while the actor may use them.
            ref.future().add_done_callback(lambda _: (inputs, outputs))
            ray.cancel(ref)
            raise
        except Error:
            for block in inputs:  # The error may have come from an export, so do not reuse those.
                if isinstance(block, DeviceBlock):
                    _exported_refs.pop(block, None)
            raise
        contents, result = pickle.loads(response) if isinstance(response, bytes) else response
        returned_blocks = (block for block in outputs if isinstance(block, Block))
        for block, content in zip(returned_blocks, contents, strict=True):
            await copy_into_block(block, content)
        plan.single_thread_seconds = result.compute_seconds * self._thread_count
        return outputs, result

    async def _make_payload(self, block: AnyBlock) -> Payload:
        """Return the payload that gives the actor access to the input `block`."""
        if isinstance(block, Block):
            if block.nbytes <= MAX_INLINE_BYTES:
                return Payload(None, block.bytes.tobytes())
            return Payload(self._tracker.get_copy_key(block), await _put_in_object_store(block))
        block.check_not_lost()
        if self._tracker.owns_block(block):
            return Payload(block.key, None)
        owner = block.owner
        assert isinstance(owner, ActorHandle)
        if block not in _exported_refs:  # The bytes move between nodes, bypassing this process.
            _exported_refs[block] = owner._actor.export_block.remote(block.key)
        return Payload(self._tracker.get_copy_key(block), _exported_refs[block])

    async def _wait_for_response(self, ref: Any) -> Any:
        """Return the value of the call `ref`, or raise it if it is an `Error`.

        Raise `ActorDiedError` if the actor terminates first, and `NodeUnavailableError` if Ray
        cannot reach it. In that case, a later call reports whether it has terminated.
        """
        future = asyncio.wrap_future(ref.future())
        # Retrieve the exception, or asyncio would log it for a future that nothing awaits.
        future.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.wait([future, self._terminated], return_when=asyncio.FIRST_COMPLETED)
        if self.is_alive and isinstance(future.exception(), ActorUnavailableError):
            raise make_node_unavailable_error()
        if not future.done() or isinstance(future.exception(), ACTOR_FAILURES):
            self.kill_actor()
            raise ActorDiedError
        if isinstance(response := future.result(), Error):
            raise response
        return response
