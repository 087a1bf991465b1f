"""Cancels a request's work at its timeout, or when its client disconnects."""

import asyncio
from types import TracebackType

from opserve_core.errors import DeadlineError
from opserve_service.http.context import RequestContext, make_disconnect_error

# Listening for a disconnect needs a task, which would add a tenth to the time of a small request,
# and the timeout needs a timer. So both start only after this delay, which repeats until the body
# has been read.
_LISTEN_DELAY_SECONDS = 0.05


class CancellationScope:
    """An `asyncio.timeout` of `timeout_seconds` that also expires if the client disconnects.

    It raises `DeadlineError` for the timeout, and `RequestError` for a disconnect of `context`.
    """

    def __init__(self, context: RequestContext, timeout_seconds: float) -> None:
        self._context, self._timeout_seconds = context, timeout_seconds
        self._loop = asyncio.get_running_loop()
        self._timeout, self._deadline = asyncio.Timeout(None), self._loop.time() + timeout_seconds
        self._is_disconnected = False

    async def __aenter__(self) -> None:
        await self._timeout.__aenter__()
        # The timer that starts the listening task, and later that task.
        self._listener: asyncio.TimerHandle | asyncio.Task[None] = self._loop.call_later(
            min(self._timeout_seconds, _LISTEN_DELAY_SECONDS), self._start_listening
        )

    async def __aexit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._listener.cancel()
        try:
            await self._timeout.__aexit__(error_type, error, traceback)
        except TimeoutError:
            if self._is_disconnected:
                raise make_disconnect_error() from None
            message = f"the request was stopped at its timeout of {self._timeout_seconds:g} s"
            raise DeadlineError("timeout", message) from None

    def _start_listening(self) -> None:
        if self._timeout.when() is None:
            self._timeout.reschedule(self._deadline)
        if self._context.has_more_body:  # The listener would consume the body's messages.
            self._listener = self._loop.call_later(_LISTEN_DELAY_SECONDS, self._start_listening)
        else:
            self._listener = self._loop.create_task(self._expire_on_disconnect())

    async def _expire_on_disconnect(self) -> None:
        while (await self._context.receive())["type"] != "http.disconnect":
            pass
        if not self._timeout.expired():
            self._is_disconnected = True
            self._timeout.reschedule(self._loop.time())
