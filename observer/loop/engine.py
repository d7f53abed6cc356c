"""Follows the steps of a DeepSpeed engine, which reduces, unscales, clips, steps and clears by itself."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from traceback import walk_stack
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from observer.loop.hooks import step_depth
from observer.loop.methods import wrap_method
from observer.loop.step import Step, Turn
from observer.measure.eager import eager
from observer.measure.optimizers import held_by
from observer.model.engine import Engine, Phase

if TYPE_CHECKING:
    from observer.loop.recorder import Recorder

LATE = (
    "observer.step() came after engine.step(), when DeepSpeed had freed the gradients, so that call recorded nothing. "
    "Make it between engine.backward() and engine.step()."
)
UNSTORED = (
    "observer leaves out Adam RMS and RMS over Adam's eps in steps that are clipped or scaled. DeepSpeed's CPU Adam "
    "does that as it steps, and never stores the gradient that it used."
)


def _tell_of_unstored(step: Step) -> None:
    if step.is_snapshot:
        step.errors.warn("unstored gradient", UNSTORED)


def _is_inside_accelerate() -> bool:
    frames = walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") == "accelerate.utils.deepspeed" for frame, _ in frames)


class EngineHooks:
    """Takes a step through its phases. The inner optimizer steps once for each flat partition, or never on overflow.

    Accelerate steps the engine inside its `backward`, before the user can call `Observer.step()`. There the step
    begins early, and counts once that call brings its loss.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._engine: Engine | None = None
        self._undo = ExitStack()
        self._began_early = False

    def follow(self, engine: Engine | None) -> None:
        """Have hooks on this engine, and on no other."""
        if engine is self._engine:
            return
        self._undo.close()
        self._engine, self._began_early = engine, False
        if engine is None:
            return
        taps = {"allreduce_gradients": self._reduce, "step": self._step}
        taps |= {name: self._move for name in ("offload_states", "reload_states") if hasattr(engine.engine, name)}
        for name, around in taps.items():
            self._undo.callback(wrap_method(engine.engine, name, partial(around, engine)))
        self._undo.enter_context(engine.inner.register_step_pre_hook(partial(self._before_partition, engine)))
        self._undo.enter_context(engine.inner.register_step_post_hook(partial(self._after_partition, engine)))

    def _move(self, engine: Engine, call: Callable[[], Any]) -> None:
        call()
        engine.follow_masters()

    @eager
    def _reduce(self, engine: Engine, call: Callable[[], Any]) -> None:
        """Every backward pass ends here."""
        call()
        engine.follow_masters()
        engine.phase = Phase.READY if engine.engine.is_gradient_accumulation_boundary() else Phase.ACCUMULATING
        if engine.phase is Phase.READY and engine.engine.zero_cpu_offload() and engine.engine.device.type != "cpu":
            torch.accelerator.synchronize()  # for the copies to the host, as the engine's step is about to

    def _step(self, engine: Engine, call: Callable[[], Any]) -> None:
        if engine.phase is not Phase.READY:
            call()
            return
        self._before_step()
        engine.phase = Phase.STEPPING
        try:
            call()
        finally:
            engine.phase, engine.in_use, self._recorder.unstepped = Phase.STEPPED, set(), None
        self._after_step()

    @eager
    def _before_step(self) -> None:
        recorder = self._recorder
        self._began_early = not recorder.is_watching and _is_inside_accelerate()
        if self._began_early:
            recorder.begin_early()
        elif recorder.is_watching and recorder.unstepped is None:
            recorder.step(Turn())

    @eager
    def _after_step(self) -> None:
        if not self._began_early:
            self._recorder.with_open_step(lambda _: self._recorder.end_step())

    @eager
    def _before_partition(self, engine: Engine, inner: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        if step_depth(inner) <= 1:
            # DeepSpeed's CPU Adam may be told to unscale and clip as it goes.
            engine.in_use, engine.remaining_scale = set(map(id, held_by(inner))), 1 / kwargs.get("grad_scale", 1.0)
            self._recorder.with_open_step(lambda step: step.before_optimizer(engine))

    @eager
    def _after_partition(self, engine: Engine, inner: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        if step_depth(inner) <= 1:
            if engine.remaining_scale != 1:
                engine.in_use = set()
                self._recorder.with_open_step(_tell_of_unstored)
            self._recorder.with_open_step(lambda step: step.after_optimizer(engine))
            engine.in_use = set()

    def is_too_late(self) -> bool:
        """Whether `Observer.step()` follows the engine's step, and nothing was read for it. If so, it warns."""
        if self._engine is None or self._engine.phase is not Phase.STEPPED:
            return False
        is_awaited, self._began_early = self._began_early, False
        if not is_awaited:
            self._engine.errors.warn("late", LATE)
        return not is_awaited
