"""Matrix products through cuBLAS."""

import cupy

from opserve_kernels.cuda.device import DeviceArray


def multiply_matrices(left: DeviceArray, right: DeviceArray, result: DeviceArray) -> None:
    """Store `left @ right` in `result`. Their batch axes must broadcast to exactly its shape."""
    cupy.matmul(left, right, out=result)
