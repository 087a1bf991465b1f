"""Bounded caches of compiled kernels: binaries on disk, and loaded functions in memory."""

import contextlib
import functools
import hashlib
import io
import os
import pickle
import tempfile
import time
from collections.abc import Callable, Generator, Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path

import opserve_core
import opserve_kernels
from opserve_core.lru import LRUCache
from opserve_kernels.runtime.compile_pool import CompilePool

# A binary takes about 5 KiB.
MAX_BINARIES = 8192
MAX_LOADED_KERNELS = 2048
# Pruning lists the whole directory, so it runs only for one in this many keys.
_PRUNE_INTERVAL = 256
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_SOURCE_SUFFIXES = (".py", ".cu", ".cuh")


@dataclass(frozen=True)
class CacheEntry:
    """The file at `path`, with a binary after its checksum. None disables the cache.

    A corrupt file or an unusable directory causes a recompilation, never an error.
    """

    path: Path | None

    def read_binary(self) -> bytes | None:
        """Return the stored binary, or None if it is missing or corrupt."""
        if self.path is not None:
            with contextlib.suppress(OSError):
                content = self.path.read_bytes()
                checksum, binary = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
                if _compute_checksum(self.path, binary) == checksum:
                    with contextlib.suppress(OSError):
                        os.utime(self.path)
                    return binary
        return None

    def build_binary[K](self, compile_kernel: Callable[[K], bytes], kernel: K) -> bytes:
        """Store and return `compile_kernel(kernel)`."""
        binary = compile_kernel(kernel)
        if self.path is not None:
            with contextlib.suppress(OSError):
                _write_binary(self.path, binary)
                if int(self.path.stem, 16) % _PRUNE_INTERVAL == 0:
                    _prune_binaries(self.path.parent)
        return binary


class BinaryCache:
    """Stores binaries in `directory`, if any. `toolchain` names the compiler and its options.

    A key covers the kernel and the code that generates its source, so a lookup generates nothing.
    """

    def __init__(self, directory: Path | None, toolchain: str) -> None:
        self._directory, self._key_prefix = directory, _hash_generator_code() + toolchain.encode()

    def get_entry(self, kernel: object) -> CacheEntry:
        """Return the entry of the picklable `kernel`."""
        if self._directory is None:
            return CacheEntry(None)
        pickler = pickle.Pickler(pickled_kernel := io.BytesIO())
        pickler.fast = True  # Without the memo, the bytes do not depend on object identities.
        pickler.dump(kernel)
        key = hashlib.sha256(self._key_prefix + pickled_kernel.getvalue())
        return CacheEntry(self._directory / f"{key.hexdigest()}.o")


class KernelLoader[K: Hashable, F]:
    """Loads kernels with `load_binary`, from `cache` or else from `compile_kernel`.

    `compile_kernel` runs in a process of `pool`, for the `owner` at the time of the call, or in
    this process if `pool` is None. `blocking_seconds` is the total time spent loading in this
    process. `wait_count` counts the yield points at which a caller was waiting for a kernel.
    """

    def __init__(
        self,
        compile_kernel: Callable[[K], bytes],
        load_binary: Callable[[bytes], F],
        cache: BinaryCache,
        pool: CompilePool | None,
    ) -> None:
        self.blocking_seconds, self.wait_count = 0.0, 0
        self.owner: Hashable = None
        self._compile_kernel, self._load_binary = compile_kernel, load_binary
        self._cache, self._pool = cache, pool
        self._functions = LRUCache[K, F](MAX_LOADED_KERNELS)

    def load(self, kernels: Iterable[K]) -> Generator[None, None, list[F]]:
        """Return the function of each of `kernels`, yielding at least once for each new one."""
        functions = []
        for kernel in kernels:
            if (function := self._functions.get(kernel)) is None:
                function = yield from self._load_kernel(kernel)
            functions.append(function)
        return functions

    def _load_kernel(self, kernel: K) -> Generator[None, None, F]:
        with self._measure_blocking():
            entry = self._cache.get_entry(kernel)
            binary = entry.read_binary()
        if binary is None:
            build_binary = functools.partial(entry.build_binary, self._compile_kernel, kernel)
            binary = yield from self._compile_binary(kernel, build_binary)
        # Another caller may have waited for the same compilation, and loaded it.
        if (function := self._functions.get(kernel)) is None:
            with self._measure_blocking():
                function = self._load_binary(binary)
                self._functions.put(kernel, function)
        yield
        return function

    def _compile_binary(
        self, kernel: K, build_binary: Callable[[], bytes]
    ) -> Generator[None, None, bytes]:
        if self._pool is None:
            with self._measure_blocking():
                return build_binary()
        with self._pool.submit(kernel, build_binary, self.owner) as compilation:
            while (binary := self._pool.poll_binary(compilation)) is None:
                self.wait_count += 1
                yield
        return binary

    @contextlib.contextmanager
    def _measure_blocking(self) -> Generator[None]:
        start_time = time.perf_counter()
        yield
        self.blocking_seconds += time.perf_counter() - start_time


@functools.cache
def _hash_generator_code() -> bytes:
    """Return a hash of the source files of the packages that generate kernels."""
    digest = hashlib.sha256()
    for package in (opserve_core, opserve_kernels):
        for directory, subdirectories, names in os.walk(package.__path__[0]):
            subdirectories.sort()
            for name in sorted(names):
                if name.endswith(_SOURCE_SUFFIXES):
                    digest.update(Path(directory, name).read_bytes())
    return digest.digest()


def _compute_checksum(path: Path, binary: bytes) -> bytes:
    """Return a checksum of `binary` and the key in `path`, which another kernel's file fails."""
    return hashlib.sha256(path.name.encode() + binary).digest()


def _write_binary(path: Path, binary: bytes) -> None:
    """Atomically write `binary` after its checksum to `path`. A failure leaves no new file."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".o", delete_on_close=False) as file:
        file.write(_compute_checksum(path, binary) + binary)
        file.close()
        Path(file.name).replace(path)


def _prune_binaries(directory: Path) -> None:
    """Delete the least recently used binaries in `directory` beyond `MAX_BINARIES`."""
    paths = list(directory.glob("*.o"))
    if len(paths) > MAX_BINARIES:
        for path in sorted(paths, key=lambda path: path.stat().st_mtime)[:-MAX_BINARIES]:
            path.unlink()
