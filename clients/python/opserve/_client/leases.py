"""Renews the leases of kept tensors while their Refs are alive, and releases them afterwards."""

import itertools
import math
import os
import threading
import time
from collections import deque
from collections.abc import Iterable

from opserve._transport.base import Transport
from opserve._transport.messages import Request
from opserve_core.protocol.json_encoder import encode_json

# A release is attached to the next request, or sent separately after about this many seconds.
_POLL_INTERVAL = 0.25
# This many names fit well within the size limit of an HTTP header.
MAX_RELEASES_PER_REQUEST = 128
_CLOSE_TIMEOUT = 5
# An update is sent again after this many seconds, so that a dead connection cannot stop renewals.
_UPDATE_TIMEOUT = 30


class LeaseManager:
    """Tracks the leases of one client. It uses a thread, so it works with and without asyncio."""

    def __init__(self, transport: Transport) -> None:
        self.pending_releases: deque[str] = deque()
        self._transport = transport
        self._leased_names: set[str] = set()
        self._lease_seconds = math.inf
        self._keep_ids = map(f"{os.urandom(10).hex()}{{:x}}".format, itertools.count())
        # True if a request has drained `pending_releases` since the last poll.
        self._was_drained = False
        self._close_event = threading.Event()
        self._start_lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def add_lease(self, name: str, lease_seconds: float) -> None:
        """Start renewing the tensor `name`, whose lease lasts for `lease_seconds`."""
        self._leased_names.add(name)
        self._lease_seconds = lease_seconds
        if self._thread is None:
            self._start_thread()

    def create_keep_id(self) -> str:
        """Return a unique id for a request that keeps tensors."""
        return next(self._keep_ids)

    def queue_releases(self, names: Iterable[str]) -> None:
        """Release `names`, which are refs or keep ids, with the next request or soon after."""
        self.pending_releases.extend(names)
        self._start_thread()

    def take_pending_releases(self, max_count: int) -> list[str]:
        """Remove and return up to `max_count` names for a request to release.

        If that request fails, the caller must pass them to `queue_releases`.
        """
        names: list[str] = []
        try:
            while self.pending_releases and len(names) < max_count:
                names.append(self.pending_releases.popleft())
        except IndexError:  # Another thread removed the last name.
            pass
        self._was_drained = len(names) < max_count
        self._leased_names.difference_update(names)
        return names

    def close(self) -> None:
        """Release every lease, waiting at most `_CLOSE_TIMEOUT` seconds for the service."""
        self._close_event.set()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(_CLOSE_TIMEOUT)

    def _start_thread(self) -> None:
        with self._start_lock:
            if self._thread is None:
                thread = threading.Thread(target=self._run_renewal_loop, daemon=True)
                thread.start()
                self._thread = thread

    def _run_renewal_loop(self) -> None:
        """Renew leases after a quarter of their duration, and send releases, until `close`."""
        # Unlike the monotonic clock, the wall clock advances while this machine is suspended.
        last_renewal_time = time.time()
        while not self._close_event.wait(min(_POLL_INTERVAL, self._lease_seconds / 8)):
            is_due = abs(time.time() - last_renewal_time) > self._lease_seconds / 4
            if (is_due and self._leased_names) or (self.pending_releases and not self._was_drained):
                releases = self.take_pending_releases(len(self.pending_releases))
                if not self._send_update(list(self._leased_names) if is_due else [], releases):
                    self.pending_releases.extend(releases)
                elif is_due:
                    last_renewal_time = time.time()
            self._was_drained = False
        self._send_update([], [*self._leased_names, *self.pending_releases])

    def _send_update(self, renewals: list[str], releases: list[str]) -> bool:
        """Send `renewals` and `releases` in one request, and return whether it succeeded."""
        body = encode_json({"renew": renewals, "release": releases})
        request = Request(
            "POST", "/v1/leases", {"content-length": str(len(body))}, [body], len(body)
        )
        try:
            return self._transport.send(request, time.monotonic() + _UPDATE_TIMEOUT).status == 200
        except OSError:
            return False
