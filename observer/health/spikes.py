"""What the rules for sudden trouble share: the test for a spike, and the block that carries it."""

from __future__ import annotations

import math

import numpy as np

from observer.health.frame import Frame
from observer.health.rule import highest, times
from observer.health.state import lower_median
from observer.summary import Floats, Mask

STANDS_OUT = 3.0  # a rise this many times the others' belongs to one block, and not to the model
MAD_TO_DEVIATION = 1.4826
BUILD_UP = 4  # steps over which a spike may build up


def rose_alike(rise: Floats, affected: Mask) -> bool:
    """Whether all blocks are affected, and none stands out."""
    worst, known = highest(rise, affected), ~np.isnan(rise)
    return bool(known.sum() > 1 and affected[known].all() and rise[worst] < STANDS_OUT * np.median(rise[known]))


def spike(frame: Frame, past: Floats, value: float, factor: float) -> float | None:
    """The median of the past values, if `value` is far above them both as a multiple and in deviations."""
    if len(past) < 2 * frame.limits.min_history or value < factor * (median := float(np.median(past))):
        return None
    # From the differences between neighbours, so that a trend does not pass for noise.
    # The latest ones count alone if they are larger: noise grows as a model leaves its first plateau.
    moves = np.abs(np.diff(np.log(past)))
    move = max(np.median(moves), np.median(moves[-2 * frame.limits.min_history :]))
    deviation = MAD_TO_DEVIATION * move / math.sqrt(2)
    return median if math.log(value / median) >= frame.limits.spike_deviations * deviation else None


def block_rises(frame: Frame) -> Floats:
    """Each block's gradient norm over its recent median."""
    return frame.gradient / lower_median(frame.span.past.gradient.before(frame), frame.limits.min_history)


def carrier(frame: Frame, rise: Floats, factor: float) -> tuple[int | None, Mask, str]:
    """The block whose gradient rose most among those that weigh in the total, all that rose, and a clause."""
    affected = rise >= factor
    weighty = affected & (frame.gradient >= 0.1 * np.fmax.reduce(frame.gradient))
    if not weighty.any() or len(rise) == 1:
        return (0 if len(rise) == 1 else None), affected, ""
    worst = highest(rise, weighty)
    if rose_alike(np.minimum(rise, rise[worst]), affected):
        return None, affected, ", in all blocks alike"
    # What enters the backward pass at one block lifts all those before it about as much.
    level = affected & (rise >= rise[worst] / STANDS_OUT)
    if level.sum() > 1 and level[: (last := frame.layout.last_to_run(level))].all():
        worst = last
    return worst, affected, f"; this block's gradient rose {times(rise[worst])}"
