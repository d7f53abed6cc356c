"""Most of a block's units are dead for every input of a step."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from observer.health.findings import Finding, Kind, starvation
from observer.health.frame import Frame, Span
from observer.health.rule import Rule, and_others, highest
from observer.health.state import First
from observer.summary import Mask

FEWEST_UNITS = 8  # of fewer, as in a LoRA's bottleneck, most may look dead by chance
WIDE = 256  # units
SPARSE = 0.25  # of the inputs, those for which a living unit fires


def _advice(frame: Frame) -> str:
    """Another activation function helps only where a ReLU is in use."""
    functions = frame.evidence("activation_functions")
    if "Relu" in functions:
        return "Lower the learning rate, check its biases, or use GELU or a leaky ReLU."
    cause = "the activation function is saturated or a mask is zero" if functions else "a ReLU or a mask is zero"
    return f"After it, {cause}: lower the learning rate, and check its biases and the scale of its input."


class DeadUnits(Rule):
    # Dead units starve all the blocks before them.
    kind = Kind(
        "dead_units",
        "Dead units",
        figure=("activation", "dead"),
        rank_local=True,
        symptom="damage",
        explains=starvation,
    )
    told = First()
    sees = "finite"

    def scan(self, span: Span) -> Mask | bool:
        return ("activation", "dead") in span.keys and span.get("activation", "dead") >= span.limits.dead_share

    def check(self, frame: Frame) -> Iterator[Finding]:
        dead, units = frame.get("activation", "dead"), frame.get("activation", "units")
        lifeless = (dead >= frame.limits.dead_share) & ~frame.layout.routed
        # A few inputs leave most ReLUs off by chance.
        # The wide layers of a trained model fire sparsely, so a unit may just not have met its input.
        needed = frame.limits.dead_min_inputs * np.where(dead < 0.99, np.fmax(units / WIDE, 1), 1)
        lifeless &= ~(units < FEWEST_UNITS) & ~(frame.get("activation", "count") / units < needed)
        silent = frame.get("activation_gradient", "zeros") / frame.get("activation_gradient", "count")
        lifeless &= ~((units > WIDE) & (dead < 0.99) & (1 - silent < SPARSE * (1 - dead)))
        # A block that starts at zero has a zero output, and one that no gradient reaches cannot be judged.
        lifeless &= (frame.get("activation", "rms") > 0) & ((frame.gradient != 0) | (dead == 1))
        if frame.loss == 0 and frame.total_gradient == 0:  # no unit has a gradient, so only the outputs can tell
            lifeless &= frame.get("activation", "max") <= 0
        if (outputs := np.flatnonzero(~np.isnan(dead))).size > 1 and frame.has_total("weight", "norm"):
            lifeless[outputs[-1]] = False  # the loss may use only some of the last block's outputs
        if (new := self.told.mark(frame.step, lifeless)).any():
            worst = highest(dead, new)
            message = (
                f"{dead[worst]:.0%} of its units were dead for every input of this step{and_others(new)}. "
                f"{_advice(frame)}"
            )
            yield self.finding(frame, message, worst, new)
