import itertools

import pytest

from opserve_core.errors import format_unknown_name

NAMES = [f"run-7.model.layers.{i // 10}.attention.head{i % 10}.weight" for i in range(10_000)]


@pytest.mark.parametrize(("correct", "typo"), [("weight", "bias"), ("model", "mdoel"), ("run", "")])
def test_the_closest_of_many_names_is_suggested_first(correct, typo):
    message = format_unknown_name("tensor", NAMES[7777].replace(correct, typo), NAMES)
    assert f"did you mean {NAMES[7777]!r}" in message


def test_the_number_of_scanned_names_is_limited():
    names = (f"weight_{i}" for i in itertools.count())
    assert "did you mean 'weight_987'" in format_unknown_name("tensor", "weigth_987", names)


def test_huge_names_are_neither_compared_nor_listed():
    assert len(format_unknown_name("name", "ab" * 10**6, ["ba" * 10**6])) < 200
