"""Follows a DeepSpeed engine, which scales, reduces, clips, steps and clears by itself."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from observer.drivers.optimizer import Nesting
from observer.drivers.patches import wrap_method
from observer.loop.losses import PassLoss, held
from observer.loop.timeline import Timeline
from observer.measure.eager import eager
from observer.measure.optimizers import held_by
from observer.model.engine import Engine, Phase

UNSTORED = (
    "observer leaves out Adam RMS and RMS over Adam's eps in steps that are clipped or scaled. DeepSpeed's CPU Adam "
    "does that as it steps, and never stores the gradient that it used."
)


class DeepSpeedDriver:
    """The engine's step wraps that of an inner optimizer, which steps once for each flat partition, or never."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._nesting = Nesting()

    def attach(self, timeline: Timeline) -> Callable[[], None]:
        engine = self._engine
        undo = ExitStack()
        hooks = {"backward": partial(self._backward, timeline), "step": partial(self._step, timeline)}
        hooks["allreduce_gradients"] = partial(self._reduce)
        for name in ("offload_states", "reload_states"):
            if hasattr(engine.engine, name):
                hooks[name] = partial(self._move)
        for name, around in hooks.items():
            undo.callback(wrap_method(engine.engine, name, around))
        undo.enter_context(engine.inner.register_step_pre_hook(partial(self._before_partition, timeline)))
        undo.enter_context(engine.inner.register_step_post_hook(partial(self._after_partition, timeline)))
        return undo.close

    def _move(self, call: partial[Any]) -> None:
        call()
        self._engine.follow_masters()

    def _backward(self, timeline: Timeline, call: partial[Any]) -> Any:
        loss = call.args[0] if call.args else call.keywords["loss"]
        is_divided = call.keywords.get("scale_wrt_gas", True)
        passes = self._engine.engine.gradient_accumulation_steps() if is_divided else 1
        started = timeline.backward_started()
        try:
            result = call()
        except BaseException:
            timeline.backward_failed()
            raise
        if started is not None:
            timeline.backward_finished(started, lambda: PassLoss(held(loss) / passes, loss.grad_fn), is_last=False)
        return result

    @eager
    def _reduce(self, call: partial[Any]) -> None:
        """Every backward pass ends here."""
        call()
        engine = self._engine
        engine.follow_masters()
        engine.phase = Phase.READY if engine.engine.is_gradient_accumulation_boundary() else Phase.ACCUMULATING
        if engine.phase is Phase.READY and engine.engine.zero_cpu_offload() and engine.engine.device.type != "cpu":
            torch.accelerator.synchronize()  # for the copies to the host, as the engine's step is about to

    def _step(self, timeline: Timeline, call: partial[Any]) -> None:
        engine = self._engine
        if engine.phase is not Phase.READY:
            call()
            return
        timeline.read_ahead()
        steps_before = timeline.optimizer_steps
        engine.phase = Phase.STEPPING
        self._nesting.reset()
        timeline.wrapper_entered(engine)
        try:
            call()
        except BaseException:
            timeline.wrapper_failed(engine)
            raise
        finally:
            engine.phase = Phase.STEPPED
            engine.in_use = set()
        timeline.wrapper_left(engine, is_skipped=timeline.optimizer_steps == steps_before)

    @eager
    def _before_partition(self, timeline: Timeline, inner: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        if self._nesting.enter(inner):
            self._engine.in_use = set(map(id, held_by(inner)))
            # DeepSpeed's CPU Adam may be told to unscale and clip as it goes.
            self._engine.remaining_scale = 1 / kwargs.get("grad_scale", 1.0)
            timeline.before_optimizer(self._engine)

    @eager
    def _after_partition(self, timeline: Timeline, inner: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        if not self._nesting.leave():
            return
        if self._engine.remaining_scale != 1:
            self._engine.in_use = set()
            if timeline.step is not None and timeline.step.is_snapshot:
                timeline.errors.warn("unstored gradient", UNSTORED)
        timeline.after_optimizer(self._engine)
        self._engine.in_use = set()
