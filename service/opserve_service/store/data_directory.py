"""The data directory: its format marker, its lock, and atomic, durable writes."""

import asyncio
import contextlib
import errno
import fcntl
import hashlib
import logging
import os
import re
import secrets
import shutil
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from opserve_core.errors import Error, LimitError, RequestError, format_value
from opserve_service.store.quota import ENTRY_OVERHEAD_BYTES, Quota

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}")
_DISK_FULL_ERRNOS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
# The subdirectory for files that are still being written.
_PARTIAL_DIRECTORY = "opserve.partial"


def check_name(name: str) -> None:
    """Raise `RequestError` unless `name` is valid for a named tensor or a stored graph."""
    if not _NAME_PATTERN.fullmatch(name):
        raise RequestError(
            "invalid_name",
            f"{format_value(name)} is not a valid name: use up to 128 letters, digits, '_', '.' "
            "and '-', starting with a letter or digit",
        )


def open_data_dir(root: Path, owners: Iterable[str]) -> None:
    """Lock `root` for the lifetime of this process, and create subdirectories for `owners`."""
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock_descriptor = os.open(root / "opserve.lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(lock_descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _initialize_layout(root, owners)
        except BaseException:
            os.close(lock_descriptor)
            raise
    except OSError as error:
        cause = "another service is using it" if isinstance(error, BlockingIOError) else error
        message = f"the data directory {root} cannot be used: {cause}; choose one with --data-dir"
        raise Error("no_store", message) from None


def _initialize_layout(root: Path, owners: Iterable[str]) -> None:
    """Check the format version of `root`, delete partial files, and create what is missing."""
    marker = root / "opserve.format"
    if marker.exists():
        version = marker.read_text(errors="replace").strip()
        if version != str(FORMAT_VERSION):
            raise Error(
                "no_store",
                f"the data directory {root} has format {format_value(version)}, "
                f"and this release reads format {FORMAT_VERSION}",
            )
    shutil.rmtree(root / _PARTIAL_DIRECTORY, ignore_errors=True)
    (root / _PARTIAL_DIRECTORY).mkdir(mode=0o700)
    for owner in owners:
        for subdirectory in ("", owner, f"{owner}/tensors", f"{owner}/graphs"):
            (root / "owners" / subdirectory).mkdir(mode=0o700, exist_ok=True)
        _fsync_path(root / "owners" / owner)
    for path in (root / "owners", root):
        _fsync_path(path)
    # A directory that may be searched but not read cannot be opened, and so cannot be synced.
    with contextlib.suppress(PermissionError):
        _fsync_path(root.parent)
    if not marker.exists():
        _write_atomically(root, marker, lambda path: path.write_text(f"{FORMAT_VERSION}\n"))


class EntryDirectory:
    """The entries of one `kind` that `owner` stores under `root`, one file each, within `quota`.

    A filename is the hash of the entry's name plus `suffix`, so a name is never used as a path.
    `unavailable_reason` is set if the data directory could not be opened.
    """

    def __init__(self, root: Path, owner: str, kind: str, suffix: str, quota: Quota) -> None:
        self._root, self._directory, self._suffix = root, root / "owners" / owner / kind, suffix
        self._quota = quota
        self._charged_bytes: dict[str, int] = {}
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        # For each file that could not be read at startup, the cause. Its entry's name is unknown.
        self._damaged_files: dict[Path, str] = {}
        self.unavailable_reason: str | None = None

    def get_path(self, name: str) -> Path:
        digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()
        return self._directory / (digest + self._suffix)

    def get_lock(self, name: str) -> asyncio.Lock:
        """Return the lock to hold while accessing the file of `name`, so memory and disk agree."""
        return self._locks.setdefault(name, asyncio.Lock())

    def check_available(self) -> None:
        if self.unavailable_reason:
            raise RequestError("no_store", self.unavailable_reason)

    def is_damaged(self, name: str) -> bool:
        """Return whether `name` has a file that could not be read at startup."""
        return bool(self._damaged_files) and self.get_path(name) in self._damaged_files

    def check_readable(self, name: str) -> None:
        """Raise an `Error` if there is no store, or if `is_damaged` is true for `name`."""
        self.check_available()
        if self.is_damaged(name):
            raise make_read_error(name, self._damaged_files[self.get_path(name)])

    def read_entries[T](
        self, read_file: Callable[[Path], tuple[str, T, int]]
    ) -> Iterator[tuple[str, T]]:
        """Yield the name and entry in each file, and charge the entry to the quota.

        `read_file` returns a file's name, entry and size in bytes. A file for which it raises is
        logged and recorded as damaged, but not deleted.
        """
        for path in sorted(self._directory.glob(f"*{self._suffix}")):
            try:
                name, entry, nbytes = read_file(path)
                if path != self.get_path(name):
                    raise ValueError(f"{format_value(name)} belongs in {self.get_path(name).name}")
                self._set_charged_bytes(name, ENTRY_OVERHEAD_BYTES + nbytes)
                yield name, entry
            except Exception as error:
                logger.error("%s cannot be read: %r", path, error)
                self._damaged_files[path] = str(error)

    def reserve_entry(self, name: str, nbytes: int) -> AbstractContextManager[None]:
        """Reserve the additional quota that creating or replacing `name` with `nbytes` needs."""
        charged_bytes = self._charged_bytes.get(name, 0)
        return self._quota.reserve_bytes(ENTRY_OVERHEAD_BYTES + nbytes - charged_bytes)

    async def write_entry(
        self, name: str, nbytes: int, write_file: Callable[[Path], object]
    ) -> None:
        """Atomically replace the file of `name`, charging `nbytes` to the quota.

        `write_file` is called on a thread, with a temporary path.
        """
        try:
            with self.reserve_entry(name, nbytes):
                await asyncio.to_thread(
                    _write_atomically, self._root, self.get_path(name), write_file
                )
            self._set_charged_bytes(name, ENTRY_OVERHEAD_BYTES + nbytes)
            self._damaged_files.pop(self.get_path(name), None)
        except OSError as error:
            error_type = LimitError if error.errno in _DISK_FULL_ERRNOS else Error
            message = f"{format_value(name)} was not stored: {error}"
            raise error_type("store_failed", message) from None

    async def remove_entry(self, name: str) -> None:
        """Durably delete the file of `name`, and release its quota."""
        try:
            self.get_path(name).unlink(missing_ok=True)
            self._damaged_files.pop(self.get_path(name), None)
            self._set_charged_bytes(name, 0)
            await asyncio.to_thread(_fsync_path, self._directory)
        except OSError as error:
            raise Error("store_failed", f"{format_value(name)} was not deleted: {error}") from None

    def _set_charged_bytes(self, name: str, nbytes: int) -> None:
        self._quota.used_bytes += nbytes - self._charged_bytes.pop(name, 0)
        if nbytes:
            self._charged_bytes[name] = nbytes


def make_read_error(name: str, cause: object) -> Error:
    """Return the error for the entry `name`, whose file is damaged or unreadable for `cause`."""
    return Error(
        "store_failed",
        f"the file of {format_value(name)} cannot be read: {cause}; store it again, or delete it",
    )


def _write_atomically(root: Path, target: Path, write_file: Callable[[Path], object]) -> None:
    """Call `write_file` on a temporary path under `root`, then sync and rename it to `target`."""
    temporary_path = root / _PARTIAL_DIRECTORY / secrets.token_hex(16)
    try:
        write_file(temporary_path)
        _fsync_path(temporary_path)
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)
    _fsync_path(target.parent)


def _fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _fsync_descriptor(descriptor)
    finally:
        os.close(descriptor)


def _fsync_descriptor(descriptor: int) -> None:
    """Flush the file of `descriptor` to permanent storage."""
    if sys.platform == "darwin":  # There, `fsync` leaves the data in the drive's cache.
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            # Network file systems support only `fsync`.
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):
                raise
    os.fsync(descriptor)
