"""Pickles programs while they are planned, so that the event loop only copies their bytes."""

import io
import pickle
from collections.abc import Buffer, Callable
from typing import Any

from opserve_core.ir.budget import consume_budget
from opserve_kernels.schedule.program import Program
from opserve_service.settings import Settings

# For each byte of a pickle, the memory of its buffer and of the pickler's memo.
_PICKLING_MEMORY_PER_BYTE = 8
_MIN_PROGRAM_CACHE_BYTES = 8 << 20


def get_program_cache_bytes(settings: Settings) -> int:
    """Return the total size of the pickled programs that one cache may hold under `settings`."""
    return max(settings.memory_bytes // 64, _MIN_PROGRAM_CACHE_BYTES)


class _BudgetedBuffer(io.BytesIO):
    """Counts each frame of a pickle against the planning budget, which also releases the GIL."""

    def write(self, data: Buffer, /) -> int:
        nbytes = super().write(data)
        consume_budget(_PICKLING_MEMORY_PER_BYTE * nbytes)
        return nbytes


def pickle_with_budget(value: object) -> bytes:
    """Return the pickle of `value`, within the current planning budget."""
    pickle.dump(value, buffer := _BudgetedBuffer(), pickle.HIGHEST_PROTOCOL)
    return buffer.getvalue()


class SerializedProgram:
    """The pickle of `program`. Unpickling this object returns the `Program` itself.

    Unlike the program's tasks, it adds nothing to the time of a garbage collection.
    """

    def __init__(self, program: Program[Any]) -> None:
        self._data = pickle_with_budget(program)
        self.nbytes, self.workspace_bytes = len(self._data), program.workspace_bytes

    def __reduce__(self) -> tuple[Callable[[bytes], Any], tuple[bytes]]:
        return pickle.loads, (self._data,)
