"""What the rules remember: named arrays, most with a column for each block."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from observer.summary import Floats

Mask: TypeAlias = NDArray[np.bool_]
REFRESH = 4  # steps between two looks at a history's median; four times as many once the window is full


class Memory:
    """All values are floats, and NaN means that nothing is known."""

    def __init__(self, window: int) -> None:
        self.window = window
        self.names: tuple[str, ...] = ()
        self._blocks: dict[str, Floats] = {}
        self._run: dict[str, Floats] = {}

    def array(self, key: str, *, rows: int | None = None, per_block: bool = True) -> Floats:
        """The array of that name, to change in place. One for the whole run has a single column."""
        table = self._blocks if per_block else self._run
        if key not in table:
            width = len(self.names) if per_block else 1
            table[key] = np.full(width if rows is None else (rows, width), np.nan)
        return table[key]

    def stamps(self, key: str, *, rows: int | None = None, per_block: bool = True) -> Floats:
        """An array of step numbers, which `rewind` clears."""
        return self.array(f"{key}@", rows=rows, per_block=per_block)

    def rename(self, names: Sequence[str]) -> None:
        """Have these columns from now on. Those that were there keep their values."""
        old = {name: column for column, name in enumerate(self.names)}
        source = np.array([old.get(name, -1) for name in names], np.intp)
        for key, values in self._blocks.items():
            self._blocks[key] = np.concatenate([values, np.full((*values.shape[:-1], 1), np.nan)], -1)[..., source]
        self.names = tuple(names)

    def rewind(self, step: int) -> None:
        """Forget what happened from `step` on."""
        for table in (self._blocks, self._run):
            for key, stamps in table.items():
                if key.endswith("@"):
                    stamps[stamps >= step] = np.nan
        for table in (self._blocks, self._run):
            for key, values in table.items():
                name, _, part = key.rpartition("/")
                if part == "count":
                    values[:] = np.minimum(values, step - table[f"{name}/since@"])
                elif part == "past":
                    values[np.isnan(self._run[f"{name}/steps@"][:, 0])] = np.nan
                elif part == "usual":  # it may come from the abandoned steps, and is soon found again
                    values[:] = np.nan

    def state_dict(self) -> dict[str, Any]:
        def plain(table: dict[str, Floats]) -> dict[str, Any]:
            finite = {key: np.where(np.isfinite(values), values, np.array(None)) for key, values in table.items()}
            return {key: values.tolist() for key, values in finite.items()}

        return {"names": list(self.names), "blocks": plain(self._blocks), "run": plain(self._run)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A state from another window's length loses its histories, and keeps the rest."""

        def arrays(table: dict[str, Any]) -> dict[str, Floats]:
            loaded = {key: np.array(values, np.float64) for key, values in table.items()}
            return {key: values for key, values in loaded.items() if values.ndim == 1 or len(values) == self.window}

        self.names, self._blocks, self._run = tuple(state["names"]), arrays(state["blocks"]), arrays(state["run"])


class Streak:
    """For how many steps, and since which, a condition has held."""

    def __init__(self, memory: Memory, key: str, *, per_block: bool = True) -> None:
        self.count = memory.array(f"{key}/count", per_block=per_block)  # NaN while it does not hold
        self.since = memory.stamps(f"{key}/since", per_block=per_block)

    @property
    def is_on(self) -> bool:
        return bool(np.count_nonzero(self.count > 0))

    def advance(self, step: int, holds: Mask | bool, undecided: Mask | bool = False) -> Floats:
        """Count a step; one that is undecided neither counts nor ends the streak. Return the counts."""
        if np.count_nonzero(holds):
            np.add(np.fmax(self.count, 0), 1, out=self.count, where=holds)
            np.fmin(self.since, step, out=self.since, where=holds)
        elif not self.is_on:
            return self.count
        ended = ~np.logical_or(holds, undecided)
        np.copyto(self.count, np.nan, where=ended)
        np.copyto(self.since, np.nan, where=ended)
        return self.count

    def start(self, chosen: Mask) -> int:
        return int(self.since[chosen].min())


class History:
    """The last `window` values of a positive figure."""

    def __init__(self, memory: Memory, key: str, *, per_block: bool = True) -> None:
        self.past = memory.array(f"{key}/past", rows=memory.window, per_block=per_block)
        # The highest that the median has been. After a decay or convergence, a return to it is no surprise.
        self.usual = memory.array(f"{key}/usual", per_block=per_block)
        self.steps = memory.stamps(f"{key}/steps", rows=memory.window, per_block=False)[:, 0]
        self._added = memory.array(f"{key}/added", per_block=False)

    def add(self, step: int, values: Floats | float, fewest: int) -> None:
        """Remember a step's values; zeros count as absent. A median needs `fewest` of them."""
        row = int(self.steps.argmin())  # an empty one if there is any, else the oldest
        self.steps[row] = step
        if isinstance(values, np.ndarray):
            self.past[row] = np.where((values > 0) & (values < math.inf), values, np.nan)
        else:
            self.past[row] = values if 0 < values < math.inf else math.nan
        self._added[0] = added = 1 if math.isnan(self._added[0]) else self._added[0] + 1
        if added % (REFRESH if added <= len(self.past) else 4 * REFRESH) == 0 or added == fewest:
            np.fmax(self.usual, self.median(fewest), out=self.usual)

    def median(self, fewest: int) -> Floats:
        """Each column's lower median; NaN where it has under `fewest` values."""
        counts = len(self.past) - np.isnan(self.past).sum(0)
        middle = np.sort(self.past, axis=0)[np.maximum(counts - 1, 0) // 2, np.arange(len(counts))]
        return np.where(counts >= fewest, middle, np.nan)

    def in_order(self) -> Floats:
        """The known values of the first column, oldest first."""
        values = self.past[np.argsort(self.steps), 0]
        known: Floats = values[~np.isnan(values)]
        return known
