"""The steps that all blocks share are so large that they undo the weights, and the loss rises."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from observer.health.findings import Finding, Kind, later_damage
from observer.health.frame import Frame, Span
from observer.health.rule import Rule
from observer.health.state import First, Noted, Streak
from observer.summary import Mask

RATIO = 1.0  # of an update to its weights, in the blocks that hold half of the values
RISE = 2.0  # of the loss
JUMP = 5.0  # of the rate over its peak so far; after it, a tenth of the ratio is enough
FIRST_STEPS = 16


class LrTooHigh(Rule):
    kind = Kind(
        "lr_too_high",
        "The learning rate is too high",
        "error",
        ("update", "ratio"),
        rank_local=True,
        symptom="damage",
        explains=later_damage,
    )
    sees = "finite"
    wait, told = Streak(per_block=False), First(per_block=False)
    loss, ratio = Noted(), Noted()  # at the first step that was too large

    def scan(self, span: Span) -> Mask:
        self._jumps: Mask = span.lr >= JUMP * span.past.earlier_peak_lr
        is_early = span.past.age.item(0) <= FIRST_STEPS
        return self._jumps | (span.past.age <= FIRST_STEPS) if is_early else self._jumps

    def check(self, frame: Frame) -> Iterator[Finding]:
        layout, loss, waited = frame.layout, frame.loss or math.nan, self.wait.count[0]
        is_taken, has_overflowed = frame.number(frame.span.is_taken), not math.isfinite(frame.loss or 0.0)
        has_risen = has_overflowed or (is_taken and loss >= RISE * self.loss.value)
        if waited > 0 and has_risen and self.told.is_new(frame.step):
            message = (
                f"At a learning rate of {np.fmax.reduce(frame.lr):.3g}, step {self.wait.start()} moved most weights by "
                f"{self.ratio.value:.0%} of their size or more, and the loss has gone from {self.loss.value:.3g} to "
                f"{loss:.3g}. The rate is too high for the whole model: lower it, or add a warm-up."
            )
            yield self.finding(frame, message, None, frame.update > 0, self.wait.start() + 1)
        if not is_taken:
            return
        if waited > 0:
            self.wait.advance(frame.step, bool(waited < frame.limits.min_history))
            return
        ratios = frame.update / frame.weight
        # Weights that began at zero are no larger than their updates, however healthy.
        known = np.flatnonzero(np.isfinite(ratios) & (frame.gradient > 0) & ~layout.adapter)
        order = known[np.argsort(ratios[known])]
        if not (len(order) > 1 and loss > 0):
            return
        sizes = np.nan_to_num(layout.sizes[order], nan=1.0).cumsum()
        ratio = ratios[order[np.searchsorted(sizes, sizes[-1] / 2)]]
        jumps = frame.of(self._jumps)
        is_jump = jumps.any() and jumps[~np.isnan(frame.lr)].all() and frame.age > FIRST_STEPS
        if ratio >= (RATIO / 10 if is_jump else RATIO if frame.age <= FIRST_STEPS else math.inf):
            self.wait.advance(frame.step, True)
            self.loss.keep(loss)
            self.ratio.keep(ratio)
