"""A token bucket."""

from __future__ import annotations

import math
from collections.abc import Callable

from observer.trackers.protocol import Rate


class Allowance:
    """In any minute it gives at most the rate's `burst + per_minute`, and in all no more than its `lifetime`.

    The rate falls by e for each tenth of the lifetime that is spent, so that the points of a run of any length thin
    out gradually.
    """

    def __init__(self, rate: Rate, clock: Callable[[], float]) -> None:
        self.spent = 0
        self._rate = rate
        self._clock = clock
        self._level = float(rate.burst)
        self._then = clock()

    def has(self, amount: int, reserve: float = 0.0) -> bool:
        """Whether `amount` can be spent, leaving the share `reserve` of a full bucket."""
        rate = self._rate
        now = self._clock()
        per_second = rate.per_minute / 60 * math.exp(-10 * self.spent / rate.lifetime)
        self._level = min(rate.burst, self._level + (now - self._then) * per_second)
        self._then = now
        return self._level - amount >= reserve * rate.burst and self.spent + amount <= rate.lifetime

    def spend(self, amount: int) -> None:
        self._level -= amount
        self.spent += amount
