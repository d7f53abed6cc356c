"""The GradScaler's scale."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from observer.record.data import SCALAR
from observer.record.metrics import scalar
from observer.signals.base import Handles, Results, Series, Signal

if TYPE_CHECKING:
    from observer.model.groups import Groups
    from observer.signals.view import StepView, Turn


class LossScale(Signal):
    subject = "the loss scale"
    is_checked = True
    metrics = (scalar("loss_scale", "Loss scale"),)

    def gradients_ready(self, step: StepView, turn: Turn) -> Handles:
        return {} if (scale := step.unscaler.current()) is None else {"loss_scale": step.transfer.number(scale)}

    def finish(self, results: Results, groups: Groups) -> Iterator[Series]:
        if "loss_scale" in results:
            yield Series(SCALAR, "loss_scale", results["loss_scale"])
