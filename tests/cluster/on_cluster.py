"""Tests that need `--ray`. `test_cluster.py` runs them in a network namespace."""

import contextlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distribution

import numpy as np
import psutil
import pytest

import opserve
from tests.service.test_metrics import get_metric_samples
from tests.service.test_worker import LONG_RUNNING_INPUTS
from tests.soak import run_with_faults
from tests.support.gpu_emulation import enable_gpu_emulation
from tests.support.http import make_graph, make_node
from tests.support.processes import start_server, wait_until

rng = np.random.default_rng(0)
POINTS = rng.random((5, 500, 200), np.float32)


@pytest.fixture(scope="module")
def local_client():
    with opserve.local() as client:
        yield client


def find_cpu_workers():
    """Return the CPU workers, without the descendants that inherit their command line."""
    processes = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if "opserve_service.workers.cpu_main" in process.cmdline():
                processes.append((process, process.ppid()))
    pids = {process.pid for process, _ in processes}
    return [process for process, parent_pid in processes if parent_pid not in pids]


def count_active_workers(call):
    """Return the number of CPU workers that do over a fifth of the work of `call`."""
    workers = find_cpu_workers()
    call()  # Warm up, so that compilation is not counted.
    initial_cpu_seconds = [sum(process.cpu_times()[:2]) for process in workers]
    call()
    cpu_seconds = [
        sum(process.cpu_times()[:2]) - initial_seconds
        for process, initial_seconds in zip(workers, initial_cpu_seconds, strict=True)
    ]
    return sum(seconds > sum(cpu_seconds) / 5 for seconds in cpu_seconds)


def wait_for_device_count(client, count):
    wait_until(lambda: len(client.devices()) == count, 60)


def test_each_node_is_a_device(client, nodes):
    assert {(device["name"], device["threads"], device["node"]) for device in client.devices()} == {
        ("cpu", 1, node.node_id) for node in nodes.worker_nodes
    }
    assert get_metric_samples(client)["opserve_workers_ready", "cpu"] == 2


@pytest.mark.skipif("CONFORMANCE" not in os.environ, reason="CONFORMANCE names no checker")
def test_the_conformance_cases_pass_on_a_second_service(nodes):
    with start_server("--ray", nodes.address) as (url, _):
        subprocess.run([sys.executable, os.environ["CONFORMANCE"], url], check=True)


def test_a_large_vmap_is_sharded_and_matches_a_single_worker(client, local_client):
    def run_calls(client):
        yield client.vmap([0, None], 1).run("cdist", POINTS, POINTS[0], p=1.7)
        yield from client.vmap(-2).grad("cdist", *[POINTS.swapaxes(0, 1)] * 2, p=1.7)
        yield from client.vmap().jvp("cdist", POINTS, POINTS / 2, tangents=POINTS, wrt=1, p=1.7)
        yield client.vmap().run(
            "matmul", integers := np.int64(POINTS * 2**40), integers.swapaxes(1, 2)
        )
        # The mapped tensor is also used outside the vmap, so a shard would give another result.
        inner = make_graph(make_node("cdist", ["a", "b"], p=1.7), inputs="a b")
        mapped = make_node("vmap", ["x", "mean"], graph=inner, in_axes=[0, None])
        yield client.run(make_graph(make_node("mean", ["x"], "mean", axis=0), mapped), POINTS)
        # Only its shape is used outside the vmap.
        ones = make_node("ones_like", ["x"], "ones"), make_node("sum", ["ones"], "mean", axis=0)
        yield client.run(make_graph(*ones, mapped), POINTS)

    for actual, expected in zip(run_calls(client), run_calls(local_client), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(
            actual, expected, rtol=0 if actual.dtype == int else 1e-5, atol=1e-4
        )
    assert count_active_workers(lambda: client.vmap().run("cdist", POINTS, POINTS, p=1.7)) == 2
    assert count_active_workers(lambda: client.run("cdist", POINTS, POINTS, p=1.7)) == 1
    with client:
        traced, x = opserve.vmap(lambda a: opserve.cdist(a, a, p=1.7)), opserve.asarray(POINTS)
        assert count_active_workers(lambda: traced(x).numpy()) == 2


def test_a_kept_result_is_used_on_its_node_unless_that_worker_is_busy(client):
    kept = client.options(keep=True).run("abs", POINTS[0])

    def compute_distances():
        return client.run("cdist", kept, kept, p=1.7)

    expected = compute_distances()
    assert count_active_workers(lambda: [compute_distances() for _ in range(8)]) == 1
    with ThreadPoolExecutor(4) as pool:
        assert (
            count_active_workers(lambda: list(pool.map(lambda _: compute_distances(), range(8))))
            == 2
        )
        assert all(
            (actual == expected).all()
            for actual in pool.map(lambda _: compute_distances(), range(8))
        )


def test_timeouts_and_limits_are_enforced(client):
    with pytest.raises(opserve.DeadlineError):
        client.options(timeout=1).grad("minimum", *LONG_RUNNING_INPUTS)
    workers = find_cpu_workers()
    wait_until(lambda: all(process.cpu_percent(0.1) < 20 for process in workers))
    with pytest.raises(opserve.LimitError):
        client.run("pad", np.ones(1), paddings=[(0, 2**40)])


def test_the_memory_of_all_nodes_is_used_and_cancelled_calls_leak_none(nodes):
    def get_used_bytes():
        return get_metric_samples(client)["opserve_memory_bytes", "nodes"]

    with opserve.local(ray=nodes.address, memory_bytes=32 << 20) as client:
        keep_client = client.options(keep=True)
        kept = [keep_client.run("pad", [1.0], paddings=[(0, 2**17 - 1)]) for _ in range(40)]
        wait_until(lambda: get_used_bytes() == 40 << 20)
        while kept:
            kept.pop()
            with contextlib.suppress(opserve.DeadlineError):
                client.options(timeout=rng.uniform(3e-4, 3e-3)).run("add", 1, 2)
        wait_until(lambda: get_used_bytes() == 0)


def test_one_owners_kept_results_leave_another_its_share_of_a_node(nodes):
    options = f"--ray={nodes.address}", f"--memory-bytes={64 << 20}", "--api-key=a ann,b bob"
    with (
        start_server(*options) as (url, _),
        opserve.Client(url, api_key="a") as ann,
        opserve.Client(url, api_key="b") as bob,
    ):

        def keep_one_mib(client):
            return client.options(keep=True).run("pad", np.int8([1]), paddings=[(1, 2**20 - 2)])

        refs = []
        with pytest.raises(opserve.LimitError, match=r"'kept'.* of 45\.0 MiB"):
            refs.extend(keep_one_mib(ann) for _ in range(200))
        assert bob.run("sum", keep_one_mib(bob)) == ann.run("sum", refs[0]) == 1
        assert bob.get_tensor(keep_one_mib(bob)).sum() == 1


def test_a_node_failure_under_load_fails_no_call_and_a_new_node_gets_work(client, nodes):
    nodes_to_kill = nodes.worker_nodes[:1]
    run_with_faults(
        client.url, 4000, lambda: nodes_to_kill and nodes.kill_node(nodes_to_kill.pop()), 2
    )
    assert not nodes_to_kill
    wait_for_device_count(client, 1)
    nodes.add_node(0)
    wait_for_device_count(client, 2)
    assert count_active_workers(lambda: client.vmap().run("cdist", POINTS, POINTS, p=1.7)) == 2


def test_losing_all_nodes_preserves_named_tensors_and_reports_lost_results(client, nodes):
    named = client.put_tensor("points", POINTS)
    large, small = (client.options(keep=True).run(op, named) for op in ("abs", "max"))
    for node in list(nodes.worker_nodes):
        nodes.kill_node(node)
    wait_for_device_count(client, 0)
    with pytest.raises(opserve.UnavailableError):
        client.ready()
    nodes.add_node(0)
    nodes.add_node(1)
    assert client.run("max", named) == client.get_tensor(small) == POINTS.max()
    for use_ref in (client.get_tensor, lambda ref: client.run("sum", ref)):
        with pytest.raises(opserve.NotFoundError, match=f"{large.name}.*lost"):
            use_ref(large)
    wait_for_device_count(client, 2)


def test_each_gpu_is_a_worker(client, nodes, tmp_path):
    with pytest.raises(opserve.RequestError, match="no GPU"):
        client.options(device="gpu").run("add", 1, 2)
    with pytest.MonkeyPatch.context() as patch:
        enable_gpu_emulation(patch, tmp_path, "address")
        gpu_node = nodes.add_node(gpus=1)
    wait_for_device_count(client, 4)
    kept = client.options(device="gpu:0", keep=True).run("negative", POINTS[0])
    np.testing.assert_array_equal(client.options(device="gpu").run("abs", kept), POINTS[0])
    np.testing.assert_array_equal(client.run("abs", kept), POINTS[0])
    nodes.kill_node(gpu_node)
    wait_for_device_count(client, 2)


def test_an_unusable_cluster_is_a_startup_error(nodes, tmp_path, monkeypatch):
    def get_startup_error(address):
        command = [sys.executable, "-m", "opserve", "serve", "--port=0", f"--ray={address}"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=90)
        assert result.returncode == 1 and "Traceback" not in result.stderr
        return result.stderr

    assert "cannot join the Ray cluster" in get_startup_error("127.0.0.1:9")
    assert "HOST:PORT" in get_startup_error("ray://127.0.0.1:9")
    # This metadata shadows the installed distribution's, so it must register `serve` too.
    (metadata_directory := tmp_path / "opserve-9.9.dist-info").mkdir()
    (metadata_directory / "METADATA").write_text(
        "Metadata-Version: 2.1\nName: opserve\nVersion: 9.9\n"
    )
    entry_points = distribution("opserve").read_text("entry_points.txt")
    (metadata_directory / "entry_points.txt").write_text(entry_points)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert "this service is 9.9" in get_startup_error(nodes.address)
