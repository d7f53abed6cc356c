"""The callbacks' options `keep_batches` and `on_bad_step`."""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from observer.core import Observer
from observer.errors import SetupError
from observer.measure.optimizers import held_by

ACTIONS = ("warn", "skip", "stop")


class BadSteps:
    def __init__(self, keep_batches: bool, on_bad_step: str) -> None:
        if not isinstance(keep_batches, bool):
            raise SetupError(f"`keep_batches` must be True or False, and is {keep_batches!r}.")
        if on_bad_step not in ACTIONS:
            raise SetupError(f"Unknown `on_bad_step` {on_bad_step!r}. Use one of: {', '.join(ACTIONS)}.")
        self.options: dict[str, Any] = {"keep_batches": keep_batches, "on_bad_step": on_bad_step}
        self.stops = on_bad_step == "stop"
        self.is_skipping = False  # from a bad step's verdict until `reset`
        self._hooks: list[RemovableHandle] = []

    def note_batch(self, observer: Observer, batch: Any) -> None:
        """Take a micro-batch of the coming step, and be ready to skip that step."""
        if self.options["keep_batches"] and batch is not None:
            observer.recorder.delivery.batches.add(batch)
        if self.options["on_bad_step"] != "warn" and not self._hooks:
            optimizers = observer.recorder.observed.optimizers()
            self._hooks = [optimizer.register_step_pre_hook(self._before_step) for optimizer in optimizers]

    def judge(self, observer: Observer) -> None:
        """Check the step that was just recorded."""
        if self.options["on_bad_step"] != "warn" and observer.check():
            observer.recorder.end_step()
            self.is_skipping = True

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Gradients go at the last moment, after any closure, since a GradScaler and clipping expect to find them."""
        self._drop_gradients(optimizer)
        if (closure := kwargs.get("closure")) is None:
            return None

        def guarded() -> Any:
            loss = closure()
            self._drop_gradients(optimizer)
            return loss

        return args, kwargs | {"closure": guarded}

    def _drop_gradients(self, optimizer: Optimizer) -> None:
        """An optimizer leaves a parameter without a gradient alone: no momentum, no decay, no change of state."""
        for parameter in held_by(optimizer) if self.is_skipping else ():
            parameter.grad = None

    def reset(self) -> None:
        self.is_skipping = False
        while self._hooks:
            self._hooks.pop().remove()
