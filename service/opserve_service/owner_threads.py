"""The event loop's default executor, in which no owner waits for threads that another occupies."""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar

# The owner of the request that the current task serves. `asyncio.to_thread` cannot pass one.
request_owner = ContextVar[str | None]("request_owner", default=None)


class OwnerThreadPools(ThreadPoolExecutor):
    """Runs each function in the thread pool of `request_owner`. Threads start on demand.

    asyncio requires the base class of a default executor, but its own threads are never started.
    """

    def __init__(self) -> None:
        super().__init__()
        self._pools = defaultdict[str | None, ThreadPoolExecutor](ThreadPoolExecutor)

    def submit[**P, T](
        self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[T]:
        return self._pools[request_owner.get()].submit(function, *args, **kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for pool in self._pools.values():
            pool.shutdown(wait, cancel_futures=cancel_futures)
