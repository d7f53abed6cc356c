"""Measures how weights change, from copies of small tensors and fixed samples of large ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from observer.measure.copies import Copies, sample_of
from observer.measure.meter import Local, Meter, as_reading, holds_data
from observer.measure.optimizers import states_of
from observer.measure.readings import Reading
from observer.measure.transfer import Deferred, Transfer
from observer.summary import Floats, Summary

# A tensor is small, and copied whole, up to the first of these sizes at which all the copies fit the budget.
SMALL_SIZES = (1 << 20, 1 << 16, 1 << 13)
COPY_BUDGET = 1 << 22  # values
HELD_BACK = 1.05  # weights were held back if the expected move is this many times the measured one

Detail = Literal["norms", "summaries"]


class Change(NamedTuple):
    """One reading of how the weights have changed since they were copied."""

    of_copies: Deferred[Reading]
    of_weights: Deferred[Reading]  # estimated from that, for the tensors that are sampled


def small_size(sizes: Sequence[int]) -> int:
    fitting = (limit for limit in SMALL_SIZES if sum(size for size in sizes if size <= limit) <= COPY_BUDGET)
    return next(fitting, SMALL_SIZES[-1])


@dataclass(frozen=True)
class _Guide:
    """The direction along which SGD has moved each sampled parameter, as norms, and the rate."""

    norms: Deferred[Floats]  # two rows: of the whole directions, and of their samples
    rates: dict[int, Deferred[float]]
    whole_steps: list[int]  # the places of the parameters whose step has no other term, such as weight decay

    def improved(self, norms: Floats, of_samples: Floats) -> Floats:
        """Better estimates than `norms`, which take each sample of the update to be typical.

        A few outlying gradients can make up most of an update, and a sample misses or overweights them. So the
        part of it that the guide accounts for is scaled as the guide's own sample must be. Weights that moved
        clearly less than the guide says were held back, as by clamping or rounding, and it says nothing of them.
        """
        (whole, sampled), rates = self.norms(), np.zeros(len(norms))
        rates[list(self.rates)] = [rate() for rate in self.rates.values()]
        with np.errstate(all="ignore"):
            expected = rates * sampled / of_samples
            share = np.minimum(expected, 1)
            share[self.whole_steps] *= expected[self.whole_steps] <= HELD_BACK
            better = np.hypot(share * of_samples * (whole / sampled), norms * np.sqrt(1 - share**2))
        return np.where(np.isfinite(better), better, norms)


def _nesterov(gradient: Floats, old: Floats, new: Floats, momentum: Floats) -> Floats:
    """The norm of a Nesterov step, g + m * new, from the norms of g and of the buffer before and after it.

    The buffer's own rule, new = m * old + g, gives the inner product that this needs. The gradient cannot be read
    after the step, since some of torch's implementations overwrite it.
    """
    with np.errstate(invalid="ignore", over="ignore"):
        return np.sqrt((1 + momentum) * (gradient**2 + momentum * new**2) - momentum**3 * old**2)


class Updates:
    """Keeps the weights, or a fixed sample of them, from before a step until the next."""

    def __init__(self, *, exact: bool) -> None:
        self._exact = exact
        self._weights: list[nn.Parameter | None] = []  # None for one that is frozen or cannot be copied
        self._parameters: Sequence[nn.Parameter] = ()
        self._after: Deferred[Reading] | None = None  # the whole norms of the tensors whose samples stood still
        self._layout: list[Any] | None = None
        self._settled: tuple[Meter, Sequence[nn.Parameter]] | None = None  # for which the copies were last checked

    def _prepare(self, meter: Meter, shards: Sequence[Any]) -> None:
        layout: list[Any] = [meter, [weight is None for weight in self._weights]]
        layout += [
            None if shard is None else (shard.shape, shard.dtype, shard.device, shard.is_contiguous())
            for shard in shards
        ]
        if layout == self._layout:
            return
        shapes = meter.shapes(self._weights)
        sizes = [0 if shape is None else math.prod(shape) for shape in shapes]
        small = math.inf if self._exact else small_size(sizes)
        samples = [
            sample_of(tuple(shape)) if shape and size > small else None
            for shape, size in zip(shapes, sizes, strict=True)
        ]
        self._sizes = np.array(sizes, np.int64)
        self._suspects = self._sampled = np.array([sample is not None for sample in samples], np.bool_)
        self._copies, self._layout = Copies(meter, shards, samples), layout

    def _shards(self, meter: Meter) -> Local:
        shards = meter.local(self._parameters)
        if self._covers_all:
            return shards
        return Local(None if weight is None else shard for shard, weight in zip(shards, self._weights, strict=True))

    def _read_suspects(self, meter: Meter, shards: Local, transfer: Transfer) -> Deferred[Reading] | None:
        if not self._checked.any():
            return None
        suspects = Local(shard if checked else None for shard, checked in zip(shards, self._checked, strict=True))
        return meter.read(suspects, transfer)

    def before(
        self,
        meter: Meter,
        parameters: Sequence[nn.Parameter],
        transfer: Transfer,
        *,
        norms: bool,
        change: Detail | None,
    ) -> tuple[Deferred[Reading] | None, Change | None]:
        """Remember the trainable weights as they are.

        With `norms`, give all their norms, if one pass does both. With `change`, also give the change since the last
        call, if the parameters are still laid out as they were. Its norms come from that same pass.
        """
        was_of, layout, self._parameters, batch = self._parameters, self._layout, parameters, None
        # The groups, and so the list of parameters, are made anew when any is frozen, unfrozen or replaced.
        if self._settled and self._settled[0] is meter and self._settled[1] is parameters:
            batch = self._copies.batch(shards := self._shards(meter))
        if batch is None:
            self._weights = [
                weight if weight.requires_grad and holds_data(weight) and weight.layout == torch.strided else None
                for weight in parameters
            ]
            self._settled, self._covers_all = None, all(weight is not None for weight in self._weights)
            self._prepare(meter, shards := self._shards(meter))
            batch = self._copies.batch(shards)
            self._settled = (meter, parameters) if all(map(holds_data, parameters)) else None
        change = change if layout is self._layout and was_of is parameters else None
        whole: Change | None
        if change == "norms":
            weights, of_copies = self._copies.renew(shards, batch, transfer, norms=norms and self._covers_all)
            whole = self._change(as_reading(of_copies), self._after or self._read_suspects(meter, shards, transfer))
        else:
            whole = change and self.after(meter, transfer, summaries=True)
            weights = self._copies.take(shards, batch, transfer, norms=norms and self._covers_all)
        self._checked, self._guides = self._suspects, list[_Guide]()
        self._before_nesterov: dict[Optimizer, tuple[Deferred[Floats], Deferred[Floats]]] = {}
        self._before, self._after = self._read_suspects(meter, shards, transfer), None
        return weights and as_reading(weights), whole

    def _under_sgd(self, optimizer: Optimizer) -> dict[int, tuple[dict[str, Any], dict[str, Any]]]:
        """The group and state of each sampled parameter that plain SGD moves. A subclass may move in any way."""
        if type(optimizer) is not torch.optim.SGD or not self._sampled.any():
            return {}
        held = states_of([optimizer], self._parameters)
        return {index: (group, state) for index, group, state in held if self._sampled[index]}

    def _peek(self, meter: Meter, chosen: dict[int, torch.Tensor | None], transfer: Transfer) -> Deferred[Floats]:
        """The norms of tensors that are shaped like some of the parameters, in two rows: whole, and in the sample."""
        tensors: list[torch.Tensor | None] = [None] * len(self._parameters)
        for index, tensor in chosen.items():
            tensors[index] = tensor if tensor is not None and tensor.layout == torch.strided else None
        whole, sampled = self._copies.peek(meter.local(tensors), transfer)
        return lambda: np.array([whole().values, sampled().values])

    def before_optimizer(
        self, meter: Meter, optimizer: Optimizer, transfer: Transfer, divisors: Callable[[], Deferred[Floats]]
    ) -> None:
        """Read what a Nesterov step is made of. `divisors` launches the reading of the gradients' loss scale."""
        if states := {
            index: state for index, (group, state) in self._under_sgd(optimizer).items() if group["nesterov"]
        }:
            scaled = self._peek(meter, {index: self._parameters[index].grad for index in states}, transfer)
            old = self._peek(meter, {index: state.get("momentum_buffer") for index, state in states.items()}, transfer)
            scales = divisors()
            self._before_nesterov[optimizer] = lambda: scaled() / scales(), old

    def after_optimizer(self, meter: Meter, optimizer: Optimizer, transfer: Transfer) -> None:
        """Read the tensors along which an optimizer has just moved the sampled weights, if they are known."""
        if not (held := self._under_sgd(optimizer)):
            return
        directions, rates, whole_steps, momenta = {}, {}, [], np.zeros(len(self._parameters))
        rate_of = {id(group): transfer.number(group["lr"]) for group in optimizer.param_groups}
        for index, (group, state) in held.items():
            directions[index] = state.get("momentum_buffer") if group["momentum"] else self._parameters[index].grad
            rates[index], momenta[index] = rate_of[id(group)], group["momentum"] if group["nesterov"] else 0
            if not group["weight_decay"] or (group["momentum"] and not group["nesterov"]):
                whole_steps.append(index)
        new, earlier = self._peek(meter, directions, transfer), self._before_nesterov.pop(optimizer, None)

        def norms() -> Floats:
            mixed = np.nan if earlier is None else _nesterov(earlier[0](), earlier[1](), new(), momenta)
            return np.where(momenta > 0, mixed, new())

        self._guides.append(_Guide(norms, rates, whole_steps))

    def after(self, meter: Meter, transfer: Transfer, *, summaries: bool) -> Change:
        """The change since `before`, so far."""
        shards = self._shards(meter)
        of_copies = self._copies.change(shards, transfer, summaries=summaries)
        self._after = self._read_suspects(meter, shards, transfer)
        return self._change(of_copies, self._after)

    def _change(self, changes: Deferred[Reading], now: Deferred[Reading] | None) -> Change:
        """Extend the change of the copies to the whole tensors.

        A sample that did not move proves nothing. So the whole of such a tensor is read before and after
        its next step, as in the run's first: an unchanged float64 norm confirms the zero, and a changed one
        gives a lower bound. Until then its update is unknown, and a group that has nothing else is left out.
        """
        sizes, sampled, checked, layout = self._sizes, self._sampled, self._checked, self._layout
        was, guides = self._before, self._guides

        def finish() -> Reading:
            change = changes()
            norms = change.norms * np.sqrt(sizes / np.maximum(change.sizes, 1))
            scaled = change.summaries and [
                summary.extrapolated(size) for summary, size in zip(change.summaries, sizes.tolist(), strict=True)
            ]
            for guide in guides:
                typical, norms = norms, guide.improved(norms, change.norms)
                scaled = scaled and list(map(_with_norm, scaled, typical.tolist(), norms.tolist()))
            still = sampled & (norms == 0)
            if was and now:
                norms = np.where(still & checked, np.abs(now().norms - was().norms), norms)
            if layout is self._layout:
                self._suspects = still
            known = np.where(change.sizes < 0, change.sizes, sizes)
            return Reading(norms, known, scaled, sampled if sampled.any() else None, still & ~checked)

        return Change(changes, finish)


def with_summaries(reading: Reading, earlier: Reading) -> Reading:
    """A reading of norms alone, with the summaries of an earlier reading scaled to them, as estimates."""
    scaled = map(_with_norm, earlier.summaries or (), earlier.norms.tolist(), reading.norms.tolist())
    return replace(reading, summaries=[replace(summary, estimated=True) for summary in scaled] or None)


def _with_norm(summary: Summary, old: float, new: float) -> Summary:
    """With the moments of another estimate of its norm."""
    if new == old or not 0 < old < math.inf:
        return summary
    return replace(summary, mean=summary.mean * (new / old), spread=summary.spread * (new / old))
