"""Sorts rows in place with NumPy, on the thread pool."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from opserve_core.dtypes import Array
from opserve_kernels.cpu.thread_pool import ThreadPool
from opserve_kernels.schedule.extern_calls import StridedView

# Fewer elements are sorted in the time that a thread takes to wake up.
_MIN_JOB_ELEMENTS = 1 << 14
# More elements take longer than a time slice.
_MAX_JOB_ELEMENTS = 1 << 21


def sort_rows(
    pool: ThreadPool, views: Sequence[StridedView], addresses: Sequence[int]
) -> Iterator[None]:
    """Sort the one contiguous array of `views` along its last axis, yielding between time slices.

    Rows that are too long for one job are first partitioned about their medians, repeatedly.
    """
    (view,) = views
    address = addresses[view.base_index] + view.byte_offset
    memory = (ctypes.c_char * view.extent_bytes).from_address(address)
    array = np.frombuffer(memory, view.dtype.numpy).reshape(-1, view.shape[-1])
    elements_per_thread = -(-array.size // pool.thread_count)
    job_elements = min(max(elements_per_thread, _MIN_JOB_ELEMENTS), _MAX_JOB_ELEMENTS)
    partitions = [array]
    while partitions[0].shape[1] > 1.5 * job_elements:
        median = partitions[0].shape[1] // 2
        jobs = [partial(row.partition, median) for rows in partitions for row in rows]
        yield from _run_jobs(pool, jobs)
        yield
        partitions = [half for rows in partitions for half in (rows[:, :median], rows[:, median:])]
    chunks = (chunk for rows in partitions for chunk in _split_rows(rows, job_elements))
    yield from _run_jobs(pool, [chunk.sort for chunk in chunks])


def _split_rows(rows: Array, chunk_elements: int) -> Iterator[Array]:
    """Yield consecutive chunks of `rows`, each of about `chunk_elements` and at least one row."""
    row_count = -(-chunk_elements // rows.shape[1])
    return (rows[first : first + row_count] for first in range(0, len(rows), row_count))


def _run_jobs(pool: ThreadPool, jobs: Sequence[Callable[[], object]]) -> Iterator[None]:
    """Run `jobs`, one on each thread of `pool` at a time, and yield between those rounds."""
    for first in range(0, len(jobs), pool.thread_count):
        if first:
            yield
        pool.run_parallel(jobs[first : first + pool.thread_count])
