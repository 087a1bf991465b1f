"""Bounds blocking work by a deadline, which is a value of `time.monotonic`."""

import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from concurrent.futures import Future

# In seconds. Some platforms reject a socket timeout of 2**31 milliseconds or more.
_MAX_WAIT = 2_000_000


def get_remaining_seconds(deadline: float) -> float:
    """Return the positive time until `deadline`, or raise `TimeoutError` if it has passed."""
    if (remaining_seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError("timed out")
    return min(remaining_seconds, _MAX_WAIT)


def run_in_daemon_thread[T](function: Callable[[], T]) -> "Future[T]":
    """Start `function`, which cannot be interrupted, and return the future of its result.

    Unlike an executor's thread, this one delays neither `asyncio.run` nor interpreter exit if the
    caller stops waiting.
    """
    from concurrent.futures import Future  # Imported here because it loads `logging`.

    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def set_outcome() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=set_outcome, daemon=True).start()
    return future
