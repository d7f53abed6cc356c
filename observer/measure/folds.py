"""The norm of a tensor's change, from a few thousand sums and no copy.

A fold adds each value, with a fixed random sign, to one of `width` float64 sums. It is linear, so the difference of two
folds is the fold of the change, and its norm estimates that of the change. The relative standard error is at most
1 / sqrt(2 width), however few values carry the change. Unlike a sample, a fold costs a pass over the whole tensor.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from observer.measure.backends.signs import WIDEST
from observer.measure.batch import batch_of
from observer.measure.meter import Measured, Meter
from observer.measure.readings import ABSENT, UNREADABLE
from observer.measure.transfer import Deferred, Transfer
from observer.summary import Floats, Ints

BUDGET = 1 << 19  # sums of all tensors together, unless that would make each fold too narrow
NARROWEST = 4096  # its standard error is 1.1%
SLAB = 128  # tensors that are folded at once, which bounds the memory for the second fold


def width_for(sizes: Sequence[int]) -> int:
    """A width that shares no factor with any of the sizes, so that a heavy column spreads over all the sums."""
    distinct = set(sizes)
    width = min(max(BUDGET // max(len(sizes), 1), NARROWEST), WIDEST)
    while any(math.gcd(width, size) > 1 for size in distinct):
        width -= 1
    return width


class _Slab(NamedTuple):
    places: list[int]
    sums: torch.Tensor  # a row for each place
    layouts: list[Any]


def _layouts(tensors: Sequence[torch.Tensor]) -> list[Any]:
    return [(tensor.shape, tensor.is_contiguous() or tensor.stride(), tensor.device) for tensor in tensors]


class Folds:
    """The folds of the shards at some places, as they were when this was made or last renewed."""

    def __init__(self, meter: Meter, shards: Sequence[Any], places: Ints, width: int) -> None:
        self._meter = meter
        self._width = width
        self._sizes = np.full(len(shards), ABSENT, np.int64)
        by_device = defaultdict[torch.device, list[int]](list)
        for place in places.tolist():
            shard = shards[place]
            if shard is not None and shard.numel():
                self._sizes[place] = shard.numel()
                by_device[shard.device].append(place)
        self._slabs = []
        for held in by_device.values():
            for start in range(0, len(held), SLAB):
                chosen = held[start : start + SLAB]
                tensors = [shards[place] for place in chosen]
                self._slabs.append(_Slab(chosen, self._fold(tensors), _layouts(tensors)))

    def _fold(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        batch = batch_of(tensors)
        return self._meter.backend_for(batch).fold(batch or tensors, self._width)

    def change(self, shards: Sequence[Any], transfer: Transfer, *, renew: bool = False) -> Deferred[Measured[Floats]]:
        """The L2 norms of the whole tensors' changes. With `renew`, later changes count from now."""
        sizes = self._sizes.copy()
        launched = []
        for number, (places, earlier, layouts) in enumerate(self._slabs):
            tensors = [shards[place] for place in places]
            # Values that have changed their order in memory would be added to other sums.
            if _layouts(tensors) != layouts:
                sizes[places] = UNREADABLE
                continue
            sums = self._fold(tensors)
            launched.append((places, transfer.add(torch.linalg.vector_norm(sums - earlier, dim=1))))
            if renew:
                self._slabs[number] = _Slab(places, sums, layouts)

        def finish() -> Measured[Floats]:
            norms = np.zeros(len(sizes))
            for places, receive in launched:
                norms[places] = receive()
            return Measured(norms, sizes)

        return self._meter.merged(finish, transfer)
