"""A run's figures as Arrow batches with one value in each row."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from observer.record.data import TOTAL
from observer.runs.series import Series, windows
from observer.runs.step_records import windows_by_size

FIGURE_SCHEMA = pa.schema(
    {"step": pa.int64()}
    | dict.fromkeys(("signal", "statistic", "group"), pa.string())
    | {"value": pa.float64(), "estimated": pa.bool_()}
)
ROW_CELLS = 4  # With its names, a row takes about as much memory as this many cells of a table.


def figure_rows(series: Series, signal: str, statistic: str, groups: Sequence[str]) -> Iterator[Any]:
    names = pa.array(groups, pa.string())
    for window in windows(series.steps, ROW_CELLS * len(groups)) if groups else ():
        table = series.table(window, groups)
        rows, columns = np.nonzero(table.present)
        labels = [pa.repeat(signal, len(rows)), pa.repeat(statistic, len(rows)), names.take(columns)]
        figures = [table.values[table.present], table.estimated[table.present]]
        yield pa.record_batch([window[rows], *labels, *figures], FIGURE_SCHEMA)


def scalar_rows(series: Series) -> Iterator[Any]:
    """No table is made of scalars, since a run may have a new one at every step."""
    names = pa.array(series.groups, pa.string())
    column_of = {name: column for column, name in enumerate(series.groups)}
    for window in windows_by_size([series]):
        cells = [
            (
                piece.steps.repeat(len(piece.groups)),
                np.tile([column_of[name] for name in piece.groups], len(piece.steps)),
                piece.values.ravel(),
            )
            for piece in series.pieces(window)
        ]
        if not cells:
            continue
        steps, columns, values = map(np.concatenate, zip(*cells, strict=True))
        order = np.lexsort((columns, steps))
        is_last = np.append((np.diff(steps[order]) != 0) | (np.diff(columns[order]) != 0), True)
        kept = order[is_last]
        labels = [pa.repeat("scalar", len(kept)), names.take(columns[kept]), pa.repeat(TOTAL, len(kept))]
        yield pa.record_batch([steps[kept], *labels, values[kept], np.zeros(len(kept), np.bool_)], FIGURE_SCHEMA)
