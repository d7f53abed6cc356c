"""A profile of the training data, from a bounded, seeded sample. It is plain JSON, and holds no text of the data."""

from __future__ import annotations

import random
import sys
import time
from collections import Counter, UserDict
from collections.abc import Iterator, Sized
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from observer.errors import raise_if_from_outside
from observer.model.generators import kept_rng
from observer.model.sharding import summarize
from observer.model.stored_rows import ARRAYS, Reader, row_reader
from observer.record import anonymity
from observer.summary import Summary

MAX_ROWS = 1000
MAX_SECONDS = 5.0  # A dataset with large rows gets a smaller sample.
MAX_COLUMNS = 200
MAX_SPLITS = 20
MAX_CLASSES = 100  # A column of integers or strings with more distinct values is not taken for labels.
MAX_LABEL_LENGTH = 80

# Values are told by their exact types, since any method of another class may be the user's code.
_NUMBERS = frozenset({bool, int, float, complex, *np.sctypeDict.values()})
_SIZED = (str, bytes, np.str_, np.bytes_, list, tuple, dict, set)


def _entries(value: Any) -> dict[Any, Any] | None:
    """A copy of a dict, or of what a `UserDict` such as a tokenizer's output holds, without calling its methods."""
    if isinstance(value, UserDict):
        value = vars(value).get("data")
    return dict(dict.items(value)) if isinstance(value, dict) else None


def _columns(row: Any) -> dict[Any, Any]:
    entries = _entries(row)
    if entries is not None:
        return entries
    if isinstance(row, tuple):
        return {str(place): value for place, value in enumerate(tuple.__iter__(row))}
    if type(row) is list and not all(type(item) in _NUMBERS or type(item) is str for item in row):
        return {str(place): value for place, value in enumerate(row)}
    return {"value": row}


def _is_plain(value: Any) -> bool:
    """Whether a value consists of numbers and arrays alone."""
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return type(value) in _NUMBERS or type(value) in ARRAYS


def _numbers(value: Any) -> torch.Tensor | None:
    if not _is_plain(value):
        return None
    if isinstance(value, torch.Tensor):
        return value.detach()
    with suppress(ValueError, TypeError, RuntimeError):  # It is ragged, or torch lacks its dtype.
        array = np.array(value)
        if array.dtype.kind in "biufc":
            return torch.from_numpy(array)
    return None


def _type_name(value: Any) -> str:
    if type(value) not in ARRAYS:
        return type(value).__name__
    return str(value.dtype).removeprefix("torch.") if isinstance(value, torch.Tensor) else str(value.dtype.name)


class _Column:
    def __init__(self) -> None:
        self.kind = ""
        self.rows = 0  # that have the column's key, even with None for its value
        self.present = 0
        self.missing_items = 0
        self.nans = 0
        self.infs = 0
        self.lengths: list[int] = []
        self.shapes: set[tuple[int, ...] | None] = set()
        self.classes: Counter[Any] | None = Counter()
        self.values = Summary()

    def add(self, value: Any) -> None:
        self.rows += 1
        if value is None:
            return
        self.present += 1
        self.kind = self.kind or _type_name(value)
        if type(value) in _SIZED or (type(value) in ARRAYS and value.ndim):
            self.lengths.append(len(value))
        if type(value) is list:
            self.missing_items += sum(item is None for item in value)
            value = [item for item in value if item is not None]
        numbers = _numbers(value)
        self.shapes.add(None if numbers is None else tuple(numbers.shape))
        if numbers is not None:
            self._add_numbers(numbers)
        self._count_class(value, numbers)

    def _add_numbers(self, numbers: torch.Tensor) -> None:
        summary = summarize(numbers)
        self.nans += summary.nans
        self.infs += summary.infs
        self.values += summary if summary.finite == summary.count else summarize(numbers[numbers.isfinite()])

    def _count_class(self, value: Any, numbers: torch.Tensor | None) -> None:
        if self.classes is None:
            return
        if type(value) in (str, np.str_) and len(value) <= MAX_LABEL_LENGTH:
            self.classes[value] += 1
        elif numbers is not None and numbers.dim() == 0 and not (numbers.is_floating_point() or numbers.is_complex()):
            self.classes[numbers.item()] += 1
        else:
            self.classes = None
        if self.classes is not None and len(self.classes) > MAX_CLASSES:
            self.classes = None

    def profile(self, sampled: int) -> dict[str, Any]:
        profile: dict[str, Any] = {"type": self.kind, "missing": sampled - self.present + self.missing_items}
        if self.lengths:
            low, median, high = np.quantile(self.lengths, (0, 0.5, 1), method="lower").tolist()
            profile["lengths"] = {"min": low, "median": median, "max": high, "mean": float(np.mean(self.lengths))}
        shape = next(iter(self.shapes)) if len(self.shapes) == 1 else None
        if shape:
            profile["shape"] = list(shape)
        if self.values.count or self.nans or self.infs:
            spread = {name: getattr(self.values, name) for name in ("min", "max", "mean", "std")}
            profile |= {"values": anonymity.rough_spread(spread), "nans": self.nans, "infs": self.infs}
        if self.classes and len(self.classes) < self.present:  # Values that never repeat are no classes.
            profile["balance"] = [count / self.present for _, count in self.classes.most_common()]
        return profile


def _sampled(read: Reader, rows: int) -> dict[str, Any]:
    summarize(torch.zeros(1, device="cpu"))  # Compiling the kernels must not use up the time.
    deadline = time.monotonic() + MAX_SECONDS
    sampled = 0
    columns: dict[Any, _Column] = {}
    for index in random.Random(0).sample(range(rows), min(rows, MAX_ROWS)):
        for key, value in _columns(read(index)).items():
            if key in columns or len(columns) < MAX_COLUMNS:
                columns.setdefault(key, _Column()).add(value)
        sampled += 1
        if time.monotonic() > deadline:
            break
    profiles = {}
    for place, (key, column) in enumerate(columns.items()):
        # A key that only some rows have may be data itself, as in a count of each word.
        is_name = anonymity.is_field_name(key) and column.rows == sampled
        profiles[key if is_name else f"column {place}"] = column.profile(sampled)
    return {"rows": rows, "sampled": sampled, "estimated": sampled < rows, "columns": profiles}


def _datasets_class(name: str) -> Any:
    """A class of the `datasets` package for `isinstance`. Nothing is one if the package was never imported."""
    return getattr(sys.modules.get("datasets"), name, ())


def _declared_columns(dataset: Any) -> dict[str, Any]:
    """The columns that a dataset of the `datasets` package declares. A feature's own text may list its labels."""
    declares = isinstance(dataset, (_datasets_class("Dataset"), _datasets_class("IterableDataset")))
    columns = {}
    for place, (key, feature) in enumerate((dataset.features or {}).items() if declares else ()):
        kind = feature.dtype if isinstance(feature, _datasets_class("Value")) else type(feature).__name__
        columns[key if anonymity.is_field_name(key) else f"column {place}"] = {"type": kind}
    return columns


def _is_stream(dataset: Any) -> bool:
    if isinstance(dataset, (IterableDataset, Iterator, _datasets_class("IterableDataset"))):
        return True
    return not (isinstance(dataset, Sized) and hasattr(type(dataset), "__getitem__"))


def _are_splits(entries: dict[Any, Any]) -> bool:
    kinds = (Dataset, DataLoader, list, *ARRAYS, _datasets_class("Dataset"), _datasets_class("IterableDataset"))
    return len(entries) <= MAX_SPLITS and all(isinstance(split, kinds) for split in entries.values())


def _profile(dataset: Any) -> dict[str, Any]:
    if isinstance(dataset, DataLoader):
        dataset = dataset.dataset
    profile: dict[str, Any] = {"type": type(dataset).__name__}
    entries = _entries(dataset)
    if entries is not None and _are_splits(entries):
        splits = enumerate(entries.items())
        return profile | {"splits": {anonymity.split_name(key, at): _profile(split) for at, (key, split) in splits}}
    if _is_stream(dataset):
        return profile | {"stream": True, "columns": _declared_columns(dataset)}
    read = row_reader(dataset)
    if read is None:  # Its length is safe to ask for, as a DataLoader does at any time.
        return profile | {"rows": len(dataset), "sampled": 0, "columns": _declared_columns(dataset)}
    return profile | _sampled(read, len(dataset))


def profile_dataset(dataset: Any) -> dict[str, Any]:
    """Rows, columns, lengths, shapes, the balance of classes, rough ranges, and missing and non-finite values.

    Takes a `datasets.Dataset`, a torch Dataset or DataLoader, or a dict of splits. A stream, and a dataset whose rows
    come from code of the user's, are only described.

    Raises:
        ValueError: If the dataset raises. The message has only the type of that error, whose text may quote a row.
    """
    try:
        with kept_rng():
            return {"version": anonymity.VERSION} | _profile(dataset)
    except Exception as error:
        raise_if_from_outside(error)
        raise ValueError(f"it raised {type(error).__name__}, whose text is left out as it may hold data") from None
