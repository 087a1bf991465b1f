"""Checks that identical requests return bit-identical results."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.ops.support.comparison import assert_matches
from tests.ops.support.dtypes import F32
from tests.ops.support.samples import Sample, make_random_sampler
from tests.ops.table import OPS_BY_NAME

# Each has sums long enough to be split across threads, where the summation order could vary.
REQUESTS = {
    "add": Sample((2**20 + 1,), ()),
    "minimum": Sample((4099, 257), (257,)),
    "cummax": Sample((2**20 + 1,)),
    "pad": Sample((3, 5), paddings=[[500, 500], [500, 500]], mode="reflect"),
    "cdist": Sample((301, 33), (1025, 33)),
}


@pytest.mark.parametrize("name", REQUESTS)
def test_results_are_bit_identical_under_concurrent_load(mode_client, rng, name):
    sample, sampler = REQUESTS[name], make_random_sampler(rng)
    inputs = OPS_BY_NAME[name].make_inputs(sample, sampler, F32)
    shape = mode_client.call(name, inputs, sample.attrs).outputs[0].shape
    sens = sampler(shape, F32)

    def send_request(_=None):
        return mode_client.value_and_grad(name, *inputs, sens=sens, **sample.attrs)

    expected = send_request()
    with ThreadPoolExecutor(3) as pool:
        for actual in pool.map(send_request, range(3)):
            assert_matches(actual, expected)
