"""Emits a loop body through a backend's `Value` class."""

from collections.abc import Mapping

import numpy as np

from opserve_core.dtypes import DType, Number
from opserve_kernels.loop_ir.instructions import Body
from opserve_kernels.scalar.arithmetic import (
    apply_opcode,
    from_storage,
    get_storage_dtype,
    to_storage,
)
from opserve_kernels.scalar.value import Value


class BodyEmitter[V: Value]:
    """Emits the instructions of `body` for one loop iteration, each on its first use.

    `emitter[index]` returns the value of an instruction. `combiner_results` maps each opcode that
    reads the combiner's result to its value. A backend implements the four `emit_*` methods.
    """

    def __init__(self, body: Body, combiner_results: Mapping[str, V]) -> None:
        self.body = body
        self.emitted_values = {
            index: combiner_results[instruction.opcode]
            for index, instruction in enumerate(body.instructions)
            if instruction.opcode in combiner_results
        }

    def __getitem__(self, index: int) -> V:
        if index not in self.emitted_values:
            self.emitted_values[index] = self._emit_instruction(index)
        return self.emitted_values[index]

    def _emit_instruction(self, index: int) -> V:
        opcode, dtype, operand_indices, slot, bits = self.body.instructions[index]
        operands = [None if operand is None else self[operand] for operand in operand_indices]
        match opcode:
            case "load":
                return self.emit_load(slot, dtype, *operands)
            case "index":
                return self.emit_index(slot)
            case "scalar":
                return self.emit_scalar(slot, dtype)
            case "reinterpret":
                assert operands[0] and operand_indices[0] is not None
                raw = to_storage(operands[0], self.body.instructions[operand_indices[0]].dtype)
                return from_storage(raw.reinterpret(get_storage_dtype(dtype)), dtype)
            case "literal":
                number = np.frombuffer(bits, dtype.numpy).item()
                return self.emit_constant(number, dtype.compute_dtype)
        return apply_opcode(opcode, dtype, [operand for operand in operands if operand])

    def emit_load(
        self, access: int, dtype: DType, mask: V | None = None, indirect_offset: V | None = None
    ) -> V:
        """Load the `dtype` element at the offset of `access` plus `indirect_offset`.

        Where `mask` is false, memory is not read and the result is zero.
        """
        raise NotImplementedError

    def emit_index(self, access: int) -> V:
        """Return the element offset of `access` in this iteration."""
        raise NotImplementedError

    def emit_scalar(self, slot: int, dtype: DType) -> V:
        """Return the loop's run-time scalar at index `slot`, whose type is `dtype`."""
        raise NotImplementedError

    def emit_constant(self, number: Number, dtype: DType) -> V:
        """Return `number` as a constant of `dtype`."""
        raise NotImplementedError
