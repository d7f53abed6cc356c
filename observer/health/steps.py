"""The figures of some steps as arrays. A figure that a block lacks is NaN, and so fails every comparison."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from observer.health.layout import Layout
from observer.health.limits import Limits
from observer.record.data import StepRecord
from observer.record.metrics import EVIDENCE
from observer.summary import Floats, Mask

_NORMS = (("gradient", "norm"), ("weight", "norm"), ("update", "norm"))


def by_step(values: Sequence[Any], dtype: type[np.generic]) -> Any:
    """A value for each step of a span: a column of them, or a scalar if there is one step."""
    return dtype(values[0]) if len(values) == 1 else np.array(values, dtype)[:, None]


class Steps:
    """Consecutive steps with the same blocks: one in a live run, and many when a record is replayed.

    An array has a row for each step, and a column for each block or a single one for the whole run. A span of one step
    leaves out the axis of steps, and has NumPy scalars for the whole run. The same expressions serve both, and a live
    step, whose cost is the number of operations on arrays, needs far fewer.
    """

    def __init__(self, records: Sequence[StepRecord], layout: Layout, limits: Limits) -> None:
        self.records, self.layout, self.limits = records, layout, limits
        self.keys = {key for record in records for key in record.figures}
        self.evidence = {statistic for signal, statistic in self.keys if signal == EVIDENCE}
        self.scalar_names = {name for record in records for name in record.scalars}
        # The indices that give a table's steps, and a figure of the whole run, their shapes.
        self._rows: Any = 0 if len(records) == 1 else slice(None)
        self._column: Any = () if len(records) == 1 else (..., None)
        self.steps: Floats = by_step([record.step for record in records], np.float64)
        self.loss, self.clip_factor = self.scalar("loss"), self.scalar("clip_factor")
        self.skipped: Mask = self.scalar("skipped", 0.0) != 0
        self._read_norms()
        self.lr = self._learning_rates()
        self.has_gradient, self.has_update, self.has_rate = self.gradient > 0, self.update > 0, self.lr > 0
        self.has_finite_weights: Mask = by_step([True] * len(records), np.bool_)
        # Only steps that the optimizer took with finite gradients say anything about how the model learns.
        self.is_taken: Mask = ~self.skipped
        if not self.is_finite:
            self.has_finite_weights = ~self.in_any_block(self.broken_weight)
            self.is_taken = self.is_taken & self.has_finite_weights & ~self.in_any_block(self.broken_gradient)

    def of_block(self, values: Floats, column: int) -> Floats:
        """One block's values, shaped as a figure of the whole run."""
        return values[..., column][self._column]

    def in_any_block(self, marked: Mask) -> Mask:
        return marked.any(-1, keepdims=marked.ndim > 1)  # type: ignore[return-value]

    def has(self, signal: str, statistic: str) -> Mask:
        return by_step([(signal, statistic) in record.figures for record in self.records], np.bool_)

    def has_evidence(self, *statistics: str) -> Mask | bool:
        """The steps that have any of this evidence."""
        if self.evidence.isdisjoint(statistics):
            return False
        return np.logical_or.reduce([self.has(EVIDENCE, statistic) for statistic in statistics])

    def with_evidence(self, marked: Mask, statistic: str) -> Mask:
        """What is marked, and also the steps that have this evidence."""
        return marked | self.has(EVIDENCE, statistic) if statistic in self.evidence else marked

    def has_scalar(self, name: str) -> Mask:
        return by_step([name in record.scalars for record in self.records], np.bool_)

    def scalar(self, name: str, missing: float = math.nan) -> Floats:
        return by_step([record.scalars.get(name, missing) for record in self.records], np.float64)

    def get(self, signal: str, statistic: str) -> Floats:
        return self.layout.table(self.records, [(signal, statistic)])[0, self._rows, :-2]

    def _read_norms(self) -> None:
        """The blocks' norms, which of them are there and not finite, and the whole model's norms."""
        table = self.layout.table(self.records, _NORMS, missing=-1.0)[:, self._rows]
        broken, absent = ~np.isfinite(table), table < 0
        table = np.where(absent, np.nan, table)
        norms, totals = table[..., :-2], table[..., self.layout.total]
        if np.count_nonzero(lacking := absent[..., self.layout.total]):  # with `target_modules`, the blocks stand in
            of_blocks = np.hypot.reduce(norms, -1, where=~np.isnan(norms), initial=0.0)
            totals = np.where(lacking & ~absent.all(-1), of_blocks, totals)
        self.is_finite = not np.count_nonzero(broken)
        self.gradient, self.weight, self.update = norms[0], norms[1], norms[2]
        self.broken_gradient, self.broken_weight, self.broken_update = (broken[row, ..., :-2] for row in range(3))
        self.total_gradient, self.total_update = (totals[row][self._column] for row in (0, 2))

    def _learning_rates(self) -> Floats:
        """Each block's highest learning rate; where blocks are not described, the run's highest."""
        layout = self.layout
        sets = layout.rate_sets if layout.blocks else [[name for name in self.scalar_names if name.startswith("lr/")]]
        rates = [reduce(np.fmax, map(self.scalar, names or ["lr/none"])) for names in sets]
        return np.array(rates).reshape(len(sets), -1).T[self._rows].take(layout.rate_set_of, -1)
