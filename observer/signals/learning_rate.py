"""The rate that each parameter group used: `lr/0`, `lr/1` and so on, counted through all the optimizers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

from observer.record.data import SCALAR
from observer.record.metrics import scalar
from observer.signals.base import Handles, Results, Series, Signal

if TYPE_CHECKING:
    from torch.optim import Optimizer

    from observer.model.groups import Groups
    from observer.signals.view import StepView, Turn


class LearningRate(Signal):
    subject = "the learning rate"
    metrics = (scalar("lr/", "Learning rate"),)
    _firsts: Sequence[int] = ()  # the number of each optimizer's first parameter group

    def step_began(self, step: StepView) -> Handles:
        self._firsts = [0, *accumulate(len(optimizer.param_groups) for optimizer in step.optimizers)]
        return {}

    def gradients_ready(self, step: StepView, turn: Turn) -> Handles:
        """For a step that is skipped."""
        return self._rates(step, [turn.optimizer] if turn.optimizer else step.optimizers)

    def before_optimizer(self, step: StepView, optimizer: Optimizer) -> Handles:
        return self._rates(step, [optimizer])

    def _rates(self, step: StepView, optimizers: Sequence[Optimizer]) -> Handles:
        return {
            f"lr/{number}": step.transfer.number(group["lr"])
            for optimizer in optimizers
            for number, group in enumerate(optimizer.param_groups, self._firsts[step.index_of(optimizer)])
            if group.get("lr") is not None
        }

    def finish(self, results: Results, groups: Groups) -> Iterator[Series]:
        return (Series(SCALAR, name, rate) for name, rate in results.items() if name.startswith("lr/"))
