"""The rate that each parameter group used: `lr/0`, `lr/1` and so on, counted through all the optimizers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from observer.record.data import SCALAR
from observer.record.metrics import scalar
from observer.signals.base import Handles, Results, Series, Signal

if TYPE_CHECKING:
    from torch.optim import Optimizer

    from observer.model.groups import Groups
    from observer.signals.view import StepView, Turn


def _rates(step: StepView, only: Optimizer | None) -> Handles:
    groups = [(optimizer, group) for optimizer in step.optimizers for group in optimizer.param_groups]
    return {
        f"lr/{number}": step.transfer.number(group["lr"])
        for number, (optimizer, group) in enumerate(groups)
        if group.get("lr") is not None and only in (None, optimizer)
    }


class LearningRate(Signal):
    subject = "the learning rate"
    metrics = (scalar("lr/", "Learning rate"),)

    def gradients_ready(self, step: StepView, turn: Turn) -> Handles:
        return _rates(step, turn.optimizer)  # for a step that is skipped

    def before_optimizer(self, step: StepView, optimizer: Optimizer) -> Handles:
        return _rates(step, optimizer)

    def finish(self, results: Results, groups: Groups) -> Iterator[Series]:
        return (Series(SCALAR, name, rate) for name, rate in results.items() if name.startswith("lr/"))
