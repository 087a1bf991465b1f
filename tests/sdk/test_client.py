import asyncio
import os
import subprocess
import sys
import weakref

import numpy as np
import psutil
import pytest

import opserve
from opserve_core.dtypes import DType
from tests.support.processes import has_exited, start_private_service, wait_until

X = np.arange(24, dtype=np.float32).reshape(4, 6)


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize(
    "x", [X.T, X[::-1, ::2], X.astype(">f4"), np.broadcast_to(X[0], (3, 6)), X[0, 0], X.tolist()]
)
def test_any_layout_of_an_array_returns_the_same_values(client, binary, x):
    result = client.options(binary=binary).run("add", x, 1)
    np.testing.assert_array_equal(result, np.asarray(x) + 1)
    assert result.flags.writeable
    assert result.flags.aligned


def test_attrs_may_be_numpy_values(client):
    padded = client.run("pad", X[0], paddings=np.array([[1, -5]]), value=np.float32("-inf"))
    assert padded.tolist() == [-np.inf, 0]


def test_options_do_not_modify_the_original_client(client):
    assert client.options(mode="eager").call("add", [1, 2]).mode == "eager"
    assert client.call("add", [1, 2]).mode == "graph"


@pytest.mark.parametrize(
    "x", [np.ones(2, complex), np.array(["a"]), [[1], [2, 3]], [-1, 2**63], np.ma.array([1])]
)
def test_a_non_tensor_input_is_rejected_with_its_index(client, x):
    with pytest.raises(opserve.RequestError, match=r"inputs\[1\]"):
        client.run("add", 1, x)


@pytest.mark.parametrize("x", [np.array(["a"]), np.array([b"a"]), ["1", "2"], "text"])
def test_strings_are_rejected_as_strings(client, x):
    with pytest.raises(opserve.RequestError, match="it holds strings, not numbers") as caught:
        client.run("negative", x)
    assert caught.value.code == "invalid_data"


@pytest.mark.parametrize("client_class", [opserve.Client, opserve.AsyncClient])
@pytest.mark.parametrize(
    "url", ["http://127.0.0.1:99999", "127.0.0.1:-1", "127.0.0.1:x", "ftp://127.0.0.1", "http://:1"]
)
def test_an_invalid_url_is_rejected_by_the_constructor(client_class, url):
    with pytest.raises(opserve.RequestError) as caught:
        client_class(url)
    assert caught.value.code == "invalid_url"


@pytest.mark.parametrize("key", ["sesame-é", "sesame\nmore"])
def test_a_key_that_is_invalid_in_a_header_is_rejected_and_not_logged(client, key):
    with pytest.raises(opserve.RequestError, match="ASCII") as caught:
        opserve.Client(client.url, api_key=key)
    assert "sesame" not in str(caught.value)


def test_a_setting_of_none_is_the_default(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with opserve.local(cache_dir=None, data_dir=None, threads=None) as private_client:
        assert private_client.run("add", 1, 2) == 3
    assert not list(tmp_path.iterdir())


def test_every_dtype_is_exported():
    for dtype in DType:
        assert dtype in opserve.__all__
        assert getattr(opserve, dtype) == dtype.numpy


def test_an_error_carries_the_services_message_and_code(client):
    with pytest.raises(opserve.RequestError) as caught:
        client.run("add", np.ones((2, 3)), np.ones(4))
    assert str(caught.value) == "add: shapes (2, 3) and (4,) do not broadcast: axis -1 is 3 and 4"
    assert (caught.value.code, caught.value.status) == ("shape_mismatch", 422)


@pytest.mark.parametrize("name", ["nope", "..", "../devices", "add?x=1"])
def test_an_ops_name_is_never_a_path(client, name):
    with pytest.raises(opserve.NotFoundError):
        client.op(name)


def test_the_async_client_has_the_same_calls(client):
    large = np.arange(1 << 20)

    async def main():
        async with opserve.AsyncClient(client.url) as remote:
            sums = await asyncio.gather(*(remote.run("add", large, i) for i in range(8)))
            gradient = await remote.vmap().grad("cummax", X)
            with pytest.raises(opserve.NotFoundError):
                await remote.run("nope")
        return sums, gradient

    sums, gradient = asyncio.run(main())
    assert all((total == large + i).all() for i, total in enumerate(sums))
    assert (gradient == 1).all()


def test_the_url_comes_from_the_environment_and_skips_proxies(client, monkeypatch):
    monkeypatch.setenv("OPSERVE_URL", client.url + "/")
    monkeypatch.setenv("HTTP_PROXY", "unusable://proxy")
    with opserve.Client() as other:
        assert other.ready()


def test_a_stopped_service_is_reported_with_its_url():
    with start_private_service() as (private_client, process):
        other = opserve.Client(private_client.url)
    assert has_exited(process)
    with pytest.raises(opserve.UnavailableError, match=private_client.url), other:
        other.ready()
    with pytest.raises(opserve.Error, match="closed"):
        private_client.ready()


def test_a_private_service_exits_with_its_parent():
    script = "import opserve; c = opserve.local(); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as parent:
        parent.stdout.readline()
        descendants = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert len(descendants) == 3  # the API process, the worker and its fork server
    wait_until(lambda: all(map(has_exited, descendants)))


def test_importing_the_sdk_loads_no_part_of_the_server():
    script = "import opserve, sys; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"fastapi", "llvmlite", "cupy", "pydantic"} & set(modules)


def test_a_failed_call_does_not_keep_its_refs_alive(client):
    ref = client.keep_tensor([1, 2])
    weak_ref = weakref.ref(ref)
    with pytest.raises(opserve.RequestError, match="do not broadcast"):
        client.run("add", ref, [1, 2, 3])
    del ref
    assert weak_ref() is None


def test_the_client_needs_nothing_that_only_the_service_does(client):
    blocked_modules = [
        "fcntl",
        "resource",
        "termios",
        "uvloop",
        "uvicorn",
        "fastapi",
        "llvmlite",
        "torch",
    ]
    code = (
        f"import sys\n"
        f"sys.modules.update(dict.fromkeys({blocked_modules}))\n"
        "import opserve\n"
        "assert opserve.Client().run('add', 1, 2) == 3 == (opserve.asarray(1) + 2).item()"
    )
    variables = {"OPSERVE_URL": client.url, "OPSERVE_API_KEY": client.api_key}
    subprocess.run([sys.executable, "-c", code], env=os.environ | variables, check=True)


@pytest.mark.parametrize("module_name", ["opserve.nn", "opserve.parameter", "opserve.tensor"])
def test_a_public_module_can_be_imported_before_the_tensor_api(module_name):
    subprocess.run([sys.executable, "-c", f"import {module_name}; opserve.jit"], check=True)
