"""A loss that cannot be negative is, or the negative of such a loss is being minimised."""

from __future__ import annotations

import math
from collections.abc import Iterator

from observer.health.findings import Finding, Kind, any_symptom
from observer.health.frame import Frame, Span
from observer.health.rule import Rule
from observer.health.state import First, Noted, Streak
from observer.summary import Mask

GROWTH = 3.0
STEPS = 8  # in a row; weights of either sign, as advantages are, make a loss negative now and then


class UnboundedLoss(Rule):
    kind = Kind("unbounded_loss", "The loss has no minimum", "error", rank_local=True, explains=any_symptom)
    sign, first, told = Noted(), Noted(), First(per_block=False)
    negative = Streak(per_block=False)

    def scan(self, span: Span) -> Mask | bool:
        is_known = "loss_sign" in span.evidence or abs(self.sign.value) == 1
        return is_known and self.told.is_pending and span.with_evidence(span.loss < 0, "loss_sign")

    def check(self, frame: Frame) -> Iterator[Finding]:
        sign, loss = self.sign.keep(frame.value("loss_sign")), frame.loss or 0.0
        first = self.first.keep_first(abs(loss) if loss and sign else math.nan)
        steps = self.negative.advance(frame.step, loss < 0 and abs(sign) == 1 and self.told.is_pending)[0]
        if not (steps >= STEPS and loss < -GROWTH * first and self.told.is_new(frame.step)):
            return
        message = (
            f"The loss is the negative of an error, so that error is being maximised: it has grown steadily from "
            f"{first:.3g} to {-loss:.3g}. Check the sign of the loss."
            if sign < 0
            else f"The loss has fallen to {loss:.3g}, though this loss function is never negative on proper inputs. "
            "Binary cross-entropy needs targets from 0 to 1, and nll_loss needs log-probabilities."
        )
        yield self.finding(frame, message, since=self.negative.start())
