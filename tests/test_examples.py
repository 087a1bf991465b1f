import runpy
from pathlib import Path

import pytest

import opserve

EXAMPLES = sorted((Path(__file__).parent.parent / "examples").glob("*.py"))


@pytest.mark.parametrize("mode", ["graph", "eager"])
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_passes_its_own_checks_on_every_device(client, example, mode):
    for device in client.devices():
        with client, opserve.context(mode=mode, device=device["name"]):
            runpy.run_path(str(example), run_name="__main__")
