"""Drops the bits of a large model's norms that lie far below their accuracy. They are most of a record's bytes.

Nothing else is rounded. Zeros, NaNs and infinities stay as they are, and so does every weight norm that a rule compares
with an earlier one. A replay can thus differ from the live rules only where a figure is within 3e-7 of a threshold.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from observer.record.orders import places
from observer.record.sheets import Key, Matrix, Names
from observer.summary import Floats

GRADIENT = ("gradient", "norm")
WEIGHT = ("weight", "norm")
UPDATE = ("update", "norm")
RATIO = ("update", "ratio")

EXACT_GROUPS = 64  # With at most this many groups a step is small anyway, and is kept exactly.
DROPPED_BITS = 30  # of the 52 in a mantissa, which leaves a relative error of at most 1.2e-7
SMALLEST = 1e-300  # Beyond these two a number is kept exactly, so that none turns into zero or infinity.
LARGEST = 1e300

_HALF = np.uint64(1 << DROPPED_BITS - 1)
_KEPT = ~np.uint64((1 << DROPPED_BITS) - 1)


def _is_ordinary(values: Floats) -> NDArray[np.bool_]:
    magnitudes = np.abs(values)
    return (magnitudes > SMALLEST) & (magnitudes < LARGEST)


def rounded(values: Floats) -> Floats:
    """The values as the record keeps a norm. Rounding them again changes nothing."""
    nearest = (values.view(np.uint64) + _HALF) & _KEPT
    return np.where(_is_ordinary(values), nearest.view(np.float64), values)


def _values_of(groups: Names, matrix: Matrix) -> Floats:
    """A matrix's columns for these groups; NaN for one that it lacks."""
    if groups == matrix.groups:
        return matrix.values
    columns = places(groups, matrix.groups)
    return np.where(columns >= 0, matrix.values[:, columns], np.nan)


def quotient(groups: Names, updates: Matrix, weights: Matrix) -> Floats:
    """Update norms over weight norms. It is 0 wherever processors could disagree on the result's bits."""
    above = _values_of(groups, updates)
    below = _values_of(groups, weights)
    with np.errstate(all="ignore"):
        ratios = above / below
    return np.where(_is_ordinary(above) & _is_ordinary(below) & _is_ordinary(ratios), ratios, 0.0)


def as_recorded(matrices: Mapping[Key, Matrix]) -> dict[Key, Matrix]:
    """A sheet's matrices as the record keeps them. Each row depends on its own step alone."""
    kept = dict(matrices)
    large = {key for key, matrix in matrices.items() if len(matrix.groups) > EXACT_GROUPS}
    for key in large & {GRADIENT, UPDATE}:
        kept[key] = replace(matrices[key], values=rounded(matrices[key].values))
    if WEIGHT not in large or UPDATE not in matrices:
        return kept
    # Where no update shows that a block has moved, the rules tell that from the last digits of its weight norm.
    weights = matrices[WEIGHT]
    has_moved = _values_of(weights.groups, matrices[UPDATE]) > 0
    kept[WEIGHT] = replace(weights, values=np.where(has_moved, rounded(weights.values), weights.values))
    if RATIO in matrices:
        # A ratio that is the quotient of the rounded norms takes no room.
        ratios = matrices[RATIO]
        derived = quotient(ratios.groups, kept[UPDATE], kept[WEIGHT])
        is_close = np.abs(derived - ratios.values) < 2.5e-7 * derived
        kept[RATIO] = replace(ratios, values=np.where(is_close, derived, ratios.values))
    return kept
