"""The heat maps of a report: each statistic of a signal, by layer and step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from observer.report.selection import Selection
from observer.report.thinning import Grid, column_width, join_grids, thin_table
from observer.runs.run import Run
from observer.runs.series import Table
from observer.signals import metric_of, metrics_by_statistic


def statistics(selection: Selection, signal: str) -> list[str]:
    """The statistics of a signal that some run has, the most telling first."""
    recorded = dict.fromkeys(name for run in selection.runs for name in run.signals.get(signal, ()))
    ordered = {name: None for name in metrics_by_statistic(signal) if name in recorded} | recorded
    return [name for name in ordered if not metric_of(signal, name).is_size]


def _can_map(run: Run, signal: str, statistic: str) -> bool:
    recorded = run.signals.get(signal, ())
    if statistic != "zeros" or statistic not in recorded:
        return statistic in recorded
    # A histogram does not say how many of its values are exactly zero.
    if run.approximate or "count" not in recorded:
        return False
    return np.array_equal(run.steps_of(signal, "zeros"), run.steps_of(signal, "count"))


def _tables(run: Run, signal: str, statistic: str, groups: Sequence[str]) -> Iterator[Table]:
    for table in run.tables(signal, statistic, groups):
        if statistic == "zeros":
            counts = run.cells(signal, "count", table.steps, groups)
            table = replace(table, values=table.values / np.maximum(counts.values, 1))
        yield table


def _grid(run: Run, signal: str, statistic: str, groups: Sequence[str], width: int) -> Grid:
    # On a step that a gradient scaler skipped, an overflow of the gradients is normal.
    excused = run.flagged_steps("skipped") if "gradient" in signal and "loss_scale" in run.scalars else []
    tables = _tables(run, signal, statistic, groups)
    return join_grids((thin_table(table, groups, width, excused) for table in tables), width)


def grids(selection: Selection, signal: str, statistic: str, groups: Sequence[str], columns: int) -> list[Grid | None]:
    """Each run's map. Where they are thinned, their columns span the same steps."""
    mapped = [run for run in selection.runs if _can_map(run, signal, statistic)]
    width = column_width((run.steps_of(signal, statistic) for run in mapped), columns)
    return [_grid(run, signal, statistic, groups, width) if run in mapped else None for run in selection.runs]
