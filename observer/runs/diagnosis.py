"""Replays a saved run through the rules."""

from __future__ import annotations

import os
from dataclasses import replace

from observer.health import Monitor, Thresholds, explain
from observer.record.data import Alert
from observer.runs.run import Run
from observer.runs.sources import load

# These take the first step that they see for the start of the training.
OF_THE_START = ("bad_initialization", "flat_loss", "outsized_gradient")


def diagnose(run: Run | str | os.PathLike[str], *, thresholds: Thresholds | None = None) -> list[Alert]:
    """What went wrong in a run, or in anything that `load` takes; empty for a healthy run.

    The likeliest cause comes first, and the findings that a cause explains are its `consequences`.
    """
    run = load(run)
    monitor = Monitor(thresholds)
    if run.stretch and run.stretch.start:
        monitor = Monitor(replace(monitor.thresholds, ignore=(*monitor.thresholds.ignore, *OF_THE_START)))
    findings = monitor.examine(run.records())
    return explain([*findings, *monitor.finish()], monitor.thresholds.window)
