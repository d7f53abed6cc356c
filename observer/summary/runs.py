"""Lists of different lengths, kept end to end in one array, so that no Python runs for each of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Runs:
    """Where each list lies in the array. A run may be empty."""

    bounds: Ints  # run k goes from `bounds[k]` up to `bounds[k + 1]`; the first bound is 0

    @classmethod
    def of_lengths(cls, lengths: Ints | Sequence[int]) -> Runs:
        bounds = np.zeros(len(lengths) + 1, np.int64)
        np.add.accumulate(np.asarray(lengths, np.int64), out=bounds[1:])
        return cls(bounds)

    @property
    def starts(self) -> Ints:
        return self.bounds[:-1]

    @cached_property
    def lengths(self) -> Ints:
        return self.bounds[1:] - self.bounds[:-1]

    @cached_property
    def _are_all_filled(self) -> bool:
        return bool(self.lengths.all())

    def spread(self, values: ArrayLike) -> NDArray[Any]:
        """One value for each run, repeated for each of its entries."""
        return np.asarray(values).repeat(self.lengths)

    def owners(self) -> Ints:
        """The run of each entry."""
        return self.spread(np.arange(len(self.bounds) - 1))

    def reduce(self, operation: np.ufunc, values: NDArray[Any], empty: float = 0) -> NDArray[Any]:
        """Each run's values reduced by an operation such as `np.add`; `empty` for a run without any."""
        if self._are_all_filled:
            return operation.reduceat(values, self.starts)
        filled = self.lengths > 0
        reduced = np.full(len(filled), empty, values.dtype)
        reduced[filled] = operation.reduceat(values, self.starts[filled])
        return reduced

    def places_from(self, starts: Ints) -> Ints:
        """For runs that are copied from these starts in another array, the place there of each entry."""
        places: Ints = self.spread(starts - self.starts)
        places += np.arange(len(places))
        return places

    def take(self, chosen: Ints | Mask) -> tuple[Runs, Ints]:
        """Some of the runs, and the present places of their entries."""
        taken = Runs.of_lengths(self.lengths[chosen])
        return taken, taken.places_from(self.starts[chosen])
