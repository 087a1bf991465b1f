"""Checks the invariants of a plan that scheduling and the kernels rely on."""

from collections import defaultdict

from opserve_core.primitives.indexing import ScatterAdd
from opserve_kernels.loop_ir.instructions import UNMASKED_LOAD
from opserve_kernels.loop_ir.loops import Buffer, Loop, Operation
from opserve_kernels.loop_ir.plan import If, NanFlag, Plan, Region, While, get_nan_flag

# What is known to hold wherever a step runs: NaN flags that are set, and a token for each
# enclosing branch or loop body.
type _Conditions = frozenset[object]


class PlanVerificationError(Exception):
    """A plan violates an invariant, which indicates a bug in the pass that produced it."""


def verify_plan(plan: Plan) -> None:
    """Raise `PlanVerificationError` unless `plan` satisfies all of these:

    - Every access stays within its buffer. Masked and indirect loads depend on run-time values,
      and are not checked.
    - On every path, a buffer is written before it is read, and every output is written. This is
      tracked for whole buffers, not for elements.
    - No input is written.
    - An instruction uses only earlier instructions.
    - A NaN flag is tested only after a loop that reports it, and the body of a `While` writes
      its predicate.
    """
    verifier = _Verifier(plan)
    verifier.verify_region(plan.steps, frozenset(), "steps")
    for index, buffer in enumerate(plan.outputs):
        if buffer.nbytes and not verifier.is_written(buffer, frozenset()):
            raise PlanVerificationError(f"output {index} is not written on every path")


class _Verifier:
    def __init__(self, plan: Plan) -> None:
        self._inputs = frozenset(plan.inputs)
        # The conditions under which each write of a buffer, and each report of a flag, runs.
        self._writes: dict[Buffer, list[_Conditions]] = defaultdict(list)
        self._reports: dict[NanFlag, _Conditions] = {}

    def is_written(self, buffer: Buffer, conditions: _Conditions) -> bool:
        """Return whether an earlier step has written `buffer` whenever `conditions` hold."""
        writes = self._writes.get(buffer, ())
        return buffer in self._inputs or any(write <= conditions for write in writes)

    def verify_region(self, steps: Region, conditions: _Conditions, path: str) -> None:
        """Verify `steps`, which run under `conditions`. Errors locate them by `path`."""
        for index, step in enumerate(steps):
            step_path = f"{path}[{index}]"
            match step:
                case If():
                    self._verify_if(step, conditions, step_path)
                case While():
                    self._verify_while(step, conditions, step_path)
                case _:
                    self._verify_operation(step, conditions, step_path)

    def _verify_if(self, step: If, conditions: _Conditions, path: str) -> None:
        then_conditions, else_conditions = conditions | {object()}, conditions | {object()}
        if not isinstance(step.predicate, NanFlag):
            self._verify_predicate(step.predicate, conditions, path)
        elif step.predicate in self._reports:  # If the flag is set, the reporting loop has run.
            then_conditions = conditions | {step.predicate} | self._reports[step.predicate]
        else:
            raise PlanVerificationError(f"{path}: no earlier loop reports the NaN flag")
        self.verify_region(step.then_steps, then_conditions, f"{path}.then_steps")
        if not step.else_steps:
            return
        self.verify_region(step.else_steps, else_conditions, f"{path}.else_steps")
        branches = then_conditions, else_conditions
        for buffer, writes in self._writes.items():
            if all(self.is_written(buffer, branch) for branch in branches):
                writes.append(conditions)

    def _verify_while(self, step: While, conditions: _Conditions, path: str) -> None:
        self._verify_predicate(step.predicate, conditions, path)
        write_count = len(self._writes[step.predicate])
        self.verify_region(step.body, conditions | {object()}, f"{path}.body")
        if len(self._writes[step.predicate]) == write_count:
            raise PlanVerificationError(f"{path}: the body never writes the predicate")

    def _verify_predicate(self, predicate: Buffer, conditions: _Conditions, path: str) -> None:
        if predicate.nbytes != 1:
            raise PlanVerificationError(
                f"{path}: the predicate has {predicate.nbytes} bytes, expected 1"
            )
        if not self.is_written(predicate, conditions):
            raise PlanVerificationError(f"{path}: the predicate is read before it is written")

    def _verify_operation(self, operation: Operation, conditions: _Conditions, path: str) -> None:
        unchecked_accesses: set[int] = set()
        if isinstance(operation, Loop):
            _verify_instruction_order(operation, path)
            loads = (load for load in operation.body.instructions if load.opcode == "load")
            unchecked_accesses = {load.slot for load in loads if load.args != UNMASKED_LOAD}
        for access in operation.read_accesses:
            if access in unchecked_accesses and not operation.get_buffer(access).nbytes:
                continue  # An empty tensor is never written, and its mask is always false.
            if not self.is_written(operation.get_buffer(access), conditions):
                raise PlanVerificationError(f"{path}: access {access} is read before it is written")
            if access not in unchecked_accesses:
                _verify_bounds(operation, access, path)
        for access in operation.written_accesses:
            if operation.get_buffer(access) in self._inputs:
                raise PlanVerificationError(f"{path}: access {access} writes to an input")
            _verify_bounds(operation, access, path)
            self._writes[operation.get_buffer(access)].append(conditions)
        if flag := get_nan_flag(operation):
            self._reports[flag] = conditions


def _verify_instruction_order(loop: Loop, path: str) -> None:
    for index, instruction in enumerate(loop.body.instructions):
        for arg in instruction.args:
            if arg is not None and not 0 <= arg < index:
                raise PlanVerificationError(f"{path}: %{index} uses %{arg} before its definition")


def _verify_bounds(operation: Operation, access: int, path: str) -> None:
    axes = list(operation.axes)
    is_scatter = isinstance(operation, Loop) and isinstance(operation.body.combiner, ScatterAdd)
    if isinstance(operation, Loop) and is_scatter and access in operation.written_accesses:
        axes[-1] = axes[-1]._replace(size=operation.scatter_length)
    spans = [(size - 1) * strides[access] for size, strides in axes]
    offset = operation.accesses[access].offset
    first = offset + sum(span for span in spans if span < 0)
    last = offset + sum(span for span in spans if span > 0)
    element_count = operation.get_buffer(access).nbytes // operation.get_itemsize(access)
    if first < 0 or last >= element_count:
        raise PlanVerificationError(
            f"{path}: access {access} spans elements {first} to {last} "
            f"of a buffer of {element_count} elements"
        )
