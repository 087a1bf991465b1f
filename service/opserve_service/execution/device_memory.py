"""Retries a run that lacks memory on a GPU or a Ray node, after evicting expired tensors there."""

from collections.abc import Awaitable, Callable

from opserve_core.errors import BusyError, Error, LimitError
from opserve_service.store.owners import OwnerStore
from opserve_service.workers.base import Worker

# A device does not report how much memory it lacks, so each retry follows the eviction of this
# fraction of the run's memory. A smaller one evicts less in excess, and needs more retries.
_EVICTED_FRACTION = 1 / 16
_GPU_MEMORY_CODE, _NODE_QUOTA_CODE = "out_of_memory", "too_much_kept"


async def retry_with_eviction[T](
    run: Callable[[], Awaitable[T]],
    error: Error,
    worker: Worker,
    owner_store: OwnerStore,
    required_bytes: int,
) -> T:
    """Return the result of `run`, which needs `required_bytes` of `worker` and raised `error`.

    Raise the last error unless it is a lack of memory that evicting expired tensors resolves. A
    node has a limit for each owner, so there the tensors of `owner_store` are evicted first.
    """
    table, step_bytes = owner_store.leased_tensors.table, int(required_bytes * _EVICTED_FRACTION)
    for owner in [None] if error.code == _GPU_MEMORY_CODE else [owner_store.owner, None]:
        for location in worker.get_block_owners():
            while _is_memory_error(error) and table.reclaim_device_memory(
                location, step_bytes, owner
            ):
                error.__traceback__ = None  # Its frames reference the failed run's outputs.
                try:
                    return await run()
                except (BusyError, LimitError) as retry_error:
                    error = retry_error
    raise error


def _is_memory_error(error: Error) -> bool:
    return isinstance(error, BusyError) or error.code in (_GPU_MEMORY_CODE, _NODE_QUOTA_CODE)
