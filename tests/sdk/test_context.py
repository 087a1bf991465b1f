from concurrent.futures import ThreadPoolExecutor

import orjson
import pytest

import opserve


def test_contexts_nest_and_are_restored_after_an_exception():
    with opserve.context(mode="PyNative"):
        with pytest.raises(KeyError), opserve.context(device="cuda:1"):
            assert vars(opserve.get_context()) == {"mode": "eager", "device": "gpu:1"}
            raise KeyError
        assert opserve.get_context().device == "cpu"
    assert opserve.get_context().mode == "graph"


def test_context_is_thread_local_and_set_context_is_global():
    with ThreadPoolExecutor(1) as pool:
        with opserve.context(mode="eager"):
            assert pool.submit(opserve.get_context).result().mode == "graph"
        try:
            opserve.set_context(mode="eager")
            assert pool.submit(opserve.get_context).result().mode == "eager"
        finally:
            opserve.set_context(mode="graph")


@pytest.mark.parametrize("invalid", [{"mode": "lazy"}, {"mode": "eager", "device": "tpu"}])
def test_an_invalid_setting_changes_nothing(invalid):
    with pytest.raises(opserve.RequestError, match="unknown"):
        opserve.set_context(**invalid)
    assert opserve.get_context().mode == "graph"


def test_requests_carry_the_mode(mode, sent_requests):
    opserve.add(1, 2)
    assert orjson.loads(sent_requests[0].body_buffers[0])["mode"] == mode


def test_a_missing_device_is_an_error(client):
    with client, opserve.context(device="gpu:99"), pytest.raises(opserve.Error, match="gpu:99"):
        opserve.add(1, 2)


def test_a_tensor_outlives_another_client_that_used_it(client):
    with client:
        x = opserve.asarray([1, 2])
        with opserve.Client(client.url):
            assert (x + x).tolist() == [2, 4]
        assert x.tolist() == [1, 2]


def test_a_tensor_is_valid_while_any_client_that_used_it_is_open(client):
    with opserve.Client(client.url):
        x = opserve.asarray([1, 2])
        with client:
            x + 1
    assert x.tolist() == [1, 2]
