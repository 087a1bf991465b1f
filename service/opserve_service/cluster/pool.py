"""Load balancing over the actors of one cluster device, behind the `Worker` interface."""

import asyncio
from collections.abc import Callable, Sequence

from opserve_core.errors import BusyError, Error, LimitError
from opserve_kernels.loop_ir.plan import Plan
from opserve_service.cluster.actor import MAX_INLINE_BYTES, NodeUnavailableError
from opserve_service.cluster.actor_handle import ActorDiedError, ActorHandle, SerializedPlan
from opserve_service.memory.arena import Block
from opserve_service.memory.tensors import AnyBlock, BlockOwner, DeviceBlock
from opserve_service.workers.base import Worker
from opserve_service.workers.messages import JobResult
from opserve_service.workers.remote_blocks import get_returned_sizes

# A request should crash only a worker process, never an actor. This limits retries if it does.
_MAX_ACTOR_FAILURES = 4
# How often a request checks for a reachable actor while there is none.
_POLL_INTERVAL_SECONDS = 0.1


class ActorPool(Worker):
    """Runs each program on the actor from `get_live_actors` that should finish it first.

    `default_memory_bytes` is reported as `memory_bytes` while there is no live actor.
    """

    is_pool = True

    def __init__(
        self,
        name: str,
        get_live_actors: Callable[[], list[ActorHandle]],
        default_memory_bytes: int,
    ) -> None:
        self.name, self._get_live_actors = name, get_live_actors
        self._default_memory_bytes = default_memory_bytes

    @property
    def worker_count(self) -> int:
        return len(self._get_live_actors())

    @property
    def memory_bytes(self) -> int:
        sizes = (actor.status.memory_bytes for actor in self._get_live_actors())
        return max(sizes, default=self._default_memory_bytes)

    def get_block_owners(self) -> Sequence[BlockOwner]:
        return self._get_live_actors()

    def can_access(self, block: DeviceBlock) -> bool:
        return True

    def build_program(self, plan: Plan) -> SerializedPlan:
        return SerializedPlan(plan)

    def get_arena_sizes(
        self, output_sizes: Sequence[int], workspace_bytes: int, keep: bool
    ) -> list[int]:
        return get_returned_sizes(output_sizes, keep, MAX_INLINE_BYTES)

    async def run_program(
        self,
        program: SerializedPlan,
        inputs: Sequence[AnyBlock],
        output_sizes: Sequence[int],
        arena_blocks: Sequence[Block],
        owner: str,
    ) -> tuple[Sequence[AnyBlock], JobResult]:
        def estimate_load(actor: ActorHandle) -> tuple[bool, float, int]:
            seconds = actor.backlog_seconds + actor.estimate_seconds(program, inputs)
            return not actor.status.ready, seconds, actor.status.used_bytes

        attempted_actors = set[ActorHandle]()
        while sum(not actor.is_alive for actor in attempted_actors) < _MAX_ACTOR_FAILURES:
            actors = sorted(self._get_live_actors(), key=estimate_load)
            has_unreachable_actor = False
            for actor in actors:
                attempted_actors.add(actor)
                try:
                    return await actor.run_plan(program, inputs, output_sizes, arena_blocks, owner)
                except ActorDiedError:
                    break
                except NodeUnavailableError:
                    has_unreachable_actor = True
                except (BusyError, LimitError):  # Another actor may have memory.
                    if actor is actors[-1] and not has_unreachable_actor:
                        raise
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        message = f"{_MAX_ACTOR_FAILURES} nodes died while they ran this request"
        raise Error("worker_failed", message)
