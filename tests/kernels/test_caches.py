"""The caches of compiled kernels, in memory and on disk."""

import subprocess
import sys

import numpy as np
import pytest

import opserve
from opserve_kernels.runtime import kernel_cache
from opserve_kernels.runtime.compile_pool import MAX_COMPILATIONS_PER_PROCESS


def ones(*shape):
    return np.ones(shape, np.float32)


CALLS = {
    "add": lambda n, m: ("add", [ones(n, m), ones(m)]),
    "scalar": lambda n, m: ("maximum", [ones(n, m), n / m]),
    "gradient": lambda n, m: ("minimum", [ones(n, 1), ones(m)], {}, "grad"),
    "cummin": lambda n, m: ("cummin", [ones(n * m)]),
    "cummax": lambda n, m: ("cummax", [ones(n, m)], {"axis": 0}),
    "pad": lambda n, m: ("pad", [ones(n, m)], {"paddings": [(n, 1), (2, -1)], "value": n}),
    "reflect": lambda n, m: ("pad", [ones(m)], {"paddings": [(n, 1)], "mode": "reflect"}),
    "cdist": lambda n, m: ("cdist", [ones(n, m), 3 * ones(m, m)], {"p": 2 + 1 / n}, "grad"),
}


@pytest.fixture(scope="module")
def cold_client(tmp_path_factory):
    """Return a client of a service that has compiled nothing."""
    with opserve.local(cache_dir=tmp_path_factory.mktemp("cold")) as client:
        yield client


@pytest.mark.parametrize("name", CALLS)
def test_only_the_first_call_of_a_kernel_variant_compiles(cold_client, name):
    assert cold_client.call(*CALLS[name](5, 7)).timings.compile
    for n, m in [(3, 3), (17, 33), (29, 20)]:
        assert not cold_client.call(*CALLS[name](n, m)).timings.compile


@pytest.mark.parametrize("name", CALLS)
def test_large_shapes_share_their_kernel_variants_too(client, name):
    client.call(*CALLS[name](200, 190))
    for n, m in [(230, 211), (215, 201)]:
        assert not client.call(*CALLS[name](n, m)).timings.compile


def test_binaries_persist_across_restarts_and_a_corrupt_one_is_replaced(tmp_path):
    def run_and_list_inodes():
        with opserve.local(cache_dir=tmp_path) as client:
            assert client.run("add", ones(3), ones(3)).tolist() == [2, 2, 2]
        return {path: path.stat().st_ino for path in tmp_path.iterdir()}

    inodes = run_and_list_inodes()
    assert inodes
    assert run_and_list_inodes() == inodes
    for path in inodes:
        path.write_bytes(path.read_bytes()[:100])
    assert run_and_list_inodes().keys() == inodes.keys()
    assert all(path.stat().st_size > 100 for path in inodes)


def test_the_file_of_another_kernel_is_not_loaded(tmp_path):
    cache = kernel_cache.BinaryCache(tmp_path, "")
    entry, other_entry = cache.get_entry("add"), cache.get_entry("multiply")
    entry.build_binary(str.encode, "add")
    other_entry.path.write_bytes(entry.path.read_bytes())
    assert entry.read_binary() == b"add"
    assert other_entry.read_binary() is None


def test_a_failed_write_leaves_no_temporary_file(tmp_path):
    entry = kernel_cache.BinaryCache(tmp_path, "").get_entry("add")
    entry.path.mkdir()
    assert entry.build_binary(str.encode, "add") == b"add"
    assert list(tmp_path.iterdir()) == [entry.path]


def test_an_unwritable_cache_directory_is_not_an_error(tmp_path):
    (tmp_path / "file").touch()
    with opserve.local(cache_dir=tmp_path / "file" / "directory") as client:
        assert client.run("add", 1, 2) == 3


def test_the_loader_evicts_the_least_recently_used_kernel(monkeypatch):
    monkeypatch.setattr(kernel_cache, "MAX_LOADED_KERNELS", 2)
    loaded_kernels = []

    def load_binary(binary):
        loaded_kernels.append(binary.decode())
        return binary

    cache = kernel_cache.BinaryCache(None, "")
    list(kernel_cache.KernelLoader(str.encode, load_binary, cache, None).load("abacab"))
    assert loaded_kernels == ["a", "b", "c", "b"]


RECYCLING_SCRIPT = """
import os, sys
from opserve_kernels.runtime.compile_pool import CompilePool
from opserve_kernels.runtime.fork_server import ForkServer

pool = CompilePool(ForkServer([]))
for key in range(int(sys.argv[1])):
    with pool.submit(key, os.getpid, None) as compilation:
        while (pid := pool.poll_binary(compilation)) is None:
            os.sched_yield()
    print(pid)
"""

UNLOADING_SCRIPT = """
import psutil
from opserve_kernels.cpu.jit import JitCompiler, compile_source, get_host_target

compiler = JitCompiler(get_host_target(), None)
binary = compile_source(compiler.target, "define void @run() { ret void }")
for _ in range(2):
    functions = [compiler.load_binary(binary) for _ in range(100)]
    for index in range(1000):
        functions[index % 100] = compiler.load_binary(binary)
    del functions
    print(psutil.Process().memory_info().rss)
"""


def read_script_integers(script, *arguments):
    output = subprocess.check_output([sys.executable, "-c", script, *map(str, arguments)])
    return list(map(int, output.split()))


def test_a_compile_process_is_reused_and_then_replaced():
    *pids, last_pid = read_script_integers(RECYCLING_SCRIPT, MAX_COMPILATIONS_PER_PROCESS + 1)
    assert len(set(pids)) == 1
    assert last_pid not in pids


def test_unloaded_kernels_retain_no_memory():
    initial_bytes, final_bytes = read_script_integers(UNLOADING_SCRIPT)
    assert final_bytes - initial_bytes < 1 << 20
