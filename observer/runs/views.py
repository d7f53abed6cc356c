"""Series that are made from others, and hold no values of their own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from observer.record.sheets import Names
from observer.runs.series import Outline, Series, Table, are_among, windows
from observer.summary import Ints


class Joined(Series):
    """Several series as one. Where two give the same figure, the later one holds."""

    def __init__(self, parts: Sequence[Series]) -> None:
        super().__init__(outline for part in parts for outline in part.outlines)
        self._parts = [part for part in parts if part.outlines]

    def pieces(self, steps: Ints) -> Iterator[Table]:
        for part in self._parts:
            yield from part.pieces(steps)


class Stretch(Series):
    """The part of a series that lies in a range of steps."""

    def __init__(self, whole: Series, steps: range) -> None:
        super().__init__(
            outline._replace(steps=outline.steps[(outline.steps >= steps.start) & (outline.steps < steps.stop)])
            for outline in whole.outlines
        )
        self._whole = whole
        self._range = steps

    def pieces(self, steps: Ints) -> Iterator[Table]:
        inside = steps[(steps >= self._range.start) & (steps < self._range.stop)]
        if len(inside):
            yield from self._whole.pieces(inside)


class Renamed(Series):
    """Some columns of a series, each under any number of new names."""

    def __init__(self, source: Series, names: Mapping[str, Sequence[str]]) -> None:
        self._source = source
        self._lists: dict[Names, tuple[Names, list[int]]] = {}  # each list's new names, and the columns they come from
        for groups in (outline.groups for outline in source.outlines):
            column_of = {name: column for column, group in enumerate(groups) for name in names.get(group, ())}
            self._lists[groups] = (tuple(column_of), list(column_of.values()))
        super().__init__(Outline(self._lists[outline.groups][0], outline.steps) for outline in source.outlines)

    def pieces(self, steps: Ints) -> Iterator[Table]:
        steps = steps[are_among(steps, self.steps)] if self.outlines else steps[:0]
        for piece in self._source.pieces(steps) if len(steps) else ():
            groups, columns = self._lists[piece.groups]
            if groups:
                values = piece.values[:, columns]
                yield Table(piece.steps, groups, values, piece.present[:, columns], piece.estimated[:, columns])


class Pooled(Series):
    """The norms of groups, from the norms of their parts. A group of one part has that part's value as it is."""

    def __init__(self, source: Series, group_of: Mapping[str, str]) -> None:
        self._parts = Renamed(source, {part: [part] for part in group_of})
        self._names = tuple(group_of)
        self._columns: dict[str, list[int]] = defaultdict(list)
        for column, group in enumerate(group_of.values()):
            self._columns[group].append(column)
        super().__init__([Outline(tuple(self._columns), self._parts.steps)])

    def pieces(self, steps: Ints) -> Iterator[Table]:
        for window in windows(steps[are_among(steps, self.steps)], len(self._names)):
            parts = self._parts.table(window, self._names)
            known = np.where(parts.present, parts.values, 0.0)
            present = np.stack([parts.present[:, columns].any(1) for columns in self._columns.values()], 1)
            pooled = [
                np.hypot.reduce(known[:, columns], 1) if len(columns) > 1 else known[:, columns[0]]
                for columns in self._columns.values()
            ]
            values = np.where(present, np.stack(pooled, 1), np.nan)
            yield Table(window, self.groups, values, present, np.zeros_like(present))
