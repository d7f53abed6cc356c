"""Where a record's figures lie. It keeps a few numbers for each batch, and reads values only when they are wanted."""

from __future__ import annotations

import io
import zlib
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from operator import index
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from observer.record import figure_batches, storage
from observer.record.data import Figures
from observer.record.figure_batches import Contents, Part
from observer.record.sheets import Key, Matrix, Names
from observer.runs.series import Outline, Series, Table, are_among, union
from observer.summary import Ints

NO_STOP = 2**63 - 1


@dataclass
class _Kind:
    """Batches that hold the same keys and groups at the same distances from their first step, as most do."""

    contents: Contents
    head_bytes: int | None  # None for formats 1 and 2
    batches: array[int] = field(default_factory=lambda: array("q"))


def damage(path: Path, stream: str, first: int, last: int) -> str:
    return f"{path.name} is cut off or damaged: {stream} between steps {first} and {last} are missing."


class Catalogue:
    """The batches of figures in the order of their writing.

    Args:
        find_names: Gives the list of names that has an id, and raises `KeyError` if the record lacks it.
        problems: Is told of damage that comes to light when values are read.
    """

    def __init__(self, find_names: Callable[[str], Names], problems: list[str]) -> None:
        self._find_names = find_names
        self._problems = problems
        self._kinds: dict[object, _Kind] = {}
        self._lists: dict[Names, Names] = {}  # so that equal lists are one object
        self._old_lists: dict[str, Names] = {}
        self._held: dict[int, bytes] = {}
        # These have an item for each batch.
        self._kind_of: list[_Kind] = []
        self._paths: list[Path] = []
        self._offsets = array("q")
        self._lengths = array("q")
        self._checksums = array("q")
        self._firsts = array("q")
        self._lasts = array("q")
        self._stops = array("q")  # the step from which later entries have replaced it

    def add(self, path: Path, file: BinaryIO, entry: Mapping[str, Any], *, hold: bool) -> bool:
        """Note a batch that lies within `file`, unless it is damaged. With `hold`, it is checked and kept in memory."""
        numbers = array("q", [entry[name] for name in ("offset", "length", "crc", "first", "last")])
        offset, length, checksum, first, last = numbers
        head_bytes = index(entry["head"]) if "head" in entry else None
        file.seek(offset)
        if head_bytes is None or hold:
            data = file.read(length)
            if zlib.crc32(data) != checksum:
                return False
        else:
            data = file.read(min(max(head_bytes, 0), length))
        try:
            kind = self._old_kind(data, first) if head_bytes is None else self._new_kind(data[:head_bytes])
        except (KeyError, ValueError, OverflowError):
            return False
        if hold:
            self._held[len(self._paths)] = data
        kind.batches.append(len(self._paths))
        self._kind_of.append(kind)
        self._paths.append(path)
        self._offsets.append(offset)
        self._lengths.append(length)
        self._checksums.append(checksum)
        self._firsts.append(first)
        self._lasts.append(last)
        self._stops.append(NO_STOP)
        return True

    def _resolve(self, names: str | list[str]) -> Names:
        if isinstance(names, str):
            return self._find_names(names)
        groups = tuple(map(str, names))
        return self._lists.setdefault(groups, groups)

    def _new_kind(self, head: bytes) -> _Kind:
        if head not in self._kinds:
            self._kinds[head] = _Kind(figure_batches.decode_head(head, self._resolve), len(head))
        return self._kinds[head]

    def _old_rows(self, data: bytes) -> Iterator[storage.FigureRow]:
        batch = pa.ipc.read_record_batch(pa.py_buffer(data), storage.SCHEMAS["figures"])
        return storage.decode_figures(batch, self._old_lists)

    def _old_kind(self, data: bytes, first: int) -> _Kind:
        """Formats 1 and 2 have no head, so one is made: each run of rising steps with the same groups is a part."""
        runs: list[tuple[Key, Names, list[int]]] = []
        for step, signal, statistic, figures in self._old_rows(data):
            key = (signal, statistic)
            if not (runs and runs[-1][0] == key and runs[-1][1] is figures.groups and runs[-1][2][-1] < step - first):
                runs.append((key, figures.groups, []))
            runs[-1][2].append(step - first)
        identity = tuple((key, id(groups), *steps) for key, groups, steps in runs)
        if identity not in self._kinds:
            contents: Contents = {}
            for sheet, (key, groups, steps) in enumerate(runs):
                contents.setdefault(key, []).append(Part(sheet, np.array(steps, np.int64), groups))
            self._kinds[identity] = _Kind(contents, None)
        return self._kinds[identity]

    def rewind(self, step: int) -> None:
        """Abandon what the batches so far hold from a step on."""
        stops = np.asarray(self._stops)
        np.minimum(stops, step, out=stops)

    def reaches(self, step: int) -> bool:
        """Whether any batch may still hold this step or a later one."""
        return bool(((np.asarray(self._lasts) >= step) & (np.asarray(self._stops) > step)).any())

    def series(self) -> dict[Key, Series]:
        """Each key that has a step which was not abandoned."""
        firsts = np.asarray(self._firsts)
        stops = np.asarray(self._stops)
        found: dict[Key, dict[tuple[int, Names], list[Outline]]] = defaultdict(lambda: defaultdict(list))
        batches: dict[Key, list[Ints]] = defaultdict(list)
        for kind in self._kinds.values():
            numbers = np.array(kind.batches, np.int64)
            own_firsts = firsts[numbers, None]
            own_stops = stops[numbers, None]
            of_sheet: dict[int, Ints] = {}
            for key, parts in kind.contents.items():
                batches[key].append(numbers)
                for part in parts:
                    if part.sheet not in of_sheet:
                        steps = own_firsts + part.steps
                        of_sheet[part.sheet] = steps[steps < own_stops]
                    outline = Outline(part.groups, of_sheet[part.sheet], part.zeros)
                    found[key][id(part.groups), part.zeros].append(outline)
        everything = {
            key: _StoredSeries(list(map(_joined, alike.values())), partial(self._pieces, key, union(batches[key])))
            for key, alike in found.items()
        }
        return {key: series for key, series in everything.items() if series.outlines}

    def _pieces(self, key: Key, having: Ints, wanted: Ints) -> Iterator[Table]:
        near = (np.asarray(self._lasts) >= wanted[0]) & (np.asarray(self._firsts) <= wanted[-1])
        batches = having[near[having]]
        next_wanted = wanted[wanted.searchsorted(np.asarray(self._firsts)[batches])]
        batches = batches[next_wanted <= np.asarray(self._lasts)[batches]]
        with ExitStack() as stack:
            opened: dict[Path, BinaryIO] = {}  # at most one

            def read(batch: int, start: int, length: int) -> bytes:
                length = max(min(length, self._lengths[batch] - start), 0)
                if batch in self._held:
                    return self._held[batch][start : start + length]
                path = self._paths[batch]
                if path not in opened:
                    stack.close()
                    opened.clear()
                    opened[path] = stack.enter_context(io.FileIO(path))
                opened[path].seek(self._offsets[batch] + start)
                return opened[path].read(length)

            for batch in map(int, batches):
                try:
                    matrices = self._decode(key, batch, partial(read, batch))
                except (OSError, ValueError):
                    problem = damage(self._paths[batch], "figures", self._firsts[batch], self._lasts[batch])
                    if problem not in self._problems:
                        self._problems.append(problem)
                    continue
                for part, matrix in zip(self._kind_of[batch].contents[key], matrices, strict=True):
                    steps = part.steps + self._firsts[batch]
                    kept = are_among(steps, wanted) & (steps < self._stops[batch])
                    if kept.any():
                        yield Table(steps, part.groups, matrix.values, matrix.present, matrix.estimated).with_rows(kept)

    def _decode(self, key: Key, batch: int, read: Callable[[int, int], bytes]) -> list[Matrix]:
        kind = self._kind_of[batch]
        head_bytes = kind.head_bytes
        if head_bytes is not None:
            return figure_batches.decode(key, kind.contents, lambda start, length: read(head_bytes + start, length))
        data = read(0, self._lengths[batch])
        if zlib.crc32(data) != self._checksums[batch]:
            raise ValueError("The batch is damaged.")
        rows = (figures for _, signal, statistic, figures in self._old_rows(data) if (signal, statistic) == key)
        return [_stacked([next(rows) for _ in part.steps]) for part in kind.contents[key]]


def _stacked(rows: list[Figures]) -> Matrix:
    values = np.array([row.values for row in rows])
    exact = np.zeros(values.shape[1], np.bool_)
    estimated = np.array([exact if row.estimated is None else row.estimated for row in rows])
    return Matrix(rows[0].groups, values, np.ones(values.shape, np.bool_), estimated)


def _joined(outlines: list[Outline]) -> Outline:
    if len(outlines) == 1:
        return outlines[0]
    return outlines[0]._replace(steps=np.concatenate([outline.steps for outline in outlines]))


class _StoredSeries(Series):
    def __init__(self, outlines: list[Outline], read: Callable[[Ints], Iterator[Table]]) -> None:
        super().__init__(outlines)
        self._read = read

    def pieces(self, steps: Ints) -> Iterator[Table]:
        return self._read(steps)
