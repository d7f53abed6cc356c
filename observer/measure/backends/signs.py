"""The fixed random signs with which every backend folds a tensor.

The values, in the order of memory, are cut into rows of one width. The value in row `r` and column `c` gets the sign
`table[r % COLUMN_PERIOD + c] * table[ROW_SIGNS + r % ROW_PERIOD]`, and the fold is the sum of the rows.
"""

from __future__ import annotations

import hashlib
from functools import cache

import numpy as np
import torch

from observer.measure.transfer import Transfer, stream_of

WIDEST = 1 << 16
COLUMN_PERIOD = 1 << 16
ROW_PERIOD = 1 << 19
ROW_SIGNS = COLUMN_PERIOD + WIDEST  # where the signs of whole rows begin


def table_on(device: torch.device) -> torch.Tensor:
    """The table as int8, for work on the current stream of a device."""
    return _uploaded(device, stream_of(device))[0]


@cache
def _uploaded(device: torch.device, stream: object) -> tuple[torch.Tensor, Transfer]:
    """Another stream would not wait for the copy, and gets its own. The transfer holds the pinned memory."""
    noise = hashlib.shake_128(b"observer").digest((ROW_SIGNS + ROW_PERIOD) // 8)
    bits = np.unpackbits(np.frombuffer(noise, np.uint8)).astype(np.int8)
    transfer = Transfer()
    return transfer.upload(2 * bits - 1, device), transfer
