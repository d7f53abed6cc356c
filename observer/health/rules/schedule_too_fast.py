"""The schedule ran out long before the run, as when one made for epochs is stepped for each batch."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from observer.health.findings import Finding, Kind, any_starvation
from observer.health.frame import Frame, Span
from observer.health.rule import EvidenceRule, times
from observer.health.state import Streak
from observer.summary import Mask

SPENT = 1e-4  # of the peak rate
ADVICE = "If the schedule counts epochs, step it once an epoch; otherwise give it the run's number of steps."


class ScheduleTooFast(EvidenceRule):
    kind = Kind("schedule_too_fast", "The schedule ran out early", figure=("update", "ratio"), explains=any_starvation)
    spent = Streak(per_block=False)

    def scan(self, span: Span) -> Mask | bool:
        is_open = self.told.is_pending
        return is_open and span.with_evidence(span.lr < SPENT * span.past.peak_lr, "cosine_progress")

    def check(self, frame: Frame) -> Iterable[Finding]:
        peak = frame.of(frame.span.past.peak_lr)
        is_spent = (frame.lr < SPENT * peak)[(peak > 0) & ~np.isnan(frame.lr)]  # of the blocks that follow a schedule
        self.spent.advance(frame.step, bool(self.told.is_pending and is_spent.any() and is_spent.all()))
        return super().check(frame)

    def describe(self, frame: Frame) -> Finding | None:
        if (progress := frame.value("cosine_progress")) >= 1.5:
            message = f"The cosine schedule has taken {times(progress)} its T_max steps, so the rate swings up again."
            return self.finding(frame, f"{message} {ADVICE}")
        steps, lr = self.spent.count[0], np.fmax.reduce(frame.lr)
        # A schedule may end at zero somewhat before the run does. One that goes on shrinking was not meant to.
        before, least = frame.age - steps, frame.limits.idle_steps
        if not steps >= (max(least, before) if lr > 0 else max(4 * least, 3 * before)):
            return None
        message = (
            f"The learning rate has been next to nothing since step {self.spent.start()}, for most of the run: it is "
            f"{lr:.2g}, after a peak of {np.fmax.reduce(frame.of(frame.span.past.peak_lr)):.2g}. {ADVICE}"
        )
        return self.finding(frame, message, since=self.spent.start())
