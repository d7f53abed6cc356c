"""The update: how the weights changed across `optimizer.step()`, whatever the optimizer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from observer.measure.copies import Copies, sample_of
from observer.measure.meter import Local, Meter, holds_data
from observer.measure.transfer import Later, Transfer
from observer.signals.readings import Reading, read, read_norms

# A tensor is small, and copied whole, up to the first of these sizes at which all the copies fit the budget.
SMALL_SIZES = (1 << 20, 1 << 16, 1 << 13)
COPY_BUDGET = 1 << 22  # values


def _small_size(sizes: Sequence[int]) -> int:
    fitting = (limit for limit in SMALL_SIZES if sum(size for size in sizes if size <= limit) <= COPY_BUDGET)
    return next(fitting, SMALL_SIZES[-1])


class Updates:
    """Keeps the weights, or a fixed sample of them, from before a step until after it."""

    def __init__(self, *, exact: bool) -> None:
        self._exact = exact
        self._layout: list[Any] | None = None

    def _prepare(self, meter: Meter, shards: Sequence[Any]) -> None:
        layout: list[Any] = [meter, [each is None for each in self._weights]]
        layout += [
            None if each is None else (each.shape, each.dtype, each.device, each.is_contiguous()) for each in shards
        ]
        if layout == self._layout:
            return
        shapes = meter.shapes(self._weights)
        sizes = [0 if shape is None else math.prod(shape) for shape in shapes]
        small = math.inf if self._exact else _small_size(sizes)
        samples = [
            sample_of(tuple(shape)) if shape and size > small else None
            for shape, size in zip(shapes, sizes, strict=True)
        ]
        self._sizes = np.array(sizes, np.int64)
        self._suspects = self._sampled = np.array([each is not None for each in samples], np.bool_)
        self._covers_all = None not in shapes
        self._copies, self._layout = Copies(meter, shards, samples), layout

    def _shards(self, meter: Meter) -> Local:
        shards = meter.local(self._parameters)
        return Local(None if weight is None else each for each, weight in zip(shards, self._weights, strict=True))

    def _read_suspects(self, meter: Meter, shards: Local, transfer: Transfer) -> Later[Reading] | None:
        if not self._checked.any():
            return None
        return read_norms(
            meter, Local(each if own else None for each, own in zip(shards, self._checked, strict=True)), transfer
        )

    def before(
        self, meter: Meter, parameters: Sequence[nn.Parameter], transfer: Transfer, *, norms: bool
    ) -> Reading | None:
        """Remember the trainable weights as they are. With `norms`, also give all norms, if one pass does both."""
        self._parameters = parameters
        self._weights = [
            each if each.requires_grad and holds_data(each) and each.layout == torch.strided else None
            for each in parameters
        ]
        self._prepare(meter, shards := self._shards(meter))
        found = self._copies.take(shards, norms=norms and self._covers_all)
        self._checked = self._suspects
        self._before = self._read_suspects(meter, shards, transfer)
        return Reading(found.values, found.sizes) if found else None

    def after(self, meter: Meter, transfer: Transfer, *, full: bool) -> Later[Reading]:
        """The change since `before`.

        A sample that did not move proves nothing. So the whole of such a tensor is read before and after
        its next step, as in the run's first: an unchanged float64 norm confirms the zero, and a changed one
        gives a lower bound. Until then its update is unknown, and a group that has nothing else is left out.
        """
        shards = self._shards(meter)
        found = self._copies.subtract(shards, signed=full)
        if found is None or full:
            changes = read(meter, self._copies.tensors, transfer, full=full)
        else:
            changes = partial(Reading, found.values, found.sizes)
        was, now = self._before, self._read_suspects(meter, shards, transfer)
        sizes, sampled, checked, layout = self._sizes, self._sampled, self._checked, self._layout

        def finish() -> Reading:
            change = changes()
            norms = change.norms * np.sqrt(sizes / np.maximum(change.sizes, 1))
            still = sampled & (norms == 0)
            if was and now:
                norms = np.where(still & checked, np.abs(now().norms - was().norms), norms)
            if layout is self._layout:
                self._suspects = still
            summaries = change.summaries and [
                each.extrapolated(size) for each, size in zip(change.summaries, sizes.tolist(), strict=True)
            ]
            known = np.where(change.sizes < 0, change.sizes, sizes)
            return Reading(norms, known, summaries, sampled if sampled.any() else None, still & ~checked)

        return finish
