"""Turns a run's series back into the records of its steps, a window at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress

import numpy as np

from observer.record.data import SCALAR, Block, Figures, StepRecord
from observer.record.sheets import Key
from observer.runs import series as all_series
from observer.runs.series import Series, Table, union
from observer.summary import Ints

ROW_CELLS = 64  # The objects of one row take about as much memory as this many values.


def windows_by_size(many: Sequence[Series]) -> list[Ints]:
    """All the steps in portions that hold about the same number of values."""
    steps = union(outline.steps for series in many for outline in series.outlines)
    cells = np.zeros(len(steps), np.int64)
    for outline in (outline for series in many for outline in series.outlines):
        cells[steps.searchsorted(outline.steps)] += len(outline.groups) + ROW_CELLS
    starts = np.flatnonzero(np.diff(cells.cumsum() // all_series.WINDOW_CELLS)) + 1
    return np.split(steps, starts) if len(steps) else []


def _rows(piece: Table) -> Iterator[tuple[int, Figures]]:
    lists: dict[bytes, tuple[str, ...]] = {}  # The rules know a list again by its identity.
    are_whole = np.logical_and.reduce(piece.present, axis=1).tolist()
    are_estimated = np.logical_or.reduce(piece.estimated, axis=1).tolist()
    for row, step in enumerate(piece.steps.tolist()):
        estimated = piece.estimated[row] if are_estimated[row] else None
        if are_whole[row]:
            yield step, Figures(piece.groups, piece.values[row], estimated)
            continue
        present = piece.present[row]
        pattern = present.tobytes()
        if pattern not in lists:
            lists[pattern] = tuple(compress(piece.groups, pattern))
        if lists[pattern]:
            estimated = None if estimated is None else estimated[present]
            yield step, Figures(lists[pattern], piece.values[row][present], estimated)


def _corrected(earlier: Figures, later: Figures) -> Figures:
    return later if later.groups == earlier.groups else Figures.of(dict([*earlier.items(), *later.items()]))


def step_records(
    figures: Mapping[Key, Series], layouts: Sequence[tuple[int, tuple[Block, ...]]]
) -> Iterator[StepRecord]:
    """The steps in order. `layouts` gives the blocks from each step on."""
    coming = list(reversed(layouts))
    blocks: tuple[Block, ...] = ()
    for window in windows_by_size(list(figures.values())):
        by_step: dict[int, dict[Key, Figures]] = defaultdict(dict)
        damaged: set[int] = set()
        for key, series in figures.items():
            start, end = series.steps.searchsorted([window[0], window[-1] + 1])
            for piece in series.pieces(window) if start < end else ():
                for step, row in _rows(piece):
                    known = by_step[step]
                    known[key] = _corrected(known[key], row) if key in known else row
            damaged.update(step for step in series.steps[start:end].tolist() if key not in by_step[step])
        # The rules would take a figure that damage has cost for one that the step never had.
        for step in sorted(by_step.keys() - damaged):
            while coming and coming[-1][0] <= step:
                blocks = coming.pop()[1]
            scalars = by_step[step].pop((SCALAR, ""), None)
            yield StepRecord(step, {} if scalars is None else dict(scalars.items()), by_step[step], blocks=blocks)
