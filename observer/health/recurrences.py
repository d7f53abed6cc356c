"""A finding that comes again and again is told once, with its count and period."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import replace
from itertools import pairwise
from statistics import median_low

from observer.record.data import Alert

FEWEST = 3  # Two alike are no pattern yet, and stay apart.
JITTER = 0.05  # of the period, by which an interval may differ from it
REGULAR = 0.75  # the share of intervals that must keep to a period
OPENING_WORDS = 3


def likeness(alert: Alert, *, per_batch: bool) -> Hashable:
    """What the recurrences of a finding have in common.

    One kind may have several causes, which its messages tell apart from their first words on. What a bad batch raises
    may show in another block each time.
    """
    opening = re.findall(r"[^\W\d]+", alert.message)[:OPENING_WORDS]
    return alert.kind, alert.severity, None if per_batch else alert.group, *opening


def _rhythm(steps: list[int]) -> str:
    intervals = [later - earlier for earlier, later in pairwise(steps)]
    period = median_low(intervals)
    regular = sum(abs(interval - period) <= JITTER * period for interval in intervals)
    if regular < REGULAR * len(intervals):
        return f"at uneven intervals of {min(intervals):,} to {max(intervals):,} steps."
    about = "" if min(intervals) == max(intervals) else "about "
    every = "step" if period == 1 else f"{period:,} steps"
    return f"{about}every {every}. Look for what the loop or the data does with that period."


def as_one(alerts: list[Alert]) -> list[Alert]:
    """Alerts that are alike: the first of them, speaking for all; or each of them, if they are few."""
    steps = sorted({alert.step for alert in alerts})
    if len(steps) < FEWEST:
        return alerts
    first = min(alerts, key=lambda alert: alert.step)
    others = len({alert.group for alert in alerts}) - 1
    where = f"here and in {others:,} other place{'s' * (others > 1)}, " if others else ""
    sentence = f"This happened {len(steps):,} times, from step {steps[0]:,} to {steps[-1]:,}, {where}{_rhythm(steps)}"
    affected = tuple(dict.fromkeys(group for alert in alerts for group in alert.affected))
    return [replace(first, message=f"{first.message} {sentence}", affected=affected)]


def fold_recurrences(alerts: Iterable[tuple[Alert, bool]]) -> list[Alert]:
    """The alerts by step, with each that recurs told once. Each comes with the `per_batch` of its kind."""
    alike = defaultdict(list)
    for alert, per_batch in alerts:
        alike[likeness(alert, per_batch=per_batch)].append(alert)
    return sorted((alert for each in alike.values() for alert in as_one(each)), key=lambda alert: alert.step)
