"""Runs planning on threads, within limits on its nodes and on the memory of all plans together."""

import asyncio
import contextlib
import threading
import traceback
from collections.abc import Callable, Collection
from functools import partial

from opserve_core.errors import Error, LimitError
from opserve_core.ir.budget import NodeBudget, current_budget
from opserve_core.system import format_bytes
from opserve_service.fair_share import FairShare
from opserve_service.settings import Settings
from opserve_service.thread_scheduler import ThreadScheduler, Workload, yield_time_slice

# Planning may create this many primitive nodes for each op of the request, and for each op of the
# largest allowed graph. The lower total applies, unless it is below `_MIN_NODE_BUDGET`.
_NODE_BUDGET_PER_REQUEST_OP = 1024
_NODE_BUDGET_PER_ALLOWED_OP = 64
_MIN_NODE_BUDGET = 1 << 20
# The limit of one plan on a service with very little memory for tensors.
_MIN_PLAN_BYTES = 32 << 20
_NODES_FREED_PER_STEP = 1024

# Takes the bytes that a plan uses, and raises to stop it.
type _MemoryCheck = Callable[[int], None]


class _SharedMemoryExhaustedError(Exception):
    """Stops a plan that no longer fits beside the others, so that it can start again alone."""


class PlanningLimiter:
    """Runs the planning of `owners` on `scheduler`, within the limits of `settings`.

    Plans start in a shared pool of a quarter of one plan's limit. One that does not fit there
    frees its memory and starts again as the only large plan, for which the owners alternate. No
    plan waits while it holds memory, so plans cannot deadlock.
    """

    def __init__(
        self, settings: Settings, scheduler: ThreadScheduler, owners: Collection[str]
    ) -> None:
        self._scheduler = scheduler
        self._max_nodes = _NODE_BUDGET_PER_ALLOWED_OP * settings.graph_nodes
        self._max_bytes = max(settings.memory_bytes // 2, _MIN_PLAN_BYTES)
        self._shared_pool, self._pool_lock = (
            FairShare(self._max_bytes // 4, owners),
            threading.Lock(),
        )
        # An owner's lock admits one of its plans to the queue of `_large_plan_lock`.
        self._owner_locks = {owner: asyncio.Lock() for owner in owners}
        self._large_plan_lock = asyncio.Lock()

    async def run_planning[T](self, owner: str, op_count: int, build: Callable[[], T]) -> T:
        """Return the result of `build`, which plans `op_count` ops of `owner`, at most twice."""
        max_nodes = min(_NODE_BUDGET_PER_REQUEST_OP * op_count, self._max_nodes)
        run_build = partial(_build_within_budget, build, max(max_nodes, _MIN_NODE_BUDGET))
        run_task = partial(self._scheduler.run_task, owner, Workload.PLANNING)
        with contextlib.suppress(_SharedMemoryExhaustedError):
            return await run_task(lambda: self._build_shared(owner, run_build))
        async with self._owner_locks[owner], self._large_plan_lock:
            return await run_task(lambda: run_build(self._check_plan_bytes))

    def _build_shared[T](self, owner: str, run_build: Callable[[_MemoryCheck], T]) -> T:
        """Return the result of `run_build`, whose memory counts as that of `owner` in the pool."""
        pool, reserved_bytes = self._shared_pool, 0

        def reserve_memory(used_bytes: int) -> None:
            nonlocal reserved_bytes
            with self._pool_lock:
                if used_bytes - reserved_bytes > pool.get_available(owner):
                    raise _SharedMemoryExhaustedError
                pool.add_usage(owner, used_bytes - reserved_bytes)
                reserved_bytes = used_bytes

        try:
            return run_build(reserve_memory)
        finally:
            with self._pool_lock:
                pool.add_usage(owner, -reserved_bytes)

    def _check_plan_bytes(self, used_bytes: int) -> None:
        if used_bytes > self._max_bytes:
            raise LimitError(
                "too_large",
                f"planning exceeded its memory limit of {format_bytes(self._max_bytes)}, "
                "which depends on --memory-bytes",
            )


def _build_within_budget[T](
    build: Callable[[], T], max_nodes: int, check_memory: _MemoryCheck
) -> T:
    """Return the result of `build`, limited by `max_nodes` and `check_memory`. Free its nodes."""

    def run_checkpoint(used_bytes: int) -> None:
        check_memory(used_bytes)
        yield_time_slice()

    budget = NodeBudget(max_nodes, run_checkpoint)
    current_budget.set(budget)
    try:
        return build()
    except (Error, _SharedMemoryExhaustedError, asyncio.CancelledError) as error:
        traceback.clear_frames(error.__traceback__)  # The frames refer to the nodes.
        error.__context__ = None
        raise error.with_traceback(None) from None
    finally:
        while budget.nodes:
            del budget.nodes[-_NODES_FREED_PER_STEP:]
            yield_time_slice(is_cancelable=False)
