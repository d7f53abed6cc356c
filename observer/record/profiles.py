"""Takes the text of the data out of the dataset profiles that earlier releases wrote."""

from __future__ import annotations

import re
from typing import Any

from observer.record import anonymity

_COUNTS = ("rows", "sampled", "estimated", "stream", "missing", "nans", "infs")


def without_text(profile: Any) -> dict[str, Any] | None:
    """A record's profile, as it would be written today."""
    if not isinstance(profile, dict):
        return None
    if "version" in profile:
        return profile
    splits = enumerate(_part(profile, "splits").items())
    rebuilt = {"version": anonymity.VERSION} | _dataset(profile)
    if "splits" in profile:
        rebuilt["splits"] = {anonymity.split_name(key, place): _dataset(split) for place, (key, split) in splits}
    return rebuilt


def _part(entry: Any, key: str) -> dict[str, Any]:
    part = entry.get(key) if isinstance(entry, dict) else None
    return part if isinstance(part, dict) else {}


def _numbers(entry: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entry.items() if isinstance(value, int | float)}


def _type_and_counts(entry: Any) -> dict[str, Any]:
    if not isinstance(entry, dict):
        return {}
    # A stream's column had its whole feature for a type, as in "ClassLabel(names=[...])".
    kind = re.split(r"\W", str(entry.get("type", "")), maxsplit=1)[0]
    return {"type": kind} | {key: value for key, value in _numbers(entry).items() if key in _COUNTS}


def _dataset(profile: Any) -> dict[str, Any]:
    columns = {}
    for place, (key, entry) in enumerate(_part(profile, "columns").items()):
        column = _column(entry)
        is_name = anonymity.is_field_name(key) and not column.get("missing")
        columns[key if is_name else f"column {place}"] = column
    return _type_and_counts(profile) | ({"columns": columns} if columns else {})


def _column(entry: Any) -> dict[str, Any]:
    column = _type_and_counts(entry)
    if _part(entry, "lengths"):
        column["lengths"] = _numbers(entry["lengths"])
    if _part(entry, "values"):
        column["values"] = anonymity.rough_spread(_numbers(entry["values"]))
    if _part(entry, "balance"):
        column["balance"] = list(_numbers(entry["balance"]).values())
    return column
