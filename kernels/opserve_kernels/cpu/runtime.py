"""Loads tasks and launches them on the CPU's thread pool."""

import ctypes
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import partial

from opserve_kernels.cpu.extern.sort import sort_rows
from opserve_kernels.cpu.jit import JitCompiler, LoadedFunction, compile_kernel
from opserve_kernels.cpu.kernels.row_tile import (
    RowTileKernel,
    build_row_tile_table,
    list_guarded_tasks,
)
from opserve_kernels.cpu.task import CompilableKernel, KernelTask
from opserve_kernels.cpu.thread_pool import TaskBatch, ThreadPool, make_word_array
from opserve_kernels.loop_ir.plan import ExternFunction
from opserve_kernels.runtime.compile_pool import CompilePool
from opserve_kernels.runtime.executor import Runner, Runtime
from opserve_kernels.runtime.kernel_cache import KernelLoader
from opserve_kernels.schedule.extern_calls import ExternTask, StridedView
from opserve_kernels.schedule.program import NO_FLAG, RowTileTask

# Each takes the thread pool, the operands and the base addresses, and yields between time slices.
_EXTERN_FUNCTIONS: Mapping[
    ExternFunction, Callable[[ThreadPool, Sequence[StridedView], Sequence[int]], Iterator[None]]
] = {ExternFunction.SORT: sort_rows}


class CpuFrame:
    """The state of one run on the CPU. Kernels read `base_addresses` and set `flags`."""

    __slots__ = ("addresses", "base_addresses", "flags")

    def __init__(self, addresses: Sequence[int], flag_count: int) -> None:
        self.addresses = addresses
        self.base_addresses = make_word_array(addresses)
        self.flags = (ctypes.c_uint64 * flag_count)()

    def read_flag(self, index: int) -> bool:
        return bool(self.flags[index])

    def clear_flags(self, indices: range) -> None:
        for index in indices:
            self.flags[index] = 0

    def read_bool(self, address: int) -> bool:
        return bool(ctypes.c_uint8.from_address(address))

    def synchronize(self) -> None:
        """Do nothing, because a launch on the CPU returns only when it has finished."""


class CpuRuntime(Runtime[KernelTask, CpuFrame]):
    """Runs tasks on `thread_count` threads. Kernels compile in `compile_pool`, if any."""

    def __init__(
        self, compiler: JitCompiler, thread_count: int, compile_pool: CompilePool | None = None
    ) -> None:
        self.pool = ThreadPool(compiler, thread_count)
        compile_for_target = partial(compile_kernel, compiler.target)
        self.loader = KernelLoader[CompilableKernel, LoadedFunction](
            compile_for_target, compiler.load_binary, compiler.cache, compile_pool
        )

    def create_frame(self, addresses: Sequence[int], flag_count: int) -> CpuFrame:
        return CpuFrame(addresses, flag_count)

    def load_kernels(self, tasks: Sequence[KernelTask]) -> Generator[None, None, Runner[CpuFrame]]:
        """Load `tasks` as one batch, which runs with no Python between its kernels."""
        functions = yield from self.loader.load(task.kernel for task in tasks)
        return partial(self._run_batch, TaskBatch.from_calls(tasks, functions))

    def load_extern(self, task: ExternTask) -> Runner[CpuFrame]:
        function = _EXTERN_FUNCTIONS[task.function]
        return lambda frame: function(self.pool, task.views, frame.addresses)

    def load_row_tiles(self, task: RowTileTask[KernelTask]) -> Runner[CpuFrame] | None:
        return _CacheResidentTiles(self, task).run if task.is_cache_resident else None

    def _run_batch(self, batch: TaskBatch, frame: CpuFrame) -> Iterator[None]:
        for first_chunk, end_chunk in batch.time_slices:
            if first_chunk:
                yield
            self.pool.run_chunks(batch, frame.base_addresses, frame.flags, first_chunk, end_chunk)


class _CacheResidentTiles:
    """Runs each row tile as one chunk of a `RowTileKernel`.

    The NaN fallbacks are compiled only once a tile has needed one. All tiles then run again.
    """

    def __init__(self, runtime: CpuRuntime, tiles: RowTileTask[KernelTask]) -> None:
        self._runtime, self._tiles = runtime, tiles
        self._fast_runner: Runner[CpuFrame] | None = None
        self._complete_runner: Runner[CpuFrame] | None = None
        # Argument tables hold only their addresses, so this keeps the machine code alive.
        self._functions: list[LoadedFunction] = []

    def run(self, outer_frame: CpuFrame) -> Iterator[None]:
        frame = CpuFrame(outer_frame.addresses, 1)  # The flag reports a kernel that is not loaded.
        if self._complete_runner is None:
            if self._fast_runner is None:
                self._fast_runner = yield from self._load_tiles(with_fallbacks=False)
            yield from self._fast_runner(frame)
            if not frame.read_flag(0):
                return
            self._complete_runner = yield from self._load_tiles(with_fallbacks=True)
        yield from self._complete_runner(frame)

    def _load_tiles(self, *, with_fallbacks: bool) -> Generator[None, None, Runner[CpuFrame]]:
        runtime, tiles = self._runtime, self._tiles
        function_addresses, tile_cost = [], 0
        for task, guard in list_guarded_tasks(tiles):
            if with_fallbacks or guard == NO_FLAG:
                (function,) = yield from runtime.loader.load([task.kernel])
                self._functions.append(function)
                function_addresses.append(function.address)
                tile_cost += task.chunk_cost * task.chunk_count
            else:
                function_addresses.append(0)
        tile_task = KernelTask(
            RowTileKernel(),
            build_row_tile_table(tiles, function_addresses),
            tiles.tile_count,
            thread_count=min(runtime.pool.thread_count, tiles.tile_count),
            flag_index=0,
            chunk_cost=tile_cost,
        )
        return (yield from runtime.load_kernels([tile_task]))
