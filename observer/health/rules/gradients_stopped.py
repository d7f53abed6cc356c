"""All gradients turn zero or absent, in a model that has had them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from observer.health.findings import Finding, Kind, starvation
from observer.health.frame import Frame, Span
from observer.health.rule import Rule
from observer.health.rules.no_gradient import NO_BACKWARD
from observer.health.rules.zero_gradient import FLAT_LOSS
from observer.health.rules.zero_loss import DWINDLED, RARE
from observer.health.state import First, Noted, Streak
from observer.summary import Mask


def _has_converged(frame: Frame) -> bool:
    """Whether the loss has all but vanished, or the gradient has and the loss is not known to be still high."""
    past = frame.span.past
    share_of_loss = abs(frame.number(frame.span.loss / past.loss.usual))
    gradients = past.total_gradient.before(frame)[:, 0]
    gradients = gradients[gradients > 0]
    has_dwindled = len(gradients) > 0 and gradients[-1] < DWINDLED * frame.number(past.total_gradient.usual)
    return share_of_loss < DWINDLED**2 or bool(has_dwindled and not share_of_loss > 0.1)


class GradientsStopped(Rule):
    kind = Kind(
        "gradients_stopped", "All gradients have stopped", rank_local=True, symptom="starvation", explains=starvation
    )
    streak = Streak(per_block=False)
    longest = Noted()  # of the dry spells that ended
    has_converged = Noted()  # 1 if training had come to its end before the present spell
    told = First(per_block=False)

    def scan(self, span: Span) -> Mask:
        return ~span.in_any_block(span.has_gradient)

    def check(self, frame: Frame) -> Iterator[Finding]:
        if (frame.gradient > 0).any():
            self.longest.keep(np.fmax(self.longest.value, self.streak.count[0]))
            self.streak.advance(frame.step, False)
            return
        is_zero = bool((frame.gradient == 0).any())
        # A zero loss has a rule of its own. Without a description of the blocks, gradients may just not be logged.
        is_dry = frame.loss != 0 if is_zero else bool(frame.layout.blocks)
        expected = frame.layout.watched & frame.trends.had_gradient
        if not (is_dry and expected.any() and np.fmax.reduce(frame.lr) != 0):
            return
        steps = self.streak.advance(frame.step, True)[0]
        if steps == 1:
            self.has_converged.keep(float(is_zero and _has_converged(frame)))
        is_long = steps >= np.fmax(frame.limits.idle_steps, RARE * self.longest.value)
        if is_long and self.has_converged.value != 1 and self.told.is_new(frame.step):
            yield self._finding(frame, expected, is_zero=is_zero)

    def _finding(self, frame: Frame, blocks: Mask, *, is_zero: bool) -> Finding:
        since = self.streak.start()
        is_unsure = self.longest.value > 0  # sparse rewards give spells that end
        if is_zero:
            message = f"Every gradient has been exactly zero since step {since}, so nothing is learned. {FLAT_LOSS}"
            is_unsure |= frame.loss is None  # the loss may have been met
        elif frame.trends.moves[blocks].any():
            message = (
                f"No block has had a gradient since step {since}, though the weights still change. Either they move "
                "without gradients, or those are gone by the time that they are read."
            )
            is_unsure = True
        else:
            message = f"No block has had a gradient since step {since}, so nothing is learned. {NO_BACKWARD}"
        return self.finding(frame, message, None, blocks, since, severity="note" if is_unsure else None)
