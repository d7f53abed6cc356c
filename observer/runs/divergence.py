"""Where two runs first part, from their per-step norms."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from observer.record.data import TOTAL
from observer.runs.run import Run, Table
from observer.summary import Floats

TOLERANCE = 1e-3
SIGNALS = ("weight", "gradient", "update")  # within a step, each is a cause of the next
CHUNK = 2048  # steps compared at once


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


def _shared_blocks(a: Table, b: Table) -> list[str]:
    others = set(b.groups)
    shared = [group for group in a.groups if group in others]
    return [group for group in shared if group != TOTAL] or shared


def _of_signal(baseline: Run, run: Run, name: str, signal: str, tolerance: float) -> Agreement:
    if not all("norm" in side.signals.get(signal, ()) for side in (baseline, run)):
        return Agreement(None, None)
    a, b = baseline.table(signal, "norm"), run.table(signal, "norm")
    steps, rows_a, rows_b = np.intersect1d(a.steps, b.steps, assume_unique=True, return_indices=True)
    if signal == "gradient":
        alike = np.equal(*(np.isin(steps, side.flagged_steps("after_clipping")) for side in (baseline, run)))
        steps, rows_a, rows_b = steps[alike], rows_a[alike], rows_b[alike]
    groups = _shared_blocks(a, b)
    columns_a, columns_b = (np.array([table.groups.index(group) for group in groups], np.intp) for table in (a, b))
    both_records = bool(baseline.blocks and run.blocks)  # in a record, an absent gradient means that there was none
    first_step = None
    for start in range(0, len(steps) if groups else 0, CHUNK):
        at_a = np.ix_(rows_a[start : start + CHUNK], columns_a)
        at_b = np.ix_(rows_b[start : start + CHUNK], columns_b)
        # Two records sample the same places of an update. Any other estimate would differ by its own error.
        usable = a.estimated[at_a] == b.estimated[at_b] if both_records else ~(a.estimated[at_a] | b.estimated[at_b])
        usable &= a.present[at_a] & b.present[at_b]
        gap = np.where(usable, _relative_gap(a.values[at_a], b.values[at_b]), 0.0)
        if both_records and signal == "gradient":
            gap[a.present[at_a] != b.present[at_b]] = 1.0
        if first_step is None and (compared := (usable | (gap > 0)).any(axis=1)).any():
            first_step = int(steps[start + compared.argmax()])
        if len(beyond := np.flatnonzero(gap.max(axis=1) > tolerance)):
            cell = beyond[0], gap[beyond[0]].argmax()
            norms = [float(t.values[at][cell]) if t.present[at][cell] else None for t, at in ((a, at_a), (b, at_b))]
            return Agreement(first_step, Divergence(int(steps[start + cell[0]]), groups[cell[1]], name, signal, *norms))
    return Agreement(first_step, None)


def compare_norms(baseline: Run, run: Run, name: str, tolerance: float) -> Agreement:
    signals = [_of_signal(baseline, run, name, signal, tolerance) for signal in SIGNALS]
    first_step = min((signal.first_step for signal in signals if signal.first_step is not None), default=None)
    return Agreement(first_step, earliest(signal.divergence for signal in signals))
