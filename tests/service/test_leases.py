import json
import socket
import time

import pytest

from tests.support.http import assert_ok, get_error, get_output_data, start_http_service
from tests.support.processes import wait_until

MIB = 1 << 20


def run_and_keep(http, *inputs, op="add", **fields):
    return http.post(f"/v1/ops/{op}", json={"inputs": inputs, "keep": True, **fields})


def get_ref(response):
    return assert_ok(response)["outputs"][0]["ref"]


def list_kept_names(http):
    return {
        tensor["name"] for tensor in assert_ok(http.get("/v1/tensors"))["tensors"] if tensor["kept"]
    }


def test_a_kept_result_is_used_read_named_and_deleted(http):
    (output,) = assert_ok(run_and_keep(http, [1, 2], 1))["outputs"]
    path = f"/v1/tensors/{output['ref']}"
    assert output == {"ref": output["ref"], "dtype": "int64", "shape": [2]}
    assert get_output_data(http.post("/v1/ops/add", json={"inputs": [output, output]})) == [[4, 6]]
    assert get_error(run_and_keep(http, {**output, "shape": [3]}, 1)) == (422, "shape_mismatch")
    assert assert_ok(http.get(path))["data"] == [2, 3]
    assert_ok(http.put("/v1/tensors/promoted", json=output))
    assert_ok(http.delete(path))
    assert get_error(http.get(path)) == get_error(http.delete(path)) == (404, "unknown_tensor")
    assert assert_ok(http.get("/v1/tensors/promoted"))["data"] == [2, 3]


def test_peek_adds_the_data_of_one_element_only(http):
    assert get_output_data(run_and_keep(http, [1], 1, peek=True)) == [[2]]
    assert "data" not in assert_ok(run_and_keep(http, [1, 2], 1, peek=True))["outputs"][0]


@pytest.mark.parametrize("op", ["add", "absent"])
def test_the_release_header_works_even_if_its_request_is_rejected(http, op):
    refs = [get_ref(run_and_keep(http, [1], 1)) for _ in range(2)]
    headers = {"Opserve-Release": ", ".join([*refs, "_gone"])}
    http.post(f"/v1/ops/{op}", json={"inputs": [1, 1]}, headers=headers)
    assert list_kept_names(http).isdisjoint(refs)


def pad_to_mib(http, size_mib, **fields):
    one = {"dtype": "int8", "data": [1]}
    request = {"inputs": [one], "attrs": {"paddings": [[0, size_mib * MIB - 1]]}, **fields}
    return http.post("/v1/ops/pad", json=request, headers={"Accept": "application/octet-stream"})


def test_expired_tensors_are_evicted_oldest_first_and_only_as_needed():
    with start_http_service(lease_seconds=2, memory_bytes=16 * MIB) as (http, process):
        refs = [get_ref(pad_to_mib(http, 2, keep=True)) for _ in range(5)]
        assert_ok(http.post("/v1/leases", json={"renew": refs}))
        process.suspend()
        time.sleep(2.2)
        process.resume()
        time.sleep(0.2)
        assert get_error(pad_to_mib(http, 2, keep=True)) == (413, "too_much_kept")
        time.sleep(3)
        assert_ok(http.post("/v1/leases", json={"renew": [refs[0], "_gone"]}))
        assert get_error(pad_to_mib(http, 11, keep=True)) == (413, "too_much_kept")
        assert list_kept_names(http) == set(refs)
        refs.append(get_ref(pad_to_mib(http, 2, keep=True)))
        assert set(refs) - list_kept_names(http) == {refs[1]}
        assert pad_to_mib(http, 7).status_code == 200
        assert set(refs) - list_kept_names(http) == {refs[1], refs[2]}
        assert "it was evicted" in http.get(f"/v1/tensors/{refs[1]}").json()["error"]


def test_the_kept_quota_counts_leased_tensors_but_not_released_or_named_ones():
    with start_http_service(memory_bytes=16 * MIB) as (http, _):

        def keep_five_mib():
            one = {"dtype": "int8", "data": [1]}
            return run_and_keep(http, one, op="pad", attrs={"paddings": [[0, 5 * MIB - 1]]})

        first, second = get_ref(keep_five_mib()), get_ref(keep_five_mib())
        assert get_error(keep_five_mib()) == (413, "too_much_kept")
        for name in "abcd":
            assert_ok(http.put(f"/v1/tensors/{name}", json={"ref": second}))
            assert_ok(http.post("/v1/leases", json={"release": [second]}))
            second = get_ref(keep_five_mib())
        assert list_kept_names(http) == {first, second}
        for name in "abcd":
            assert get_output_data(http.post("/v1/ops/sum", json={"inputs": [{"ref": name}]})) == [
                [1]
            ]


def test_a_keep_id_releases_its_tensors_even_before_they_exist(http):
    def upload_tensor(keep_id):
        return http.post("/v1/tensors", json=[1], headers={"Opserve-Keep-Id": keep_id})

    ref = assert_ok(upload_tensor("a" * 16))["ref"]
    assert_ok(http.post("/v1/leases", json={"release": ["a" * 16, "b" * 16]}))
    assert ref not in list_kept_names(http)
    for keep_id in ("b" * 16, "short", "_" * 16):
        assert get_error(upload_tensor(keep_id))[1] == "invalid_request"


def test_a_result_is_freed_if_its_client_closed_but_not_if_it_half_closed():
    body = json.dumps({"inputs": [[1], 1], "keep": True})
    with start_http_service() as (http, process):
        request = (
            f"POST /v1/ops/add HTTP/1.1\r\nHost: {http.base_url.netloc.decode()}\r\n"
            f"Authorization: {http.headers['Authorization']}\r\n"
            f"Content-Length: {len(body)}\r\n\r\n{body}"
        ).encode()
        address = http.base_url.host, http.base_url.port
        with socket.create_connection(address) as closed, socket.create_connection(address) as peer:
            process.suspend()  # So that the request and the end of input arrive together.
            closed.sendall(request)
            closed.close()
            process.resume()
            peer.sendall(request)
            peer.shutdown(socket.SHUT_WR)
            response = b"".join(iter(lambda: peer.recv(4096), b""))
        ref = json.loads(response.partition(b"\r\n\r\n")[2])["outputs"][0]["ref"]
        wait_until(lambda: list_kept_names(http) == {ref})
