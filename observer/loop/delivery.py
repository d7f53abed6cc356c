"""Hands each finished step, in order, to the record, the charts and the rules.

Ctrl-C, or an exception from a signal's handler, can strike between any two bytecodes. So work leaves its queue only
once it is done, and whatever was cut short is done again by the next delivery, or by `close()`.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from observer.errors import ErrorPolicy, raise_if_from_outside
from observer.health import Monitor, is_rank_local, kind_of
from observer.loop.batches import KeptBatches
from observer.loop.losses import Number
from observer.loop.schedule import Schedule
from observer.loop.stages import WholeStep
from observer.loop.step import Sliced, Step, completed
from observer.measure.readings import Reading
from observer.measure.transfer import Transfer
from observer.ranks import has_other_ranks, is_main_rank
from observer.record import inlet
from observer.record.data import Alert, Figures, StepRecord
from observer.record.storage import decode_alert
from observer.signals.base import Results, Signal
from observer.trackers.charts import Charts
from observer.trackers.protocol import Values

# A snapshot from a GPU is worked through in slices, one in each later step: for so many seconds, or for this share of
# the step if that is longer. The steps behind it wait, up to a limit.
SLICE_SECONDS = 0.004
SLICE_SHARE = 0.05
MOST_WAITING = 16


class Logged(NamedTuple):
    """What a `log_*` call measured: by key for charts, and by signal for the record."""

    values: Values
    record: StepRecord
    is_alone: bool = False  # no recorder measures its step, so the rules have only the calls to go by


class _Job(NamedTuple):
    action: str  # as in "observer could not ..."
    run: Callable[[], object]


@dataclass
class _Delivered:
    """The latest step, whose update may yet be corrected."""

    step: Step
    results: Results
    record: StepRecord
    is_held: bool  # it is in the record, but the charts and rules wait for its update
    late_update: Reading | None = None


def _pop(queue: deque[Any], done: object) -> None:
    """A job may deliver in its turn, and so may a signal's handler. Then the work has left its queue already."""
    if queue and queue[0] is done:
        queue.popleft()


def _joined(earlier: StepRecord | None, later: StepRecord) -> StepRecord:
    """The figures of two calls in one step, as a reader of the record gets them."""
    figures = dict(earlier.figures) if earlier else {}
    for key, new in later.figures.items():
        old = figures.get(key)
        figures[key] = (
            new if old is None or old.groups == new.groups else Figures.of(dict([*old.items(), *new.items()]))
        )
    return StepRecord(later.step, figures=figures)


class Delivery:
    """Only rank 0 writes anything, but every rank runs the rules."""

    def __init__(
        self,
        record: inlet.Inlet,
        charts: Charts,
        monitor: Monitor,
        schedule: Schedule,
        on_alert: Callable[[Alert], object] | None,
        errors: ErrorPolicy,
        batches: KeptBatches,
    ) -> None:
        self.batches = batches
        self.alerts: list[Alert] = []
        self.waiting: deque[Step] = deque()  # steps that have ended, whose results may still be on a device
        self.is_busy = False
        self._record = record
        self._charts = charts
        self._monitor = monitor
        self._schedule = schedule
        self._on_alert = on_alert
        self._errors = errors
        self._jobs: deque[_Job] = deque()
        self._paused: Sliced[None] | None = None  # what remains of the work on the first waiting step
        self._calls: deque[tuple[Transfer, Callable[[], None]]] = deque()  # `log_*` calls that did not wait
        self._called: StepRecord | None = None  # all that calls have measured of a step that the rules have yet to see
        self._latest: _Delivered | None = None
        self._checked: StepRecord | None = None  # the last that the rules were shown
        self._told_early: deque[int] = deque(maxlen=64)  # the latest steps whose alerts `check()` has given
        self._delivered_at = time.monotonic()

    # Writing

    def _writing(self, method: Callable[..., None], *arguments: Any) -> list[_Job]:
        return [_Job(inlet.ACTION, partial(method, *arguments))] if is_main_rank() else []

    def _charting(self, method: Callable[..., None], *arguments: Any) -> list[_Job]:
        return [_Job("chart a step", partial(method, *arguments))] if is_main_rank() else []

    def _working(self) -> Sliced[None]:
        while self._jobs:
            job = self._jobs[0]
            try:
                job.run()
            except Exception as error:
                raise_if_from_outside(error)
                _pop(self._jobs, job)
                self._errors.failed(job.action, error)
            _pop(self._jobs, job)
            yield

    def _do(self, jobs: list[_Job]) -> None:
        self._jobs += jobs
        completed(self._working())

    def begin_step(self, number: int, *, replaces: bool = False) -> None:
        """Training has reached a step, so the record lists it if its figures never follow.

        With `replaces`, this is a new number for the latest step.
        """
        self._called = None
        self._do(self._writing(self._record.begin_step, number, replaces))

    def send_profile(self, profile: dict[str, Any]) -> None:
        jobs = self._writing(self._record.note, "dataset", {"profile": profile})
        self._do(jobs + self._charting(self._charts.describe, {"dataset_profile": profile}))

    def send_call(self, logged: Logged) -> None:
        jobs = self._writing(self._record.add_call, logged.record) if logged.values and logged.record.figures else []
        jobs += self._charting(self._charts.add_call, logged.values, logged.record)
        if logged.is_alone:
            if self._called is not None and self._called.step != logged.record.step:
                jobs.insert(0, self._checking(self._called, ()))
                self._called = None
            self._called = _joined(self._called, logged.record)
        self._do(jobs)

    def close_calls(self, number: int, outcome: tuple[bool, Number | None] | None) -> None:
        """The calls of a step are over. If an optimizer's step followed, `outcome` is whether that was skipped, and
        the loss scale."""
        transfer = Transfer()
        scale = None if outcome is None or outcome[1] is None else transfer.number(outcome[1])

        def check() -> None:
            called = self._called
            if called is None or called.step != number:
                return
            jobs = []
            if outcome is not None and (gradients := called.figures.get(("gradient", "norm"))) is not None:
                # A fused optimizer is stepped all the same, and skips the step by itself.
                overflowed = scale is not None and not np.isfinite(gradients.values).all()
                scalars = {"skipped": float(outcome[0] or overflowed)} | ({"loss_scale": scale()} if scale else {})
                called.scalars.update(scalars)
                jobs = self._writing(self._record.add_call, StepRecord(number, scalars))
            self._called = None
            self._do([*jobs, self._checking(called, ())])

        self._defer(transfer, check)

    def send_later(self, transfer: Transfer, logged: Callable[[], Logged]) -> None:
        """Send what a call measured once it has arrived, after that of all earlier calls."""
        self._defer(transfer, lambda: self.send_call(logged()))

    def _defer(self, transfer: Transfer, action: Callable[[], None]) -> None:
        transfer.start()
        self._calls.append((transfer, action))
        self.deliver_calls(wait=False)

    def deliver_calls(self, *, wait: bool) -> None:
        while self._calls and (wait or self._calls[0][0].arrived()):
            with self._errors.guard("log"):
                self._calls.popleft()[1]()

    def flush(self) -> None:
        """Make what was written so far outlast the process, for a checkpoint."""
        if is_main_rank():
            with self._errors.guard(inlet.ACTION):
                self._record.flush()

    # Steps

    def deliver(self, *, wait: bool) -> None:
        """Hand on the calls and steps whose results have arrived; with `wait`, all calls and all steps that ended."""
        was_busy = self.is_busy
        try:
            self.is_busy = True
            self.deliver_calls(wait=wait)
            self._deliver_steps(wait=wait)
        finally:
            self.is_busy = was_busy

    def _deliver_steps(self, *, wait: bool) -> None:
        now = time.monotonic()
        deadline = now + max(SLICE_SECONDS, SLICE_SHARE * (now - self._delivered_at))
        self._delivered_at = now
        while self.waiting and (wait or self._paused or self._has_arrived(self.waiting[0])):
            may_pause = not wait and self._may_pause(self.waiting[0])
            work = self._paused or self._handing_on(self.waiting[0])
            self._paused = None
            for _ in work:
                if may_pause and time.monotonic() >= deadline:
                    self._paused = work
                    return
        completed(self._working())

    def _handing_on(self, step: Step) -> Sliced[None]:
        if step.is_shared:  # the other ranks would not repeat an exchange with this one
            _pop(self.waiting, step)
        try:
            yield from self._preparing(step)
        except Exception as error:
            raise_if_from_outside(error)
            _pop(self.waiting, step)
            raise
        yield from self._working()
        _pop(self.waiting, step)

    def _preparing(self, step: Step) -> Sliced[None]:
        """Turn a step's results into its record, and queue the jobs that hand that on."""
        if self._latest and self._latest.step is step:
            return
        if step.is_pipeline:
            with self._errors.guard("record a step"):
                step = WholeStep(step, self._latest.step if self._latest else None)
        yield from self._completing()
        self._latest = results = None
        if not step.is_pipeline or isinstance(step, WholeStep):
            with self._errors.guard("record a step"):
                results = yield from step.results()
        if results is None:
            return
        record = yield from step.record(results, step.groups, step.signals)
        is_held = step.awaits_update and not results["skipped"]
        jobs = self._writing(self._record.add_step, record)
        if not is_held:
            jobs += self._charting(self._charts.add_step, record, step.groups, partial(step.regroup, results))
        if not (is_held and step.optimizers):  # without an optimizer, the rules do not look for an update
            jobs.append(self._checking(record, step.signals))
        delivered = _Delivered(step, results, record, is_held)
        self._jobs += jobs
        self._latest = delivered

    @property
    def held(self) -> Step | None:
        """The step that waits for its update, if one does."""
        return self._latest.step if self._latest and self._latest.is_held else None

    def complete(self) -> None:
        """Hand on what has been read of the latest step's update since it ended, and let that step wait no longer."""
        completed(self._completing())

    def _completing(self) -> Sliced[None]:
        if (latest := self._latest) is None:
            return
        step = latest.step
        if step.late_update is not None:
            with self._errors.guard("measure the update"):
                latest.late_update = step.late_update()
            step.late_update = None
        if latest.late_update is None and not latest.is_held:
            return
        results = {**latest.results, "update": latest.late_update}
        new = yield from step.record(results, step.groups, [signal for signal in step.signals if signal.is_corrected])
        old = latest.record
        record = replace(old, figures=old.figures | new.figures, summaries=old.summaries | new.summaries)
        jobs = self._writing(self._record.add_step, new)
        if not results["skipped"]:
            jobs += self._charting(self._charts.add_step, record, step.groups, partial(step.regroup, results))
        if latest.is_held and step.optimizers:
            jobs.append(self._checking(record, step.signals))
        self._jobs += jobs
        latest.late_update = None
        latest.is_held = False
        yield from self._working()

    def _may_pause(self, step: Step) -> bool:
        """Results from the CPU are promised at once, and the ranks of a sharded model must keep in step."""
        if not (step.is_snapshot and step.transfer.is_late) or step.is_shared:
            return False
        return len(self.waiting) <= MOST_WAITING and sum(waiting.is_snapshot for waiting in self.waiting) == 1

    def _has_arrived(self, step: Step) -> bool:
        if not step.is_shared:
            return step.transfer.arrived()
        # All ranks must merge a step at the same point, so from a GPU it is read exactly one step late.
        return step is not self.waiting[-1] or not any(weight.is_cuda for weight in step.groups.parameters)

    # Alerts

    def _checking(self, record: StepRecord, signals: Sequence[Signal]) -> _Job:
        return _Job("check a step for findings", partial(self.check, record, signals))

    def check(self, record: StepRecord, signals: Sequence[Signal] = ()) -> None:
        """Run the rules on a step, tell of their alerts, and request a snapshot to follow them."""
        if record is self._checked:  # the rules remember what they see, so they must not see it again
            return
        self._checked = record
        alerts: list[Alert] = []
        with self._errors.guard("check a step for findings"):
            alerts = self._monitor.update(record)
        alerts = [alert for alert in alerts if not (kind_of(alert.kind).per_batch and alert.step in self._told_early)]
        try:
            self._tell(record, alerts, signals)
        finally:
            # `check()` may still ask about a step that a GradScaler has skipped.
            self.batches.release(record.step - bool(record.scalars.get("skipped")))

    def tell_early(self, record: StepRecord, alerts: list[Alert]) -> None:
        """Tell of alerts before their step has ended. The rules will not repeat them."""
        self._told_early.append(record.step)
        self._tell(record, [alert for alert in alerts if alert not in self.alerts], ())

    def _tell(self, record: StepRecord, alerts: list[Alert], signals: Sequence[Signal]) -> None:
        self.alerts += alerts
        for alert in alerts:
            self._jobs += self._writing(self._record.note, "alert", {"alert": asdict(alert)})
            self._jobs += self._charting(self._charts.alert, alert)
            # A snapshot is collective, so no rank may ask for one on evidence that the others lack.
            if alert.severity != "note" and not (is_rank_local(alert.kind) and has_other_ranks()):
                self._schedule.is_requested = True
        if any(alert.severity != "note" and alert.step == record.step for alert in alerts):
            self.batches.keep(record.step)
        for signal in signals:
            signal.delivered(record, alerts)
        if alerts:
            completed(self._working())
        if self._on_alert is not None:  # last, so that a callback which raises to stop the run loses no alert
            for alert in alerts:
                with self._errors.guard("call on_alert"):
                    self._on_alert(alert)

    def rewind(self, step: int) -> None:
        """Abandon `step` and later ones: their figures, their alerts, and what the rules saw of them."""
        self.deliver(wait=True)
        self.complete()
        self._latest = None
        self.alerts[:] = [alert for alert in self.alerts if alert.step < step]
        self._monitor.rewind(step)
        self._told_early.clear()
        self._do(self._writing(self._record.rewind, step))

    def forget_steps(self) -> None:
        """Let go of the steps, which may hold pinned memory and the model."""
        self.waiting.clear()
        self._paused = self._latest = None

    def state_dict(self) -> dict[str, Any]:
        return {"alerts": [asdict(alert) for alert in self.alerts], "monitor": self._monitor.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._latest = None
        self._monitor.load_state_dict(state["monitor"])
        self.alerts[:] = map(decode_alert, state["alerts"])
