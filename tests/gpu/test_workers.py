"""The service's GPU workers: discovery, memory, transfers and fault recovery."""

import contextlib
import os
import time

import numpy as np
import pytest

import opserve
from tests.service.test_leases import get_ref, list_kept_names, pad_to_mib
from tests.support.gpu_emulation import enable_gpu_emulation
from tests.support.http import start_http_service

MIB = 1 << 20


@pytest.fixture(scope="module")
def service(start_emulated_service):
    with start_emulated_service(gpus=2, memory_bytes=64 * MIB) as client:
        yield client


@pytest.fixture
def keeping_client(service):
    return service.options(device="gpu", keep=True)


def test_each_gpu_is_listed_and_selectable(service):
    devices = [(d["name"], d["model"], d["memory_bytes"]) for d in service.devices()[1:]]
    assert devices == [("gpu:0", "Emulated", 64 * MIB), ("gpu:1", "Emulated", 64 * MIB)]
    assert service.options(device="cuda:1").call("add", [1, 2]).device == "gpu:1"
    with pytest.raises(opserve.RequestError, match="the GPUs are gpu:0, gpu:1"):
        service.options(device="gpu:2").run("add", 1, 2)


def test_without_a_gpu_the_cpu_works_and_a_gpu_request_reports_the_driver(start_emulated_service):
    with start_emulated_service(gpus=0) as client:
        assert client.run("add", 1, 2) == 3
        with pytest.raises(opserve.RequestError, match="driver"):
            client.options(device="gpu").run("add", 1, 2)


def test_a_failed_cupy_import_is_reported(tmp_path, monkeypatch):
    (tmp_path / "cupy.py").write_text("raise ImportError('libcudart is missing')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with (
        contextlib.closing(opserve.local()) as client,
        pytest.raises(opserve.RequestError, match=r"did not load: .*libcudart is missing"),
    ):
        client.options(device="gpu").run("add", 1, 2)


def test_an_unsupported_gpu_reports_its_reason_and_the_others_work(start_emulated_service):
    with start_emulated_service(gpus=2, old_gpus=0) as client:
        assert client.options(device="gpu").call("add", [1, 2]).device == "gpu:1"
        with pytest.raises(opserve.RequestError, match="gpu:0 cannot be used: it is an sm_70"):
            client.options(device="gpu:0").run("add", 1, 2)


def test_a_timeout_in_a_long_extern_call_loses_no_tensor(start_emulated_service, monkeypatch):
    monkeypatch.setenv("CUPY_TF32", "1")
    with start_emulated_service(matmul_seconds=4) as client:
        gpu = client.options(device="gpu")
        kept = gpu.options(keep=True).run("negative", np.ones((32, 32), np.float32))
        with pytest.raises(opserve.DeadlineError):
            gpu.options(timeout=0.5).run("matmul", kept, kept)
        assert client.get_tensor(kept).sum() == -32 * 32
        assert gpu.run("matmul", kept, kept)[0, 0] == 32


def test_a_kept_tensor_is_copied_to_the_device_that_uses_it(service, keeping_client):
    x = np.arange(5)
    doubled = keeping_client.run("add", x, x)
    for device in ("gpu:0", "gpu:1", "cpu"):
        assert service.options(device=device).run("add", doubled, 1).tolist() == [1, 3, 5, 7, 9]
    assert service.get_tensor(service.put_tensor("doubled", doubled)).tolist() == [0, 2, 4, 6, 8]


def test_tensors_larger_than_the_staging_buffers_are_transferred_intact(service):
    x = np.arange(25 * MIB // 8 + 3)
    np.testing.assert_array_equal(service.options(device="gpu").run("negative", x), -x)


def test_out_of_memory_is_an_error_and_freed_memory_is_reused(service, keeping_client):
    def allocate_zeros():
        return keeping_client.run("pad", np.zeros(1), paddings=[(0, 3 * MIB)])

    kept_tensors = [allocate_zeros(), allocate_zeros()]
    with pytest.raises(opserve.LimitError, match="too little free memory"):
        allocate_zeros()
    with pytest.raises(opserve.LimitError, match="limit is 64"):
        keeping_client.run("pad", np.zeros(1), paddings=[(0, 9 * MIB)])
    del kept_tensors[0]
    assert allocate_zeros().shape == (3 * MIB + 1,)


def test_the_oldest_expired_tensor_is_evicted_for_gpu_memory(monkeypatch, tmp_path):
    enable_gpu_emulation(monkeypatch, tmp_path, "address", memory_bytes=64 * MIB)
    with start_http_service(lease_seconds=1) as (http, _):
        refs = [get_ref(pad_to_mib(http, 24, keep=True, device="gpu")) for _ in range(2)]
        time.sleep(2)
        new_ref = get_ref(pad_to_mib(http, 24, keep=True, device="gpu"))
        assert list_kept_names(http) == {refs[1], new_ref}


def test_gpu_copies_of_arena_tensors_are_evicted(service):
    gpu = service.options(device="gpu")
    refs = [service.keep_tensor(np.full(3 * MIB, i)) for i in range(3)]
    for i, ref in enumerate(refs):
        assert gpu.run("pad", ref, paddings=[(0, 1 - 3 * MIB)]) == i


def test_a_failed_gpu_worker_is_restarted_and_only_its_own_tensors_are_lost(
    service, keeping_client
):
    weights = service.keep_tensor(np.arange(3))
    result = keeping_client.run("add", weights, weights)
    service.fault_file.touch()
    assert service.options(device="gpu").run("add", weights, weights).tolist() == [0, 2, 4]
    with pytest.raises(opserve.NotFoundError, match=f"{result.name}': it was lost"):
        service.get_tensor(result)


def test_outputs_use_the_input_device_unless_the_context_sets_one(service):
    with service.options():
        x = opserve.asarray([1.0, 2.0], device="gpu:1")
        assert (x.device, (x + 1).device, opserve.grad(opserve.sum)(x).device) == ("gpu:1",) * 3
        assert x.to_device("cpu").device == "cpu"
        with opserve.context(device="gpu"):
            assert ((x + 1).device, (x + 1).tolist()) == ("gpu:0", [2, 3])
