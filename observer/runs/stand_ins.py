"""The numbers of the user's own `wandb.log` in a record. They stand in where the record has none of its own.

Their keys are read as those of a history are, so a run is diagnosed no worse for having an Observer in it.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from observer.record.data import SCALAR
from observer.record.metrics import LABELS
from observer.record.sheets import Key
from observer.runs.history import of_best_origin, unambiguous
from observer.runs.keys import Meaning, Origin, is_axis
from observer.runs.logged import Logged, name_groups
from observer.runs.series import Series
from observer.runs.spellings import KeyPatterns, guess_layer_key, guess_scalar
from observer.runs.views import Pooled, Renamed

RIVAL_STEPS = 1000  # Keys that seem to hold the same thing are compared at this many of their first steps.
_TELLING = re.compile(r"grad|weight|param|update|act|loss|lr|rate", re.I)  # Every known spelling has one of these.


@dataclass(frozen=True)
class UsersNumbers:
    scalars: Series  # under their own keys, and also as "loss" or "lr/0" where they stand in for those
    figures: dict[Key, Series]  # such as the gradient norm, from "grad_norm"
    meanings: dict[str, Meaning]  # of the keys that stand in for something


def _meaning(key: str, patterns: KeyPatterns) -> Meaning | None:
    given = patterns.read(key, is_histogram=False)
    if given is not None or not _TELLING.search(key):
        return given
    if name := guess_scalar(key):
        return Meaning(Origin.GUESSED, "", SCALAR, "", name, pattern=key)
    return guess_layer_key(key, is_histogram=False)


def _chosen(logged: Series, meanings: Mapping[str, Meaning], problems: list[str]) -> list[Logged]:
    """One key for each figure. Values are read only to see whether rival keys agree."""
    rivals = Counter(meanings.values())
    entries = []
    for key, meaning in meanings.items():
        steps, values = logged.column(key, logged.steps_of(key)[: RIVAL_STEPS if rivals[meaning] > 1 else 0])
        entries.append(Logged(key, meaning, dict(zip(steps.tolist(), values.tolist(), strict=True))))
    return name_groups(unambiguous(of_best_origin(entries), problems))


def users_numbers(
    logged: Series, own: Mapping[Key, Series], keys: Mapping[str, str] | None, problems: list[str], *, has_blocks: bool
) -> UsersNumbers:
    """Sort what the user logged beside a record's `own` figures.

    The rules take a block without a norm for one without a gradient. So if the record describes blocks, only a loss or
    a rate stands in.
    """
    taken: Collection[str] = {*LABELS, *(own[SCALAR, ""].groups if (SCALAR, "") in own else ())}

    def is_lacking(meaning: Meaning) -> bool:
        if meaning.signal == SCALAR:
            return meaning.group not in taken
        return not has_blocks and (meaning.signal, meaning.statistic) not in own

    patterns = KeyPatterns(keys)
    guesses = {key: _meaning(key, patterns) for key in logged.groups if not is_axis(key)}
    lacking = {key: meaning for key, meaning in guesses.items() if meaning and is_lacking(meaning)}
    chosen = {entry.key: entry.meaning for entry in _chosen(logged, lacking, problems)}
    scalar_of = {key: meaning.group for key, meaning in chosen.items() if meaning.signal == SCALAR}
    displaced = {*taken, *scalar_of.values()}
    names = {key: [key] for key in guesses if key not in displaced}
    for key, name in scalar_of.items():
        names.setdefault(key, []).append(name)
    groups: dict[Key, dict[str, str]] = defaultdict(dict)
    for key, meaning in chosen.items():
        if meaning.signal != SCALAR:
            groups[meaning.signal, meaning.statistic][key] = meaning.group
    figures: dict[Key, Series] = {figure: Pooled(logged, group_of) for figure, group_of in groups.items()}
    return UsersNumbers(Renamed(logged, names), figures, chosen)
