"""Lists of names: joining them, and finding one within another."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray


def merge_orders(lists: Iterable[tuple[str, ...]]) -> list[str]:
    """All the names, each new one placed before the next known name of its own list."""
    before: dict[str | None, str | None] = {None: None}  # It links each name to the one before. None is both ends.
    for names in dict.fromkeys(lists):
        following = None
        for name in reversed(names):
            if name not in before:
                before[name] = before[following]
                before[following] = name
            following = name
    order = []
    last = before[None]
    while last is not None:
        order.append(last)
        last = before[last]
    return order[::-1]


@lru_cache(maxsize=32)
def places(names: tuple[str, ...], within: tuple[str, ...]) -> NDArray[np.intp]:
    """The index of each name in another list, or -1 where that lacks it. The result is shared, so do not change it."""
    index = {name: place for place, name in enumerate(within)}
    return np.array([index.get(name, -1) for name in names], np.intp)
