"""Reads the rows of a dataset that only stores them.

A dataset's own code may draw from a generator, count its reads, fill a cache or advance a file, and none of that can
be undone from outside. So no such code is ever run: only the exact types below are read, and not their subclasses.
"""

from __future__ import annotations

import copy
import sys
from bisect import bisect_right
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset

Reader = Callable[[int], Any]  # gives the row at an index

ARRAYS = (torch.Tensor, torch.nn.Parameter, np.ndarray, np.memmap)
_SEQUENCES = (list, tuple, range, *ARRAYS)


def row_reader(dataset: Any) -> Reader | None:
    """None if reading a row would run code of the user's."""
    kind = type(dataset)
    if kind in _SEQUENCES:
        return lambda index: dataset[index]
    if kind is getattr(sys.modules.get("datasets"), "Dataset", None):
        return _table_reader(dataset)
    if kind is TensorDataset:
        return _side_by_side(dataset.tensors)
    if kind is StackDataset:
        return _side_by_side(dataset.datasets)
    if kind is Subset:
        return _subset_reader(dataset)
    if kind is ConcatDataset:
        return _end_to_end(dataset)
    return None


def _table_reader(dataset: Any) -> Reader:
    """The rows as Arrow stores them, so that no transform runs and no image or sound is decoded."""
    stored = copy.copy(dataset)  # It shares the table, and has a format of its own.
    stored.set_format("arrow")
    return lambda index: stored[index].to_pylist()[0]


def _readers(parts: Any) -> list[Reader] | None:
    readers = [reader for reader in map(row_reader, parts) if reader is not None]
    return readers if len(readers) == len(parts) else None


def _side_by_side(parts: Any) -> Reader | None:
    is_named = isinstance(parts, dict)
    readers = _readers(parts.values() if is_named else parts)
    if readers is None:
        return None

    def read(index: int) -> Any:
        row = tuple(reader(index) for reader in readers)
        return dict(zip(parts, row, strict=True)) if is_named else row

    return read


def _subset_reader(subset: Subset[Any]) -> Reader | None:
    readers = _readers([subset.dataset, subset.indices])
    if readers is None:
        return None
    row_at, index_at = readers
    return lambda index: row_at(int(index_at(index)))


def _end_to_end(joined: ConcatDataset[Any]) -> Reader | None:
    readers = _readers(joined.datasets)
    if readers is None:
        return None
    starts = [0, *joined.cumulative_sizes]

    def read(index: int) -> Any:
        index %= starts[-1]  # A subset may count from the end.
        part = bisect_right(starts, index) - 1
        return readers[part](index - starts[part])

    return read
