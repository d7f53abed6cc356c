"""A block gets gradients, but no optimizer holds it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from observer.health.findings import Finding, Kind, gradients_behind_zeros
from observer.health.frame import Frame, Span
from observer.health.history import Trends
from observer.health.layout import Layout
from observer.health.rule import Rule, and_others, highest
from observer.health.state import First, Streak
from observer.summary import Mask


def _candidates(layout: Layout, trends: Trends) -> Mask:
    """An optimizer that the Observer was not given may hold a block, so a block that moves is let be."""
    return layout.unoptimized & (layout.optimized | trends.never_moved)


class NotOptimized(Rule):
    kind = Kind("not_optimized", "Not in the optimizer", "error", ("update", "ratio"), explains=gradients_behind_zeros)
    evident, outside, told = Streak(), Streak(), First()
    keys_in_version_1: ClassVar = {"evident": "not_optimized"}

    def scan(self, span: Span) -> Mask | bool:
        return span.layout.has_unoptimized and _candidates(span.layout, span.trends)

    def check(self, frame: Frame) -> Iterator[Finding]:
        layout, candidates = frame.layout, _candidates(frame.layout, frame.trends)
        self.outside.advance(frame.step, candidates)
        evident = candidates & (frame.gradient > 0) & (layout.optimized | frame.trends.same_norm)
        count = self.evident.advance(frame.step, evident, candidates)
        if (left_out := self.told.mark(frame.step, count >= frame.limits.patience / 2)).any():
            worst = highest(np.where(layout.optimized, 0, layout.sizes), left_out)
            names = block.unoptimized if (block := layout.described[worst]) else ()
            listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
            message = (
                f"It gets gradients, but {listed} {'is' if len(names) == 1 else 'are'} not in the optimizer"
                f"{and_others(left_out)}. Build the optimizer after the last change to the model, or freeze what "
                "should not train with requires_grad_(False)."
            )
            if is_everywhere := left_out.sum() > 1 and left_out[layout.watched].all() and not layout.optimized.any():
                message = (
                    "Every block gets gradients, but none is in the optimizer, which holds another model's parameters "
                    "or ones that were replaced. Build the optimizer after the last change to the model."
                )
            yield self.finding(frame, message, None if is_everywhere else worst, left_out, self.outside.start(left_out))
