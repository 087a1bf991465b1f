"""The text form of a plan, for debugging and tests.

    plan(in0: 16 bytes) -> (out0: 4 bytes)
      loop parallel=() reduction=(4,) combiner=Sum(%0)
        %0: float32 = load in0[0 + 1*i0]
        %1: float32 = combiner_result
        store out0[0], %1

`i0`, `i1` and so on are the indices of a step's axes, starting with the parallel ones.
"""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from opserve_kernels.loop_ir.instructions import Instruction
from opserve_kernels.loop_ir.loops import Axis, Buffer, Loop, Operation
from opserve_kernels.loop_ir.plan import ExternCall, If, NanFlag, Plan, Region, Step, While


def format_plan(plan: Plan) -> str:
    """Return `plan` as text, with one line for each step, instruction and store."""
    return "\n".join(_PlanPrinter(plan).format_lines())


class _PlanPrinter:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._names = {buffer: f"in{index}" for index, buffer in enumerate(plan.inputs)}
        self._names |= {buffer: f"out{index}" for index, buffer in enumerate(plan.outputs)}
        self._temporaries: list[Buffer] = []

    def format_lines(self) -> Iterator[str]:
        plan = self._plan
        step_lines = list(self._format_region(plan.steps))  # Also names the temporaries.
        inputs, outputs = self._declare_buffers(plan.inputs), self._declare_buffers(plan.outputs)
        yield f"plan({inputs}) -> ({outputs})"
        if self._temporaries:
            yield f"  temporaries {self._declare_buffers(self._temporaries)}"
        yield from step_lines

    def _get_name(self, buffer: Buffer) -> str:
        if buffer not in self._names:
            self._names[buffer] = f"tmp{len(self._temporaries)}"
            self._temporaries.append(buffer)
        return self._names[buffer]

    def _declare_buffers(self, buffers: Iterable[Buffer]) -> str:
        return ", ".join(f"{self._get_name(buffer)}: {buffer.nbytes} bytes" for buffer in buffers)

    def _format_region(self, steps: Region) -> Iterator[str]:
        lines = itertools.chain.from_iterable(map(self._format_step, steps))
        return (f"  {line}" for line in lines)

    def _format_step(self, step: Step) -> Iterator[str]:
        match step:
            case Loop():
                yield from self._format_loop(step)
            case ExternCall():
                yield from self._format_extern_call(step)
            case If(predicate, then_steps, else_steps):
                if isinstance(predicate, NanFlag):
                    yield f"if stored_nan({self._get_name(predicate.buffer)})"
                else:
                    yield f"if {self._get_name(predicate)}"
                yield from self._format_region(then_steps)
                if else_steps:
                    yield "else"
                    yield from self._format_region(else_steps)
            case While(predicate, body):
                yield f"while {self._get_name(predicate)}"
                yield from self._format_region(body)

    def _format_loop(self, loop: Loop) -> Iterator[str]:
        body, header = loop.body, f"loop parallel={_get_sizes(loop.parallel_axes)}"
        if body.combiner:
            operands = dict.fromkeys([body.operand, body.second_operand or body.operand])
            header += f" reduction={_get_sizes(loop.reduction_axes)}"
            header += f" combiner={type(body.combiner).__name__}({_format_values(operands)})"
        if body.predicate is not None:
            header += f" predicate=%{body.predicate}"
        yield f"{header} reports_nan" if body.reports_nan else header
        for index, instruction in enumerate(body.instructions):
            text = f"{instruction.opcode} {self._format_arguments(loop, instruction)}"
            yield f"  %{index}: {instruction.dtype.value} = {text.rstrip()}"
        for access, index in body.stores:
            yield f"  store {self._format_access(loop, access)}, %{index}"

    def _format_arguments(self, loop: Loop, instruction: Instruction) -> str:
        match instruction.opcode:
            case "load":
                labeled = zip(("mask", "offset"), instruction.args, strict=True)
                options = (f" {label}=%{arg}" for label, arg in labeled if arg is not None)
                return self._format_access(loop, instruction.slot) + "".join(options)
            case "index":
                return self._format_access(loop, instruction.slot)
            case "literal" | "scalar":
                bits = instruction.bits or loop.scalars[instruction.slot]
                return str(np.frombuffer(bits, instruction.dtype.numpy, count=1)[0])
        return _format_values(instruction.args)

    def _format_extern_call(self, call: ExternCall) -> Iterator[str]:
        parallel_sizes, core_sizes = _get_sizes(call.parallel_axes), _get_sizes(call.core_axes)
        yield f"extern {call.function.value} parallel={parallel_sizes} core={core_sizes}"
        for access, operand in enumerate(call.operands):
            mode = "in" * operand.is_read + "out" * operand.is_written
            yield f"  {mode} {self._format_access(call, access)}: {operand.dtype.value}"

    def _format_access(self, operation: Operation, access: int) -> str:
        buffer, offset = operation.accesses[access]
        strides = (axis.strides[access] for axis in operation.axes)
        terms = (f" + {stride}*i{index}" for index, stride in enumerate(strides) if stride)
        return f"{self._get_name(buffer) if buffer else ''}[{offset}{''.join(terms)}]"


def _get_sizes(axes: Iterable[Axis]) -> tuple[int, ...]:
    return tuple(axis.size for axis in axes)


def _format_values(indices: Iterable[int | None]) -> str:
    return ", ".join(f"%{index}" for index in indices)
