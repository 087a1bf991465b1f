"""Builds and caches the plans of validated requests, before any memory is allocated for them."""

import asyncio
import copy
from collections import deque
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

from opserve_core.errors import Error, RequestError, error_context
from opserve_core.ir.function import Function
from opserve_core.ir.node import Node, make_placeholder
from opserve_core.ir.types import TensorType
from opserve_core.ops import Op
from opserve_core.primitives.assertions import Assert, collect_assertions
from opserve_core.primitives.constants import WeakScalar
from opserve_core.primitives.dynamic_size import SizeResolver, UnresolvedSize
from opserve_core.protocol.json_values import check_shape
from opserve_core.protocol.operands import Operand
from opserve_core.protocol.options import Mode
from opserve_core.transforms.batching import VmapObserver, VmapRecord
from opserve_core.transforms.call import Call, Kind, VmapLevel
from opserve_kernels.compiler.pipeline import compile_graph
from opserve_kernels.cost_model import CPU, GPU
from opserve_service.execution.planning_limits import PlanningLimiter
from opserve_service.execution.request import ParsedRequest
from opserve_service.execution.sharding import ShardingPlan
from opserve_service.fair_cache import FairCache
from opserve_service.graphs.interpreter import GraphContext, apply_graph, apply_op
from opserve_service.graphs.model import Graph
from opserve_service.memory.arena import check_memory_limit
from opserve_service.settings import Settings, make_limit_error
from opserve_service.thread_scheduler import ThreadScheduler
from opserve_service.workers.base import Worker, WorkerProgram
from opserve_service.workers.serialization import get_program_cache_bytes

MAX_PLANS = 1024
# The memory of one input, output or assertion of a cached plan, including its part of the key.
_CACHED_TENSOR_BYTES = 256


@dataclass(frozen=True)
class CompiledPlan:
    """A worker's `program`, and what the executor must know to run it.

    If there are `assertions`, the last of `output_types` is a hidden output with the status of
    each. With `resolves_size`, the program computes only a data-dependent size and the tensors that
    are carried with it, and the request is then planned again. `sharding` is set if the request is
    worth splitting across workers. `nbytes` estimates the memory of the plan and its cache key.
    """

    program: WorkerProgram
    output_types: tuple[TensorType, ...]
    assertions: Sequence[Assert]
    resolves_size: bool
    sharding: ShardingPlan | None
    nbytes: int

    @cached_property
    def result_types(self) -> tuple[TensorType, ...]:
        """`output_types` without the hidden status output."""
        return self.output_types[:-1] if self.assertions else self.output_types


@dataclass(frozen=True)
class ResolvedSize:
    """A data-dependent size, and the types of the tensors that were computed with it."""

    size: int
    carried_types: tuple[TensorType, ...]


class Job(NamedTuple):
    """A `request` to run `target` on `worker`, with its refs resolved.

    `operands` are the inputs, the cotangents or tangents, and then a graph's externals.
    `resolved_sizes` are the results of earlier runs of the same request.
    """

    target: Op | Graph
    request: ParsedRequest
    operands: Sequence[Operand]
    worker: Worker
    resolved_sizes: tuple[ResolvedSize, ...] = ()
    is_shard: bool = False

    def build_cache_key(self) -> Hashable:
        """Return a key that is equal for jobs that can share a plan."""
        target_id = self.target.name if isinstance(self.target, Op) else self.target.digest
        types = [(x.type.dtype.numpy, x.type.shape, x.type.weak) for x in self.operands]
        return target_id, self.request.plan_key, self.worker, self.resolved_sizes, *types


@dataclass
class _PendingPlan:
    """The `task` that builds a plan, and the number of requests that await it."""

    task: asyncio.Task[CompiledPlan]
    waiter_count: int = 0


class Planner:
    """Builds the plans of `owners` on `scheduler`, within the limits of `settings`.

    It caches them, and its length is their count.
    """

    def __init__(
        self, settings: Settings, scheduler: ThreadScheduler, owners: Collection[str]
    ) -> None:
        self._settings, self._limiter = settings, PlanningLimiter(settings, scheduler, owners)
        max_bytes = get_program_cache_bytes(settings)
        self._plans = FairCache[Hashable, CompiledPlan](
            MAX_PLANS, max_weight=max_bytes, get_weight=lambda plan: min(plan.nbytes, max_bytes)
        )
        # By owner too, because a request must not wait in another owner's queue.
        self._pending_plans: dict[tuple[str, Hashable], _PendingPlan] = {}
        self.hit_count = self.miss_count = 0

    def __len__(self) -> int:
        return len(self._plans)

    async def get_plan(self, job: Job, owner: str) -> CompiledPlan:
        """Return the plan for `job` of `owner`, building it on a thread unless it is cached.

        Equal concurrent jobs share one build, which stops once all of them are canceled.
        """
        key = job.build_cache_key()
        if plan := self._plans.get_partition(owner).get(key):
            self.hit_count += 1
            return plan
        if pending := self._pending_plans.get((owner, key)):
            self.hit_count += 1
        else:
            self.miss_count += 1
            task = asyncio.create_task(self._build_and_cache(job, owner, key))
            pending = self._pending_plans[owner, key] = _PendingPlan(task)
        pending.waiter_count += 1
        try:
            await asyncio.wait([pending.task])
        finally:
            pending.waiter_count -= 1
            if not pending.waiter_count:
                del self._pending_plans[owner, key]
                pending.task.cancel()
        if isinstance(error := pending.task.exception(), Error):
            raise copy.copy(error)  # Each request adds its own context to the message.
        return pending.task.result()

    async def _build_and_cache(self, job: Job, owner: str, key: Hashable) -> CompiledPlan:
        op_count = job.target.node_count if isinstance(job.target, Graph) else 1
        build = partial(_build_plan, job, self._settings)
        plan = await self._limiter.run_planning(owner, op_count, build)
        self._plans.get_partition(owner).put(key, plan)
        return plan


def _build_plan(job: Job, settings: Settings) -> CompiledPlan:
    """Build the graph of `job`, check it against `settings`, and compile it."""
    if (depth := len(job.request.options.vmap)) > settings.vmap_depth:
        raise make_limit_error(f"vmap has {depth} levels", "vmap_depth", settings.vmap_depth)
    target_name = job.target.name if isinstance(job.target, Op) else "graph"
    parameters = [make_placeholder(x.type) for x in job.operands]
    operand_nodes = [
        parameter if x.static_value is None else WeakScalar(x.static_value)()
        for x, parameter in zip(job.operands, parameters, strict=True)
    ]
    size_bindings = [
        (resolved.size, [*map(make_placeholder, resolved.carried_types)])
        for resolved in job.resolved_sizes
    ]
    parameters += (x for _, carried in size_bindings for x in carried)
    last_vmap: deque[VmapRecord] = deque(maxlen=1)
    vmap_observer = last_vmap.append if job.worker.is_pool and _is_top_level_vmap(job) else None
    try:
        outputs = _build_outputs(job, operand_nodes, SizeResolver(size_bindings), vmap_observer)
        resolves_size = False
    except UnresolvedSize as unresolved:
        outputs, resolves_size = list(unresolved.outputs), True
        if Function(parameters, outputs).find_free_inputs():
            raise RequestError(
                "dynamic_shape",
                f"{target_name}: the size of a result depends on the values, "
                "so vmap cannot stack them",
            ) from None

    with error_context(target_name):
        _check_tensor_limits(job, outputs, settings)
    assertions, status_outputs = collect_assertions(outputs)
    output_types = tuple(TensorType(y.dtype, y.shape) for y in outputs + status_outputs)
    device = CPU if job.worker.name == "cpu" else GPU
    loop_plan = compile_graph(Function(parameters, outputs + status_outputs), device)
    sharding = None
    if last_vmap and not (resolves_size or size_bindings):
        argument_count = len(job.request.operands)
        sharding = ShardingPlan.from_vmap(
            last_vmap[0], parameters, argument_count, outputs, loop_plan
        )
    program = job.worker.build_program(loop_plan)
    tensor_count = len(parameters) + len(size_bindings) + len(output_types) + len(assertions)
    key_bytes = len(repr(job.request.plan_key))
    nbytes = program.nbytes + key_bytes + _CACHED_TENSOR_BYTES * tensor_count
    return CompiledPlan(program, output_types, assertions, resolves_size, sharding, nbytes)


def _check_tensor_limits(job: Job, outputs: Sequence[Node], settings: Settings) -> None:
    """Reject any operand of `job`, or any of `outputs`, whose rank or size is over a limit."""
    named_types = [(x.name, x.type) for x in job.operands]
    named_types += ((f"output {index}", y.type) for index, y in enumerate(outputs))
    for name, tensor_type in named_types:
        with error_context(name):
            check_shape(tensor_type.shape)
            settings.check_rank(tensor_type.shape)
            description = f"{tensor_type.dtype} of shape {tensor_type.shape}"
            check_memory_limit(tensor_type.nbytes, description, job.worker.memory_bytes)


def _is_top_level_vmap(job: Job) -> bool:
    """Return whether all of `job` is one vmap.

    No op then sees the batch size, so a slice of the batch produces a slice of the result.
    """
    return bool(job.request.options.vmap) or (
        isinstance(job.target, Graph) and job.target.is_single_vmap
    )


def _build_outputs(
    job: Job,
    operand_nodes: Sequence[Node],
    size_resolver: SizeResolver,
    vmap_observer: VmapObserver | None,
) -> list[Node]:
    """Apply the target of `job`, with its derivative and vmap levels, to `operand_nodes`."""
    target, options = job.target, job.request.options
    input_count, eager = len(options.inputs), options.mode is Mode.EAGER
    argument_count = input_count + len(options.sens or options.tangents or ())
    externals = operand_nodes[argument_count:]
    context = GraphContext(options.attrs, externals, eager, size_resolver, vmap_observer)

    def apply_target(inputs: Sequence[Node]) -> list[Node]:
        if isinstance(target, Op):
            return apply_op(target, inputs, options.attrs, context)
        with error_context("graph"):
            return apply_graph(target, inputs, context)

    has_seeds = options.sens is not None or options.kind is Kind.JVP
    seeds = operand_nodes[input_count:argument_count] if has_seeds else None
    levels = [VmapLevel(level.in_axes, level.out_axes) for level in options.vmap]
    call = Call(
        apply_target,
        operand_nodes[:input_count],
        options.kind,
        options.wrt,
        seeds,
        levels,
        vmap_observer=vmap_observer,
    )
    return call.build_outputs()
