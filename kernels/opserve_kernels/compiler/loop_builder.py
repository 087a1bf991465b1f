"""Builds one loop: its instructions, accesses and axes."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from opserve_core.dtypes import DType, cast_scalar
from opserve_core.ir.budget import consume_budget
from opserve_core.ir.multi_result import get_producer
from opserve_core.ir.node import Node, Primitive
from opserve_core.ir.types import Shape
from opserve_core.primitives.constants import Constant
from opserve_kernels.compiler.indexing import (
    Coordinates,
    IndexExpression,
    flatten_coordinates,
    make_loop_coordinates,
)
from opserve_kernels.cost_model import DeviceModel
from opserve_kernels.loop_ir.instructions import Body, Instruction, Store
from opserve_kernels.loop_ir.loops import Access, Axis, Buffer, Loop, merge_axes

# Estimates for the planning budget: a loop, an instruction or an access, and one stride.
_LOOP_BYTES, _INSTRUCTION_BYTES, _STRIDE_BYTES = 1024, 192, 40


class Element(NamedTuple):
    """The element of `node` at `coordinates`.

    `mask` is the index of a bool instruction. Where it is false, computing the element reads no
    memory, so `coordinates` may be out of bounds.
    """

    node: Node
    coordinates: Coordinates
    mask: int | None = None

    def map_to_operand(self, index: int, coordinates: Coordinates) -> "Element":
        """Return the element of operand `index` at `coordinates`, under the same mask."""
        return Element(self.node.operands[index], coordinates, self.mask)


# Emits the instructions that compute an element of a primitive, and returns the last one's index.
type ElementEmitter[P] = Callable[["LoopBuilder", P, Element], int]


@dataclass(frozen=True)
class LoweringContext:
    """What the loops of a plan share. `stored_nodes` are in `buffers` before the current loop."""

    device: DeviceModel
    buffers: Mapping[Node, Buffer]
    stored_nodes: Container[Node]
    get_emitter: Callable[[Primitive], ElementEmitter[Any]]


class LoopBuilder:
    """Accumulates the body of a loop over `shape`. An `emit_*` method returns an instruction index.

    `coordinates` are those of the current iteration.
    """

    def __init__(self, context: LoweringContext, shape: Shape) -> None:
        self.context = context
        self.coordinates = make_loop_coordinates(len(shape))
        self._shape = shape
        self._instructions: list[Instruction] = []
        self._stores: list[Store] = []
        self._accesses: list[Access] = []
        self._access_strides: list[list[int]] = []
        self._scalars: list[bytes] = []
        self._emitted_elements: dict[Element, int] = {}

    def emit_element(self, element: Element) -> int:
        """Load `element` if an earlier loop stored its node, and otherwise compute it."""
        if (instruction := self._emitted_elements.get(element)) is not None:
            return instruction
        if element.node in self.context.stored_nodes:
            instruction = self.emit_load(element, element.node.shape)
        else:
            primitive = get_producer(element.node).primitive
            instruction = self.context.get_emitter(primitive)(self, primitive, element)
            if isinstance(primitive, Constant):
                # Each use has its own scalar, or the kernel would depend on which ones are equal.
                return instruction
        self._emitted_elements[element] = instruction
        return instruction

    def emit_current(self, node: Node) -> int:
        """Emit the element of `node`, which has the loop's shape, for the current iteration."""
        return self.emit_element(Element(node, self.coordinates))

    def emit_load(self, element: Element, shape: Shape) -> int:
        """Load `element` from its node's buffer, viewed as a row-major tensor of `shape`."""
        index = flatten_coordinates(self, element.coordinates, shape)
        access = self._add_access(self.context.buffers[element.node], index)
        args = (element.mask, index.indirect_offset)
        return self.emit_instruction(Instruction("load", element.node.dtype, args, access))

    def emit_index(self, index: IndexExpression) -> int:
        """Emit the value of `index` as an int64."""
        access = self._add_access(None, index)
        affine_part = self.emit_instruction(Instruction("index", DType.INT64, slot=access))
        if index.indirect_offset is None:
            return affine_part
        return self.emit_operation("add", DType.INT64, affine_part, index.indirect_offset)

    def emit_scaled_sum(self, total: int | None, term: int, weight: int) -> int:
        if weight != 1:
            term = self.emit_operation("multiply", DType.INT64, term, self.emit_integer(weight))
        return term if total is None else self.emit_operation("add", DType.INT64, total, term)

    def emit_scalar(self, bits: bytes, dtype: DType) -> int:
        """Emit a run-time argument whose value is `bits`."""
        self._scalars.append(bits)
        return self.emit_instruction(Instruction("scalar", dtype, slot=len(self._scalars) - 1))

    def emit_integer(self, value: int, dtype: DType = DType.INT64) -> int:
        return self.emit_scalar(cast_scalar(value, dtype).tobytes(), dtype)

    def emit_operation(self, opcode: str, dtype: DType, *args: int) -> int:
        return self.emit_instruction(Instruction(opcode, dtype, args))

    def emit_instruction(self, instruction: Instruction) -> int:
        consume_budget(_INSTRUCTION_BYTES)
        self._instructions.append(instruction)
        return len(self._instructions) - 1

    def add_store(self, node: Node, index: IndexExpression, instruction: int) -> None:
        """Store the value of `instruction` at `index` in the buffer of `node`."""
        self._stores.append(Store(self._add_access(self.context.buffers[node], index), instruction))

    def store_nodes(self, nodes: Sequence[Node], coordinates: Coordinates) -> None:
        """Compute and store the element at `coordinates` of each of `nodes`."""
        instructions = [self.emit_element(Element(node, coordinates)) for node in nodes]
        for node, instruction in zip(nodes, instructions, strict=True):
            self.add_store(node, flatten_coordinates(self, coordinates, node.shape), instruction)

    def build_loop(
        self,
        reduction_axes: Sequence[int] = (),
        *,
        combiner: Primitive | None = None,
        operand: int = 0,
        second_operand: int = 0,
        predicate: int | None = None,
    ) -> Loop:
        """Return the loop, in which every axis but `reduction_axes` is parallel.

        The keyword arguments are the fields of `Body` with the same names.
        """
        consume_budget(_LOOP_BYTES)
        instructions, stores = tuple(self._instructions), tuple(self._stores)
        axes = [
            Axis(size, tuple(strides[index] for strides in self._access_strides))
            for index, size in enumerate(self._shape)
        ]
        return Loop(
            Body(instructions, stores, combiner, operand, second_operand, predicate),
            merge_axes([axis for index, axis in enumerate(axes) if index not in reduction_axes]),
            tuple(axes[index] for index in reduction_axes),
            tuple(self._accesses),
            tuple(self._scalars),
        )

    def _add_access(self, buffer: Buffer | None, index: IndexExpression) -> int:
        consume_budget(_INSTRUCTION_BYTES + _STRIDE_BYTES * len(self._shape))
        self._accesses.append(Access(buffer, index.offset))
        self._access_strides.append(index.compute_strides(len(self._shape)))
        return len(self._accesses) - 1
