"""Damaged files, a service without a store, and the syncing of the data directory."""

import errno
import fcntl
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

from opserve_core.errors import Error
from opserve_service.store import data_directory
from tests.service.test_store import get_entry_path, get_tensor, put_tensor
from tests.support.http import (
    assert_ok,
    get_error,
    get_output_data,
    make_graph,
    make_node,
    start_http_service,
)
from tests.support.processes import start_server_without_store

STORE_FAILED = 500, "store_failed"
BODIES = {"tensors": [[1, 2, 3], [4, 5, 6]], "graphs": make_graph(make_node("add", ["x", 1]))}


def damage_file(path, index):
    """Flip a bit of the byte at `index` in `path`. Past the end, truncate the file instead."""
    content = bytearray(path.read_bytes())
    if index < len(content):
        content[index] ^= 1
    else:
        del content[index - len(content) :]
    path.write_bytes(content)


def test_damage_to_any_byte_before_the_start_is_reported_and_can_be_repaired(tmp_path):
    entries = []
    with start_http_service(data_dir=tmp_path) as (http, _):
        for kind, body in BODIES.items():
            assert_ok(http.put(f"/v1/{kind}/intact", json=body))
            # Names of one length give files of one length.
            for index in range(get_entry_path(tmp_path, kind, "intact").stat().st_size + 3):
                entries.append((kind, f"{index:06}"))
                assert_ok(http.put(f"/v1/{kind}/{index:06}", json=body))
    for kind, name in entries:
        damage_file(get_entry_path(tmp_path, kind, name), int(name))
    with start_http_service(data_dir=tmp_path) as (http, _):
        for kind, name in entries:
            assert get_error(http.get(f"/v1/{kind}/{name}")) == STORE_FAILED, (kind, name)
        for path in ("/v1/ops/000000", "/v1/graphs/000000", "/v2/models/000000/infer"):
            assert get_error(http.post(path, json={"inputs": [1]})) == STORE_FAILED
        response = http.post("/v1/ops/abs", json={"inputs": [{"ref": "000000"}]})
        assert get_error(response) == STORE_FAILED
        listing = assert_ok(http.get("/v1/tensors"))["tensors"]
        assert {(x["dtype"], *x["shape"]) for x in listing} == {("int64", 2, 3)}
        for kind, body in BODIES.items():
            assert_ok(http.get(f"/v1/{kind}/intact"))
            assert_ok(http.put(f"/v1/{kind}/000000", json=body))
            assert_ok(http.get(f"/v1/{kind}/000000"))
            for name in ("000000", "000001"):
                assert_ok(http.delete(f"/v1/{kind}/{name}"))
                assert http.get(f"/v1/{kind}/{name}").status_code == 404
                assert not get_entry_path(tmp_path, kind, name).exists()


def test_damage_while_the_service_runs_is_reported_at_the_next_load(tmp_path):
    x = np.arange(300_000).reshape(500, 600)
    replacements = {
        "shape": (b"[500,600]", b"[600,500]"),
        "dtype": (b'"int64"', b'"int32"'),
        "data": (x[-1].tobytes(), x[0].tobytes()),
        "truncated": (x[-1].tobytes(), b""),
    }
    with start_http_service(data_dir=tmp_path) as (http, _):
        for name in (*replacements, "intact"):
            put_tensor(http, name, x)
        for name in "fg":
            assert_ok(http.put(f"/v1/graphs/{name}", json=BODIES["graphs"]))
    with start_http_service(data_dir=tmp_path) as (http, _):
        for name, (old, new) in replacements.items():
            path = get_entry_path(tmp_path, "tensors", name)
            path.write_bytes(path.read_bytes().replace(old, new))
            assert get_error(http.get(f"/v1/tensors/{name}")) == STORE_FAILED
        assert get_tensor(http, "intact")[2] == x.tobytes()
        f_path, g_path = (get_entry_path(tmp_path, "graphs", name) for name in "fg")
        g_path.write_bytes(f_path.read_bytes())
        f_path.write_bytes(f_path.read_bytes()[:-1])
        for name in "fg":
            assert get_error(http.post(f"/v1/graphs/{name}", json={"inputs": [1]})) == STORE_FAILED


def test_a_service_without_a_store_says_so_and_serves_the_rest(tmp_path):
    with (
        start_server_without_store(tmp_path) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=60) as http,
    ):
        responses = [http.get("/v2/models/a")]
        for kind, body in BODIES.items():
            path = f"/v1/{kind}/a"
            responses += http.get(f"/v1/{kind}"), http.get(path), http.delete(path)
            responses.append(http.put(path, json=body))
        for path in ("/v1/graphs/a", "/v1/ops/abs", "/v1/ops/cumin"):
            responses.append(http.post(path, json={"inputs": [{"ref": "a"}]}))
        assert set(map(get_error, responses)) == {(422, "no_store")}
        assert "did you mean 'cummin'" in responses[-1].json()["error"]
        ref = assert_ok(http.post("/v1/tensors", json=[-1]))["ref"]
        assert get_output_data(http.post("/v1/ops/abs", json={"inputs": [{"ref": ref}]})) == [[1]]
        assert_ok(http.delete(f"/v1/tensors/{ref}"))
        assert "abs" in [model["name"] for model in assert_ok(http.post("/v2/repository/index"))]
        np.save(tmp_path / "x.npy", [-7])
        command = [sys.executable, "-m", "opserve", "run", "abs", tmp_path / "x.npy"]
        output = subprocess.check_output(command, env={**os.environ, "OPSERVE_URL": url})
        assert b"7" in output


def test_the_parent_of_the_data_directory_may_be_unreadable(tmp_path, monkeypatch):
    open_file = os.open

    def open_unless_parent(path, *arguments, **options):  # Root ignores permission bits.
        if Path(path) == tmp_path:
            raise PermissionError(errno.EACCES, "Permission denied")
        return open_file(path, *arguments, **options)

    monkeypatch.setattr(os, "open", open_unless_parent)
    data_directory.open_data_dir(tmp_path / "data", ["ann"])
    assert (tmp_path / "data/opserve.format").read_text() == "1\n"


class TestSyncOnMacos:
    F_FULLFSYNC = 51

    @pytest.fixture
    def stub(self, monkeypatch):
        """Record sync calls in `calls`. `F_FULLFSYNC` fails with `errno` if that is set."""
        stub = SimpleNamespace(calls=[], errno=None)

        def record_fcntl(_, command):
            stub.calls.append(command)
            if stub.errno:
                raise OSError(stub.errno, os.strerror(stub.errno))

        monkeypatch.setattr(data_directory, "sys", SimpleNamespace(platform="darwin"))
        monkeypatch.setattr(fcntl, "F_FULLFSYNC", self.F_FULLFSYNC, raising=False)
        monkeypatch.setattr(fcntl, "fcntl", record_fcntl)
        monkeypatch.setattr(os, "fsync", lambda _: stub.calls.append("fsync"))
        return stub

    def test_flushes_the_drive_cache(self, stub, tmp_path):
        data_directory.open_data_dir(tmp_path, ["ann"])
        assert set(stub.calls) == {self.F_FULLFSYNC}

    def test_uses_fsync_on_a_file_system_without_support(self, stub, tmp_path):
        stub.errno = errno.ENOTSUP
        data_directory.open_data_dir(tmp_path, ["ann"])
        assert stub.calls[:2] == [self.F_FULLFSYNC, "fsync"]

    def test_reports_an_io_error(self, stub, tmp_path):
        stub.errno = errno.EIO
        with pytest.raises(Error, match=os.strerror(errno.EIO)):
            data_directory.open_data_dir(tmp_path, ["ann"])
