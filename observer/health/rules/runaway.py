"""A block's updates leave their own history, by more than a schedule that all blocks share explains."""

from __future__ import annotations

from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from observer.health.findings import Finding, Kind, later_damage
from observer.health.frame import Frame, Span
from observer.health.rule import Rule, highest, times
from observer.health.spikes import STANDS_OUT, rose_alike
from observer.health.state import Episode, First, Latest, Streak, Window
from observer.summary import Floats, Mask


class Travel(Streak):
    """A streak of unusually large updates, and how far they took the weights."""

    arrays = (*Streak.arrays, "origin", "path")
    origin: Floats
    path: Floats

    def extend(self, frame: Frame, fast: Mask) -> Floats:
        """Count a step, and return the sum of the streak's updates over the weight norm at its start."""
        begins = self.advance(frame.step, fast) == 1
        self.origin[begins], self.path[begins] = frame.weight[begins], 0.0
        np.add(self.path, frame.update, out=self.path, where=fast)
        return np.where(fast, self.path / self.origin, np.nan)


def _is_everywhere(frame: Frame, affected: Mask) -> bool:
    """Whether nearly all of many blocks are affected at once, so that the worst of them is no cause."""
    return bool(affected.sum() >= max(16, 0.8 * (frame.update > 0).sum()))


def _harmless_rise(frame: Frame, rise: Floats) -> float:
    """The rise that most blocks share, if it does no harm so far; otherwise 1.

    An optimizer that finds its own step size, such as Prodigy, raises it by orders of magnitude at a constant rate.
    """
    span, known = frame.span, np.isfinite(rise) & (frame.lr > 0) & (frame.gradient > 0)
    usual_loss, loss = frame.number(span.past.loss.usual), frame.number(span.loss)
    if not known.any() or loss - usual_loss > (frame.limits.loss_factor - 1) * abs(usual_loss):
        return 1.0
    # A gradient that rises along with the updates is the start of an explosion, unless the loss is falling.
    of_gradient = 1.0 if loss < usual_loss else frame.number(span.total_gradient / span.past.total_gradient.usual)
    common = float(np.quantile(rise[known], 0.25))
    return common if common >= STANDS_OUT * np.fmax(of_gradient, 1.0) else 1.0


class Runaway(Rule):
    kind = Kind(
        "runaway", "Runaway layer", "error", ("update", "ratio"), fatal=True, symptom="damage", explains=later_damage
    )
    updates, rates, push = Window(), Window(), Latest()  # a push is an update over its learning rate
    by_rate, by_update, doubling, outgrown = Travel(), Travel(), Streak(), Streak()
    episode, rate_episode, told = Episode(), Episode(), First()
    keys_in_version_1: ClassVar = {
        "updates": "update",
        "rates": "lr",
        "push": "update per lr",
        "by_rate": "pushed",
        "by_update": "fast",
        "doubling": "blow up",
        "outgrown": "large update",
        "rate_episode": "episode/runaway by rate",
    }

    def applies(self, span: Span) -> Mask:
        return span.is_taken & span.has("update", "norm")

    def scan(self, span: Span) -> Mask:
        counted, factor = self.applies(span), span.limits.runaway_factor
        # Without a gradient an update is only momentum and decay, which says nothing of what is usual.
        usual = self.updates.follow(span, np.where(span.has_gradient, span.update, np.nan), counted).usual
        lr_rise = span.lr / self.rates.follow(span, span.lr, counted).usual
        push = span.update / np.where(span.has_rate, span.lr, 1.0)
        self._scanned = usual, lr_rise, push, self.push.follow(push, counted)[0]
        return (lr_rise >= factor / 2) | (span.update / usual >= factor) | (span.update >= span.weight)

    def check(self, frame: Frame) -> Iterator[Finding]:
        limits, lr, update = frame.limits, frame.lr, frame.update
        usual, lr_rise, push, previous_push = map(frame.of, self._scanned)
        shared = np.fmax(np.fmin.reduce(lr_rise[lr > 0], initial=np.nan), 1.0)
        rise, pushed = update / usual / shared, lr_rise / shared >= limits.runaway_factor / 2
        # A rate that only catches up with the others is a late warm-up.
        pushed = pushed & (lr >= STANDS_OUT * np.fmax.reduce(lr[~pushed], initial=0.0)) & (rise >= 2)
        travel, fast = self.by_rate.extend(frame, pushed), rise >= limits.runaway_factor
        # Weights that began at zero are not much larger than their updates, however healthy.
        distance, yardstick = self.by_update.extend(frame, fast), np.fmax(1.0, 20 * usual / self.by_update.origin)
        far = (distance >= 4 * limits.runaway_travel * yardstick) & (self.by_update.count >= 2)
        if (far := far & (update >= 0.1 * frame.weight)).any():
            far &= rise >= limits.runaway_factor * _harmless_rise(frame, rise)
        if (driven := travel >= limits.runaway_travel).any():
            worst = highest(travel, driven)
            if self.told.mark(frame.step, driven).any() and self.rate_episode.is_new(frame):
                self.episode.is_new(frame)
                message = (
                    f"Its learning rate rose to {lr[worst]:.3g}, {times(lr_rise[worst])} the usual, and since step "
                    f"{self.by_rate.start(worst)} its updates add up to {travel[worst]:.0%} of its weight "
                    "norm. Check the schedule of its parameter group."
                )
                yield self.finding(frame, message, worst, driven, self.by_rate.start(driven))
        elif far.any() and self.episode.is_new(frame):
            worst = highest(rise, fast & (update >= 0.01 * frame.weight))  # a block that barely moves is not the cause
            message = (
                f"The update is {times(rise[worst])} its usual size, and {times(update[worst] / frame.weight[worst])} "
                f"the weight norm. Lower the learning rate{'' if frame.is_clipped else ', or clip the gradients'}."
            )
            column = None if rose_alike(rise, fast) or _is_everywhere(frame, fast) else worst
            yield self.finding(frame, message, column, fast, self.by_update.start(fast), indirect=True)
        yield from self._blow_up(frame, push / np.where(previous_push > 0, previous_push, np.nan))

    def _blow_up(self, frame: Frame, growth: Floats) -> Iterator[Finding]:
        """Updates larger than the weights that keep doubling. It needs no history, so it covers the first steps."""
        ratio = frame.update / frame.weight
        steps = self.outgrown.advance(frame.step, large := (ratio >= 1) & (frame.update >= 1))
        doubles = self.doubling.advance(frame.step, large & (growth >= 2) & (frame.weight >= 1)) >= 2
        if (doubles | ((steps >= 2) & (growth >= 100))).any() and self.episode.is_new(frame):
            earliest = self.outgrown.since == (since := self.outgrown.start(large))
            worst = highest(ratio, earliest)
            message = (
                f"Since step {since} each update is larger than the weights, now {times(ratio[worst])}, and they keep "
                "growing. Lower the learning rate, or add a warm-up."
            )
            alike = (earliest.sum() > 1 and earliest[frame.update > 0].all()) or _is_everywhere(frame, large)
            yield self.finding(frame, message, None if alike else worst, large, since, indirect=True)
