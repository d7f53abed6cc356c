"""The numbers that the user passes as `step(metrics=...)`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from observer.record.data import SCALAR
from observer.signals.base import Handles, Results, Series, Signal

if TYPE_CHECKING:
    from observer.model.groups import Groups
    from observer.signals.view import StepView


class UserScalars(Signal):
    subject = "your metrics"

    def step_ended(self, step: StepView) -> Handles:
        return {f"metric/{name}": value for name, value in step.metrics.items()}

    def finish(self, results: Results, groups: Groups) -> Iterator[Series]:
        for name, value in results.items():
            if name.startswith("metric/"):
                yield Series(SCALAR, name.removeprefix("metric/"), value)
