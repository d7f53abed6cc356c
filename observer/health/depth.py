"""What the rules along depth share: the first blocks' gradients are orders of magnitude from the last blocks'."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from observer.health.findings import Finding
from observer.health.frame import Frame, Span
from observer.health.rule import Rule, times
from observer.health.state import First, Streak
from observer.summary import Floats, Mask

CLIFF = 100.0  # a change between neighbours that is no longer gradual


class DepthRule(Rule):
    verb: str  # what the gradients do on their way back
    threshold: str  # the field of `Thresholds` with the gap that is too wide
    streak, told = Streak(per_block=False), First(per_block=False)

    def gaps(self, norms: Floats, last: Floats) -> Floats:
        """How far each of the norms is from those of the last quarter, which are sorted."""
        raise NotImplementedError

    def widest_gap(self, first: Floats, span: Span) -> Floats:
        """The most that the first block's gap can be. It spares nearly all steps a closer look."""
        raise NotImplementedError

    def is_excused(self, frame: Frame) -> bool:
        return False

    def scan(self, span: Span) -> Mask | bool:
        if len(chain := span.layout.chain) < 3:
            return False
        first, factor = span.of_block(span.gradient, chain[0]), getattr(span.limits, self.threshold)
        if not np.count_nonzero(~((first > 0) & (self.widest_gap(first, span) < math.sqrt(factor)))):
            return False
        norms = np.where(span.has_gradient & span.layout.in_chain, span.gradient, np.nan)
        spread = np.fmax.reduce(norms, -1, keepdims=True) / np.fmin.reduce(norms, -1, keepdims=True)
        return np.greater_equal(spread, factor)

    def check(self, frame: Frame) -> Iterator[Finding]:
        layout, limits, factor = frame.layout, frame.limits, getattr(frame.limits, self.threshold)
        if len(columns := np.flatnonzero((frame.gradient > 0) & layout.in_chain)) < 3:
            return
        norms = frame.gradient[columns]
        gaps = self.gaps(norms, np.sort(norms[-max(len(norms) // 4, 1) :]))
        # One odd first block, such as an embedding with tiny weights before a norm, is no trend.
        far = gaps >= math.sqrt(factor)
        holds = bool(far[0] and far[1] and gaps[: far.argmin()].max() >= factor)
        knows_lr = not np.isnan(frame.lr).all()
        counts = holds and (not knows_lr or bool(frame.trends.steady.any())) and not self.is_excused(frame)
        is_due = self.streak.advance(frame.step, counts, holds) >= (limits.patience if knows_lr else limits.idle_steps)
        if not self.told.mark(frame.step, is_due)[0]:
            return
        affected = np.zeros(len(layout.names), np.bool_)
        affected[columns[far]] = True
        edge = int(np.searchsorted(columns, layout.last_to_run(affected)))
        beyond = edge + int(np.argmin(affected[columns[edge:]]))
        cliff = gaps[edge] / gaps[beyond] >= max(CLIFF, gaps.max() / gaps[edge])
        worst = edge if cliff else int(gaps.argmax())
        where = (
            f"nearly all of that between {layout.names[columns[beyond]]} and this block. Check what lies between them"
            if cliff
            else "a little more with each block. Check the initialisation and the activation functions, or add "
            "normalisation or residual connections"
        )
        message = f"Gradients {self.verb} {times(gaps[worst])} on their way back to a norm of {norms[worst]:.2g} here"
        yield self.finding(frame, f"{message}, {where}.", int(columns[worst]), affected, self.streak.start())
