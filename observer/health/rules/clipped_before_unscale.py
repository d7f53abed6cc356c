"""Gradients are clipped while the loss scale is still on them, so the limit shrinks by that scale."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from observer.health.findings import Finding, Kind, any_starvation
from observer.health.frame import Frame, Span
from observer.health.rule import Rule
from observer.health.state import First, Noted, Streak
from observer.summary import Mask

STEPS = 3
SMALLEST_SCALE = 16.0
LARGEST_NORM = 0.1  # after clipping


def _is_round(limit: float) -> bool:
    """Whether it has two significant digits at most, as a limit that someone typed has."""
    return 0 < limit < math.inf and abs(float(f"{limit:.2g}") / limit - 1) < 2e-4


class ClippedBeforeUnscale(Rule):
    kind = Kind("clipped_before_unscale", "Clipping comes before unscaling", "error", explains=any_starvation)
    streak, told = Streak(per_block=False), First(per_block=False)
    limit = Noted()

    def scan(self, span: Span) -> Mask | bool:
        if "loss_scale" not in span.scalar_names or not self.told.is_pending:
            return False
        return (span.total_gradient * np.fmin(span.clip_factor, 1.0) < LARGEST_NORM) & ~(span.clip_factor > 0.99)

    def check(self, frame: Frame) -> Iterator[Finding]:
        scale, factor = frame.scalars.get("loss_scale", 1.0), frame.scalars.get("clip_factor", 1.0)
        norm = frame.total_gradient * factor
        # The limit is a round number, so the norm after clipping tells whether it was applied to scaled gradients.
        holds = scale >= SMALLEST_SCALE and _is_round(norm * scale) and not _is_round(norm)
        # One norm in a hundred is round by chance, but hardly the same round number again.
        if holds and not math.isclose(self.limit.value, self.limit.keep(norm * scale), rel_tol=1e-3):
            self.streak.advance(frame.step, False)
        if self.streak.advance(frame.step, holds)[0] >= STEPS and self.told.is_new(frame.step):
            message = (
                f"Gradients are clipped to a norm of {norm * scale:.2g} while they still carry the loss scale of "
                f"{scale:,.0f}, so the optimizer gets a norm of {norm:.2g}. Call scaler.unscale_(optimizer) before "
                "clipping."
            )
            yield self.finding(frame, message, None, frame.gradient > 0, self.streak.start())
