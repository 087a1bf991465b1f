"""Non-blocking logging: one JSON object per line on standard error.

A background thread writes the records, so a stalled reader causes the oldest ones to be dropped
and never delays a request.
"""

import contextlib
import logging
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterator
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

import orjson

_FLUSH_INTERVAL_SECONDS = 0.05
_SHUTDOWN_TIMEOUT_SECONDS = 1

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
_pending_records: deque[dict[str, Any]] = deque(maxlen=10_000)


def write_record(level: str, event: str, fields: dict[str, Any]) -> None:
    """Queue a record with `level`, `event` and the additional `fields`.

    The access log calls this directly, because `logging` would take a fifth of a small call's time.
    """
    _pending_records.append({"time": time.time(), "level": level, "event": event, **fields})


class _JsonHandler(logging.Handler):
    """Forwards the records of `logging` to `write_record`."""

    def emit(self, record: logging.LogRecord) -> None:
        fields = {"request_id": current_id} if (current_id := request_id.get()) else {}
        if record.exc_info:
            lines = traceback.format_exception(*record.exc_info)
            fields["traceback"] = _escape_surrogates("".join(lines))
        event = _escape_surrogates(record.getMessage().strip())
        write_record(record.levelname.lower(), event, fields)


@contextlib.contextmanager
def configure_logging(level: str) -> Iterator[None]:
    """Write this process's log records of `level` and above, and flush them on exit."""
    logging.basicConfig(level=logging.WARNING, handlers=[handler := _JsonHandler()], force=True)
    handler.setLevel(level.upper())
    logging.getLogger(__package__).setLevel(level.upper())
    stop_event = threading.Event()
    thread = threading.Thread(target=_run_writer_loop, args=[stop_event], daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join(_SHUTDOWN_TIMEOUT_SECONDS)


def _run_writer_loop(stop_event: threading.Event) -> None:
    """Write queued records in batches, until `stop_event` is set and the queue is empty."""
    # This bypasses `sys.stderr`, whose lock a blocked thread would still hold when Python exits.
    with open(sys.stderr.fileno(), "wb", buffering=0, closefd=False) as stream:
        while not stop_event.wait(_FLUSH_INTERVAL_SECONDS) or _pending_records:
            if records := [_pending_records.popleft() for _ in range(len(_pending_records))]:
                with contextlib.suppress(OSError):
                    stream.write(b"".join(map(_encode_record, records)))


def _encode_record(record: dict[str, Any]) -> bytes:
    record["time"] = datetime.fromtimestamp(record["time"], UTC)
    return orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE | orjson.OPT_UTC_Z)


def _escape_surrogates(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
