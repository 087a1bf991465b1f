"""Extern calls: the task that runs one, and the recognition of matrix products in reductions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from opserve_core.dtypes import DType
from opserve_core.ir.types import Shape
from opserve_core.primitives.broadcast import Sum
from opserve_kernels.cost_model import DeviceModel, estimate_extern_cost
from opserve_kernels.loop_ir.instructions import UNMASKED_LOAD, Body, Instruction, Store
from opserve_kernels.loop_ir.loops import (
    Access,
    Axis,
    Buffer,
    Loop,
    compute_row_major_strides,
    count_iterations,
    merge_axes,
)
from opserve_kernels.loop_ir.plan import ExternCall, ExternFunction, ExternOperand
from opserve_kernels.schedule.memory_planning import BufferLocator


@dataclass(frozen=True)
class StridedView:
    """An array at `byte_offset` from the base address at `base_index`. `strides` are in bytes."""

    base_index: int
    byte_offset: int
    dtype: DType
    shape: Shape
    strides: tuple[int, ...]

    @property
    def extent_bytes(self) -> int:
        """The distance from the start of the first element to the end of the last."""
        axes = zip(self.shape, self.strides, strict=True)
        return self.dtype.itemsize + sum((size - 1) * stride for size, stride in axes)


@dataclass(frozen=True)
class ExternTask:
    """Calls `function` on `views`. `cost` is in loop iterations."""

    function: ExternFunction
    views: tuple[StridedView, ...]
    cost: int


def make_extern_task(call: ExternCall, locate: BufferLocator) -> ExternTask:
    """Return the task that runs `call` on the buffer locations that `locate` returns."""
    views = tuple(_make_view(call, access, locate) for access in range(len(call.operands)))
    return ExternTask(call.function, views, estimate_extern_cost(call))


def _make_view(call: ExternCall, access: int, locate: BufferLocator) -> StridedView:
    """Return the view of one operand, with size 1 along each axis on which it is broadcast."""
    operand = call.operands[access]
    axes = [*call.parallel_axes, *(call.core_axes[index] for index in operand.core_axes)]

    def get_size(axis: Axis) -> int:
        # CuPy does not broadcast to the result, so the first input keeps an axis that no input has.
        is_unused = not any(axis.strides[index] for index in call.read_accesses)
        return axis.size if axis.strides[access] or (access == 0 and is_unused) else 1

    base_index, byte_offset = locate(call.get_buffer(access))
    itemsize = operand.dtype.itemsize
    return StridedView(
        base_index,
        byte_offset + call.accesses[access].offset * itemsize,
        operand.dtype,
        tuple(map(get_size, axes)),
        tuple(axis.strides[access] * itemsize for axis in axes),
    )


def match_matmul(loop: Loop, device: DeviceModel) -> list[Loop | ExternCall] | None:
    """Return the reduction `loop` as a `MATMUL` call, or None if it is no large matrix product.

    Elementwise loops before the call compute the factors that are not already in memory, and one
    after it runs the epilogue.
    """
    body, axes = loop.body, loop.axes
    product = body.instructions[body.operand]
    if not (
        isinstance(body.combiner, Sum)
        and product.opcode == "contractible_multiply"
        and product.dtype.is_float
        and body.predicate is None
        and len(loop.reduction_axes) == 1
        and len(loop.parallel_axes) >= 2
        and min(axis.size for axis in axes[-3:]) >= device.min_extern_matmul_side
    ):
        return None
    # The last three axes must be m, n and k, with one factor of (m, k) and one of (k, n).
    varies = {arg: _find_varying_axes(loop, arg) for arg in product.args if arg is not None}
    factors = sorted(varies, key=lambda factor: varies[factor][-2])
    if [varies[factor][-3:] for factor in factors] != [[True, False, True], [False, True, True]]:
        return None

    prologues: list[Loop] = []
    operands: list[tuple[Access, list[int]]] = []
    for factor in factors:
        load = body.instructions[factor]
        is_in_memory = load.opcode == "load" and load.args == UNMASKED_LOAD
        if is_in_memory and all(axis.strides[load.slot] >= 0 for axis in axes):
            operands.append((loop.accesses[load.slot], [axis.strides[load.slot] for axis in axes]))
        else:
            prologues.append(_make_factor_loop(loop, factor, varies[factor]))
            operands.append((prologues[-1].accesses[-1], _pack_strides(axes, varies[factor])))

    epilogues: list[Loop] = []
    result = loop.accesses[body.stores[0].access]
    stored_opcodes = [body.instructions[store.instruction].opcode for store in body.stores]
    if body.reports_nan or stored_opcodes != ["combiner_result"]:
        epilogues.append(_make_epilogue_loop(loop))
        result = epilogues[0].accesses[-1]
    operands.append((result, _pack_strides(axes, [True] * len(loop.parallel_axes) + [False])))

    accesses, strides = zip(*operands, strict=True)
    call_axes = tuple(map(Axis, (axis.size for axis in axes), zip(*strides, strict=True)))
    m, n, k = range(3)
    signature = (
        ExternOperand(product.dtype, (m, k)),
        ExternOperand(product.dtype, (k, n)),
        ExternOperand(product.dtype, (m, n), is_read=False, is_written=True),
    )
    call = ExternCall(ExternFunction.MATMUL, call_axes[:-3], call_axes[-3:], accesses, signature)
    return [*prologues, call, *epilogues]


def _find_varying_axes(loop: Loop, instruction_index: int) -> list[bool]:
    """Return, for each axis of `loop`, whether the instruction's value varies along it."""
    dependencies = loop.body.get_dependencies(instruction_index)
    accesses = [source.slot for source in dependencies if source.opcode in ("load", "index")]
    return [any(axis.strides[access] for access in accesses) for axis in loop.axes]


def _pack_strides(axes: Sequence[Axis], varies: Sequence[bool]) -> list[int]:
    """Return row-major strides over the `axes` for which `varies` is true, and 0 for the others."""
    shape = [axis.size if is_varying else 1 for axis, is_varying in zip(axes, varies, strict=True)]
    strides = zip(compute_row_major_strides(shape), varies, strict=True)
    return [stride if is_varying else 0 for stride, is_varying in strides]


def _make_factor_loop(loop: Loop, instruction_index: int, varies: Sequence[bool]) -> Loop:
    """Return an elementwise loop that stores one factor of `loop`, packed, at its last access."""
    axes = tuple(axis for axis, is_varying in zip(loop.axes, varies, strict=True) if is_varying)
    instructions = loop.body.instructions[: instruction_index + 1]
    buffer = Buffer(count_iterations(axes) * instructions[-1].dtype.itemsize)
    body = Body(instructions, (Store(len(loop.accesses), instruction_index),))
    factor_loop = replace(loop, body=body, parallel_axes=axes, reduction_axes=())
    factor_loop = factor_loop.append_access(buffer, per_result=True)
    return replace(factor_loop, parallel_axes=merge_axes(factor_loop.parallel_axes))


def _make_epilogue_loop(loop: Loop) -> Loop:
    """Return the epilogue of `loop` as an elementwise loop, with the sums at its last access."""
    body = loop.body
    dtype = body.instructions[body.operand].dtype
    load = Instruction("load", dtype, UNMASKED_LOAD, len(loop.accesses))
    instructions = tuple(
        load if instruction.opcode == "combiner_result" else instruction
        for instruction in body.instructions
    )
    epilogue_body = Body(instructions, body.stores, reports_nan=body.reports_nan)
    buffer = Buffer(count_iterations(loop.parallel_axes) * dtype.itemsize)
    epilogue = replace(loop, body=epilogue_body, reduction_axes=())
    return epilogue.append_access(buffer, per_result=True)
