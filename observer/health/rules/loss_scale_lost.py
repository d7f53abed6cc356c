"""A resumed run's GradScaler starts again from its initial scale."""

from __future__ import annotations

import math
from collections.abc import Iterator

from observer.health.findings import Finding, Kind
from observer.health.frame import Frame, Span
from observer.health.rule import Rule
from observer.health.state import Latest
from observer.summary import Mask


class LossScaleLost(Rule):
    kind = Kind("loss_scale_lost", "The loss scale was not restored", "note")
    scale = Latest(per_block=False)
    sees = "all"

    def scan(self, span: Span) -> Mask | bool:
        if "loss_scale" not in span.scalar_names:
            return False
        self._before, _ = self.scale.follow(scale := span.scalar("loss_scale"), scale > 0)
        return span.has_evidence("began")

    def check(self, frame: Frame) -> Iterator[Finding]:
        before, now = frame.number(self._before), frame.scalars.get("loss_scale", math.nan)
        if now > 2 * before or now < before / 2:  # one update may double or halve it
            message = (
                f"The run resumed at a loss scale of {now:g} after stopping at {before:g}, so steps may be skipped "
                "until the scaler finds it again. Save and load the scaler's state_dict."
            )
            yield self.finding(frame, message)
