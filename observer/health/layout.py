"""The blocks as columns, with what their descriptions tell the rules."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from observer.record.data import TOTAL, Block, StepRecord
from observer.summary import Floats, Mask

_ROUTED = re.compile(r"expert|router|(^|[._])moe([._]|$)", re.IGNORECASE)
_BIAS = re.compile(r"(bias\w*|(^|[._])b(_?[a-z])?)$", re.IGNORECASE)
_ADAPTER = re.compile(r"lora_", re.IGNORECASE)


@lru_cache(maxsize=1 << 14)
def _read_name(name: str) -> tuple[bool, bool, bool]:
    return bool(_ROUTED.search(name)), bool(_BIAS.search(name)), bool(_ADAPTER.search(name))


class Layout:
    """Each mask has a value for each name. Without `blocks`, as from the `log_*` calls, only names are known."""

    def __init__(self, names: Sequence[str], blocks: tuple[Block, ...]) -> None:
        self.names, self.blocks = tuple(names), blocks
        self.column = {name: column for column, name in enumerate(names)}
        by_name = {block.name: block for block in blocks}
        self.described = [by_name.get(name) for name in names]

        def mask(test: Callable[[Block], object]) -> Mask:
            return np.array([block is not None and bool(test(block)) for block in self.described], np.bool_)

        self.trainable = mask(lambda block: block.trainable and block.size) | (not blocks)
        self.unoptimized = mask(lambda block: block.unoptimized)
        self.has_unoptimized = bool(self.unoptimized.any())
        self.optimized = mask(lambda block: block.parameter_groups)
        self.has_masters = mask(lambda block: block.has_masters)
        self.narrow = mask(lambda block: block.dtype in ("bfloat16", "float16") or block.dtype.startswith("float8"))
        self.is_norm = mask(lambda block: "Norm" in block.kind)
        self.is_embedding = mask(lambda block: "Embedding" in block.kind)
        self.alone = mask(lambda block: block.kind == "Parameter")
        self.sizes = np.array([np.nan if block is None else block.size for block in self.described], np.float64)
        self.routed, bias, self.adapter = np.array(list(map(_read_name, names)), np.bool_).reshape(-1, 3).T
        # A key bias, or one before a normalisation, has a true gradient of zero.
        self.lone_bias = bias & (self.alone | (not blocks))
        self.watched = self.trainable & ~self.lone_bias
        self.is_dense_layer = ~(self.alone | self.routed)  # a module through which every input passes
        # These have gradients of their own scale: lora_A's follows lora_B's weights, and a stray block's accumulates.
        apart = self.alone | self.lone_bias | self.routed | self.adapter | (self.unoptimized & ~self.optimized)
        self.in_chain = ~apart
        self.chain: list[int] = np.flatnonzero(self.in_chain).tolist()
        self.total = self.column.get(TOTAL, len(names))  # its column in a `table`
        # Blocks in the same parameter groups share a rate. These are the names of each such set's rates.
        sets = [tuple(f"lr/{number}" for number in block.parameter_groups) if block else () for block in self.described]
        number = {rates: place for place, rates in enumerate(dict.fromkeys(sets))}
        self.rate_sets, self.rate_set_of = list(number), np.array([number[rates] for rates in sets], np.intp)
        self._places: dict[int, tuple[tuple[str, ...], NDArray[np.intp]]] = {}

    def extended(self, record: StepRecord) -> Layout:
        """The layout for the next record. A block that is frozen for a while, as in a GAN, keeps its column."""
        if record.blocks:
            if record.blocks is self.blocks:
                return self
            names = [block.name for block in record.blocks]
            names = list(self.names if set(names) <= set(self.names) else dict.fromkeys([*names, *self.names]))
        else:
            lists = [record.figures[key].groups for key in sorted(record.figures, reverse=True) if key[1] == "norm"]
            names = list(dict.fromkeys([*self.names, *(name for groups in lists for name in groups)]))
            # The total stands in for the blocks only where it is all that there is.
            names = [name for name in names if name != TOTAL] or names or [TOTAL] * ("loss" in record.scalars)
        if (tuple(names), record.blocks) != (self.names, self.blocks):
            return Layout(names, record.blocks)
        self.blocks = record.blocks  # so that the next record is recognised by identity
        return self

    def mask(self, names: Iterable[str]) -> Mask:
        return np.isin(np.arange(len(self.names)), [self.column.get(name, -1) for name in names])

    def block_of(self, path: str) -> str:
        """The block that holds a module; the module's own path if none does, as for a frozen one."""
        return next((name for name in self.names if f"{path}.".startswith(f"{name}.")), path)

    def table(self, records: Sequence[StepRecord], keys: Sequence[tuple[str, str]], missing: float = np.nan) -> Floats:
        """Figures by key, record and column. The blocks' columns are followed by the total's and a spare one."""
        table = np.empty((len(keys), len(records), len(self.names) + 2))
        table.fill(missing)
        for row, record in enumerate(records):
            for number, key in enumerate(keys):
                if (figures := record.figures.get(key)) is not None:
                    _, columns = self._places.get(id(figures.groups)) or self._place(figures.groups)
                    table[number, row].put(columns, figures.values)
        return table

    def _place(self, groups: tuple[str, ...]) -> tuple[tuple[str, ...], NDArray[np.intp]]:
        if len(self._places) > 32:
            self._places.clear()
        columns = np.array([self.column.get(group, self.total if group == TOTAL else -1) for group in groups], np.intp)
        self._places[id(groups)] = (groups, columns)  # held, so that no other tuple can take its id
        return groups, columns

    def last_to_run(self, chosen: Mask) -> int:
        """Of the chosen blocks, the one nearest to the loss, as far as the model's order tells.

        Two things mislead: a head that is tied to the embedding shares its gradient, and some models declare
        a layer's norms together at its end, though no norm runs straight after another.
        """
        columns = np.flatnonzero(chosen).tolist()
        first, last = self.described[columns[0]], self.described[columns[-1]]
        tied = first and last and self.is_embedding[columns[0]] and first.size == last.size
        if tied and len(columns) > 1 and columns[-1] == len(chosen) - 1 and not chosen[-2]:
            columns.pop()
        return int(next((column for column in reversed(columns) if not self._is_set_apart(column)), columns[-1]))

    def _is_set_apart(self, column: int) -> bool:
        parent = self.names[column].rpartition(".")[0]
        return bool(self.is_norm[column]) and any(
            0 <= other < len(self.names) and self.is_norm[other] and self.names[other].rpartition(".")[0] == parent
            for other in (column - 1, column + 1)
        )
