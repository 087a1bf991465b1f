import io

import httpx
import numpy as np
import pytest

import opserve
from tests.service.test_memory_shares import KEYS, MIB, get_metric, get_used_bytes
from tests.support.http import get_error, make_auth_headers, make_binary_request
from tests.support.processes import start_server, wait_until

NPY = {"Accept": "application/x-npy"}
ARRAY = np.arange(31 * MIB // 8).reshape(-1, 4)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """A service whose owner a stored tensors while it had all the memory, and now shares it."""
    data_directory = tmp_path_factory.mktemp("data")
    options = f"--memory-bytes={32 * MIB}", f"--data-dir={data_directory}", "--api-key"
    document = {"dtype": "int64", "shape": ARRAY.shape, "nbytes": ARRAY.nbytes}
    headers = make_auth_headers(KEYS["a"])
    with httpx.Client(headers=headers, trust_env=False, timeout=60) as http:
        with start_server(*options, f"{KEYS['a']} a") as (http.base_url, _):
            for name in "intact", "damaged":
                upload = make_binary_request(document, ARRAY.tobytes())
                http.put(f"/v1/tensors/{name}", **upload).raise_for_status()
        for path in data_directory.rglob("*.safetensors"):
            if b"damaged" in (content := path.read_bytes()):
                path.write_bytes(content[:-1] + b"\1")
        api_key = ",".join(f"{key} {owner}" for owner, key in KEYS.items())
        with start_server(*options, api_key) as (http.base_url, process):
            assert http.get("/v1/limits").json()["memory_bytes"] < ARRAY.nbytes
            yield http, process


def test_a_tensor_over_the_owners_memory_limit_can_be_read(service):
    http, _ = service
    response = http.get("/v1/tensors/intact", headers=NPY)
    np.testing.assert_array_equal(np.load(io.BytesIO(response.content)), ARRAY)
    with opserve.Client(str(http.base_url), api_key=KEYS["a"]) as client:
        np.testing.assert_array_equal(client.get_tensor("intact"), ARRAY)


def test_a_damaged_tensor_over_the_limit_is_not_served(service):
    http, _ = service
    assert get_error(http.get("/v1/tensors/damaged", headers=NPY)) == (500, "store_failed")


def test_a_disconnect_closes_the_file(service):
    http, process = service
    with http.stream("GET", "/v1/tensors/intact", headers=NPY) as response:
        assert response.status_code == 200
    wait_until(lambda: get_metric(http, "queue_requests") == get_used_bytes(http) == 0)
    wait_until(lambda: not any(x.path.endswith(".safetensors") for x in process.open_files()))
