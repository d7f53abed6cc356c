"""One training step, from its gradients to its record."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, reduce
from itertools import compress
from typing import TypeVar

import numpy as np
import torch
from torch.optim import Optimizer

from observer.groups import Groups
from observer.measure.meter import holds_data
from observer.measure.transfer import Later, Transfer
from observer.records import TOTAL, Block, Figures, Snapshot, StepRecord
from observer.signals import optimizer as optimizer_signals
from observer.signals.activations import Activations
from observer.signals.clipping import Clipping
from observer.signals.gradients import LossScale, held_by
from observer.signals.readings import Reading, describe, read
from observer.signals.subject import Subject
from observer.signals.updates import Updates
from observer.summary import Summary

T = TypeVar("T")


@dataclass(frozen=True)
class Instruments:
    """What lasts from step to step."""

    subject: Subject
    scale: LossScale
    updates: Updates
    clipping: Clipping = field(default_factory=Clipping)


class Step:
    """The methods up to `end` launch work and wait for none. `record` reads the results."""

    def __init__(
        self, tools: Instruments, number: int, groups: Groups, activations: Activations | None, *, full: bool
    ) -> None:
        self.number, self.groups, self.full = number, groups, full
        self.transfer = activations.transfer if activations else Transfer()
        self.blocks: tuple[Block, ...] = ()
        self.charted = groups  # the groups that are sent to W&B
        self.stepped: set[Optimizer] = set()
        self.read_for: set[Optimizer | None] = set()
        self.after_clipping = False
        self.meter = tools.subject.meter(groups)
        self._tools, self._guard, self._activations = tools, tools.subject.trouble.guard, activations
        self._optimizers = tools.subject.optimizers()
        self._scalars: dict[str, Later[float]] = {}
        self._gradients: list[Later[Reading]] = []
        self._clipped: list[Later[Reading]] = []
        self._readings: dict[str, Later[Reading]] = {}
        self._adam: Later[dict[str, Reading]] | None = None
        self._outputs: Later[tuple[Snapshot, dict[str, float]]] | None = None
        self._held = self._mask(self._optimizers) if tools.scale.current() is not None else None
        self._abandoned = False
        self._readings["weight"] = cache(read(self.meter, groups.parameters, self.transfer, full=full))
        self._has_before = False
        if self._optimizers:
            with self._guard("measure the update"):
                tools.updates.before(self.meter, groups.parameters, self.transfer)
                self._has_before = True

    def _mask(self, optimizers: list[Optimizer]) -> list[bool]:
        held = {id(parameter) for optimizer in optimizers for parameter in held_by(optimizer)}
        return [not optimizers or id(parameter) in held for parameter in self.groups.parameters]

    def _read_unscaled(self, gradients: list[torch.Tensor | None], *, full: bool) -> Later[Reading]:
        reading = read(self.meter, gradients, self.transfer, full=full)
        divisors = self._tools.scale.divisors(self.groups.parameters, self.transfer)
        return cache(lambda: reading().divided(divisors()))

    def read_gradients(self, loss: float | torch.Tensor | None, only: Optimizer | None) -> None:
        """Read all gradients; with `only`, that optimizer's and, the first time, those that no optimizer holds."""
        gradients = [parameter.grad for parameter in self.groups.parameters]
        if only is not None:
            own, held = self._mask([only]), self._mask(self._optimizers)
            first = not self.read_for
            gradients = [
                each if a or (first and not b) else None for each, a, b in zip(gradients, own, held, strict=True)
            ]
        self.read_for.add(only)
        self._gradients.append(self._read_unscaled(gradients, full=self.full))
        self._scalars |= optimizer_signals.learning_rates(self._optimizers, only, self.transfer)
        if (scale := self._tools.scale.current()) is not None:
            self._scalars["loss_scale"] = self.transfer.number(scale)
        if loss is not None and "loss" not in self._scalars:
            self._scalars["loss"] = self.transfer.number(loss)

    def before_optimizer(self, optimizer: Optimizer) -> None:
        """Read what the optimizer is about to use."""
        self._scalars |= optimizer_signals.learning_rates(self._optimizers, optimizer, self.transfer)
        if self.after_clipping or not self.read_for & {None, optimizer}:
            return
        parameters, own = self.groups.parameters, self._mask([optimizer])
        # Without a gradient a parameter is of no use as a probe, so it goes last.
        sizes = [
            each.numel() if mine and holds_data(each) else 1 << 62 for each, mine in zip(parameters, own, strict=True)
        ]
        probe = self._tools.clipping.probe(parameters, sizes, full=self.full)
        held = own if len(self._optimizers) == 1 else self._mask(self._optimizers)
        probe = [each if mine or not anyones else None for each, mine, anyones in zip(probe, own, held, strict=True)]
        self._clipped.append(self._read_unscaled(probe, full=False))

    @property
    def is_complete(self) -> bool:
        """Whether every optimizer has stepped."""
        return self.stepped.issuperset(self._optimizers)

    def overflowed(self) -> bool:
        """Whether a GradScaler skips this step. It waits for the gradients."""
        if self._held is None or not self._gradients:
            return False
        return not np.isfinite(self._gradient().norms[self._held]).all()

    def _gradient(self) -> Reading:
        return reduce(Reading.overlaid, (later() for later in self._gradients))

    def after_optimizer(self, optimizer: Optimizer) -> None:
        self.stepped.add(optimizer)
        if self.full:  # now, while the gradients are still there
            with self._guard("measure the Adam signals"):
                if adam := optimizer_signals.read_adam(self.meter, [optimizer], self.groups.parameters, self.transfer):
                    self._adam = cache(adam) if self._adam is None else _both(self._adam, adam)

    def end(self, *, abandoned: bool) -> None:
        """Launch the last reads and the transfer. `abandoned`: the next step began before any optimizer stepped."""
        self._abandoned = abandoned and bool(self._optimizers) and not self.stepped
        parameters = self.groups.parameters
        if self.stepped and self._has_before:
            with self._guard("measure the update"):
                self._readings["update"] = cache(
                    self._tools.updates.after(self.meter, parameters, self.transfer, full=self.full)
                )
        if self.full:
            with self._guard("read the optimizer's state"):
                state = optimizer_signals.read_state(self.meter, self._optimizers, parameters, self.transfer)
                self._readings |= {name: cache(later) for name, later in state.items()}
        if self._activations:
            with self._guard("read an activation"):
                self._outputs = cache(self._activations.finish())
        self.transfer.start()

    def record(self, groups: Groups) -> StepRecord:
        """The step's figures for its own groups, or for coarser ones over the same parameters."""
        scalars = {name: later() for name, later in self._scalars.items()}
        skipped = self._abandoned or self.overflowed()
        scalars |= {"skipped": float(skipped), "after_clipping": float(self.after_clipping)}
        readings = {name: later() for name, later in self._readings.items()}
        if skipped and "update" in readings and not readings["update"].norms.any():
            del readings["update"]
        gradient = self._gradient()
        readings = {"gradient": gradient} | readings
        figures: dict[tuple[str, str], Figures] = {}
        summaries: Snapshot = {}
        for signal, reading in readings.items():
            if reading.summaries is not None:
                summaries[signal] = reading.group_summaries(groups)
                figures |= describe(signal, summaries[signal])
            if signal in ("gradient", "weight", "update"):
                figures[signal, "norm"] = reading.group_norms(groups)
        if "update" in readings:
            figures["update", "ratio"] = _ratio(figures["update", "norm"], figures["weight", "norm"])
        if self._adam and not skipped:
            figures |= {
                ("gradient", name): each.group_norms(groups, normalize=True) for name, each in self._adam().items()
            }
        if self._clipped:
            factor = self._tools.clipping.factor(
                gradient, reduce(Reading.overlaid, (later() for later in self._clipped))
            )
            if factor is not None:
                scalars["clip_factor"] = factor
                if (norms := figures["gradient", "norm"]).groups[:1] == (TOTAL,):
                    figures["gradient", "clipped_norm"] = Figures((TOTAL,), norms.values[:1] * factor)
        if self._outputs:
            outputs, dead = self._outputs()
            for signal, own in outputs.items():
                summaries[signal] = _regroup(own, groups, Summary.merge)
                figures |= describe(signal, summaries[signal])
            figures["activation", "dead"] = Figures.of(_regroup(dead, groups, max))
        summaries = {signal: own for signal, own in summaries.items() if own}
        return StepRecord(
            self.number, scalars, {key: each for key, each in figures.items() if each.groups}, summaries, self.blocks
        )


def _both(first: Later[dict[str, Reading]], second: Later[dict[str, Reading]]) -> Later[dict[str, Reading]]:
    return cache(lambda: {name: first()[name].overlaid(reading) for name, reading in second().items()})


def _ratio(updates: Figures, weights: Figures) -> Figures:
    """Update norm over weight norm, for the groups whose weights were not all zero."""
    if weights.groups != updates.groups:
        by_group = dict(weights.items())
        weights = Figures.of({group: by_group.get(group, 0.0) for group in updates.groups})
    keep = weights.values != 0
    groups = updates.groups if keep.all() else tuple(compress(updates.groups, keep))
    with np.errstate(invalid="ignore", over="ignore"):
        ratios = updates.values[keep] / weights.values[keep]
    return Figures(groups, ratios, None if updates.estimated is None else updates.estimated[keep])


def _regroup(by_block: dict[str, T], groups: Groups, combine: Callable[[list[T]], T]) -> dict[str, T]:
    parts = {
        group.name: [by_block[name] for name in group.spans or (group.name,) if name in by_block] for group in groups
    }
    return {name: combine(own) for name, own in parts.items() if own}
