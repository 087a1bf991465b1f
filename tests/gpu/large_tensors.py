"""Check a device on tensors of more than 2^31 elements, where a 32-bit index would wrap."""

import argparse
import sys
import traceback

import numpy as np
from numpy.testing import assert_array_equal

import opserve

ELEMENTS = 2**31
WIDTH = 4099  # A prime, so that an overflowed index selects another column.
TAIL = np.array([1, 3, 2, 5, 4], np.int8)
SCAN_BYTES = 12  # For each element: the input, the values, the indices, and a margin.


def check_add_and_sum(device_client: opserve.Client, elements: int) -> None:
    rng = np.random.default_rng(0)
    column = rng.integers(0, 60, (elements // WIDTH + 2, 1), np.int8)
    row = rng.integers(0, 60, WIDTH, np.int8)
    x = device_client.options(keep=True).run("add", column, row)
    last_rows = device_client.run("pad", x, paddings=[(3 - len(column), 0), (0, 0)])
    assert_array_equal(last_rows, column[-3:] + row)
    sums = column[:, 0].astype(np.int64) * WIDTH + row.sum()
    assert_array_equal(device_client.run("sum", x, axis=1), sums)
    assert_array_equal(device_client.run("sum", x), sums.sum())


def check_pad_and_crop(device_client: opserve.Client, elements: int) -> None:
    x = device_client.options(keep=True).run("pad", TAIL, paddings=[(elements, 0)])
    assert_array_equal(device_client.run("pad", x, paddings=[(1 - elements, 0)]), [0, *TAIL])


def check_prefix_scan(device_client: opserve.Client, elements: int) -> None:
    keep_client = device_client.options(keep=True)
    outputs = keep_client.run(
        "cummax", keep_client.run("pad", TAIL, paddings=[(elements, 0)]), axis=0
    )
    values, indices = (device_client.run("pad", y, paddings=[(-elements, 0)]) for y in outputs)
    assert_array_equal(values, [1, 3, 3, 5, 5])
    assert_array_equal(indices - elements, [0, 1, 1, 3, 3])


def main(device: str, elements: int) -> None:
    failed = False
    with opserve.local() as client:
        device_client = client.options(device=device)
        memory = {status["name"]: status["memory_bytes"] for status in client.devices()}
        for check in (check_add_and_sum, check_pad_and_crop, check_prefix_scan):
            outcome = "passed"
            try:
                if check is check_prefix_scan and memory.get(device, 0) < SCAN_BYTES * elements:
                    outcome = f"skipped, as it needs {SCAN_BYTES * elements >> 30} GiB"
                else:
                    check(device_client, elements)
            except (AssertionError, opserve.Error):
                traceback.print_exc()
                failed, outcome = True, "failed"
            print(f"{check.__name__} of over {elements:,} elements: {outcome}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="such as gpu:0 (default: %(default)s)")
    main(parser.parse_args().device, ELEMENTS)
