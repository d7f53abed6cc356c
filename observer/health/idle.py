"""What the rules for idle blocks share: a trainable block's gradient is absent, or exactly zero, step after step."""

from __future__ import annotations

import numpy as np

from observer.health.frame import Frame, Span
from observer.health.rule import Rule
from observer.health.state import First, Streak
from observer.summary import Mask


class IdleRule(Rule):
    idle, absent, told = Streak(), Streak(), First()
    conditional = First(per_block=False)  # when the model showed that it uses some blocks only now and then

    def scan(self, span: Span) -> Mask:
        return span.layout.watched & ~span.has_gradient

    def is_spare(self, frame: Frame, idle: Mask) -> bool:
        """Whether the blocks are optional parts that were never used, as a mask token or a pooler often is."""
        layout = frame.layout
        is_optional = layout.alone | layout.mask(name for name in layout.names if "pooler" in name)
        return bool((is_optional & ~frame.trends.had_gradient)[idle].all() and not idle[layout.watched].all())

    def overdue(self, frame: Frame, *, zero: bool) -> Mask:
        """Count a step. Return the blocks that have just been idle for too long, with a zero gradient or with none."""
        layout, limits, trends, active = frame.layout, frame.limits, frame.trends, frame.gradient > 0
        # That all gradients stop is another rule's finding; and until something moves, lora_A cannot get one.
        if (not active.any() and trends.had_gradient.any()) or np.fmax.reduce(frame.lr) == 0:
            return np.zeros_like(active)
        # Without a description of the blocks, an absent gradient may just not have been logged.
        is_absent, is_zero = np.isnan(frame.gradient) & ~trends.moves & bool(layout.blocks), frame.gradient == 0
        if (woken := active & (self.idle.count > 0)).any():
            woken &= (self.absent.count > 0) | trends.had_gradient | (self.idle.count > limits.patience)
            if woken.any():
                self.conditional.is_new(frame.step)
        self.absent.advance(frame.step, is_absent & layout.watched)
        unknown = layout.watched & ~active & (not layout.blocks)
        count = self.idle.advance(frame.step, (is_absent | is_zero) & layout.watched, unknown)
        allowed = np.where(layout.routed | ~np.isnan(self.conditional.values), limits.rare_steps, limits.idle_steps)
        return self.told.mark(frame.step, (count >= allowed) & (is_zero if zero else is_absent))
