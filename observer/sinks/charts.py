"""What the recorder charts: a bounded choice of a step's figures, at a bounded rate."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from observer import records
from observer.records import Histogram, StepRecord

MAX_KEYS = 1000
MAX_RATES = 16  # parameter groups whose learning rate is charted
SERIES = (("gradient", "norm"), ("weight", "norm"), ("update", "ratio"))
HISTOGRAMS = ("gradient", "weight", "update")
ACTIVATION_SERIES = (("activation", "rms"), ("activation", "dead"), ("activation_gradient", "rms"))
SPIKE = 2.0  # a value this many times its last, or that part of it, is worth the reserve


def most_groups(*, activations: bool) -> int:
    """How many groups fit in `MAX_KEYS`, with room left for the figures of the whole run."""
    return (MAX_KEYS - 100) // (len(SERIES) + len(HISTOGRAMS) + (len(ACTIVATION_SERIES) + 1) * activations) - 1


@dataclass(frozen=True)
class _Candidate:
    step: int
    numbers: dict[str, float]
    surprise: float  # the largest change of a value since the step before, as a factor
    snapshot: StepRecord | None


class _Allowance:
    """A token bucket: in any minute it gives at most `burst + per_minute`."""

    def __init__(self, burst: int, per_minute: int, clock: Callable[[], float]) -> None:
        self._burst, self._rate, self._clock = burst, per_minute / 60, clock
        self._level, self._then = float(burst), clock()

    def has(self, amount: int, reserve: float = 0.0) -> bool:
        """Whether `amount` can be spent, leaving the share `reserve` of a full bucket."""
        now = self._clock()
        self._level, self._then = min(self._burst, self._level + (now - self._then) * self._rate), now
        return self._level - amount >= reserve * self._burst

    def spend(self, amount: int) -> None:
        self._level -= amount


def _factor(old: float, new: float) -> float:
    if not math.isfinite(new):
        return math.inf if math.isfinite(old) else 1.0
    # A rise counts in full. A fall counts less, so that a spike outranks the return from it.
    return (new / old if new > old else math.sqrt(old / new)) if new > 0 and 0 < old < math.inf else 1.0


class Charts:
    """Turns steps into rows. Of the steps that wait for a turn, the most surprising one gets it.

    W&B advises at most 1,000 rows and 100,000 values a minute; here each bin counts as a value. Rows are
    kept to one a second, since each costs the training loop over a millisecond.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._rows = _Allowance(240, 60, clock)
        self._numbers = _Allowance(20_000, 24_000, clock)
        self._bins = _Allowance(36_000, 20_000, clock)
        self._keys: set[str] = set()
        self._last: dict[str, float] = {}
        self._waiting: _Candidate | None = None

    def offer(self, record: StepRecord) -> None:
        """Let a step compete for the next row."""
        numbers = {
            records.scalar_key(name, record.scalars): value
            for name, value in record.scalars.items()
            if name not in records.LABELS and not (name.startswith("lr/") and int(name[3:]) >= MAX_RATES)
        }
        for signal, statistic in (*SERIES, ("gradient", "clipped_norm"), *ACTIVATION_SERIES):
            if figures := record.figures.get((signal, statistic)):
                prefix = records.chart_key(signal, statistic, "", record.scalars)
                numbers |= {prefix + group: value for group, value in figures.items()}
        last = self._last
        surprise = max((_factor(last[key], value) for key, value in numbers.items() if key in last), default=1.0)
        self._last = numbers
        wants_bins = bool(record.summaries) and self._bins.has(self._bin_count(record))
        candidate = _Candidate(record.step, numbers, surprise, record if wants_bins else None)
        if self._waiting is None or _rank(candidate) >= _rank(self._waiting):
            self._waiting = candidate

    @staticmethod
    def _bin_count(record: StepRecord) -> int:
        return 64 * sum(len(record.summaries.get(signal, ())) for signal in (*HISTOGRAMS, "activation"))

    def take(self, *, last: bool = False) -> tuple[int, dict[str, float | Histogram]] | None:
        """The step and values of the next row, if one is waiting and the allowance has room for it."""
        if (waiting := self._waiting) is None:
            return None
        # Half of each allowance is kept for spikes and snapshots, and a little of that for the last row.
        reserve = 0.0 if last else 0.05 if waiting.surprise >= SPIKE or waiting.snapshot else 0.5
        if not (self._rows.has(1, reserve) and self._numbers.has(len(waiting.numbers), reserve)):
            return None
        self._rows.spend(1)
        self._numbers.spend(len(waiting.numbers))
        self._waiting = None
        values: dict[str, float | Histogram] = dict(waiting.numbers)
        if record := waiting.snapshot:
            self._bins.spend(self._bin_count(record))
            for signal in (*HISTOGRAMS, "activation"):
                for group, summary in record.summaries.get(signal, {}).items():
                    if summary.finite:
                        key = records.chart_key(signal, "histogram", group, record.scalars)
                        values[key] = records.log_histogram(summary)
        # A model that keeps changing must not outgrow the budget. One key is the step axis.
        self._keys.update([key for key in values if key not in self._keys][: MAX_KEYS - 10 - len(self._keys)])
        return waiting.step, {key: value for key, value in values.items() if key in self._keys}


def _rank(candidate: _Candidate) -> tuple[float, bool]:
    """Spikes by size, then snapshots. Among the rest the newest wins."""
    return candidate.surprise if candidate.surprise >= SPIKE else 0.0, candidate.snapshot is not None
