"""Passes a case to other processes as memory-mapped files. A pipe takes seconds per gigabyte."""

import pickle
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.workloads.case import BenchmarkCase


@dataclass(frozen=True)
class MappedCase:
    """A pickled `BenchmarkCase` whose arrays are in `files`."""

    pickled: bytes
    files: tuple[Path, ...]

    def open(self) -> BenchmarkCase:
        buffers = [np.memmap(file, mode="r").data for file in self.files]
        case: BenchmarkCase = pickle.loads(self.pickled, buffers=buffers)
        return case


@contextmanager
def write_mapped_case(case: BenchmarkCase) -> Iterator[MappedCase]:
    """Write `case` to temporary files. It can be opened until the block ends; mappings persist."""
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(case, protocol=5, buffer_callback=buffers.append)
    with tempfile.TemporaryDirectory() as directory:
        files = tuple(Path(directory, str(index)) for index in range(len(buffers)))
        for file, buffer in zip(files, buffers, strict=True):
            file.write_bytes(buffer.raw())
        yield MappedCase(pickled, files)
