"""A small, mergeable description of any number of values: one at a time, or many as arrays."""

from observer.summary.named import NamedSummaries
from observer.summary.runs import Floats, Ints, Mask, Runs
from observer.summary.sketches import (
    BUCKET_SHIFT,
    FLOAT32_MAX,
    PER_OCTAVE,
    TOP_BUCKET,
    Sketches,
    bucket_bounds,
    bucket_of,
    tally,
)
from observer.summary.summaries import NARROW_FORMATS, Summaries, Summary, pool_moments

__all__ = [
    "BUCKET_SHIFT",
    "FLOAT32_MAX",
    "NARROW_FORMATS",
    "PER_OCTAVE",
    "TOP_BUCKET",
    "Floats",
    "Ints",
    "Mask",
    "NamedSummaries",
    "Runs",
    "Sketches",
    "Summaries",
    "Summary",
    "bucket_bounds",
    "bucket_of",
    "pool_moments",
    "tally",
]
