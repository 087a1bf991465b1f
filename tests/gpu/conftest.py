import contextlib

import pytest

import opserve
from tests.support.gpu_emulation import SANITIZERS, enable_gpu_emulation


@pytest.fixture(scope="session")
def start_emulated_service(_isolated_directories, tmp_path_factory):
    """Return a context manager that starts a service with emulated GPUs and yields its client.

    Creating the client's `fault_file` makes the next kernel launch fail fatally.
    """

    @contextlib.contextmanager
    def start_service(sanitizer="address", **settings):
        directory = tmp_path_factory.mktemp("emulator")
        with pytest.MonkeyPatch.context() as patch:
            enable_gpu_emulation(patch, directory, sanitizer, **settings)
            client = opserve.local()
        client.fault_file = directory / "fault"
        with contextlib.closing(client):
            yield client

    return start_service


@pytest.fixture(scope="session", params=SANITIZERS)
def gpu(request, start_emulated_service):
    """A real GPU with `--device`, and otherwise an emulated one under each sanitizer."""
    if request.config.getoption("device"):
        yield request.getfixturevalue("client")
        return
    with start_emulated_service(request.param) as client:
        yield client.options(device="gpu")
