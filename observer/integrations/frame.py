"""What both callbacks tell the timeline: where a step begins and ends. It also serves their options on bad steps."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.optim import Optimizer

from observer.core import Observer
from observer.errors import SetupError
from observer.loop.timeline import Timeline
from observer.measure.optimizers import held_by

ACTIONS = ("warn", "skip", "stop")


class Frame:
    """A driver. While it is not attached, its methods do nothing."""

    def __init__(self, keep_batches: bool, on_bad_step: str) -> None:
        if not isinstance(keep_batches, bool):
            raise SetupError(f"`keep_batches` must be True or False, and is {keep_batches!r}.")
        if on_bad_step not in ACTIONS:
            raise SetupError(f"Unknown `on_bad_step` {on_bad_step!r}. Use one of: {', '.join(ACTIONS)}.")
        self.keep_batches = keep_batches
        self.on_bad_step = on_bad_step
        self.timeline: Timeline | None = None
        self._is_skipping = False  # from a bad step's verdict until its end
        self._hooks = ExitStack()

    def attach(self, timeline: Timeline) -> Callable[[], None]:
        self.timeline = timeline
        return self._detach

    def _detach(self) -> None:
        self.timeline = None
        self._is_skipping = False
        self._hooks.close()

    def begin(self, number: int) -> None:
        """A step with this number begins, or another of its micro-batches."""
        if self.timeline is None:
            return
        self.timeline.annotate(number=number)
        self._hooks.close()
        for optimizer in self.timeline.observed.optimizers() if self.on_bad_step != "warn" else ():
            self._hooks.enter_context(optimizer.register_step_pre_hook(self._before_step))

    def add_batch(self, batch: Any) -> None:
        if self.timeline is not None and self.keep_batches:
            self.timeline.annotate(batch=batch)

    def judge(self, observer: Observer, optimizer: Optimizer | None = None) -> None:
        """An optimizer is about to step. If its step is bad, it will find no gradients."""
        if self.timeline is None or self.on_bad_step == "warn" or self._is_skipping:
            return
        self.timeline.take_from_passes(optimizer)
        if self.timeline.awaits_optimizer and observer.check():
            self.timeline.discard_step()
            self._is_skipping = True

    def end(self) -> bool:
        """The step has ended. Returns whether training should stop."""
        was_skipped = self._is_skipping
        self._is_skipping = False
        if self.timeline is not None:
            self.timeline.end_step()
        return was_skipped and self.on_bad_step == "stop"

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
        for parameter in held_by(optimizer) if self._is_skipping else ():
            parameter.grad = None
