import pytest

import opserve
from tests.support.cluster import start_cluster
from tests.support.gpu_emulation import SANITIZERS, enable_gpu_emulation
from tests.support.http import make_http_client


def pytest_addoption(parser):
    parser.addoption("--device", help="run the `client` fixture's calls on this device")
    parser.addoption("--emulate", choices=SANITIZERS, help="emulate a GPU under this sanitizer")
    parser.addoption(
        "--ray", action="store_true", help="put `client` on a cluster; see the Makefile"
    )


@pytest.fixture(scope="session", autouse=True)
def _isolated_directories(tmp_path_factory):
    """Point every service that the tests start at an empty cache and store, not the user's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPSERVE_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        patch.setenv("OPSERVE_DATA_DIR", str(tmp_path_factory.mktemp("data")))
        for name in ("URL", "API_KEY", "KEY_FILE"):
            patch.delenv(f"OPSERVE_{name}", raising=False)
        yield


@pytest.fixture(scope="session")
def nodes(_isolated_directories, pytestconfig):
    if not pytestconfig.getoption("ray"):
        yield None
        return
    with start_cluster(2) as nodes:
        yield nodes


@pytest.fixture(scope="session")
def client(nodes, pytestconfig, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if sanitizer := pytestconfig.getoption("emulate"):
            enable_gpu_emulation(patch, tmp_path_factory.mktemp("emulator"), sanitizer)
        client = opserve.local(ray=nodes and nodes.address)
    device = pytestconfig.getoption("device") or (sanitizer and "gpu")
    with client:
        yield client.options(device=device) if device else client


@pytest.fixture(scope="session")
def http(client):
    with make_http_client(client) as http:
        yield http
