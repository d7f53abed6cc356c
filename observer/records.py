"""What was measured, as plain data, and the one place that spells metric keys."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from types import MappingProxyType
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from observer.summary import TOP_BUCKET, Floats, Ints, Summary, bucket_bounds

TOTAL = "total_model"

Snapshot: TypeAlias = dict[str, dict[str, Summary]]
"""`snapshot[signal][group]`, with the total first and then the blocks in model order."""


@dataclass(frozen=True)
class Block:
    """What does not change about a block from step to step."""

    name: str  # the full dotted path
    label: str  # a shorter name, for display only
    kind: str  # the class of its module, or "Parameter" for a parameter that stands alone
    size: int  # its number of values
    dtype: str  # the narrowest among its parameters, such as "bfloat16"
    trainable: bool = True
    # The numbers of the parameter groups that hold its parameters, as in "lr/0".
    parameter_groups: tuple[int, ...] = ()
    # The names of its trainable parameters that no optimizer holds; empty if the Observer has no optimizer.
    unoptimized: tuple[str, ...] = ()


@dataclass(frozen=True)
class Figures:
    """One statistic of one signal at one step, for each group that has it."""

    groups: tuple[str, ...]
    values: Floats
    estimated: NDArray[np.bool_] | None = None  # which values come from a sample; None if none does

    @classmethod
    def of(cls, values: Mapping[str, float]) -> Figures:
        return cls(tuple(values), np.fromiter(values.values(), np.float64, len(values)))

    def items(self) -> Iterator[tuple[str, float]]:
        return zip(self.groups, self.values.tolist(), strict=True)


@dataclass(frozen=True)
class StepRecord:
    """Everything that was measured of one step."""

    step: int
    scalars: dict[str, float] = field(default_factory=dict)  # "loss", "lr/0", ...
    figures: dict[tuple[str, str], Figures] = field(default_factory=dict)  # by signal and statistic
    summaries: Snapshot = field(default_factory=dict)
    blocks: tuple[Block, ...] = ()  # the model's blocks, in order; the same object until they change


@dataclass(frozen=True)
class Alert:
    """A finding about a run."""

    step: int
    kind: str
    group: str  # the worst block, or "total_model" when all are affected alike
    message: str  # the evidence, and what to try
    affected: tuple[str, ...] = ()  # every block with this finding
    consequences: tuple[Alert, ...] = ()  # findings that this one explains

    def __str__(self) -> str:
        return f"step {self.step}, {self.group}: {self.message}"


@dataclass(frozen=True)
class Histogram:
    """Counts between rising edges, for a sink to translate."""

    counts: Ints
    edges: Floats


MAX_BINS = 512  # W&B's limit
LOG_RANGE = (-48, 16)  # of log2|x|, for the fixed bins


@lru_cache(maxsize=4)
def _log_bins(bins: int) -> tuple[Floats, Ints]:
    """The edges, and the bin of each bucket from 0 up."""
    low, high = bucket_bounds(np.arange(TOP_BUCKET + 1))
    edges = np.linspace(*LOG_RANGE, bins + 1)
    return edges, np.searchsorted(np.exp2(edges[1:-1]), (low + high) / 2)


def log_histogram(summary: Summary, bins: int = 64) -> Histogram:
    """Counts of log2|x| in even bins over `LOG_RANGE`, which line up across steps and runs.

    The outer bins also take what lies beyond them, so zeros are in the first. With 1, 2, 4 ... 64 bins the
    edges are bucket edges and the counts exact; otherwise a value within 1.6% of an edge may be on its other side.
    """
    edges, bin_of = _log_bins(bins)
    counts = np.bincount(bin_of.take(np.abs(summary.buckets)), summary.counts, bins)
    return Histogram(counts.astype(np.int64), edges.copy())


# Keys. A section is what W&B groups charts by: the text before the first slash.

CALL_AXIS = "observer/step"
LATE_CALL_AXIS = "observer/late_step"  # for calls that follow the user's own commit within a step
HISTOGRAM_AXIS = "observer/histogram_step"  # for `Observer.log_histograms` on the class
RECORDER_AXIS = "recorder/step"


def named(name: str | None, key: str) -> str:
    """A key of the Observer called `name`."""
    return f"{name}/{key}" if name else key


def gradient_norm_key(section: str, desc: str, group: str) -> str:
    return f"{section}{desc}{group}"


def weight_norm_key(section: str, desc: str, group: str) -> str:
    return f"{section}weight_norm/{desc}{group}"


def statistic_key(section: str, signal: str, group: str, statistic: str) -> str:
    return f"{section}{signal}/{group}/{statistic}"


def distribution_key(section: str, name: str, desc: str, group: str) -> str:
    return f"{section}{name}/{desc}{group}"


def histogram_key(section: str, prefix: str, key: object) -> str:
    return f"{section}{prefix}{key}"


# Scalars that say how a step's other figures were seen. Where one is set, those figures get other keys.
LABELS = ("after_clipping", "loss_of_rank0", "activations_of_rank0")
_UNLABELLED: Mapping[str, float] = MappingProxyType({})


def scalar_key(name: str, labels: Mapping[str, float] = _UNLABELLED) -> str:
    """The recorder's key for a figure of the whole run."""
    return f"recorder/rank0_{name}" if name == "loss" and labels.get("loss_of_rank0") else f"recorder/{name}"


def chart_key(signal: str, statistic: str, group: str, labels: Mapping[str, float] = _UNLABELLED) -> str:
    """The recorder's key for a figure of one group. `statistic` is "histogram" for the log bins."""
    if signal == "gradient" and labels.get("after_clipping"):
        signal = f"clipped_{signal}"
    elif signal.startswith("activation") and labels.get("activations_of_rank0"):
        signal = f"rank0_{signal}"
    return f"{signal}_{statistic}/{group}"
