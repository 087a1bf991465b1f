"""A pytest plugin that runs as many tests as fit in a given time, and skips the rest."""

from time import monotonic

import pytest

_START = monotonic()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--skip-after", type=float, default="inf", metavar="SECONDS")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if monotonic() - _START > item.config.getoption("skip_after"):
        pytest.skip("the time limit has passed")
