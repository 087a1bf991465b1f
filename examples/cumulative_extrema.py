"""`cummin` and `cummax` in several dtypes, and how they propagate NaN."""

import numpy as np

import opserve


def main() -> None:
    for dtype in (opserve.uint8, opserve.int32, opserve.float16, opserve.bfloat16, opserve.float64):
        x = opserve.asarray([[3, 1, 1, 4], [2, 7, 0, 7]], dtype=dtype)
        minima, min_indices = opserve.cummin(x, axis=1)
        maxima, max_indices = x.cummax(axis=1)
        assert minima.dtype == maxima.dtype == dtype
        assert minima.tolist() == [[3, 1, 1, 1], [2, 2, 0, 0]]
        assert min_indices.tolist() == [[0, 1, 2, 2], [0, 0, 2, 2]]  # a tie takes the later index
        assert max_indices.tolist() == [[0, 0, 0, 3], [0, 1, 1, 3]]

    minima, min_indices = opserve.cummin(np.array([4, np.inf, 1.5, np.nan, 0, np.nan], np.float32))
    np.testing.assert_array_equal(minima, [4, 4, 1.5, np.nan, np.nan, np.nan])
    assert min_indices.tolist() == [0, 0, 2, 3, 3, 5]
    print("NaN propagates, and the index follows the latest one:", minima, min_indices, sep="\n")


if __name__ == "__main__":
    main()
