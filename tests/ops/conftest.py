import numpy as np
import pytest

from tests.ops.support.samples import MODES


@pytest.fixture(params=MODES)
def mode_client(client, request):
    """The client, parametrized over the execution modes."""
    return client.options(mode=request.param)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=[1, 2**17 + 1], ids=["small", "large"])
def tile_row(request):
    """A function that tiles a row of edge cases into an array.

    The repetition count is 1, or large enough to reach the vectorized and multithreaded paths.
    """
    return lambda values, dtype: np.tile(np.array(values, dtype), request.param)
