"""Lines up runs that were measured at different steps."""

from __future__ import annotations

import numbers
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from statistics import median

from observer.runs.errors import RunError


def check_step(step: int | None) -> None:
    if step is not None and (not isinstance(step, numbers.Integral) or step < 0):
        raise RunError(f"step must be a whole number from 0 on, or None for the default; got {step!r}.")


def nearest(steps: Sequence[int], step: int) -> int:
    """The closest of some sorted steps; the earlier of two equally close."""
    at = bisect_left(steps, step)
    return min(steps[max(at - 1, 0) : at + 1], key=lambda candidate: abs(candidate - step))


def reach(steps: Sequence[int]) -> float:
    """Half the median interval of sorted steps. A step this far beyond either end still counts as covered."""
    return median([b - a for a, b in pairwise(steps)] or [0]) / 2


def common_step(step_lists: Sequence[Sequence[int]], step: int | None) -> int:
    """The step near `step` at which to compare some runs; by default, near the last that all of them reached."""
    check_step(step)
    wanted = min(steps[-1] for steps in step_lists) if step is None else step
    return nearest(min(step_lists, key=len), wanted)  # the sparsest run is the likeliest to lack a step
