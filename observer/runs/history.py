"""Collects the rows of a history: W&B's, wherever they were read, or those of TensorBoard or a Trainer."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from observer.record.data import SCALAR
from observer.record.metrics import HISTOGRAM, LATE_CALL_AXIS
from observer.runs.bins import Bins, parse_bins
from observer.runs.errors import RunError
from observer.runs.keys import FRAMEWORK_AXES, GROUP, USER_SCALARS, Meaning, Origin, is_axis, parse_key
from observer.runs.logged import Logged, assemble, name_groups
from observer.runs.run import Run
from observer.runs.spellings import KeyPatterns, as_patterns, guess_layer_key, guess_scalar
from observer.runs.wording import listed, natural

MAX_KEYS = 200_000
MAX_KEY_LENGTH = 1024
MAX_BYTES = 8 << 30  # of memory, for the values that are kept
MAX_STEP = 2**53

_SPELLED = {"NaN": np.nan, "nan": np.nan, "Infinity": np.inf, "inf": np.inf, "-Infinity": -np.inf, "-inf": -np.inf}


def _number(value: Any) -> float | None:
    if isinstance(value, str):
        return _SPELLED.get(value)
    if isinstance(value, float) or (isinstance(value, int) and abs(value) < 1e300):
        return float(value)
    return None


def as_step(value: Any) -> int | None:
    number = _number(value)
    return int(number) if number is not None and 0 <= number <= MAX_STEP and number.is_integer() else None


def _flattened(row: Mapping[str, Any], prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """With dotted keys for nested dictionaries, as W&B shows them."""
    for key, value in row.items():
        if isinstance(value, dict) and "_type" not in value and depth < 8:
            yield from _flattened(value, f"{prefix}{key}.", depth + 1)
        else:
            yield prefix + key, value


def is_bookkeeping(key: str) -> bool:
    """Whether W&B adds a key to each row for its own use."""
    return key.startswith(("_runtime", "_timestamp", "_wandb"))


class HistoryReader:
    """Collects the norms, statistics and histograms among some rows. `keys` is as for `load`."""

    def __init__(self, source: str, keys: Mapping[str, str] | None = None) -> None:
        self.source, self._patterns = source, KeyPatterns(keys)
        self._meanings: dict[str, Meaning | None] = {}  # of every key that has had a number or a histogram
        self._bound: dict[str, str] = {}  # each key's step key, in the order of their definition
        self._axes = {"_step", *FRAMEWORK_AXES}
        self._latest: dict[str, int] = {}  # by axis; like W&B, we carry a step over to later rows
        self._axis_of: dict[str, str] = {}  # the axis that last placed each key
        self._values: dict[str, dict[int, float] | dict[int, Bins]] = defaultdict(dict)  # by key and step
        # The user's loss and rate, with the steps in their rows. Their axis is chosen once all rows are in.
        self._scalars: dict[str, list[tuple[dict[str, int], float]]] = defaultdict(list)
        self._media: set[str] = set()
        self._malformed = self._bytes = 0

    def bind(self, key: str, axis: str) -> None:
        """Note that `key` is charted against `axis`."""
        if key and axis:
            self._bound[key] = axis
            self._axes.add(axis)

    def _interpret(self, key: str, *, is_histogram: bool) -> Meaning | None:
        if len(self._meanings) >= MAX_KEYS:
            raise RunError(f"{self.source} has more than {MAX_KEYS:,} keys, which is the limit.")
        if len(key) > MAX_KEY_LENGTH:
            return None
        if given := self._patterns.read(key, is_histogram=is_histogram):
            return given
        if (known := parse_key(key, self._bound.get(key, ""))) and is_histogram == (known.statistic == HISTOGRAM):
            return known
        if not is_histogram and (name := guess_scalar(key)):
            return Meaning(Origin.GUESSED, "", SCALAR, "", name, pattern=key)
        return guess_layer_key(key, is_histogram=is_histogram)

    def add(self, row: Mapping[str, Any]) -> None:
        """Take in the next row."""
        row = dict(_flattened(row))
        self._axes.update(key for key in row.keys() - self._meanings.keys() if is_axis(key))
        steps = {axis: step for axis in self._axes.intersection(row) if (step := as_step(row[axis])) is not None}
        steps = {axis: max(step - FRAMEWORK_AXES.get(axis, 0), 0) for axis, step in steps.items()}
        self._latest |= steps
        fallback = next((axis for axis in (*FRAMEWORK_AXES, "_step") if axis in self._latest), None)
        for key, value in row.items():
            kind = value.get("_type") if isinstance(value, dict) else None
            number = _number(value)
            if (number is None and kind != "histogram") or key in steps or is_bookkeeping(key):
                if kind in ("html-file", "plotly-file"):
                    self._media.add(key)
                continue
            if key not in self._meanings:
                self._meanings[key] = self._interpret(key, is_histogram=number is None)
            if (meaning := self._meanings[key]) is None or (number is None) != (meaning.statistic == HISTOGRAM):
                continue
            if number is not None and meaning.signal == SCALAR and meaning.origin is not Origin.RECORDER:
                self._scalars[key].append((steps, number))
                self._bytes += 400
            elif (
                axis := wanted if (wanted := self._bound.get(key) or meaning.default_axis) in self._latest else fallback
            ):
                self._keep(key, value if number is None else number, axis)
        if self._bytes > MAX_BYTES:
            raise RunError(f"{self.source} has more than {MAX_BYTES >> 30} GiB of values, which is the limit.")

    def _keep(self, key: str, value: Any, axis: str) -> None:
        if isinstance(value, dict):
            try:
                value = parse_bins(value)
            except ValueError:
                self._malformed += 1
                return
            if value is None:
                return
            self._bytes += 300 + value.counts.nbytes + value.edges.nbytes
        self._values[key][self._latest[axis]] = value
        self._axis_of[key] = axis
        self._bytes += 100

    def _logged(self) -> list[Logged]:
        """The keys that have values, in model order where the run tells it."""
        defined = {key: index for index, key in enumerate(self._bound)}
        return [
            Logged(key, replace(meaning, axis=self._axis_of[key]), self._values[key])
            for key in sorted(self._values, key=lambda key: (defined.get(key, len(defined)), natural(key)))
            if (meaning := self._meanings[key])
        ]

    def _user_scalars(self, others: list[Logged]) -> list[Logged]:
        """The user's own loss and learning rate, from the rows that also have the step key of the other values."""
        uses: Counter[str] = Counter()
        for logged in [logged for logged in others if logged.meaning.origin is not Origin.GUESSED] or others:
            # The late axis shares a row with the user's log of the next step.
            uses[logged.meaning.axis] += 0 if logged.meaning.axis.endswith(LATE_CALL_AXIS) else len(logged.values)
        axes = [*(axis for axis, count in uses.most_common(1) if count), "_step", *FRAMEWORK_AXES]
        scalars = []
        for key, rows in sorted(self._scalars.items(), key=lambda item: natural(item[0])):
            axis = next((axis for axis in axes if any(axis in steps for steps, _ in rows)), None)
            # Rows without the step key of an Observer cannot be lined up with its steps.
            if (meaning := self._meanings[key]) and axis and (axis == axes[0] or not uses):
                values = {steps[axis]: number for steps, number in rows if axis in steps}
                scalars.append(Logged(key, replace(meaning, axis=axis), values))
        return scalars

    def to_run(self, name: str, problems: list[str], *, finished: bool) -> Run:
        """The run, with whatever the rows had."""
        logged = self._logged()
        chosen = name_groups(unambiguous(of_best_origin(logged + self._user_scalars(logged)), problems))
        run = assemble(name, self.source, chosen)
        taken = {entry.key for entry in chosen}
        unread = [key for key in self._meanings if key not in taken]
        if self._malformed:
            problems.append(f"{self._malformed:,} of its histograms are malformed or too coarse, and were left out.")
        matched = {meaning.pattern for meaning in self._meanings.values() if meaning}
        if unused := self._patterns.patterns.keys() - matched:
            problems.append(
                f"No key matches {listed(sorted(unused))}. Its keys: {listed(as_patterns(self._meanings), 20)}."
            )
        elif not run.signals:
            problems.append("Its history has no norms or histograms under a known key." + _key_advice(unread))
        run.problems, run.finished, run.unread_keys = problems, finished, unread
        run.logged_keys = {
            entry.key: replace(entry.meaning, axis=self._bound.get(entry.key, entry.meaning.axis)) for entry in chosen
        }
        run.media_keys = self._media
        return run


def _key_advice(unread: list[str]) -> str:
    """Sentences that list the keys that were not understood, and show how to say what one means."""
    if not (patterns := as_patterns(unread)):
        return ""
    example = next((pattern for pattern in patterns if GROUP in pattern), patterns[0])
    return (
        f" These keys were not read: {listed(patterns, 20)}. To read some, say which signal they hold, as in "
        f"--key '{example}=gradient' or keys={{{example!r}: 'gradient'}}."
    )


def of_best_origin(entries: list[Logged]) -> list[Logged]:
    """For each scalar or statistic, the keys of one origin only, because each counts steps in its own way."""

    def subject(meaning: Meaning) -> tuple[str, str]:
        return meaning.signal, meaning.group if meaning.signal == SCALAR else meaning.statistic

    best: dict[tuple[str, str], Origin] = {}
    for meaning in (entry.meaning for entry in entries):
        best[subject(meaning)] = min(meaning.origin, best.get(subject(meaning), meaning.origin))
    return [entry for entry in entries if entry.meaning.origin is best[subject(entry.meaning)]]


def unambiguous(entries: list[Logged], problems: list[str]) -> list[Logged]:
    """Of the user's keys that seem to hold the same thing, one if they agree or one is the usual name; else none."""
    rivals: dict[Meaning, list[Logged]] = defaultdict(list)
    for entry in entries:
        if entry.meaning.origin.is_users:
            rivals[replace(entry.meaning, origin=Origin.GUESSED)].append(entry)
    dropped, reported = set(), set()
    for meaning, candidates in rivals.items():
        by_key = {entry.key: entry for entry in candidates}
        usual = [key for key in USER_SCALARS.get(meaning.group, ()) if key in by_key and meaning.signal == SCALAR]
        agree = meaning.statistic != HISTOGRAM and all(entry.values == candidates[0].values for entry in candidates)
        if len(candidates) == 1 or usual or agree:
            dropped |= by_key.keys() - {next(iter([*usual, *by_key]))}
            continue
        dropped |= by_key.keys()
        target = meaning.group if meaning.signal == SCALAR else meaning.signal
        what = target if meaning.signal == SCALAR else f"{meaning.signal} {meaning.statistic}"
        if what not in reported:
            example = candidates[0].meaning.pattern
            problems.append(
                f"Several keys could be the {what}, so none was read: {listed(list(by_key), 8)}. Choose one, as in "
                f"--key '{example}={target}' or keys={{{example!r}: {target!r}}}."
            )
        reported.add(what)
    return [entry for entry in entries if entry.key not in dropped]
