"""Gathers steps that have the same figures into matrices, with a row for each step and a column for each group."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from observer.record.data import SCALAR, Figures
from observer.record.metrics import EVIDENCE
from observer.record.orders import merge_orders, places
from observer.summary import Floats

Key: TypeAlias = tuple[str, str]  # a signal and a statistic
Names: TypeAlias = tuple[str, ...]

FEW_NAMES = 16  # A list of at most this many is cheaper to write out than to describe as part of another.


@dataclass(frozen=True)
class Matrix:
    """One statistic of one signal at the steps of a sheet."""

    groups: Names
    values: Floats  # NaN where absent
    present: NDArray[np.bool_]
    estimated: NDArray[np.bool_]


@dataclass
class Sheet:
    """Rising steps that have the same keys, and for each key the same columns."""

    number: int  # its place in the batch
    columns: dict[Key, Names]
    steps: list[int] = field(default_factory=list)
    rows: list[Mapping[Key, Figures]] = field(default_factory=list)

    def matrices(self) -> dict[Key, Matrix]:
        return {key: _matrix(groups, [row[key] for row in self.rows]) for key, groups in self.columns.items()}


def _matrix(groups: Names, rows: list[Figures]) -> Matrix:
    shape = (len(rows), len(groups))
    matrix = Matrix(groups, np.full(shape, np.nan), np.zeros(shape, np.bool_), np.zeros(shape, np.bool_))
    for row, figures in enumerate(rows):
        is_whole = figures.groups is groups or figures.groups == groups
        cells = row if is_whole else (row, places(figures.groups, groups))
        matrix.values[cells] = figures.values
        matrix.present[cells] = True
        if figures.estimated is not None:
            matrix.estimated[cells] = figures.estimated
    return matrix


class Sheets:
    """The sheets of the next batch. Where two give the same figure, the later sheet has the later value."""

    def __init__(self) -> None:
        self._sheets: list[Sheet] = []
        self._open: dict[tuple[tuple[Key, Names], ...], Sheet] = {}  # the latest with each set of columns
        self._holder: dict[tuple[Key, int], int] = {}  # the number of the latest sheet with a key at a step
        self._columns: dict[Key, Names] = {}  # They last from batch to batch.

    def add(self, step: int, figures: Mapping[Key, Figures]) -> None:
        columns = {key: self._columns_for(key, row.groups) for key, row in figures.items()}
        shape = tuple(columns.items())
        sheet = self._open.get(shape)
        latest = max(self._holder.get((key, step), -1) for key in figures)
        if sheet is None or step <= sheet.steps[-1] or sheet.number < latest:
            sheet = Sheet(len(self._sheets), columns)
            self._sheets.append(sheet)
            self._open[shape] = sheet
        sheet.steps.append(step)
        sheet.rows.append(figures)
        for key in figures:
            self._holder[key, step] = sheet.number

    def take(self) -> list[Sheet]:
        """The sheets so far. The next step begins another batch."""
        sheets = self._sheets
        self._sheets = []
        self._open = {}
        self._holder = {}
        return sheets

    def _columns_for(self, key: Key, groups: Names) -> Names:
        """Groups that come and go, as experts do, keep their columns, so that each step needs no list of its own."""
        known = self._columns.get(key, ())
        if groups is known or groups == known:
            return known
        if key[0] in (SCALAR, EVIDENCE) or len(groups) <= FEW_NAMES:
            return groups
        shared = np.count_nonzero(places(groups, known) >= 0)
        if 2 * shared < len(groups) or 8 * shared < len(known):
            known = groups
        elif shared < len(groups):
            known = tuple(merge_orders([known, groups]))
        self._columns[key] = known
        return known
