"""Runs a parsed request, whatever protocol it arrived in.

The executor resolves its refs, gets its plan, reserves its memory, runs it on a worker and checks
its assertions.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from opserve_core.errors import BusyError, LimitError, NotFoundError, error_context
from opserve_core.ir.types import TensorType
from opserve_core.ops import OPS, Op, lookup_op
from opserve_core.primitives.assertions import raise_failed_assertion
from opserve_core.protocol.operands import Operand
from opserve_core.protocol.options import normalize_device_name
from opserve_core.protocol.timings import Timings
from opserve_service.execution.device_memory import retry_with_eviction
from opserve_service.execution.operands import (
    fetch_to_host,
    load_operands,
    receive_operands,
    resolve_reference,
)
from opserve_service.execution.planner import CompiledPlan, Job, Planner, ResolvedSize
from opserve_service.execution.request import InputSource, ParsedRequest
from opserve_service.graphs.model import Graph
from opserve_service.memory.arena import Block, MemoryAccount
from opserve_service.memory.tensors import AnyBlock, ResidentOperand, ResidentTensor
from opserve_service.metrics import Metrics
from opserve_service.store.owners import OwnerStore
from opserve_service.workers.base import DeviceManager

# Returns the bytes that a response needs in addition to outputs of the given types. It may raise to
# reject the request before anything is allocated.
type ResponseEstimator = Callable[[Sequence[TensorType]], int]

# A sharded run stores the shards as well as the whole tensors, so it needs this many times the
# bytes of its operands and outputs.
_SHARDING_MEMORY_FACTOR = 3
_NO_RESERVATION = contextlib.nullcontext()


class RunResult(NamedTuple):
    """The `outputs` of a run. `response_reservation` accounts for the memory to serialize them."""

    outputs: list[ResidentTensor[Any]]
    device: str
    timings: Timings
    response_reservation: Block


async def find_target(owner_store: OwnerStore, name: str) -> Op | Graph:
    """Return the op `name`, or else the graph of that name in `owner_store`."""
    stored_graphs = owner_store.stored_graphs
    if name not in OPS and name in stored_graphs:
        return await stored_graphs.get_graph(name)
    try:
        return lookup_op(name)
    except NotFoundError as error:
        with error_context(f"{error.message} (and no stored graph can be looked up)"):
            stored_graphs.directory.check_available()
        raise


class Executor:
    """Runs requests on `devices`, with plans from `planner`."""

    def __init__(self, planner: Planner, devices: DeviceManager, metrics: Metrics) -> None:
        self._planner, self._devices, self._metrics = planner, devices, metrics

    async def run_request(
        self,
        target: Op | Graph,
        request: ParsedRequest,
        owner_store: OwnerStore,
        source: InputSource,
        estimate_response_bytes: ResponseEstimator | None = None,
    ) -> RunResult:
        """Run `target` as `request` specifies, with refs from `owner_store`.

        `source` supplies the framed operands. The caller enforces the request's timeout, by
        canceling this coroutine.
        """
        device = request.options.device
        worker = await self._devices.get_worker(
            device if device == "cpu" else normalize_device_name(device)
        )
        arguments = request.operands
        if isinstance(target, Graph):
            arguments = [*arguments, *target.externals]
        references = [x for x in arguments if not isinstance(x, Operand)]
        if len(references) > 1:
            names = [reference.tensor.ref for reference in references]
            named_bytes = owner_store.named_tensors.get_total_bytes(names)
            owner_store.memory.check_size(named_bytes, "the named inputs")
        operands = [
            x if isinstance(x, Operand) else await resolve_reference(owner_store, x, worker)
            for x in arguments
        ]
        source.expect_operands(operands)
        job = Job(target, request, operands, worker)
        try:
            result = await self._run_job(job, owner_store, source, estimate_response_bytes)
        except NotFoundError as error:
            if error.code == "tensor_lost":
                for reference in references:  # Raises an error that names the lost tensor.
                    await resolve_reference(owner_store, reference, worker)
            raise
        self._metrics.record_timings(result.timings)
        return result

    async def _run_job(
        self,
        job: Job,
        owner_store: OwnerStore,
        source: InputSource | None = None,
        estimate_response_bytes: ResponseEstimator | None = None,
    ) -> RunResult:
        """Plan and run `job` once for each data-dependent size, and then for its outputs."""
        worker, operands = job.worker, job.operands
        keep = job.request.options.keep and not job.is_shard
        plan_seconds = worker_seconds = compile_seconds = compute_seconds = 0.0
        while True:
            start_time = time.perf_counter()
            plan = await self._planner.get_plan(job, owner_store.owner)
            plan_seconds += time.perf_counter() - start_time
            response_bytes = 0
            if estimate_response_bytes and not plan.resolves_size:
                response_bytes = estimate_response_bytes(plan.result_types)
            if plan.sharding and self._can_shard(job, plan, owner_store.memory):
                return await self._run_sharded(job, plan, owner_store, source, response_bytes)

            output_sizes = [output_type.nbytes for output_type in plan.output_types]
            arena_sizes = worker.get_arena_sizes(
                output_sizes, plan.program.workspace_bytes, keep or plan.resolves_size
            )
            kept_sizes = arena_sizes[: len(output_sizes)] if keep else []
            extra_sizes = [*arena_sizes, response_bytes]
            if source and source.is_incomplete:
                operands = await _wait_for_operands(
                    job, owner_store, source, extra_sizes, kept_sizes
                )
                source = None
            with (
                owner_store.leased_tensors.reserve_tensors(kept_sizes) if keep else _NO_RESERVATION
            ):
                inputs, (*arena_blocks, response_reservation) = await load_operands(
                    owner_store.memory, operands, source, extra_sizes
                )
                start_time = time.perf_counter()
                run = partial(
                    worker.run_program,
                    plan.program,
                    inputs,
                    output_sizes,
                    arena_blocks,
                    owner_store.owner,
                )
                try:
                    output_blocks, job_result = await run()
                except (BusyError, LimitError) as error:
                    required_bytes = sum(output_sizes) + plan.program.workspace_bytes
                    output_blocks, job_result = await retry_with_eviction(
                        run, error, worker, owner_store, required_bytes
                    )
            worker_seconds += time.perf_counter() - start_time
            compile_seconds += job_result.compile_seconds
            compute_seconds += job_result.compute_seconds

            outputs = list(map(ResidentTensor, plan.output_types, output_blocks))
            if plan.assertions:
                statuses = await fetch_to_host(outputs.pop(), owner_store.memory)
                raise_failed_assertion(plan.assertions, statuses.array.tolist())
            if not plan.resolves_size:
                timings = Timings(
                    plan=1e3 * plan_seconds,
                    queue=1e3 * (worker_seconds - compile_seconds - compute_seconds),
                    compile=1e3 * compile_seconds,
                    compute=1e3 * compute_seconds,
                )
                return RunResult(outputs, worker.name, timings, response_reservation)
            job, operands = _bind_resolved_size(job, operands, inputs, outputs)
            source = None

    def _can_shard(self, job: Job, plan: CompiledPlan, memory: MemoryAccount) -> bool:
        """Return whether there are several workers for `job`, and `memory` for its shards."""
        if job.is_shard or job.worker.worker_count < 2:
            return False
        types = [*(x.type for x in job.operands), *plan.output_types]
        required_bytes = _SHARDING_MEMORY_FACTOR * sum(x.nbytes for x in types)
        return required_bytes <= memory.available_bytes

    async def _run_sharded(
        self,
        job: Job,
        plan: CompiledPlan,
        owner_store: OwnerStore,
        source: InputSource | None,
        response_bytes: int,
    ) -> RunResult:
        """Run `job` as one shard for each worker. The timings are those of the slowest shard."""
        sharding, worker = plan.sharding, job.worker
        assert sharding
        output_sizes = [result_type.nbytes for result_type in plan.result_types]
        kept_sizes = output_sizes if job.request.options.keep else []
        extra_sizes = [*output_sizes, response_bytes]
        if source and source.is_incomplete:
            operands = await _wait_for_operands(job, owner_store, source, extra_sizes, kept_sizes)
            job, source = job._replace(operands=operands), None
        with owner_store.leased_tensors.reserve_tensors(kept_sizes):
            inputs, (*output_blocks, response_reservation) = await load_operands(
                owner_store.memory, job.operands, source, extra_sizes
            )
            operands = []
            for operand, block, axis in zip(job.operands, inputs, sharding.in_axes, strict=True):
                if axis is not None:
                    tensor = ResidentTensor(operand.type, block)
                    block = (await fetch_to_host(tensor, owner_store.memory)).block
                operands.append(ResidentOperand.from_operand(operand, block))
            tasks = [
                asyncio.create_task(
                    self._run_job(job._replace(operands=shard, is_shard=True), owner_store)
                )
                for shard in await sharding.split_operands(
                    operands, worker.worker_count, owner_store.memory
                )
            ]
            try:
                results = await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
            outputs = list(map(ResidentTensor, plan.result_types, output_blocks))
            await sharding.concatenate_outputs([result.outputs for result in results], outputs)
        timings = max((result.timings for result in results), key=sum)
        return RunResult(outputs, worker.name, timings, response_reservation)


async def _wait_for_operands(
    job: Job,
    owner_store: OwnerStore,
    source: InputSource,
    extra_sizes: Sequence[int],
    kept_sizes: Sequence[int],
) -> list[ResidentOperand]:
    """Return the operands of `job`, once they have arrived from `source`.

    The memory of `extra_sizes` and the quota of `kept_sizes` are checked first, but not held.
    """
    with owner_store.leased_tensors.reserve_tensors(kept_sizes):
        pass
    return await receive_operands(owner_store.memory, job.operands, source, extra_sizes)


def _bind_resolved_size(
    job: Job,
    operands: Sequence[Operand],
    inputs: Sequence[AnyBlock],
    outputs: Sequence[ResidentTensor[Any]],
) -> tuple[Job, list[ResidentOperand]]:
    """Return the job and the operands of the run that follows one that resolved a size.

    `inputs` are the blocks of that run's `operands`. Its `outputs` are the size, and then the
    carried tensors, which become further operands.
    """
    size, *carried = outputs
    next_operands = list(map(ResidentOperand.from_operand, operands, inputs))
    next_operands += (ResidentOperand("a carried tensor", x.type, block=x.block) for x in carried)
    resolved = ResolvedSize(size.array.item(), tuple(x.type for x in carried))
    return job._replace(resolved_sizes=(*job.resolved_sizes, resolved)), next_operands
