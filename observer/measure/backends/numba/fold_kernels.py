"""The Numba kernel that folds tensors, as `signs.py` defines it."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from observer.measure.backends.numba import lanes
from observer.measure.backends.numba.lanes import WIDTH, inlined, item_size, kernel
from observer.measure.backends.signs import COLUMN_PERIOD, ROW_PERIOD, ROW_SIGNS
from observer.summary import Floats, Ints

STRIP = 2048  # columns whose sums stay in the nearest cache


@inlined
def _decode(address: int, length: int, kind: int, values: NDArray[np.float32]) -> None:
    size = item_size(kind)
    whole = length // WIDTH * WIDTH
    for at in range(0, whole, WIDTH):
        lanes.store(np.int64(values.ctypes.data) + 4 * at, lanes.load(address + at * size, kind))
    for at in range(whole, length):
        values[at] = lanes.load_one(address + at * size, kind)


@kernel
def fold(strips: Ints, signs: NDArray[np.int8], folds: Floats) -> None:
    """Add to some strips of `folds`. A strip is (its tensor's address, size and kind, its row, its first column)."""
    width = folds.shape[1]
    values = np.empty(STRIP, np.float32)
    for address, size, kind, tensor, first in strips:
        sums = folds[tensor, first:]
        for row, start in enumerate(range(first, size, width)):
            length = min(STRIP, width - first, size - start)
            _decode(address + start * item_size(kind), length, kind, values)
            of_columns = signs[row % COLUMN_PERIOD + first :]
            of_row = np.float32(signs[ROW_SIGNS + row % ROW_PERIOD])
            for at in range(length):
                sums[at] += values[at] * np.float32(of_columns[at]) * of_row
