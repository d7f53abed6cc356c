"""A small, mergeable description of any number of values.

The sketch counts values in fixed, signed, logarithmic buckets. A value's bucket is the exponent and the
top five mantissa bits of its float32 pattern, negated for a negative value. Buckets therefore rise with
the value, 32 to an octave, and are the same for every tensor, step and run. Bucket 0 holds the zeros and
magnitudes under 2**-131; the outermost buckets also hold float64 values beyond float32's range.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

BUCKET_SHIFT = 18  # float32 bits below a bucket
PER_OCTAVE = 32
TOP_BUCKET = 255 * PER_OCTAVE - 1  # the last finite one
FLOAT32_MAX = float(np.finfo(np.float32).max)

# Magnitudes under the first bound round to zero in the format; from the second on they overflow.
# Both lie on bucket edges, for which float16's 65,520 is taken as 65,536.
NARROW_FORMATS = {"float16": (2.0**-25, 65536.0), "float8_e4m3": (2.0**-10, 464.0), "float8_e5m2": (2.0**-17, 61440.0)}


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


def tally(buckets: NDArray[np.integer[Any]], counts: Ints) -> tuple[NDArray[np.int16], Ints]:
    """Add up counts by bucket, and keep the occupied buckets, in rising order."""
    if not len(buckets):
        return np.zeros(0, np.int16), np.zeros(0, np.int64)
    first = int(buckets.min())
    table = np.zeros(int(buckets.max()) - first + 1, np.int64)
    np.add.at(table, np.subtract(buckets, first, dtype=np.intp), counts)
    (occupied,) = (table != 0).nonzero()
    return (occupied + first).astype(np.int16), table[occupied]


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Summary:
    """Moments, extremes, special values and a sketch of the distribution. `a + b` merges two.

    `norm`, `mean` and `std` are within 1e-6 relative of float64 (the mean: relative to the RMS), and are
    not finite if any value is not. `min`, `max` and the sketch describe the finite values.
    """

    count: int = 0  # all values, finite or not
    zeros: int = 0
    nans: int = 0
    infs: int = 0
    min: float = math.nan
    max: float = math.nan
    mean: float = math.nan
    # The standard deviation over n, not its square, which would overflow for float64 values.
    spread: float = math.nan
    buckets: NDArray[np.int16] = field(default_factory=lambda: np.zeros(0, np.int16))  # occupied, rising
    counts: Ints = field(default_factory=lambda: np.zeros(0, np.int64))  # they sum to `finite`
    estimated: bool = False  # made from a sample or from coarser bins

    @classmethod
    def of_zeros(cls, count: int) -> Summary:
        """The summary of `count` zeros."""
        if not count:
            return cls()
        return cls(count, count, 0, 0, 0.0, 0.0, 0.0, 0.0, np.zeros(1, np.int16), np.array([count], np.int64))

    @classmethod
    def of_number(cls, value: float) -> Summary:
        """The summary of one value."""
        if not math.isfinite(value):
            return cls(1, nans=int(math.isnan(value)), infs=int(math.isinf(value)))
        return cls(1, int(value == 0), 0, 0, value, value, value, 0.0, *tally(bucket_of([value]), np.ones(1, np.int64)))

    @classmethod
    def merge(cls, summaries: Iterable[Summary]) -> Summary:
        """The summary of all the values behind `summaries`."""
        parts = [part for part in summaries if part.count]
        if len(parts) < 2:
            return parts[0] if parts else cls()
        sizes, zeros, nans, infs, lows, highs, means, spreads, buckets, counts, estimated = columns(parts)
        if any(nans) or any(infs):
            low, high, mean, spread = float(np.fmin.reduce(lows)), float(np.fmax.reduce(highs)), math.nan, math.nan
        else:
            low, high = min(lows), max(highs)
            mean, spread = pool_moments(list(zip(sizes, means, spreads, strict=True)))
        sketch = tally(np.concatenate(buckets), np.concatenate(counts))
        return cls(sum(sizes), sum(zeros), sum(nans), sum(infs), low, high, mean, spread, *sketch, any(estimated))

    def __add__(self, other: Summary) -> Summary:
        return Summary.merge((self, other)) if isinstance(other, Summary) else NotImplemented

    def __radd__(self, other: int) -> Summary:
        """Lets the built-in `sum` start from 0."""
        return self if other == 0 else NotImplemented

    @property
    def finite(self) -> int:
        """The number of finite values."""
        return self.count - self.nans - self.infs

    @property
    def rms(self) -> float:
        """The root mean square: NaN with a NaN among the values, else inf with an infinity."""
        return math.inf if self.infs and not self.nans else math.hypot(self.mean, self.spread)

    @property
    def norm(self) -> float:
        """The L2 norm."""
        return self.rms * math.sqrt(self.count) if self.count else 0.0

    @property
    def std(self) -> float:
        """The standard deviation over n - 1; 0 for one value."""
        return self.spread * math.sqrt(self.count / max(self.count - 1, 1))

    def midpoints(self) -> Floats:
        """A value that stands for each occupied bucket: its middle, kept between `min` and `max`."""
        low, high = bucket_bounds(self.buckets)
        return np.clip((low + high) / 2, self.min, self.max)

    def quantile(self, q: float) -> float:
        """The finite value of rank `floor(q * (finite - 1))`; NaN if there is none.

        Within 1.6% for magnitudes in float32's normal range, and exact for zero, `q=0` and `q=1`.
        """
        if not 0 <= q <= 1:
            raise ValueError(f"q must be between 0 and 1, got {q!r}")
        rank = math.floor(q * (self.finite - 1))
        if rank <= 0 or rank == self.finite - 1:
            return self.min if rank <= 0 else self.max
        return float(self.midpoints()[np.searchsorted(np.cumsum(self.counts), rank, side="right")])

    def underflow(self, narrow_format: str) -> float:
        """The share of the finite non-zero values that a format of `NARROW_FORMATS` would round to zero."""
        return float(narrow_shares([self])[0, _format_index(narrow_format), 0])

    def overflow(self, narrow_format: str) -> float:
        """The share of the finite non-zero values that are too large for a format of `NARROW_FORMATS`."""
        return float(narrow_shares([self])[0, _format_index(narrow_format), 1])

    def scaled(self, factor: float) -> Summary:
        """The summary of the values times a positive `factor`.

        A power of two moves whole buckets. Any other factor doubles the sketch's error, and the result
        is marked as estimated.
        """
        if factor == 1:
            return self
        buckets, counts = tally(bucket_of(self.midpoints() * factor), self.counts)
        return replace(
            self,
            min=self.min * factor,
            max=self.max * factor,
            mean=self.mean * factor,
            spread=self.spread * factor,
            buckets=buckets,
            counts=counts,
            estimated=self.estimated or math.frexp(factor)[0] != 0.5,
        )

    def extrapolated(self, count: int) -> Summary:
        """An estimate for `count` values, of which this summarises a sample."""
        if count == self.count or not self.count:
            return self
        ratio = count / self.count
        # Rounding the running total keeps the sum at `count`.
        running = np.cumsum(np.concatenate([[0, self.nans, self.infs], self.counts]))
        nans, infs, *_ = sizes = np.diff(np.rint(running * ratio).astype(np.int64))
        counts = sizes[2:]
        at_zero, was_at_zero = int(counts[self.buckets == 0].sum()), int(self.counts[self.buckets == 0].sum())
        zeros = at_zero * self.zeros // max(was_at_zero, 1)
        return replace(self, count=count, zeros=zeros, nans=int(nans), infs=int(infs), counts=counts, estimated=True)

    def __repr__(self) -> str:
        figures = ", ".join(f"{name}={getattr(self, name):.6g}" for name in ("norm", "mean", "std", "min", "max"))
        odd = "".join(
            f", {name}={getattr(self, name)}" for name in ("zeros", "nans", "infs", "estimated") if getattr(self, name)
        )
        return f"Summary(count={self.count}, {figures}{odd})"


_FIELDS = attrgetter(*Summary.__dataclass_fields__)


def columns(summaries: Iterable[Summary]) -> list[tuple[Any, ...]]:
    """Each field of the summaries, in the order of the class."""
    return list(zip(*map(_FIELDS, summaries), strict=True)) or [()] * len(Summary.__dataclass_fields__)


def pool_moments(parts: list[tuple[int, float, float]]) -> tuple[float, float]:
    """The mean and spread of parts given as (count, mean, spread), without overflow or cancellation."""
    total = sum(count for count, _, _ in parts)
    # Half-offsets from one part's mean: equal means give exactly that mean, and no difference overflows.
    origin = max(parts)[1] / 2
    shift = sum(count / total * (mean / 2 - origin) for count, mean, _ in parts)
    halves = (math.sqrt(n / total) * math.hypot(s / 2, mean / 2 - origin - shift) for n, mean, s in parts)
    return 2 * (origin + shift), 2 * math.hypot(*halves)


_NARROW_EDGES = bucket_of(list(NARROW_FORMATS.values()))
_NARROW_CUTS = np.array([1 - _NARROW_EDGES, _NARROW_EDGES], np.int16)


def narrow_shares(summaries: Sequence[Summary]) -> Floats:
    """For each summary and each of `NARROW_FORMATS`, the shares that underflow and overflow."""
    counts, zeros, nans, infs, *_, buckets, tallies, _ = columns(summaries)
    # Each sketch is shifted past the one before it, so that one search serves them all.
    shifts = np.arange(len(summaries)) << 16
    shifted = np.concatenate([np.zeros(0, np.int64), *buckets]) + np.repeat(shifts, list(map(len, buckets)))
    reached = np.concatenate([[0], *tallies]).cumsum()[shifted.searchsorted(_NARROW_CUTS + shifts[:, None, None, None])]
    under = reached[:, 1] - reached[:, 0]  # for each format, the count between each bound and its negative
    zero, finite = np.array(zeros)[:, None], (np.array(counts) - nans - infs)[:, None]
    shares: Floats = (
        np.stack([under[..., 0] - zero, finite - under[..., 1]], -1) / np.maximum(finite - zero, 1)[..., None]
    )
    return shares


def _format_index(narrow_format: str) -> int:
    if narrow_format not in NARROW_FORMATS:
        raise ValueError(f"Unknown format {narrow_format!r}. Use one of: {', '.join(NARROW_FORMATS)}.")
    return list(NARROW_FORMATS).index(narrow_format)
