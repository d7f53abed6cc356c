"""The step's loss, and one for each optimizer that takes a turn."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from observer.ranks import has_other_ranks
from observer.record.data import SCALAR
from observer.record.metrics import scalar
from observer.signals.base import Handles, Results, Series, Signal

if TYPE_CHECKING:
    from observer.measure.transfer import Deferred
    from observer.model.groups import Groups
    from observer.signals.view import StepView


class Loss(Signal):
    subject = "the loss"
    is_checked = True
    metrics = (scalar("loss", "Loss"), scalar("loss/", "Loss by optimizer"))

    _lead: int | None = None  # the optimizer whose loss is the run's: the first that had one

    def step_ended(self, step: StepView) -> Handles:
        losses: dict[str, Deferred[float] | None] = {"loss": None}
        for optimizer, loss in step.losses.items():
            launched = loss.launch(step.transfer)
            index = None if optimizer is None else step.index_of(optimizer)
            if index is not None:
                losses[f"loss/{index}"] = launched
                self._lead = index if self._lead is None and launched is not None else self._lead
            if index in (None, self._lead) and losses["loss"] is None:
                losses["loss"] = launched
        means = {name: step.meter.mean(loss, step.transfer) for name, loss in losses.items()}
        is_local = has_other_ranks() and step.meter.shard_group is None
        return {"losses": lambda: ({name: mean() for name, mean in means.items()}, is_local)}

    def state_dict(self) -> dict[str, Any]:
        return {} if self._lead is None else {"lead": self._lead}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._lead = state.get("lead")

    def finish(self, results: Results, groups: Groups) -> Iterator[Series]:
        losses, is_local = results.get("losses", ({}, False))
        yield from (Series(SCALAR, name, loss) for name, loss in losses.items() if loss is not None)
        if is_local and any(loss is not None for loss in losses.values()):
            yield Series(SCALAR, "loss_of_rank0", 1.0)
