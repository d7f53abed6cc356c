"""The blocks as columns, with what their descriptions tell the rules."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from observer.health.memory import Mask
from observer.records import Block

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
        self.optimized = mask(lambda block: block.parameter_groups)
        self.narrow = mask(lambda block: block.dtype in ("bfloat16", "float16") or block.dtype.startswith("float8"))
        self.is_norm = mask(lambda block: "Norm" in block.kind)
        self.is_embedding = mask(lambda block: "Embedding" in block.kind)
        self.alone = mask(lambda block: block.kind == "Parameter")
        self.sizes = np.array([np.nan if block is None else block.size for block in self.described], np.float64)
        self.routed, bias, self.adapter = np.array(list(map(_read_name, names)), np.bool_).reshape(-1, 3).T
        # A key bias, or one before a normalisation, has a true gradient of zero.
        self.lone_bias = bias & (self.alone | (not blocks))
        self.memberships = list(dict.fromkeys(block.parameter_groups if block else () for block in self.described))
        number = {own: place for place, own in enumerate(self.memberships)}
        self.membership = np.array([number[block.parameter_groups if block else ()] for block in self.described], int)
        self._places: dict[int, tuple[tuple[str, ...], NDArray[np.intp]]] = {}

    def places(self, groups: tuple[str, ...]) -> NDArray[np.intp]:
        """The column of each group; one past the last for a group that has none."""
        if id(groups) not in self._places:
            if len(self._places) > 32:
                self._places.clear()
            columns = np.array([self.column.get(group, len(self.names)) for group in groups], np.intp)
            self._places[id(groups)] = (groups, columns)  # held, so that no other tuple can take its id
        return self._places[id(groups)][1]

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
