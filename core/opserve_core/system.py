"""The memory and CPUs that this process may use under cgroups, and formatting of byte counts."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_PROCESS_DIRECTORY = Path("/proc/self")


def get_available_cpu_count() -> int:
    """Return the number of CPUs in this process's affinity mask, capped by its cgroups' quotas."""
    cpu_count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for directory in _find_cgroup_directories("cpu"):
        for filenames in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            match _read_integers(directory, *filenames):
                case [quota, period] if quota > 0:
                    cpu_count = min(cpu_count, math.ceil(quota / period))
    return cpu_count


def get_available_memory() -> int:
    """Return the machine's physical memory in bytes, capped by this process's cgroups' limits."""
    limits = [
        limit
        for directory in _find_cgroup_directories("memory")
        for filename in ("memory.max", "memory.limit_in_bytes")
        for limit in _read_integers(directory, filename)
    ]
    return min([psutil.virtual_memory().total, *limits])


def _find_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroups for `controller`, and of their ancestors.

    A container mounts only a subtree of each hierarchy, which hides the ancestors above it.
    """
    cgroup_paths = {}
    for line in _read_process_lines("cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers:
            cgroup_paths["cgroup2"] = PurePosixPath(path)
        elif controller in controllers.split(","):
            cgroup_paths["cgroup"] = PurePosixPath(path)
    for line in _read_process_lines("mountinfo"):
        fields = line.split(" ")
        filesystem, options = fields[-3], fields[-1].split(",")
        if filesystem not in cgroup_paths or (filesystem == "cgroup" and controller not in options):
            continue
        mount_root, mount_point = map(_unescape_mount_path, fields[3:5])
        if cgroup_paths[filesystem].is_relative_to(mount_root):
            relative_path = cgroup_paths[filesystem].relative_to(mount_root)
            # `..` means that the process is outside the root of its cgroup namespace.
            if ".." not in relative_path.parts:
                for ancestor in (relative_path, *relative_path.parents):
                    yield Path(mount_point, ancestor)


def _read_process_lines(filename: str) -> list[str]:
    """Return the lines of `filename` in `/proc/self`, or an empty list if it cannot be read."""
    with contextlib.suppress(OSError):
        content = (_PROCESS_DIRECTORY / filename).read_bytes()
        return [os.fsdecode(line) for line in content.split(b"\n") if line]
    return []


def _unescape_mount_path(path: str) -> str:
    """Decode the octal escapes that `mountinfo` has for whitespace and backslashes in `path`."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _read_integers(directory: Path, *filenames: str) -> list[int]:
    """Return the integers in `filenames` of `directory`, or none if one is missing or has `max`."""
    with contextlib.suppress(OSError, ValueError):
        texts = [(directory / filename).read_text() for filename in filenames]
        return [int(token) for text in texts for token in text.split()]
    return []


def format_bytes(nbytes: int) -> str:
    """Return `nbytes` in the largest binary unit that it reaches, such as `1.5 MiB`."""
    for shift, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >> shift:
            return f"{nbytes / (1 << shift):,.1f} {unit}"
    return f"{nbytes} bytes"
