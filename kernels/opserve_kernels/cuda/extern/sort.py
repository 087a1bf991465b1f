"""Sorting through CuPy."""

from opserve_kernels.cuda.device import DeviceArray


def sort_rows(rows: DeviceArray) -> None:
    """Sort `rows` in place along the last axis."""
    rows.sort()
