"""Where two runs first part, from their per-step norms."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from observer.record.data import TOTAL
from observer.runs.run import Run
from observer.runs.series import windows
from observer.summary import Floats

TOLERANCE = 1e-3
SIGNALS = ("weight", "gradient", "update")  # within a step, each is a cause of the next


@dataclass(frozen=True)
class Divergence:
    """The first step at which a norm of a run is not the baseline's."""

    step: int
    group: str  # the block that differs most there
    run: str
    signal: str
    baseline_norm: float | None  # None if the block had no gradient
    norm: float | None


@dataclass(frozen=True)
class Agreement:
    """How the norms of one run compare with the baseline's over time."""

    first_step: int | None  # the first at which any could be compared; None if there is none
    divergence: Divergence | None


def earliest(divergences: Iterable[Divergence | None]) -> Divergence | None:
    return min(filter(None, divergences), key=lambda first: (first.step, SIGNALS.index(first.signal)), default=None)


def _relative_gap(a: Floats, b: Floats) -> Floats:
    """|a - b| / max(a, b). Two non-finite norms are alike, and one alone outranks any finite gap."""
    with np.errstate(invalid="ignore"):
        gap = np.nan_to_num(np.abs(a - b) / np.maximum(a, b), nan=0.0)
    return np.where(np.isfinite(a) == np.isfinite(b), gap, 2.0)


def _shared_blocks(baseline: Run, run: Run, signal: str) -> list[str]:
    others = set(run.groups_of(signal, "norm"))
    shared = [group for group in baseline.groups_of(signal, "norm") if group in others]
    return [group for group in shared if group != TOTAL] or shared


def _of_signal(baseline: Run, run: Run, name: str, signal: str, tolerance: float) -> Agreement:
    if not all("norm" in side.signals.get(signal, ()) for side in (baseline, run)):
        return Agreement(None, None)
    steps = np.intersect1d(baseline.steps_of(signal, "norm"), run.steps_of(signal, "norm"), assume_unique=True)
    if signal == "gradient":
        steps = steps[np.equal(*(np.isin(steps, side.flagged_steps("after_clipping")) for side in (baseline, run)))]
    groups = _shared_blocks(baseline, run, signal)
    both_records = bool(baseline.blocks and run.blocks)  # in a record, an absent gradient means that there was none
    first_step = None
    for window in windows(steps, len(groups)) if groups else ():
        a = baseline.cells(signal, "norm", window, groups)
        b = run.cells(signal, "norm", window, groups)
        # Two records sample the same places of an update. Any other estimate would differ by its own error.
        usable = a.estimated == b.estimated if both_records else ~(a.estimated | b.estimated)
        usable &= a.present & b.present
        gap = np.where(usable, _relative_gap(a.values, b.values), 0.0)
        if both_records and signal == "gradient":
            # A step with no value at all lies in a damaged batch, which the run's problems name.
            is_read = a.present.any(axis=1, keepdims=True) & b.present.any(axis=1, keepdims=True)
            gap[(a.present != b.present) & is_read] = 1.0
        compared = (usable | (gap > 0)).any(axis=1)
        if first_step is None and compared.any():
            first_step = int(window[compared.argmax()])
        beyond = np.flatnonzero(gap.max(axis=1) > tolerance)
        if len(beyond):
            cell = (beyond[0], gap[beyond[0]].argmax())
            norms = [float(table.values[cell]) if table.present[cell] else None for table in (a, b)]
            return Agreement(first_step, Divergence(int(window[cell[0]]), groups[cell[1]], name, signal, *norms))
    return Agreement(first_step, None)


def compare_norms(baseline: Run, run: Run, name: str, tolerance: float) -> Agreement:
    signals = [_of_signal(baseline, run, name, signal, tolerance) for signal in SIGNALS]
    first_step = min((signal.first_step for signal in signals if signal.first_step is not None), default=None)
    return Agreement(first_step, earliest(signal.divergence for signal in signals))
