"""The limits of cgroups, on fake trees."""

import os

import psutil
import pytest

from opserve_core import system

MIB = 1 << 20


@pytest.fixture
def create_tree(tmp_path, monkeypatch):
    """Return a function that fakes `/proc/self` and the cgroup mounts of a 64-CPU machine."""
    monkeypatch.setattr(system, "_PROCESS_DIRECTORY", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)

    def create_tree(cgroup, mounts, files):
        (tmp_path / "cgroup").write_text(cgroup)
        lines = ["1 0 8:1 / / rw - ext4 /dev/sda1 rw\n"]
        for root, directory, filesystem, options in mounts:
            mount_point = str(tmp_path / directory).replace(" ", r"\040")
            lines.append(
                f"2 1 0:2 {root} {mount_point} rw shared:4 - {filesystem} none {options}\n"
            )
        (tmp_path / "mountinfo").write_text("".join(lines))
        for filename, content in files.items():
            (tmp_path / filename).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / filename).write_text(f"{content}\n")

    return create_tree


def get_limits():
    return system.get_available_cpu_count(), system.get_available_memory()


@pytest.mark.parametrize(
    ("cgroup_path", "mount_root", "limited_directory"),
    [
        pytest.param("/a/b", "/", "a/b", id="own-cgroup"),
        pytest.param("/a/b", "/", "a", id="ancestor"),
        pytest.param("/", "/", ".", id="namespace"),
        pytest.param("/a/b", "/", ".", id="nested-in-namespace"),
        pytest.param("/docker/id", "/docker/id", ".", id="subtree-mount"),
        pytest.param("/docker/id/a/b", "/docker/id", "a", id="nested-in-subtree-mount"),
        pytest.param("/x:y z/b", "/", "x:y z", id="punctuation"),
    ],
)
@pytest.mark.parametrize("version", [1, 2])
def test_the_lowest_limit_applies(create_tree, version, cgroup_path, mount_root, limited_directory):
    limits = {
        ".": (900_000, 90 * MIB),
        "a/b": (-1, 1 << 62) if version == 1 else ("max", "max"),
        "sibling": (100_000, MIB),
    } | {limited_directory: (250_000, 5 * MIB)}
    files = {}
    for directory, (quota, nbytes) in limits.items():
        if version == 1:
            files[f"cpu,cpuacct/{directory}/cpu.cfs_quota_us"] = quota
            files[f"cpu,cpuacct/{directory}/cpu.cfs_period_us"] = 100_000
            files[f"memory/{directory}/memory.limit_in_bytes"] = nbytes
        else:
            files[f"v 2/{directory}/cpu.max"] = f"{quota} 100000"
            files[f"v 2/{directory}/memory.max"] = nbytes
    if version == 1:
        cgroup = f"3:memory:{cgroup_path}\n2:cpu,cpuacct:{cgroup_path}\n1:cpuset:/sibling\n0::/\n"
        mounts = [(mount_root, name, "cgroup", f"rw,{name}") for name in ("cpu,cpuacct", "memory")]
        mounts.append(("/", "unified", "cgroup2", "rw"))
    else:
        cgroup, mounts = f"0::{cgroup_path}\n", [(mount_root, "v 2", "cgroup2", "rw,nsdelegate")]
    create_tree(cgroup, mounts, files)
    assert get_limits() == (3, 5 * MIB)


@pytest.mark.parametrize(("cgroup_path", "mount_root"), [("/../other", "/"), ("/other", "/a")])
def test_a_mount_that_excludes_the_process_is_ignored(create_tree, cgroup_path, mount_root):
    files = {"v2/cpu.max": "100000 100000", "v2/memory.max": MIB}
    create_tree(f"0::{cgroup_path}\n", [(mount_root, "v2", "cgroup2", "rw")], files)
    assert get_limits() == (64, psutil.virtual_memory().total)


@pytest.mark.usefixtures("create_tree")
def test_without_proc_the_whole_machine_is_available():
    assert get_limits() == (64, psutil.virtual_memory().total)
