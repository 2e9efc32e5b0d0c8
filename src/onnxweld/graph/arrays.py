"""Cache-efficient copies of large arrays."""

import numpy as np
from numpy.typing import DTypeLike

from onnxweld.graph.nodes import Array

_TILE_COLUMNS = 16  # more columns evict each other's cache lines if the row length is a power of two


def copy_contiguous(array: Array, dtype: DTypeLike | None = None) -> Array:
    """Return a row-major copy of `array`. For a transposed matrix, tiling is several times faster than NumPy's copy."""
    if array.ndim != 2 or array.strides[0] >= array.strides[1]:
        return np.array(array, dtype, order="C")
    result = np.empty(array.shape, dtype or array.dtype)
    for start in range(0, array.shape[1], _TILE_COLUMNS):
        result[:, start : start + _TILE_COLUMNS] = array[:, start : start + _TILE_COLUMNS]
    return result
