"""The weights, before the step moves them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from observer.record.metrics import HISTOGRAM, Metric, histograms
from observer.signals.base import Handles, Results, Series, Signal

if TYPE_CHECKING:
    from observer.model.groups import Groups
    from observer.signals.view import StepView, Turn


class Weight(Signal):
    subject = "the weights"
    is_checked = is_by_parameter = True
    metrics = (Metric("weight", "norm", "norm", every_step=True, chart="Weight norm"), histograms("weight"))

    def gradients_ready(self, step: StepView, turn: Turn) -> Handles:
        if step.has("weight"):  # from an earlier turn, or from the pass that copied them for the update
            return {}
        return {"weight": step.meter.read(step.groups.parameters, step.transfer, summaries=step.is_snapshot)}

    def finish(self, results: Results, groups: Groups) -> Iterator[Series]:
        if weights := results.get("weight"):
            yield Series("weight", HISTOGRAM, weights.group_summaries(groups))
            yield Series("weight", "norm", weights.group_norms(groups))
