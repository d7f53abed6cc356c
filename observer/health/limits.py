"""The numbers against which the rules judge."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from numbers import Integral, Real

from observer.errors import SetupError

MAX_WINDOW = 1024
LARGEST = 1e30  # of a factor; `ignore` is the way to turn a rule off
_STEPS = ("window", "min_history", "patience", "idle_steps", "rare_steps", "dead_min_inputs")
_SHARES = ("unchanged_share", "dead_share", "starved_share")
_FACTORS = ("runaway_factor", "spike_factor", "loss_factor", "vanishing_factor", "exploding_factor", "scale_drop")
_POSITIVE = ("runaway_travel", "spike_deviations", "eps_ratio", "attention_logit")


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The part of `Thresholds` that the rules read."""

    window: int = 64  # the steps of history behind each median
    min_history: int = 8  # the steps before a runaway is judged against the past; a spike needs twice as many
    patience: int = 10  # the steps for which a gradient must stay too small or too large
    idle_steps: int = 30  # the steps for which a block must go without a gradient, or without moving
    rare_steps: int = 1000  # the same for experts, and in models that use some blocks only now and then
    runaway_factor: float = 10.0  # a runaway's update over its usual one; half of this for its learning rate
    runaway_travel: float = 0.25  # its updates' sum over its weight norm; four times this if no rate rose
    spike_factor: float = 10.0  # a spike's total gradient norm over the median
    loss_factor: float = 1.5  # a spike's loss over the median
    spike_deviations: float = 6.0  # the robust standard deviations, of the logarithm, that either spike needs too
    vanishing_factor: float = 1e4  # the last blocks' gradient norm over the first blocks'
    exploding_factor: float = 1e3  # the first blocks' gradient norm over the last blocks'
    eps_ratio: float = 1.0  # a gradient's RMS over Adam's eps, under which it is too small
    unchanged_share: float = 0.9  # of a 16-bit block's weights with a gradient, those that a step leaves as they were
    dead_share: float = 0.7  # of a block's units, those that are dead
    dead_min_inputs: int = 16  # the inputs that each unit must have seen before it is called dead
    scale_drop: float = 1024.0  # a loss scale that recently worked over the present one
    attention_logit: float = 1e3  # an attention logit that is too large, if it has grown to this
    starved_share: float = 0.5  # of a layer's experts, those that get almost no tokens in a collapse

    def __post_init__(self) -> None:
        for names, kind, above, up_to, wanted in (
            (_STEPS, Integral, 0, sys.maxsize, "a whole number from 1 up"),
            (_SHARES, Real, 0, 1, "a share above 0 and at most 1"),
            (_FACTORS, Real, 1, LARGEST, f"a number above 1 and at most {LARGEST:g}"),
            (_POSITIVE, Real, 0, LARGEST, f"a number above 0 and at most {LARGEST:g}"),
        ):
            for name in names:
                value = getattr(self, name)
                if isinstance(value, bool) or not isinstance(value, kind) or not above < getattr(self, name) <= up_to:
                    raise SetupError(f"The threshold `{name}` must be {wanted}, and is {value!r}.")
        if not 2 * self.min_history <= self.window <= MAX_WINDOW:
            raise SetupError(
                f"`window` must be from twice `min_history` ({2 * self.min_history}) up to {MAX_WINDOW}, "
                f"and is {self.window}."
            )
