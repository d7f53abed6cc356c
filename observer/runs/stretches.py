"""The stretch of steps that a reader asks for."""

from __future__ import annotations

import numbers
import re
from typing import TypeAlias

from observer.runs.errors import RunError

Steps: TypeAlias = "str | slice | range | tuple[int | None, int | None] | None"

NO_END = 2**62


def as_range(steps: Steps) -> range | None:
    """The steps from A up to, and not including, B. Either end may be left open. None stands for the whole run."""
    if steps is None:
        return None
    ends: list[object] = []
    if isinstance(steps, str) and re.fullmatch(r"\d{0,18}:\d{0,18}", steps.strip()):
        ends = [int(end) if end else None for end in steps.strip().split(":")]
    elif isinstance(steps, slice | range) and steps.step in (None, 1):
        ends = [steps.start, steps.stop]
    elif isinstance(steps, tuple | list):
        ends = list(steps)
    if len(ends) == 2:
        start = 0 if ends[0] is None else ends[0]
        stop = NO_END if ends[1] is None else ends[1]
        if isinstance(start, numbers.Integral) and isinstance(stop, numbers.Integral):
            stretch = range(int(start), min(int(stop), NO_END))
            if stretch and stretch.start >= 0:
                return stretch
    raise RunError(
        f"steps must be a stretch A:B, from step A up to and not including a later step B, and got {steps!r:.40}. "
        "Either end may be left out, as in 1000: or :500."
    )


def described(steps: range) -> str:
    return f"from {steps.start:,} on" if steps.stop == NO_END else f"from {steps.start:,} to {steps.stop - 1:,}"
