"""How one group differs between two runs, and the orders in which such differences are ranked."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from observer.record.data import TOTAL
from observer.runs import distances
from observer.runs.run import Run
from observer.summary import Summary


@dataclass(frozen=True)
class Difference:
    """How one group of one run differs from the baseline's."""

    group: str
    run: str  # its name in `RunComparison.names`
    ks: float  # the Kolmogorov-Smirnov distance, as far as the sketches show it
    wasserstein: float  # between the log2 magnitudes of the non-zero values: 1 for a factor of two
    rms_ratio: float  # the run's over the baseline's
    zero_share_change: float  # the run's share of exact zeros less the baseline's; NaN if either is unknown
    baseline_step: int
    step: int
    ks_upper: float  # the distance of the raw values is between `ks` and this, unless `approximate`
    baseline_zero_share: float
    zero_share: float
    non_finite_share: float  # of the run's values
    baseline_non_finite_share: float
    approximate: bool  # a side comes from a sample or from coarse bins
    change: float = math.nan  # in doublings, less what chance explains: see `observer.runs.change`


@dataclass(frozen=True)
class ValueChange:
    """How one group's number, such as its norm, differs from the baseline's. For signals without histograms."""

    group: str
    run: str
    statistic: str
    change: float
    baseline_value: float
    value: float
    baseline_step: int
    step: int


# What each order of a ranking measures. A ratio counts alike in both directions.
MEASURES: dict[str, Callable[[Difference], float]] = {
    "change": lambda row: row.change,
    "ks": lambda row: row.ks,
    "wasserstein": lambda row: row.wasserstein,
    "rms": lambda row: abs(math.log2(row.rms_ratio)) if row.rms_ratio else math.inf,
    "zeros": lambda row: abs(row.zero_share_change),
}


def rank_key(by: str, score: float, row: Difference) -> tuple[float, bool, float]:
    """Among equal distances, blocks come before the total, and the larger shift first."""
    distance = score if by == "change" else MEASURES[by](row)
    if math.isnan(distance):  # an unknown share of zeros comes last; otherwise NaN means that one side is broken
        distance = -math.inf if by == "zeros" else math.inf
    return -distance, row.group == TOTAL, -math.inf if math.isnan(row.wasserstein) else -row.wasserstein


def scored_difference(
    group: str,
    name: str,
    summaries: tuple[Summary, Summary],
    runs: tuple[Run, Run],
    steps: tuple[int, int],
    scorer: Callable[[Summary, Summary], float],
) -> tuple[float, Difference]:
    """The difference, after its `change_score`."""
    least, most = distances.ks_bounds(*summaries)
    # A histogram does not say how many of its values are exactly zero.
    zeros = [
        math.nan if run.approximate else distances.zero_share(summary)
        for summary, run in zip(summaries, runs, strict=True)
    ]
    broken = [1 - summary.finite / summary.count for summary in summaries]
    score = scorer(*summaries)
    return score, Difference(
        group,
        name,
        least,
        distances.log_wasserstein(*summaries),
        distances.rms_ratio(*summaries),
        zeros[1] - zeros[0],
        *steps,
        ks_upper=most,
        baseline_zero_share=zeros[0],
        zero_share=zeros[1],
        non_finite_share=broken[1],
        baseline_non_finite_share=broken[0],
        approximate=any(summary.estimated for summary in summaries),
        change=max(score, 0.0),
    )
