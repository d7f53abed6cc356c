"""The loss that the user passes: the first of a step, and one for each optimizer that takes a turn."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from observer.ranks import has_other_ranks
from observer.record.data import SCALAR
from observer.record.metrics import scalar
from observer.signals.base import Handles, Results, Series, Signal

if TYPE_CHECKING:
    from observer.loop.step import Step, Turn
    from observer.measure.transfer import Deferred
    from observer.model.groups import Groups


class Loss(Signal):
    subject = "the loss"
    metrics = (scalar("loss", "Loss"), scalar("loss/", "Loss by optimizer"))

    def step_began(self, step: Step) -> Handles:
        self._losses: dict[str, Deferred[float] | None] = {"loss": None}
        return {}

    def gradients_ready(self, step: Step, turn: Turn) -> Handles:
        loss = None if turn.loss is None else step.transfer.number(turn.loss)
        self._losses["loss"] = self._losses["loss"] or loss
        if turn.optimizer is not None:
            self._losses[f"loss/{step.optimizers.index(turn.optimizer)}"] = loss
        return {}

    def step_ended(self, step: Step) -> Handles:
        means = {name: step.meter.mean(loss, step.transfer) for name, loss in self._losses.items()}
        is_local = has_other_ranks() and step.meter.shard_group is None
        return {"losses": lambda: ({name: mean() for name, mean in means.items()}, is_local)}

    def finish(self, results: Results, groups: Groups) -> Iterator[Series]:
        losses, is_local = results.get("losses", ({}, False))
        yield from (Series(SCALAR, name, loss) for name, loss in losses.items() if loss is not None)
        if is_local and losses["loss"] is not None:
            yield Series(SCALAR, "loss_of_rank0", 1.0)
