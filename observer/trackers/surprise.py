"""How much a step's figures differ from those before it. Where steps must be left out, the surprising ones stay."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from observer.record.data import Figures
from observer.summary import Floats

SPIKE = 2.0  # a change by this factor makes a step notable

ByKey = Mapping[tuple[str, str], Figures]


def surprise(old: ByKey, new: ByKey) -> float:
    """The largest factor between two steps' values. A fall counts less, so that a spike outranks the return from it."""
    pairs = [_shared(old[key], figures) for key, figures in new.items() if key in old]
    if not pairs:
        return 1.0
    was, now = map(np.concatenate, zip(*pairs, strict=True))
    with np.errstate(all="ignore"):
        if not math.isfinite(now.sum()) and (np.isfinite(was) & ~np.isfinite(now)).any():
            return math.inf
        ratios = (now / was)[(now > 0) & (was > 0) & (now < math.inf) & (was < math.inf)]
    return float(max(ratios.max(initial=1), 1 / max(ratios.min(initial=1), 1e-300) ** 0.5))


def _shared(old: Figures, new: Figures) -> tuple[Floats, Floats]:
    """The two steps' values of the groups that both have."""
    if old.groups == new.groups:
        return old.values, new.values
    place = {group: index for index, group in enumerate(old.groups)}
    places = np.array([place.get(group, -1) for group in new.groups], np.intp)
    return old.values[places[places >= 0]], new.values[places >= 0]
