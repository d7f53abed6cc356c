"""The base of signals that are only for the rules. Most of them record nothing while all is in order."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING

from observer.record.data import TOTAL, Figures
from observer.record.metrics import EVIDENCE, Metric
from observer.signals.base import Handles, Results, Series, Signal

if TYPE_CHECKING:
    from observer.model.groups import Groups


def declare(**titles: str) -> tuple[Metric, ...]:
    return tuple(Metric(EVIDENCE, statistic, title) for statistic, title in titles.items())


def known(**values: float | Mapping[str, float]) -> Handles:
    """Handles for evidence that is already on the host."""
    return {statistic: lambda value=value: value for statistic, value in values.items()}


class Evidence(Signal):
    """A handle under a declared statistic's name gives a number for the whole model, or numbers by any names."""

    @cached_property
    def _statistics(self) -> tuple[str, ...]:
        return tuple(metric.statistic for metric in self.metrics)

    def finish(self, results: Results, groups: Groups) -> Iterable[Series]:
        if results.keys().isdisjoint(self._statistics):
            return ()
        given = {name: value for name in self._statistics if (value := results.get(name)) is not None}
        return [
            Series(EVIDENCE, name, Figures.of(value if isinstance(value, Mapping) else {TOTAL: value}))
            for name, value in given.items()
        ]
