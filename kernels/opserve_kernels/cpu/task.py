"""The unit of work that the CPU back end schedules and its thread pool runs."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Protocol

from opserve_core.dtypes import Array
from opserve_kernels.cpu.target import Target


class CompilableKernel(Hashable, Protocol):
    """A kernel variant. Equal ones share their machine code."""

    def generate_source(self, target: Target) -> str:
        """Return the LLVM IR, for `target`, of a function that runs one chunk."""


@dataclass(frozen=True)
class KernelTask:
    """Runs `chunk_count` chunks of `kernel` on up to `thread_count` threads.

    A chunk that reports a NaN sets the flag at `flag_index`. `chunk_cost` estimates the time of one
    chunk, in basic instructions on one element.
    """

    kernel: CompilableKernel
    argument_table: Array
    chunk_count: int
    thread_count: int
    flag_index: int
    chunk_cost: int
