"""From the first steps, one block's gradient dwarfs all the others."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from observer.health.findings import Finding, Kind, early_symptom
from observer.health.frame import Frame, Span
from observer.health.rule import Rule
from observer.health.state import First
from observer.summary import Mask

LEAST_NORM = 30.0


class OutsizedGradient(Rule):
    kind = Kind("outsized_gradient", "One block's gradient dwarfs the rest", explains=early_symptom)
    told = First(per_block=False)

    def scan(self, span: Span) -> Mask:
        """Later, a block has a past of its own to be held against."""
        return span.past.age <= span.limits.min_history

    def check(self, frame: Frame) -> Iterator[Finding]:
        layout = frame.layout
        norms = np.where(layout.in_chain, np.nan_to_num(frame.gradient), 0.0)
        if np.count_nonzero(norms) < 3:
            return
        second, worst = np.argsort(norms)[-2:].tolist()
        # A layer that starts at or near zero lets little gradient through to the others, which is its purpose.
        is_gate = not layout.is_embedding[worst] and not frame.weight[worst] > 1e-3 * math.sqrt(layout.sizes[worst])
        is_outsized = norms[worst] >= max(LEAST_NORM, frame.limits.exploding_factor * norms[second])
        if is_outsized and not is_gate and self.told.is_new(frame.step):
            clipping = " Clipping then starves all the other blocks." * (frame.scalars.get("clip_factor", 1) < 0.1)
            advice = (
                "Look for rows near zero, such as those of untrained tokens, whose gradient a following norm blows "
                "up, and set them to the mean of the other rows."
                if layout.is_embedding[worst]
                else "Check the scale of its input and of its weights."
            )
            message = f"Its gradient norm is {norms[worst]:.2g}, and the next largest block's {norms[second]:.2g}."
            yield self.finding(frame, f"{message}{clipping} {advice}", worst)
