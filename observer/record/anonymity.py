"""What a dataset's profile may say. The reader applies these rules to older profiles too, so they need no torch."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Context

VERSION = 2  # The profiles of earlier releases have no version, and hold text of the data.
DIGITS = 3  # With more, the least and greatest of a column of phone numbers would be two people's numbers.

_ROUNDINGS = {"min": ROUND_FLOOR, "max": ROUND_CEILING, "mean": ROUND_HALF_EVEN, "std": ROUND_HALF_EVEN}
_FIELD = re.compile(r"[A-Za-z_]{1,32}(\d{1,3}[A-Za-z_]{0,16})?|\d{1,3}")
_SPLIT = re.compile(r"(?i)(train(ing)?|val(id(ation)?)?|dev|eval(uation)?|test(ing)?|unsupervised)(_?\d{1,2})?")


def is_field_name(key: object) -> bool:
    """Whether a column's key looks like a name from a program, and not like an address, an id or a sentence."""
    return isinstance(key, str) and bool(_FIELD.fullmatch(key))


def split_name(key: object, place: int) -> str:
    """A split keeps only a usual name, since datasets are also split by user, patient or file."""
    return key if isinstance(key, str) and _SPLIT.fullmatch(key) else f"split {place}"


def rough_spread(figures: Mapping[str, float | None]) -> dict[str, float | None]:
    """The min, max, mean and std to `DIGITS` digits, or None if not finite. The range still holds every value."""
    return {name: _rounded(figures.get(name), rounding) for name, rounding in _ROUNDINGS.items()}


def _rounded(value: float | None, rounding: str) -> float | None:
    if value is None or not math.isfinite(value):
        return None
    rounded = float(Context(DIGITS, rounding).create_decimal(repr(float(value))))
    return rounded if math.isfinite(rounded) else None
