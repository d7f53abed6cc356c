"""Steps as the rules see them. A figure that a block lacks is NaN, and so fails every comparison."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from observer.health.history import History, Trends
from observer.health.layout import Layout
from observer.health.limits import Limits
from observer.health.steps import Steps
from observer.record.data import TOTAL, StepRecord
from observer.record.metrics import EVIDENCE
from observer.summary import Floats


class Span(Steps):
    """Steps together with the history that each of them found."""

    def __init__(self, records: Sequence[StepRecord], layout: Layout, limits: Limits, history: History) -> None:
        super().__init__(records, layout, limits)
        self.past = history.follow(self)

    @cached_property
    def trends(self) -> Trends:
        return Trends.of(self, self.past)


class Frame:
    """One step of a span. Every array has a value for each block."""

    def __init__(self, span: Span, row: int) -> None:
        self.span, self.row, self.layout, self.limits = span, row, span.layout, span.limits
        self.record = record = span.records[row]
        self.step, self.scalars, self.loss = record.step, record.scalars, record.scalars.get("loss")
        self.gradient, self.weight, self.update = self.of(span.gradient), self.of(span.weight), self.of(span.update)
        self.lr, self.skipped = self.of(span.lr), bool(self.number(span.skipped))
        self.broken_gradient, self.broken_weight = self.of(span.broken_gradient), self.of(span.broken_weight)
        self.total_gradient, self.age = self.number(span.total_gradient), self.number(span.past.age)

    def of(self, values: NDArray[Any]) -> NDArray[Any]:
        """This step's part of one of the span's arrays."""
        return values[self.row] if values.ndim > 1 else values

    def number(self, values: Any) -> float:
        """This step's value of a figure of the whole run."""
        return float(self.of(np.asarray(values)).item())

    @cached_property
    def trends(self) -> Trends:
        return Trends._make(map(self.of, self.span.trends))

    @property
    def is_clipped(self) -> bool:
        return self.scalars.get("clip_factor", 1.0) < 1

    @property
    def steps_since_last(self) -> float:
        """From the last step that was taken to this one; NaN if there is none before it."""
        return self.step - self.span.past.total_gradient.step_before(self)

    def has(self, signal: str, statistic: str) -> bool:
        return (signal, statistic) in self.record.figures

    def evidence(self, statistic: str) -> dict[str, float]:
        figures = self.record.figures.get((EVIDENCE, statistic))
        return {} if figures is None else dict(figures.items())

    def value(self, statistic: str) -> float:
        """Evidence about the whole model; NaN if there is none."""
        return self.evidence(statistic).get(TOTAL, math.nan)

    def has_total(self, signal: str, statistic: str) -> bool:
        """Whether a figure is there for the whole model, as it is not with `target_modules`."""
        return self.has(signal, statistic) and TOTAL in self.record.figures[signal, statistic].groups

    def get(self, signal: str, statistic: str) -> Floats:
        return self.layout.table([self.record], [(signal, statistic)])[0, 0, :-2]


def reached(steps: Span | Frame) -> Floats:
    """Each block's share of values whose gradient is not zero; 1 where that is not known."""
    return 1 - np.nan_to_num(steps.get("gradient", "zeros") / steps.get("gradient", "count"))
