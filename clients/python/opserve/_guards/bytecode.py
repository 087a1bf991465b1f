"""Selects the instructions to monitor. A loop that only uses local variables is left out."""

import dis
import itertools
import types

# Replaces the `GET_ITER` before an unmonitored loop. Its `argval` names the loop's variables.
ENTER_LOOP = "ENTER_LOOP"
# These read nothing but their operands, unless they call a special method, which has its own frame.
_LOCAL_OPNAME_PREFIXES = (
    *("LOAD_FAST", "STORE_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "UNPACK_SEQUENCE", "LIST_APPEND"),
    *("BINARY_OP", "BINARY_SUBSCR", "COMPARE_OP", "UNARY_", "TO_BOOL", "COPY", "SWAP"),
    *("FOR_ITER", "JUMP_", "POP_JUMP_", "POP_TOP", "NOP", "NOT_TAKEN", "EXTENDED_ARG"),
)


def select_instructions(code: types.CodeType) -> dict[int, dis.Instruction]:
    """Return the instructions of `code` that need monitoring, by offset."""
    instructions = list(dis.Bytecode(code))
    selected = {x.offset: x for x in instructions}
    for previous, head in itertools.pairwise(instructions):
        if (previous.opname, head.opname) != ("GET_ITER", "FOR_ITER"):
            continue
        body = [x for x in instructions if head.offset <= x.offset < head.argval]
        if all(x.opname.startswith(_LOCAL_OPNAME_PREFIXES) for x in body):
            names = {name for x in body for name in _get_local_names(x)}
            selected[previous.offset] = previous._replace(opname=ENTER_LOOP, argval=sorted(names))
            for instruction in body:
                del selected[instruction.offset]
    return selected


def _get_local_names(instruction: dis.Instruction) -> tuple[str, ...]:
    if "LOAD_FAST" not in instruction.opname:
        return ()
    return instruction.argval if type(instruction.argval) is tuple else (instruction.argval,)
