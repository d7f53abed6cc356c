"""Finds the moment at which an optimizer's gradients are whole and not yet clipped.

Under automatic optimisation that is `on_before_optimizer_step`. Under manual optimisation the user has clipped
by then, and nothing says which backward pass is the last before a step. So the gradients are read early, after
each pass that may be the last, going by how many passes the steps so far have had. In an optimizer's first step
and in an epoch's last batch, that is every pass.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from observer.compat import other_callback_bases
from observer.errors import ErrorPolicy
from observer.measure.eager import eager
from observer.measure.optimizers import held_by
from observer.model.observed import innermost

T = TypeVar("T")


def scaler_of(trainer: Trainer) -> Any:
    return getattr(trainer.precision_plugin, "scaler", None)


def uses_deepspeed(trainer: Trainer) -> bool:
    return any(kind.__name__ == "DeepSpeedStrategy" for kind in type(trainer.strategy).__mro__)


@dataclass(frozen=True)
class OptimizerTurn(Generic[T]):
    """An optimizer is about to step, for the first time in this batch."""

    optimizer: Optimizer
    early: T | None  # what was read after the last backward pass
    after_clipping: bool  # nothing was read early, and the gradients may have been changed since


class TurnCallback(Callback, *other_callback_bases(), Generic[T]):  # type: ignore[misc]
    """Calls `_take_turn` once for each optimizer that steps in a training batch, however often its closure runs."""

    _errors: ErrorPolicy

    def __init__(self) -> None:
        self._hooks: list[RemovableHandle] = []
        self._reset()

    def _reset(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._active = False
        self._taken: set[Optimizer] = set()
        self._passes = 0  # backward passes since an optimizer last stepped
        self._fewest: int | None = None  # that any step has had
        self._counted: set[int] = set()  # the optimizers that have had one, by place
        self._early: T | None = None
        self._seen: dict[Optimizer, weakref.ref[Tensor] | None] = {}  # a gradient of each, when they were read early
        self._trainable: dict[Optimizer, list[nn.Parameter]] = {}

    def _read_early(self, trainer: Trainer) -> T | None:
        raise NotImplementedError

    def _take_turn(self, trainer: Trainer, turn: OptimizerTurn[T]) -> None:
        raise NotImplementedError

    def _activate(self, trainer: Trainer) -> None:
        self._reset()
        self._active = True
        if not trainer.lightning_module.automatic_optimization:
            parameters = (parameter for optimizer in trainer.optimizers for parameter in _trainable(optimizer))
            self._hooks = [parameter.register_post_accumulate_grad_hook(self._outdate) for parameter in parameters]
        if len(trainer.optimizers) > 1:
            self._trainable = {optimizer: _trainable(optimizer) for optimizer in trainer.optimizers}

    def _outdate(self, parameter: Tensor) -> None:
        """A backward pass adds to the gradients. If Lightning does not run it, no new reading will follow."""
        self._early = None

    @contextmanager
    def _untoggled(self) -> Iterator[None]:
        """Undo `toggle_optimizer` for a moment: weights that wait for their turn are not frozen ones."""
        waiting = [weight for held in self._trainable.values() for weight in held if not weight.requires_grad]
        for parameter in waiting:
            parameter.requires_grad = True
        try:
            yield
        finally:
            for parameter in waiting:
                parameter.requires_grad = False

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._taken.clear()
        self._early = None

    @eager
    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not (self._active and trainer.training) or pl_module.automatic_optimization:
            return
        self._passes += 1
        self._early = None
        is_sooner = self._fewest is None or self._passes < self._fewest  # than the end of any step so far
        may_be_last = not is_sooner or len(self._counted) < len(trainer.optimizers) or trainer.is_last_batch
        if not may_be_last or self._taken.issuperset(trainer.optimizers):
            return
        firsts = {optimizer: _first_gradient(optimizer) for optimizer in trainer.optimizers}
        self._seen = {optimizer: None if first is None else weakref.ref(first) for optimizer, first in firsts.items()}
        with self._errors.guard("read the gradients"), self._untoggled():
            self._early = self._read_early(trainer)

    @eager
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if not (self._active and trainer.training):
            return
        optimizer = next((ours for ours in trainer.optimizers if innermost(ours) is innermost(optimizer)), optimizer)
        passes, self._passes = self._passes, 0
        if optimizer in self._taken or optimizer not in trainer.optimizers:
            return
        self._taken.add(optimizer)
        if passes and not trainer.is_last_batch:  # an epoch's end may cut a step short
            self._fewest = min(passes, self._fewest or passes)
            self._counted.add(trainer.optimizers.index(optimizer))
        if self._trainable:
            self._trainable[optimizer] = _trainable(optimizer)
        # Clipping works in place. Other tensors come from a backward pass that Lightning did not run.
        seen, gradient = self._seen.get(optimizer), _first_gradient(optimizer)
        # A rank whose shards have no gradient must use its early reading too, or it would start a collective alone.
        early = self._early if gradient is None or (seen is not None and seen() is gradient) else None
        unseen = early is None and gradient is not None and not pl_module.automatic_optimization
        with self._untoggled():
            self._take_turn(trainer, OptimizerTurn(optimizer, early, unseen))


def _first_gradient(optimizer: Optimizer) -> Tensor | None:
    return next((parameter.grad for parameter in held_by(optimizer) if parameter.grad is not None), None)


def _trainable(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for parameter in held_by(optimizer) if parameter.requires_grad]
