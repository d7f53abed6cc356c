"""The gradients are cleared before the optimizer can use them."""

from __future__ import annotations

import math
from collections.abc import Iterable

from observer.health.findings import Finding, Kind, any_starvation
from observer.health.frame import Frame, Span
from observer.health.rule import EvidenceRule
from observer.health.state import Streak
from observer.summary import Mask


class GradientsDiscarded(EvidenceRule):
    kind = Kind(
        "gradients_discarded", "Gradients are cleared too early", "error", rank_local=True, explains=any_starvation
    )
    streak = Streak(per_block=False)

    def scan(self, span: Span) -> Mask | bool:
        return span.with_evidence(span.clip_factor == 0, "discarded_gradients")

    def check(self, frame: Frame) -> Iterable[Finding]:
        is_gone = frame.value("discarded_gradients") == 1 or frame.scalars.get("clip_factor") == 0
        # A loop may drop a bad batch's gradients on purpose, so it takes many finite ones in a row.
        self.streak.advance(frame.step, is_gone and 0 < frame.total_gradient < math.inf)
        return super().check(frame)

    def describe(self, frame: Frame) -> Finding | None:
        if not self.streak.count[0] >= frame.limits.patience:
            return None
        message = (
            f"Since step {self.streak.start()} the gradients have been cleared between backward() and "
            "optimizer.step(), so nothing is learned. Call zero_grad() after optimizer.step()."
        )
        return self.finding(frame, message, None, frame.gradient > 0, self.streak.start())
