"""Decides when steps begin and end."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, Concatenate, Literal, ParamSpec
from weakref import WeakSet

import torch
from torch.optim import Optimizer

from observer.errors import ErrorPolicy, is_from_outside
from observer.loop.delivery import Delivery
from observer.loop.engine import EngineHooks
from observer.loop.forward import ForwardHooks, is_capturing
from observer.loop.hooks import OptimizerHooks, is_in_backward, may_step_in_backward, step_depth
from observer.loop.lockstep import Lockstep
from observer.loop.module_hooks import HookSet
from observer.loop.schedule import Schedule
from observer.loop.side_pass import Traced
from observer.loop.step import EarlyReading, Step, Turn
from observer.measure.optimizers import held_by, weights_of
from observer.measure.transfer import Transfer
from observer.model.dataset import profile_dataset
from observer.model.groups import Groups
from observer.model.loss_scale import LossScale
from observer.model.masters import find_masters
from observer.model.observed import Observed
from observer.ranks import is_main_rank
from observer.record.data import Block
from observer.signals.base import Signal
from observer.summary import Ints

P = ParamSpec("P")

LATE = (
    "observer.step() came after optimizer.step(), so it saw gradients that may be clipped and weights that have "
    "moved. Call it between backward() and clipping."
)


def _in_step(method: Callable[Concatenate[Recorder, P], None]) -> Callable[Concatenate[Recorder, P], None]:
    """For the ways into the recorder. Their exchanges with other ranks wait a few seconds at most."""

    @wraps(method)
    def call(recorder: Recorder, /, *args: P.args, **kwargs: P.kwargs) -> None:
        is_nested = recorder.is_busy
        try:
            recorder.is_busy = True
            with recorder.lockstep.in_step():
                method(recorder, *args, **kwargs)
        except BaseException as error:
            if is_from_outside(error):
                recorder.give_up_step()
            raise
        finally:
            recorder.is_busy = is_nested

    return call


def _tell(signals: Sequence[Signal], errors: ErrorPolicy, event: Literal["before_load", "pause"], *_: object) -> None:
    for signal in signals:
        with errors.guard(f"measure {signal.subject}"):
            getattr(signal, event)()


class Recorder:
    """A step begins when its gradients are read, and ends when the optimizers have stepped or the next begins."""

    def __init__(self, observed: Observed, signals: Sequence[Signal], schedule: Schedule, delivery: Delivery) -> None:
        self.observed, self.scale, self.schedule, self.delivery = observed, LossScale(observed), schedule, delivery
        self.is_watching = self.is_busy = self.last_was_snapshot = False
        self.owner: object = None  # a watching Observer, which lives as long as the optimizer holds our hooks
        self._signals, self._errors = signals, observed.errors
        self._hooked_signals = [signal for signal in signals if signal.uses_hooks]
        self._optimizer_hooks = OptimizerHooks(self, self._errors)
        self._engine_hooks = EngineHooks(self)
        self._inspected: WeakSet[Optimizer] = WeakSet()
        self._forward_hooks: ForwardHooks | None = None  # for the coming step
        self._traced, self._load_hook = Traced(), HookSet()
        self.lockstep = Lockstep()
        self._open: Step | None = None
        self._awaits_call = False  # the open step began inside backward, and counts once `step` is called for it
        self.unstepped: Step | None = None  # the latest step, until an optimizer uses the gradients that it read
        self._described: tuple[Groups, tuple[Block, ...], Ints] | None = None
        self._profiled: object = None

    def attach(self, *, recording: bool = False) -> None:
        """Put hooks on the present optimizers and model, as far as they are needed yet."""
        self._engine_hooks.follow(self.observed.engine())
        hooks = self._optimizer_hooks
        is_needed = recording or self.is_watching or hooks.optimizers or self.observed.active_scaler() is not None
        if is_needed or may_step_in_backward(self.observed.optimizers()):
            hooks.follow(self.observed.wrappers())
        if self._open is None:
            self._prepare()

    def count_passes(self) -> None:
        """If the model is sharded, begin to count its backward passes."""
        groups = self.observed.groups("both")
        self.lockstep.follow(groups, self.observed.meter(groups).shard_group)

    def _prepare(self) -> None:
        """Have hooks on the model exactly if the coming step is a snapshot. They must precede its forward pass."""
        is_due = self._hooked_signals and self.schedule.is_snapshot(self.schedule.expected_step)
        groups = self.observed.groups("both") if is_due and self.observed.model is not None else None
        if self._forward_hooks and self._forward_hooks.groups is not groups:
            self._unhook()
        if groups is not None and self._forward_hooks is None:
            self._forward_hooks = ForwardHooks(self.observed, groups, self.scale, self._hooked_signals, self._traced)

    def _unhook(self) -> None:
        if self._forward_hooks:
            self._forward_hooks.remove()
        self._forward_hooks = None

    @_in_step
    def step(self, turn: Turn, number: int | None = None) -> None:
        """Begin a step and read its gradients, or add one optimizer's turn to the open step."""
        if is_capturing(self._errors) or self._engine_hooks.is_too_late():
            return
        step, optimizers = self._open, self._optimizer_hooks.optimizers
        if step and any(step.has_read(optimizer) and step_depth(optimizer) for optimizer in optimizers):
            return  # a closure that is evaluated again, as by LBFGS
        is_new_turn = step and turn.optimizer is not None and not step.read_for & {None, turn.optimizer}
        if step and self._awaits_call:
            self._merge_stages()
            step.number, self._awaits_call = self.schedule.next_step if number is None else number, False
            self._count(step.number, is_snapshot=step.is_snapshot, has_hooks=step.hooks is not None)
            if self.observed.engine():  # which has stepped, so the rate and the scale are those of the next step
                step.add_numbers(turn)
                self.delivery.batches.assign(step.number)
                return self.end_step()
        elif not (step and is_new_turn and number in (None, step.number)):
            self._end(abandoned=True)
            self._merge_stages()
            self._begin(self.schedule.next_step if number is None else number)
        if (step := self._open) is None:
            return
        in_turn = [turn.optimizer] if turn.optimizer else step.optimizers
        if any(self.scale.are_used(optimizer) for optimizer in in_turn if optimizer not in step.stepped):
            step.after_clipping = True
            self._errors.warn("late", LATE)
        step.gradients_ready(turn)
        self.delivery.batches.assign(step.number)
        self.unstepped = step
        if step.is_complete or self._is_known_to_be_skipped(step):
            self._end()
        elif None in step.read_for or step.read_for.issuperset(step.optimizers):
            if step.hooks:
                step.hooks.remove()
            # If the scaler or the user skips this step, no hook will fire before the next forward pass.
            if not self.is_stepping():
                self._prepare()

    def _is_known_to_be_skipped(self, step: Step) -> bool:
        """Whether the scaler skips a step, if that can be told without waiting for a device or another rank."""
        with self._errors.guard("record a step"):
            is_at_hand = not (step.is_shared or step.transfer.waiting_bytes)
            return len(step.optimizers) == 1 and is_at_hand and step.overflowed()
        return False

    def read_early(self, number: int) -> EarlyReading:
        """Read the gradients now, for a `step` that may follow after they were clipped."""
        groups, transfer = self.observed.groups("both"), Transfer()
        step = self._open
        is_snapshot = step.is_snapshot if step and step.number == number else self.schedule.is_snapshot(number)
        reading = self.scale.read(groups, groups.gradients(), transfer, summaries=is_snapshot)
        transfer.start()
        return EarlyReading(groups, reading, is_snapshot)

    def _count(self, number: int, *, is_snapshot: bool, has_hooks: bool) -> None:
        if number < self.schedule.next_step:
            self.delivery.rewind(number)
        # A request that came too late for hooks on this step's forward pass is kept for the next.
        self.schedule.advance(number, serves_request=is_snapshot and (has_hooks or not self._hooked_signals))
        self.last_was_snapshot = is_snapshot
        self.delivery.begin_step(number)

    def _begin(self, number: int) -> None:
        groups, is_snapshot = self.observed.groups("both"), self.schedule.is_snapshot(number)
        if not is_snapshot:
            self._unhook()
        if not self._awaits_call:
            self._count(number, is_snapshot=is_snapshot, has_hooks=self._forward_hooks is not None)
        self.lockstep.follow(groups, self.observed.meter(groups).shard_group)
        self.lockstep.begin(number)
        if self.lockstep.group and self.lockstep.group.is_stopped:
            self._hooked_signals = []
            self._unhook()
            return
        self._profile()
        if self._forward_hooks:
            self._forward_hooks.catch_up()
        self._optimizer_hooks.follow(self.observed.wrappers())
        with self._errors.guard("record a step"):
            if self._described is None or self._described[0] is not groups:
                self._load_hook.remove()
                self._load_hook.before_load(
                    groups.root.module, partial(_tell, self._signals, self._errors, "before_load")
                )
            if is_snapshot or self._described is None or self._described[0] is not groups:
                blocks = self.observed.describe(groups)
                if self._described is None or self._described[:2] != (groups, blocks):
                    self._described = groups, blocks, self.observed.sizes(groups)
            _, blocks, sizes = self._described
            self._open = Step(
                number,
                is_snapshot,
                self.observed,
                self.scale,
                self._signals,
                groups,
                blocks,
                sizes,
                hooks=self._forward_hooks,
                wrappers=self._optimizer_hooks.wrappers,
            )
            self._forward_hooks = None
        self._unhook()

    def _profile(self) -> None:
        if (dataset := self.observed.dataset) is not None and dataset is not self._profiled and is_main_rank():
            self._profiled = dataset
            with self._errors.guard("profile the dataset"):
                self.delivery.send_profile(profile_dataset(dataset))

    @_in_step
    def before_optimizer(self, optimizer: Optimizer, loss: Any) -> None:
        has_new_wrapper = optimizer not in self._inspected and self._inspect(optimizer)
        if not (self._open and self._open.has_read(optimizer)):
            is_number = isinstance(loss, float) or (isinstance(loss, torch.Tensor) and loss.numel() == 1)
            only = optimizer if len(self._optimizer_hooks.optimizers) > 1 else None
            turn = Turn(loss if is_number else None, only, after_clipping=True)
            if self.is_watching:
                self.step(turn)
            elif is_in_backward():
                self._turn_in_backward(turn)
        if step := self._open:
            if has_new_wrapper:  # its present call began without our hook, so we cannot hear of its end
                step.wrappers, step.awaits_update = self._optimizer_hooks.wrappers, True
            step.before_optimizer(optimizer)

    def _inspect(self, optimizer: Optimizer) -> bool:
        """Look for an optimizer's master weights and its wrapper, at its first step; say if that found a wrapper."""
        self._inspected.add(optimizer)
        with self._errors.guard("record a step"):
            model, step = self.observed.model, self._open
            if model is not None and find_masters(optimizer, self._optimizer_hooks.optimizers, model) and step:
                step.blocks = self.observed.describe(step.groups)
                self._described = step.groups, step.blocks, step.sizes
            return self._optimizer_hooks.find_wrapper(optimizer)
        return False

    def _turn_in_backward(self, turn: Turn) -> None:
        """Read what an optimizer is about to use and change, since the user's call of `step` will come too late."""
        if not (self._open and self._awaits_call) or turn.optimizer in self._open.read_for:
            self._end(abandoned=True)
            self._awaits_call = True
            self._begin(self.schedule.expected_step)
        if self._open:
            self._open.gradients_ready(turn)

    @_in_step
    def begin_early(self) -> None:
        """Read the gradients of an engine that steps before the user can call `step`."""
        self._turn_in_backward(Turn())
        if self._open and self._open.hooks:
            self._open.hooks.remove()
        self._prepare()  # in case that call does not come

    @_in_step
    def after_optimizer(self, optimizer: Optimizer) -> None:
        self.scale.after_step(optimizer)
        self.unstepped = None
        if self._open:
            self._open.after_optimizer(optimizer)
            self._end_if_complete()

    @_in_step
    def after_wrapper(self) -> None:
        self._end_if_complete()

    def _end_if_complete(self) -> None:
        if self._open and self._open.is_complete and not (self._awaits_call or self._optimizer_hooks.in_wrapper):
            self._end()

    @_in_step
    def with_open_step(self, action: Callable[[Step], None]) -> None:
        if self._open:
            action(self._open)

    @_in_step
    def end_step(self) -> None:
        """End the open step, for a caller who knows that no further optimizer will step in it."""
        self._end(abandoned=True)
        self._prepare()

    def _end(self, *, abandoned: bool = False) -> None:
        step, is_uncalled = self._open, self._awaits_call
        self._open, self._awaits_call = None, False
        if step and is_uncalled and step.hooks:
            step.hooks.remove()
        if step is None or is_uncalled:
            return
        with self._errors.guard("record a step"):
            step.end(abandoned=abandoned or step.is_refused)
            self.delivery.waiting.append(step)
        if step.stages is None:
            self._deliver(wait=False)
        if not abandoned:
            if self._forward_hooks and self._forward_hooks.has_fired:  # a pass since `step()` belongs to no step
                self._unhook()
            self._prepare()

    def give_up_step(self) -> None:
        """The open step was interrupted, and may be only half measured. The record lists it as missing."""
        step = self._open
        self._open = self.unstepped = None
        self._awaits_call = False
        if step and step.hooks:
            step.hooks.remove()

    def _merge_stages(self) -> None:
        """Deliver a pipeline's previous step, in the call of `step`, which every stage makes at the same point.

        Its end would not do: a stage without an optimizer gets there before the others have clipped.
        """
        if any(waiting.stages is not None for waiting in self.delivery.waiting):
            self._deliver(wait=True)

    def _deliver(self, *, wait: bool) -> None:
        """Deliver steps that have ended. If that shows the other ranks to count further, adopt their numbers."""
        self.delivery.deliver(wait=wait)
        if behind := self.lockstep.steps_behind():
            for waiting in self.delivery.waiting:
                waiting.number += behind
            self.schedule.shift(behind)
            self.delivery.begin_step(self.schedule.next_step - 1)

    @_in_step
    def within_step(self, action: Callable[[], None]) -> None:
        """Deliver the steps that have ended, and do something else that every rank does at this point."""
        self.delivery.deliver(wait=True)
        action()

    def catch_up(self) -> None:
        """Deliver the steps that have ended, for a checkpoint. One rank alone may ask, so no shards are merged."""
        # A signal's handler, or `on_alert`, can ask in the midst of our work.
        if not (self.is_busy or self.delivery.is_busy or any(step.is_shared for step in self.delivery.waiting)):
            self._catch_up()
        self.delivery.flush()

    @_in_step
    def _catch_up(self) -> None:
        self.delivery.deliver(wait=True)
        if not self.lockstep.group:
            self._pause()

    def _pause(self) -> None:
        """Complete the latest step without waiting for the next."""
        _tell(self._signals, self._errors, "pause")
        self.delivery.complete()

    @_in_step
    def finish_steps(self) -> None:
        """End the open step and deliver everything, since the W&B run is about to finish."""
        self._end()
        self.delivery.deliver(wait=True)
        self._pause()

    def is_stepping(self) -> bool:
        """Whether an optimizer's step is under way, during which its hooks cannot be removed."""
        return bool(self._optimizer_hooks.in_wrapper) or any(map(step_depth, self._optimizer_hooks.optimizers))

    def current_step(self) -> tuple[int, bool] | None:
        """The step that a log call belongs to, and whether it has ended; None before the first."""
        if (last := self.schedule.last_step) is None or not (self._described or self.is_watching):
            return None
        if self._open is not None:
            return self._open.number, False
        unused = (optimizer for optimizer in self._optimizer_hooks.optimizers if not self.scale.are_used(optimizer))
        has_new_gradients = any(
            parameter.grad is not None
            for optimizer in unused
            for parameter in weights_of(optimizer, held_by(optimizer))
        )
        return (self.schedule.next_step, False) if has_new_gradients else (last, True)

    def state_dict(self) -> dict[str, Any]:
        return {
            "next_step": self.schedule.next_step,
            "last_step": self.schedule.last_step,
            "snapshot_requested": self.schedule.is_requested,
            "signals": {type(signal).__name__: state for signal in self._signals if (state := signal.state_dict())},
            "health": self.delivery.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a checkpoint. An older state may lack the request and the signals."""
        self.finish_steps()
        self.delivery.load_state_dict(state["health"])
        self.schedule.resume(state["next_step"], state["last_step"], state.get("snapshot_requested", False))
        for signal in self._signals:
            signal.load_state_dict(state.get("signals", {}).get(type(signal).__name__, {}))
        self._prepare()

    def close(self, *, exchange: bool = True) -> None:
        """End the open step, deliver everything and remove every hook."""
        self._hooked_signals, self.is_watching, self.owner = [], False, None
        steps = [step for step in (self._open, self.delivery.held, *self.delivery.waiting) if step]
        try:
            # During an exception the other ranks may not be coming, so their steps are given up.
            if (exchange and sys.exc_info()[1] is None) or not any(step.is_shared for step in steps):
                self.finish_steps()
        finally:
            if self._open and self._open.hooks:
                self._open.hooks.remove()
            self._open = self.unstepped = None
            self.delivery.waiting.clear()
            self._unhook()
            self._load_hook.remove()
            self._traced.release()
            self._optimizer_hooks.follow([])
            self._engine_hooks.follow(None)
            self.lockstep.close()
            for signal in self._signals:
                signal.close()
