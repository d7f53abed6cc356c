"""The update: how the weights changed across `optimizer.step()`, whatever the optimizer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import nn

from observer.measure.meter import Meter, holds_data
from observer.measure.transfer import Later, Transfer
from observer.signals.readings import Reading, read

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

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """The sampled values: a view of a contiguous tensor, else a copy."""
        if tensor.is_contiguous():
            return tensor.as_strided((self.runs, RUN), (self.stride, 1))
        device = tensor.device
        return torch.take(
            tensor, torch.arange(self.runs, device=device)[:, None] * self.stride + torch.arange(RUN, device=device)
        )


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


class Updates:
    """Keeps the weights, or a fixed sample of them, from before a step until after it."""

    def __init__(self, *, exact: bool) -> None:
        self._exact = exact
        self._layout: list[object] | None = None
        self._before: Later[Reading] | None = None

    def _prepare(self, weights: Sequence[torch.Tensor | None]) -> None:
        layout: list[object] = [None if each is None else (each.shape, each.dtype, each.device) for each in weights]
        if layout == self._layout:
            return
        self._sizes = np.array([0 if each is None else each.numel() for each in weights], np.int64)
        small = _small_size(self._sizes.tolist())
        self._samples = [
            None if each is None or self._exact or each.numel() <= small else sample_of(tuple(each.shape))
            for each in weights
        ]
        self._sampled = np.array([sample is not None for sample in self._samples], np.bool_)
        self._copies: list[torch.Tensor | None] = []
        with torch.inference_mode(False):
            for part in self._parts(weights):
                # float32 at least: the difference of two narrower numbers does not fit their format.
                wide = None if part is None else torch.promote_types(part.dtype, torch.float32)
                self._copies.append(None if part is None else torch.empty(part.shape, dtype=wide, device=part.device))
        self._suspects = self._sampled.copy()
        self._layout = layout

    def _parts(self, weights: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        return [
            each if sample is None or each is None else sample.of(each)
            for each, sample in zip(weights, self._samples, strict=True)
        ]

    def _pairs(self, weights: Sequence[torch.Tensor | None]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        copies = [copy for copy in self._copies if copy is not None]
        return copies, [part for part in self._parts(weights) if part is not None]

    def _read_suspects(
        self, meter: Meter, weights: Sequence[torch.Tensor | None], transfer: Transfer
    ) -> Later[Reading] | None:
        if not self._checked.any():
            return None
        return read(
            meter,
            [each if own else None for each, own in zip(weights, self._checked, strict=True)],
            transfer,
            full=False,
        )

    @torch.no_grad()
    def before(self, meter: Meter, parameters: Sequence[nn.Parameter], transfer: Transfer) -> None:
        """Remember the trainable weights as they are."""
        weights = _trainable(parameters)
        self._prepare(weights)
        copies, parts = self._pairs(weights)
        if copies:
            torch._foreach_copy_(copies, parts)
        self._checked = self._suspects
        self._before = self._read_suspects(meter, weights, transfer)

    @torch.no_grad()
    def after(
        self, meter: Meter, parameters: Sequence[nn.Parameter], transfer: Transfer, *, full: bool
    ) -> Later[Reading]:
        """The change since `before`.

        A sample that did not move proves nothing. So the whole of such a tensor is read before and after
        its next step, as in the run's first: an unchanged float64 norm confirms the zero, and a changed one
        gives a lower bound. Until then its update is unknown, and a group that has nothing else is left out.
        """
        weights = _trainable(parameters)
        copies, parts = self._pairs(weights)
        if copies:
            torch._foreach_sub_(copies, parts)
            if full:
                torch._foreach_neg_(copies)
        changes = read(meter, self._copies, transfer, full=full)
        was, now = self._before, self._read_suspects(meter, weights, transfer)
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


def _trainable(parameters: Sequence[nn.Parameter]) -> list[torch.Tensor | None]:
    return [
        each if each.requires_grad and holds_data(each) and each.layout == torch.strided else None
        for each in parameters
    ]
