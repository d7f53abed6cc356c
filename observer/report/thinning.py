"""Fewer points for a long run, chosen so that spikes and non-finite values stay."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from observer.runs.series import Table
from observer.summary import Floats, Ints


class Cell(IntEnum):
    """What a cell of a heat map holds. `assets/data.js` has the same numbers."""

    ABSENT = 0
    MEASURED = 1
    ESTIMATED = 2
    NON_FINITE = 3
    SKIPPED = 4  # non-finite, on a step that the gradient scaler skipped


_BY_RANK = (Cell.NON_FINITE, Cell.ESTIMATED, Cell.MEASURED, Cell.SKIPPED)  # A cell shows the first that it holds.


@dataclass(frozen=True)
class Grid:
    """A table with a row for each group and a column for each span of steps."""

    first: Ints  # the first and last step of each column
    last: Ints
    values: Floats  # NaN unless measured or estimated
    cells: NDArray[np.uint8]


def column_width(step_lists: Iterable[Ints], columns: int) -> int:
    """How many steps a column must span for each list to fit in about `columns`."""
    return max([1] + [-(-int(steps[-1] - steps[0] + 1) // columns) for steps in step_lists if len(steps) > columns])


def thin_table(table: Table, groups: Sequence[str], width: int, skipped: Collection[int] = ()) -> Grid:
    """Each cell takes the value of largest magnitude among its steps; a non-finite one outranks them all.

    An overflow on one of the `skipped` steps is normal, so it shows only where a cell has nothing else.
    """
    starts = np.unique(table.steps // width, return_index=True)[1]
    finite = np.isfinite(table.values)
    values = np.where(finite, table.values, np.nan)
    high, low = np.fmax.reduceat(values, starts), np.fmin.reduceat(values, starts)
    broken = table.present & ~finite
    excused = np.isin(table.steps, list(skipped))[:, None]
    masks = (broken & ~excused, finite & table.estimated, finite, broken)
    cells = np.select([np.logical_or.reduceat(mask, starts) for mask in masks], _BY_RANK, Cell.ABSENT)
    kept = np.where(cells == Cell.NON_FINITE, np.nan, np.where(-low > high, low, high))

    shape = (len(groups), len(starts))
    last = table.steps[np.append(starts[1:], len(table.steps)) - 1]
    grid = Grid(table.steps[starts], last, np.full(shape, np.nan), np.zeros(shape, np.uint8))
    column_of = {group: index for index, group in enumerate(table.groups)}
    rows = [row for row, group in enumerate(groups) if group in column_of]
    columns = [column_of[groups[row]] for row in rows]
    grid.values[rows], grid.cells[rows] = kept.T[columns], cells.T[columns]
    return grid


def join_grids(grids: Iterable[Grid], width: int) -> Grid:
    """The grids of a table's portions as one. A column whose steps lie in two portions gets the worse of each cell."""
    first, last, values, cells = (np.concatenate(arrays, axis=-1) for arrays in zip(*map(_arrays, grids), strict=True))
    starts = np.unique(first // width, return_index=True)[1]
    worst = np.select([np.logical_or.reduceat(cells == kind, starts, axis=1) for kind in _BY_RANK], _BY_RANK, 0)
    high = np.fmax.reduceat(values, starts, axis=1)
    low = np.fmin.reduceat(values, starts, axis=1)
    kept = np.where(worst == Cell.NON_FINITE, np.nan, np.where(-low > high, low, high))
    return Grid(first[starts], np.maximum.reduceat(last, starts), kept, worst.astype(np.uint8))


def _arrays(grid: Grid) -> tuple[NDArray[Any], ...]:
    return grid.first, grid.last, grid.values, grid.cells


def thin_series(steps: Ints, values: Floats, points: int) -> tuple[Ints, Floats]:
    """About `points` true points: both ends, and of each span the lowest, the highest and the first non-finite."""
    if len(steps) <= points:
        return steps, values
    keep = {0, len(steps) - 1}
    for span in np.array_split(np.arange(len(steps)), points // 2):
        finite = np.isfinite(values[span])
        keep.update(span[~finite][:1])
        if len(good := span[finite]):
            keep.update((good[values[good].argmin()], good[values[good].argmax()]))
    order = sorted(keep)
    return steps[order], values[order]


def largest_rises(tables: Iterable[Table]) -> dict[int, float]:
    """For each step, the largest rise of a group since the step before, as a factor; inf where one broke."""
    largest: dict[int, float] = {}
    previous = None  # the last row of the portion before
    for table in tables:
        now = np.abs(table.values)
        before = np.vstack([np.zeros_like(now[0]) if previous is None else previous, now[:-1]])
        previous = now[-1]
        with np.errstate(all="ignore"):
            rises = np.where(np.isfinite(now), now / before, np.where(table.present, np.inf, 0.0))
        rises[~np.isfinite(before) | (before == 0)] = 0.0
        largest.update(zip(table.steps.tolist(), rises.max(axis=1, initial=0.0).tolist(), strict=True))
    return largest


def choose_steps(steps: Sequence[int], most: int, wanted: Iterable[int], rises: Mapping[int, float]) -> list[int]:
    """The `wanted` steps, and up to `most` in all: both ends, and one from each span of the rest.

    A span gives its middle, unless one of its steps has a factor of 2 or more in `rises`.
    """
    if len(steps) <= most:
        return list(steps)
    urgent = list(dict.fromkeys(wanted))
    chosen = list(dict.fromkeys([*urgent, steps[-1], steps[0]]))[: max(most, len(urgent))]
    if (spans := most - len(chosen)) > 0:
        for span in np.array_split(np.setdiff1d(steps, chosen), spans):
            spike = max(span.tolist(), key=lambda step: rises.get(step, 0.0))
            chosen.append(spike if rises.get(spike, 0.0) >= 2 else int(span[len(span) // 2]))
    return sorted(chosen)
