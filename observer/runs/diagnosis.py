"""Replays a saved run through the rules."""

from __future__ import annotations

import os

from observer.health import Monitor, Thresholds, explain
from observer.record.data import Alert
from observer.runs.run import Run
from observer.runs.sources import load


def diagnose(run: Run | str | os.PathLike[str], *, thresholds: Thresholds | None = None) -> list[Alert]:
    """What went wrong in a run, or in anything that `load` takes; empty for a healthy run.

    The likeliest cause comes first, and the findings that a cause explains are its `consequences`.
    """
    monitor = Monitor(thresholds)
    findings = monitor.examine(load(run).records())
    return explain([*findings, *monitor.finish()], monitor.thresholds.window)
