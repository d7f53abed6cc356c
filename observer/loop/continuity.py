"""Lets an Observer go on where another left off: at a checkpoint, in a resumed W&B run, or in a cell run again."""

from __future__ import annotations

from typing import Any, NamedTuple
from weakref import WeakSet

from torch.optim import Optimizer

from observer.errors import SetupError
from observer.loop.count import CallCount
from observer.loop.lifetime import Lifetime
from observer.loop.modes import Mode
from observer.record.metrics import CALL_AXIS, RECORDER_AXIS, named
from observer.trackers.wandb import runs

STATE_VERSION = 2


class _Earlier(NamedTuple):
    """What is left of an Observer that a later `watch()` has closed."""

    optimizers: WeakSet[Optimizer]
    host: object
    state: dict[str, Any]


class Continuity:
    def __init__(self, lifetime: Lifetime, name: str | None) -> None:
        self._lifetime = lifetime
        self._timeline = lifetime.timeline
        self._observed = lifetime.timeline.observed
        self._recorder = lifetime.timeline.recorder
        self._name = name
        self._is_new = True  # It has had neither a state nor a W&B run.
        self._earlier: _Earlier | None = None

    def state_dict(self) -> dict[str, Any]:
        self._timeline.catch_up()
        return {
            "version": STATE_VERSION,
            "next_call_step": self._timeline.count.next_step,
            **self._recorder.state_dict(),
            "record": self._lifetime.record.state_dict(),
            "charts": self._lifetime.charts.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not isinstance(state, dict) or not {"version", "record"} <= state.keys():
            raise SetupError("This is not the result of Observer.state_dict().")
        if state["version"] > STATE_VERSION:
            raise SetupError(f"This state has version {state['version']}, which needs a newer torch-observer.")
        self._timeline.finish_steps()
        self._load(state)

    def _load(self, state: dict[str, Any]) -> None:
        self._recorder.load_state_dict(state)
        self._timeline.count = CallCount(state["next_call_step"])
        self._lifetime.charts.load_state_dict(state.get("charts", {}))
        step = state["next_call_step" if state["last_step"] is None else "next_step"]
        self._lifetime.record.resume(state["record"], step, state["last_step"])
        self._is_new = False

    def join_run(self) -> None:
        """Listen to the W&B run. If that was resumed and we were not, count on from the steps that it has."""
        schedule = self._recorder.schedule
        if (run := self._lifetime.join_run()) is not None and self._is_new and schedule.last_step is None:
            with self._timeline.errors.guard("log to W&B"):
                summary = runs.resumed_summary(run)
                count = self._timeline.count
                schedule.next_step = runs.step_after(summary.get(named(self._name, RECORDER_AXIS)))
                count.step = count.step or runs.step_after(summary.get(named(self._name, CALL_AXIS)))
        self._is_new &= run is None

    def replaces(self, other: Continuity) -> bool:
        """Whether another Observer watches the same under our name."""
        if other is self or other._name != self._name or other._timeline.mode is not Mode.WATCHED:
            return False
        if self._observed.has_given_optimizers():
            return not set(self._observed.optimizers()).isdisjoint(other._observed.optimizers())
        return other._observed.is_searching and self._observed.model in (None, other._observed.model)

    def take_over(self, closed: Continuity) -> None:
        """Go on with its record, as soon as its optimizer is known to train on in the same W&B run."""
        self._earlier = _Earlier(
            WeakSet(closed._observed.optimizers()), closed._lifetime.record.host, closed.state_dict()
        )
        if self._observed.has_given_optimizers():
            self.before_step()

    def before_step(self) -> None:
        """A step is about to begin, and the user has made no call."""
        earlier = self._earlier
        self._earlier = None
        if earlier is not None and self._recorder.schedule.last_step is None:
            trains_on = not earlier.optimizers.isdisjoint(self._observed.optimizers())
            if trains_on and earlier.host == self._lifetime.wandb.host():
                self._load(earlier.state)
        self.join_run()
