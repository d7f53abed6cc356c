"""The update: how the weights changed across `optimizer.step()`, whatever the optimizer."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import nn

from observer.measure.meter import Local, Meter, holds_data
from observer.measure.transfer import Later, Transfer
from observer.signals.readings import Reading, read, read_norms
from observer.summary import Ints

# A tensor is small, and copied whole, up to the first of these sizes at which all the copies fit the budget.
SMALL_SIZES = (1 << 20, 1 << 16, 1 << 13)
COPY_BUDGET = 1 << 22  # values
RUN = 4  # neighbouring values of a sample, which cost no more to fetch than one
FEWEST_RUNS = 2048
MOST_RUNS = 1 << 18


@dataclass(frozen=True)
class Sample:
    """Runs of values, evenly spaced through a tensor's flat order."""

    runs: int
    stride: int

    def places(self) -> Ints:
        return (np.arange(self.runs)[:, None] * self.stride + np.arange(RUN)).ravel()

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """The sampled values of a contiguous tensor, as a view."""
        return tensor.as_strided((self.runs, RUN), (self.stride, 1))


@cache
def sample_of(shape: tuple[int, ...]) -> Sample | None:
    """A sample that meets every row, since an embedding may move in a few rows only, and all columns alike.

    None for a tensor that is no larger than its sample would be.
    """
    size = math.prod(shape)
    stride = size // min(max(FEWEST_RUNS, shape[0] if len(shape) > 1 else 0), MOST_RUNS)
    while stride > RUN and math.gcd(stride, size) > 1:
        stride -= 1
    return Sample((size - RUN) // stride + 1, stride) if stride > RUN else None


def _small_size(sizes: Sequence[int]) -> int:
    fitting = (limit for limit in SMALL_SIZES if sum(size for size in sizes if size <= limit) <= COPY_BUDGET)
    return next(fitting, SMALL_SIZES[-1])


def _picker(
    meter: Meter, index: int, local: torch.Tensor, sample: Sample | None
) -> Callable[[torch.Tensor], torch.Tensor]:
    """A function that gives what this rank holds of a sample. The same values are sampled under any sharding."""
    if sample is None:
        return lambda tensor: tensor
    if meter.team is None and local.is_contiguous():
        return sample.of
    places = torch.from_numpy(meter.locate(index, sample.places())).to(local.device)
    return lambda tensor: tensor.take(places)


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
        self._sizes, self._sampled = (
            np.array(sizes, np.int64),
            np.array([each is not None for each in samples], np.bool_),
        )
        self._pickers = {
            index: _picker(meter, index, each, samples[index]) for index, each in enumerate(shards) if each is not None
        }
        self._copies = Local([None] * len(shards))
        with torch.inference_mode(False):
            for index, pick in self._pickers.items():
                part = pick(shards[index])
                # float32 at least: the difference of two narrower numbers does not fit their format.
                self._copies[index] = part.new_empty(part.shape, dtype=torch.promote_types(part.dtype, torch.float32))
        # A GPU handles a list in one launch only if its tensors are dense and of one kind.
        self._batches: dict[object, list[int]] = defaultdict(list)
        for index in self._pickers:
            self._batches[layout[2 + index][1:], samples[index] is None].append(index)
        self._suspects, self._layout = self._sampled, layout

    def _pairs(self, shards: Sequence[Any]) -> Iterator[tuple[list[Any], list[torch.Tensor]]]:
        """Lists of copies, and of the present values that they were taken from."""
        for batch in self._batches.values():
            yield [self._copies[index] for index in batch], [self._pickers[index](shards[index]) for index in batch]

    def _shards(self, meter: Meter) -> Local:
        shards = meter.local(self._parameters)
        return Local(None if weight is None else each for each, weight in zip(shards, self._weights, strict=True))

    def _read_suspects(self, meter: Meter, shards: Local, transfer: Transfer) -> Later[Reading] | None:
        if not self._checked.any():
            return None
        return read_norms(
            meter, Local(each if own else None for each, own in zip(shards, self._checked, strict=True)), transfer
        )

    @torch.no_grad()
    def before(self, meter: Meter, parameters: Sequence[nn.Parameter], transfer: Transfer) -> None:
        """Remember the trainable weights as they are."""
        self._parameters = parameters
        self._weights = [
            each if each.requires_grad and holds_data(each) and each.layout == torch.strided else None
            for each in parameters
        ]
        self._prepare(meter, shards := self._shards(meter))
        for copies, parts in self._pairs(shards):
            torch._foreach_copy_(copies, parts)
        self._checked = self._suspects
        self._before = self._read_suspects(meter, shards, transfer)

    @torch.no_grad()
    def after(self, meter: Meter, transfer: Transfer, *, full: bool) -> Later[Reading]:
        """The change since `before`.

        A sample that did not move proves nothing. So the whole of such a tensor is read before and after
        its next step, as in the run's first: an unchanged float64 norm confirms the zero, and a changed one
        gives a lower bound. Until then its update is unknown, and a group that has nothing else is left out.
        """
        shards = self._shards(meter)
        for copies, parts in self._pairs(shards):
            torch._foreach_sub_(copies, parts)
            if full:
                torch._foreach_neg_(copies)
        changes = read(meter, self._copies, transfer, full=full)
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
