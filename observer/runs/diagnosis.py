"""Replays a saved run through the rules."""

from __future__ import annotations

import os

from observer.health import Monitor, Thresholds
from observer.records import Alert
from observer.runs.run import Run
from observer.runs.sources import load


def diagnose(run: Run | str | os.PathLike[str], *, thresholds: Thresholds | None = None) -> list[Alert]:
    """What went wrong in a run, or in anything that `load` takes: the likeliest cause first; empty if healthy."""
    monitor = Monitor(thresholds)
    return [alert for record in load(run).records() for alert in monitor.update(record)]
