"""Exponential backoff with jitter. Retries are always safe: ops are pure, and PUT is idempotent."""

import random
import time

from opserve._transport.base import ConnectError
from opserve._transport.messages import Request, StreamingResponse
from opserve_core.errors import DeadlineError, UnavailableError

# All durations are in seconds.
DEFAULT_RETRY_TIMEOUT = 60
# If a service has never responded, a wrong URL is more likely than a slow start.
_INITIAL_RETRY_TIMEOUT = 2
_INITIAL_BACKOFF, _MAX_BACKOFF = 0.05, 2
# A call waits this long past its timeout, so that the service's own 504 normally arrives first.
_DEADLINE_GRACE = 0.5
_RETRYABLE_STATUSES = 429, 502, 503
_GATEWAY_STATUSES = 502, 503, 504


class RetryDeadlineError(DeadlineError, UnavailableError):
    """The service was unavailable, and the call's timeout left no time for another attempt."""


class RetryState:
    """The attempts of one call, which end `retry_seconds` after its first failure.

    With a `timeout`, `deadline` is the value of `time.monotonic` at which the call is abandoned.
    `may_have_executed` is whether the service may have acted on an attempt that failed.
    """

    deadline: float | None = None
    may_have_executed = False
    _first_failure_time: float | None = None
    _backoff = _INITIAL_BACKOFF

    def __init__(self, retry_seconds: float, timeout: float | None) -> None:
        self._retry_seconds, self._timeout = retry_seconds, timeout
        if timeout is not None:
            self.deadline = time.monotonic() + timeout + _DEADLINE_GRACE

    def get_response_delay(self, request: Request, response: StreamingResponse) -> float | None:
        """Return the delay before retrying `request`, or None if its `response` is final."""
        if request.method == "DELETE" and _is_gateway_failure(response):
            self.may_have_executed = True
        elif response.status not in _RETRYABLE_STATUSES:
            return None
        retry_after = response.headers.get("retry-after", "")
        min_delay = int(retry_after) if retry_after.isdecimal() else 0
        failure = f"the last response had status {response.status}"
        return self._compute_delay(self._retry_seconds, min_delay, failure)

    def get_connection_error_delay(self, error: OSError, url: str, *, has_responded: bool) -> float:
        """Return the delay before retrying after `error`, or raise the call's final error.

        `has_responded` is whether the service at `url` has responded to any earlier request.
        """
        if self._is_past_timeout(time.monotonic()):
            message = f"no complete response from opserve at {url} within the timeout"
            raise DeadlineError("timeout", f"{message} of {self._timeout:g} s") from None
        self.may_have_executed |= not isinstance(error, ConnectError)
        retry_seconds = self._retry_seconds
        if not has_responded:
            retry_seconds = min(retry_seconds, _INITIAL_RETRY_TIMEOUT)
        failure = f"no response from opserve at {url}: {str(error) or repr(error)}"
        if (delay := self._compute_delay(retry_seconds, 0, failure)) is None:
            raise UnavailableError("unreachable", failure) from None
        return delay

    def _compute_delay(self, retry_seconds: float, min_delay: float, failure: str) -> float | None:
        """Return a delay of at least `min_delay`, or None if it would exceed `retry_seconds`.

        If it would exceed the timeout, raise `RetryDeadlineError` with the message `failure`.
        """
        now = time.monotonic()
        self._first_failure_time = self._first_failure_time or now
        delay = min_delay + random.uniform(self._backoff / 2, self._backoff)
        self._backoff = min(2 * self._backoff, _MAX_BACKOFF)
        if now + delay >= self._first_failure_time + retry_seconds:
            return None
        if self._is_past_timeout(now + delay):
            message = f"the timeout of {self._timeout:g} s leaves no time for a retry; {failure}"
            raise RetryDeadlineError("timeout", message) from None
        return delay

    def _is_past_timeout(self, monotonic_time: float) -> bool:
        return self.deadline is not None and monotonic_time >= self.deadline - _DEADLINE_GRACE


def _is_gateway_failure(response: StreamingResponse) -> bool:
    """Return whether `response` is from a proxy, which may have forwarded the request."""
    return response.status in _GATEWAY_STATUSES and response.parse_error() is None
