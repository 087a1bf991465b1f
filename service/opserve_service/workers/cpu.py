"""The API process's handle on the CPU worker."""

from collections.abc import Sequence

from opserve_kernels.cpu.backend import build_program
from opserve_kernels.loop_ir.plan import Plan
from opserve_service.memory.arena import Arena, Block
from opserve_service.memory.tensors import AnyBlock
from opserve_service.settings import Settings
from opserve_service.workers.base import Worker
from opserve_service.workers.messages import JobResult
from opserve_service.workers.serialization import SerializedProgram
from opserve_service.workers.supervisor import Supervisor


class CpuWorker(Worker):
    """Runs programs in a supervised process that reads and writes `arena` directly."""

    name = "cpu"

    def __init__(self, settings: Settings, arena: Arena) -> None:
        self._thread_count, self._arena = settings.threads, arena
        module = "opserve_service.workers.cpu_main"
        self.supervisor = Supervisor(module, settings.threads, settings, arena)

    @property
    def memory_bytes(self) -> int:
        return self._arena.limit_bytes

    def build_program(self, plan: Plan) -> SerializedProgram:
        return SerializedProgram(build_program(plan, self._thread_count))

    def get_arena_sizes(
        self, output_sizes: Sequence[int], workspace_bytes: int, keep: bool
    ) -> list[int]:
        return [*output_sizes, workspace_bytes]

    async def run_program(
        self,
        program: SerializedProgram,
        inputs: Sequence[AnyBlock],
        output_sizes: Sequence[int],
        arena_blocks: Sequence[Block],
        owner: str,
    ) -> tuple[Sequence[AnyBlock], JobResult]:
        blocks = [*inputs, *arena_blocks]
        offsets = [block.offset for block in blocks]
        return arena_blocks[:-1], await self.supervisor.run_job(program, offsets, blocks, owner)
