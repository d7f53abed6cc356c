"""A sketch counts values in fixed, signed, logarithmic buckets.

A value's bucket is the exponent and the top five mantissa bits of its float32 pattern, negated for a negative value.
Buckets therefore rise with the value, 32 to an octave, and are the same for every tensor, step and run. Bucket 0 holds
the zeros and magnitudes under 2**-131; the outermost buckets also hold float64 values beyond float32's range.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from observer.summary.runs import Floats, Ints, Runs

BUCKET_SHIFT = 18  # float32 bits below a bucket
PER_OCTAVE = 32
TOP_BUCKET = 255 * PER_OCTAVE - 1  # the last finite one
FLOAT32_MAX = float(np.finfo(np.float32).max)

_REACH = 256 * PER_OCTAVE  # no float32 has a bucket this far from 0
_TABLE = 1 << 17  # counters that are added into at a time, which fit a core's cache


def bucket_of(values: ArrayLike) -> Ints:
    """The buckets of finite values."""
    narrow = np.clip(np.asarray(values, np.float64), -FLOAT32_MAX, FLOAT32_MAX).astype(np.float32)
    magnitude = np.abs(narrow).view(np.int32).astype(np.int64) >> BUCKET_SHIFT
    return np.where(narrow < 0, -magnitude, magnitude)


def bucket_bounds(buckets: ArrayLike) -> tuple[Floats, Floats]:
    """The lower and upper end of each bucket. The end nearer to zero belongs to it."""
    signed = np.asarray(buckets, np.int64)
    octave, part = np.divmod(np.abs(signed), PER_OCTAVE)
    width = np.ldexp(1.0 / PER_OCTAVE, np.maximum(octave, 1) - 127)
    inner = (part + np.where(octave > 0, PER_OCTAVE, 0)) * width
    outer = inner + width
    return np.where(signed > 0, inner, -outer), np.where(signed < 0, -inner, outer)


@cache
def _middles() -> Floats:
    low, high = bucket_bounds(np.arange(-_REACH, _REACH))
    return (low + high) / 2


def bucket_middles(buckets: NDArray[np.int16]) -> Floats:
    return _middles().take(buckets + _REACH)


def _add_up(keys: NDArray[np.integer[Any]], counts: Ints, size: int) -> tuple[Ints, Ints]:
    """Of the keys from 0 up to `size`, those that have counts, and their sums."""
    table = np.zeros(size, np.int64)
    # The view is for arrays from Numba's cache. Their dtype is a copy of NumPy's, which makes `at` 40 times slower.
    np.add.at(table, keys, counts.view(counts.dtype.type))
    (occupied,) = (table != 0).nonzero()
    return occupied, table[occupied]


def tally(buckets: NDArray[np.integer[Any]], counts: Ints) -> tuple[NDArray[np.int16], Ints]:
    """Add up counts by bucket, and keep the occupied buckets, in rising order."""
    if not len(buckets):
        return np.zeros(0, np.int16), np.zeros(0, np.int64)
    first = int(buckets.min())
    occupied, sums = _add_up(np.subtract(buckets, first, dtype=np.intp), counts, int(buckets.max()) - first + 1)
    return (occupied + first).astype(np.int16), sums


@dataclass(frozen=True, eq=False, slots=True)
class Sketches:
    """Many sketches, end to end."""

    buckets: NDArray[np.int16]  # within a run they are occupied, and rise
    counts: Ints
    runs: Runs

    @classmethod
    def joined(cls, parts: Sequence[Sketches]) -> Sketches:
        return cls(
            np.concatenate([part.buckets for part in parts]),
            np.concatenate([part.counts for part in parts]),
            Runs.of_lengths(np.concatenate([part.runs.lengths for part in parts])),
        )

    @classmethod
    def tallied(cls, buckets: NDArray[np.integer[Any]], counts: Ints, runs: Runs) -> Sketches:
        """The `tally` of each run of buckets, which may repeat and come in any order."""
        if len(runs.starts) == 1:
            occupied, sums = tally(buckets, counts)
            return cls(occupied, sums, Runs(np.array([0, len(sums)])))
        # Each run gets a row of counters, with a column for each bucket that occurs in any run.
        occurs = np.zeros(2 * _REACH, np.bool_)  # negative buckets count from the end
        occurs[buckets] = True
        columns = (np.flatnonzero(np.roll(occurs, _REACH)) - _REACH).astype(np.int16)
        column_of = np.zeros(2 * _REACH, np.intp)
        column_of[columns] = np.arange(len(columns))
        width = max(len(columns), 1)
        parts = [cls(columns[:0], counts[:0], Runs.of_lengths([]))]
        for first, end in pairwise([*range(0, len(runs.starts), _TABLE // width), len(runs.starts)]):
            entries = slice(runs.bounds[first], runs.bounds[end])
            rows = np.arange(end - first + 1) * width
            keys = column_of.take(buckets[entries])
            keys += rows[:-1].repeat(np.diff(runs.bounds[first : end + 1]))
            keys, sums = _add_up(keys, counts[entries], rows[-1])
            found = Runs(keys.searchsorted(rows))
            parts.append(cls(columns.take(keys - found.spread(rows[:-1])), sums, found))
        return cls.joined(parts)

    def take(self, places: Ints) -> Sketches:
        runs, entries = self.runs.take(places)
        return Sketches(self.buckets.take(entries), self.counts.take(entries), runs)

    def merged(self, runs: Runs) -> Sketches:
        """One sketch for each run of sketches."""
        return Sketches.tallied(self.buckets, self.counts, Runs(self.runs.bounds[runs.bounds]))

    def running_counts(self) -> Ints:
        """The sum of the counts before each entry, and after the last."""
        return Runs.of_lengths(self.counts).bounds

    def entries_at(self, ranks: Ints) -> Ints:
        """The entry that holds each sketch's value of some rank, counted from 0."""
        running = self.running_counts()
        return running.searchsorted(running[self.runs.starts] + ranks, side="right") - 1

    def counts_under(self, cuts: Ints) -> Ints:
        """For each sketch and each of some rising buckets, the count of the lower buckets."""
        buckets, runs = self.buckets, self.runs
        # Only the cuts among the buckets need a search. Each sketch is shifted past the last, so that one serves all.
        first, end = cuts.searchsorted([buckets.min(initial=_REACH), buckets.max(initial=-_REACH)], side="right")
        dtype = np.min_scalar_type(-2 * _REACH * (len(runs.starts) + 1))
        shifts = np.arange(len(runs.starts), dtype=dtype) * (2 * _REACH)
        shifted = runs.spread(shifts)
        shifted += buckets
        places = shifted.searchsorted(shifts[:, None] + cuts[first:end].astype(dtype))
        between = Runs(np.append(np.column_stack([runs.starts, places]), len(buckets))).reduce(np.add, self.counts)
        under = np.zeros((len(runs.starts), places.shape[1] + 2), np.int64)
        between.reshape(-1, places.shape[1] + 1).cumsum(axis=1, out=under[:, 1:])
        return under[:, (np.arange(len(cuts)) - first + 1).clip(0, places.shape[1] + 1)]
