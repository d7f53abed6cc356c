"""One step as the rules see it: each figure as an array over the blocks."""

from __future__ import annotations

import math
from functools import cached_property
from itertools import compress

import numpy as np

from observer.health.findings import Finding
from observer.health.layout import Layout
from observer.health.memory import Mask, Memory
from observer.health.thresholds import Thresholds
from observer.records import TOTAL, Alert, StepRecord
from observer.summary import Floats


class Frame:
    """A figure that a block lacks is NaN, and so fails every comparison."""

    def __init__(self, record: StepRecord, layout: Layout, memory: Memory, limits: Thresholds) -> None:
        self.step, self.scalars, self._figures = record.step, record.scalars, record.figures
        self.layout, self.memory, self.limits = layout, memory, limits
        self.gradient, self.weight, self.update = (self.get(each, "norm") for each in ("gradient", "weight", "update"))
        self.broken_gradient, self.broken_weight, self.broken_update = map(
            self._broken, ("gradient", "weight", "update")
        )
        self.loss = record.scalars.get("loss")
        self.skipped = bool(record.scalars.get("skipped"))

    def has(self, signal: str, statistic: str) -> bool:
        return (signal, statistic) in self._figures

    def has_total(self, signal: str, statistic: str) -> bool:
        """Whether a figure is there for the whole model, as it is not with `target_modules`."""
        return self.has(signal, statistic) and TOTAL in self._figures[signal, statistic].groups

    def get(self, signal: str, statistic: str) -> Floats:
        values = np.full(len(self.layout.names) + 1, np.nan)
        if (figures := self._figures.get((signal, statistic))) is not None:
            values[self.layout.places(figures.groups)] = figures.values
        return values[:-1]

    def _broken(self, signal: str) -> Mask:
        """The blocks whose norm is there and is not finite."""
        found = np.zeros(len(self.layout.names) + 1, np.bool_)
        figures = self._figures.get((signal, "norm"))
        if figures is not None and not math.isfinite(figures.values.sum()):
            found[self.layout.places(figures.groups)] = ~np.isfinite(figures.values)
        return found[:-1]

    def total(self, signal: str) -> float:
        """The whole model's norm, or with `target_modules` that of the blocks together; NaN if there is none."""
        if (figures := self._figures.get((signal, "norm"))) is None or not figures.groups:
            return math.nan
        if TOTAL in figures.groups:
            return float(figures.values[figures.groups.index(TOTAL)])
        values = self.get(signal, "norm")
        return math.hypot(*values[~np.isnan(values)].tolist())

    def reached(self) -> Floats:
        """Each block's share of values whose gradient is not zero; 1 where that is not known."""
        return 1 - np.nan_to_num(self.get("gradient", "zeros") / self.get("gradient", "count"))

    @cached_property
    def lr(self) -> Floats:
        """Each block's highest learning rate; where blocks are not described, the run's highest."""
        if not self.layout.blocks:
            rates = [value for name, value in self.scalars.items() if name.startswith("lr/")]
            return np.full(len(self.layout.names), max(rates, default=math.nan))
        rates = [
            max((self.scalars.get(f"lr/{number}", math.nan) for number in own), default=math.nan)
            for own in self.layout.memberships
        ]
        return np.take(np.array(rates, np.float64), self.layout.membership)

    def untold(self, kind: str, found: Mask) -> Mask:
        """Those of the blocks that were not yet reported with this kind. They now count as reported."""
        if not found.any():
            return found
        told = self.memory.stamps(f"told/{kind}")
        new: Mask = found & np.isnan(told)
        told[new] = self.step
        return new

    def is_new_episode(self, kind: str) -> bool:
        """Note that a kind shows now, and say whether it did not for a whole window before."""
        steps = self.memory.array("steps seen", per_block=False)
        last = self.memory.array(f"episode/{kind}/last", per_block=False)
        began = self.memory.stamps(f"episode/{kind}", per_block=False)
        new = math.isnan(began[0]) or steps[0] - last[0] > self.limits.window
        last[0] = steps[0]
        if new:
            began[0] = self.step
        return bool(new)

    def finding(
        self, kind: str, worst: int | None, affected: Mask, message: str, since: int, *, indirect: bool = False
    ) -> Finding:
        """A finding at this step. `worst` is a column, or None for the whole model."""
        names = self.layout.names
        group = TOTAL if worst is None else names[worst]
        blocks = tuple(name for name in compress(names, affected) if name != TOTAL)
        stays_zero = kind in ("not_optimized", "stuck_weights") and bool((self.weight[affected] == 0).any())
        return Finding(Alert(self.step, kind, group, message, blocks), since, indirect, stays_zero)


def highest(values: Floats, among: Mask) -> int:
    """The column of the highest value among some."""
    columns = np.flatnonzero(among)
    return int(columns[np.nan_to_num(values[columns], nan=-np.inf).argmax()])


def and_others(affected: Mask) -> str:
    """A clause for the blocks that share a finding with its worst one."""
    count = int(affected.sum()) - 1
    return f" (so too in {count} other block{'s' * (count > 1)})" if count > 0 else ""


def times(factor: float) -> str:
    return f"{factor:,.0f} times" if 10 <= factor < 1e6 else f"{factor:.2g} times"
