"""Kinds of finding, and the ordering of findings into causes and their consequences."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Literal

from observer.health.recurrences import FEWEST, as_one, fold_recurrences, likeness
from observer.record.data import Alert

RECENT = 8  # Of causes that are alike, a new finding is held against the first and this many of the latest.


@dataclass(frozen=True)
class Kind:
    """All that the rest of the package knows about a kind of finding."""

    name: str
    title: str
    severity: Literal["error", "warning", "note"] = "warning"
    figure: tuple[str, str] = ("gradient", "norm")  # the signal and statistic that show it best
    rank_local: bool = False  # it reads figures that differ between ranks, such as the loss or activations
    fatal: bool = False  # it wrecks a run
    per_batch: bool = False  # one bad batch can raise it, so `Observer.check()` looks for it
    # What it can be a mere sign of. "damage" is left by a blow-up; "starvation" is a lack of gradient, and damage too.
    symptom: Literal["damage", "starvation"] | None = None
    # Whether a finding of this kind explains another one, given `Thresholds.window`.
    explains: Callable[[Finding, Finding, int], bool] = lambda cause, effect, window: False


@dataclass(frozen=True)
class Finding:
    """An alert, with what `explain` needs to know beside it."""

    alert: Alert
    kind: Kind
    rank: int  # its rule's place in `RULES`
    since: int  # the step at which its evidence begins
    indirect: bool = False  # it may be the mere effect of anything else that begins at that step
    at_zero: bool = False  # the weights of an affected block are all zero

    @property
    def order(self) -> tuple[int, bool, int, int]:
        return self.since, self.indirect, self.rank, self.alert.step

    @property
    def likeness(self) -> Hashable:
        return likeness(self.alert, per_batch=self.kind.per_batch)


def later_damage(cause: Finding, effect: Finding, window: int) -> bool:
    return effect.kind.symptom is not None and cause.order < effect.order


def damage_soon_after(cause: Finding, effect: Finding, window: int) -> bool:
    return later_damage(cause, effect, window) and effect.since <= cause.alert.step + window


def starvation(cause: Finding, effect: Finding, window: int) -> bool:
    return effect.kind.symptom == "starvation" and cause.rank < effect.rank


def starvation_of_its_blocks(cause: Finding, effect: Finding, window: int) -> bool:
    return starvation(cause, effect, window) and not set(cause.alert.affected).isdisjoint(effect.alert.affected)


def any_symptom(cause: Finding, effect: Finding, window: int) -> bool:
    """For a fault in the set-up, which may come to light after the first of its effects."""
    return effect.kind.symptom is not None and cause.since <= effect.alert.step


def any_starvation(cause: Finding, effect: Finding, window: int) -> bool:
    return effect.kind.symptom == "starvation" and any_symptom(cause, effect, window)


def early_symptom(cause: Finding, effect: Finding, window: int) -> bool:
    """For a bad start, which a run may outgrow."""
    return any_symptom(cause, effect, window) and effect.since <= cause.alert.step + window


def gradients_behind_zeros(cause: Finding, effect: Finding, window: int) -> bool:
    """No gradient passes through weights that are kept at zero, as lora_B's are at first."""
    return cause.at_zero and effect.kind.name == "zero_gradient"


def _urgency(family: list[Finding]) -> int:
    if any(member.kind.fatal for member in family):
        return 0
    return 2 if all(member.alert.severity == "note" for member in family) else 1


def _families(findings: Iterable[Finding], window: int) -> list[list[Finding]]:
    """Each cause, followed by the findings that it explains."""

    def explains(cause: Finding, effect: Finding) -> bool:
        is_lesser = cause.alert.severity == "note" != effect.alert.severity  # a note must not hide a warning
        return not is_lesser and cause.kind.explains(cause, effect, window)

    # Families are numbered as they begin. Setting old repeats aside keeps a month's spikes from taking quadratic time.
    families: dict[int, list[Finding]] = {}
    set_aside: list[list[Finding]] = []
    repeats: dict[Hashable, deque[int]] = defaultdict(deque)
    for number, finding in enumerate(sorted(findings, key=lambda finding: finding.order)):
        homes = (family for family in families.values() if any(explains(member, finding) for member in family))
        home = next(homes, None)
        if home is not None:
            home.append(finding)
            continue
        # A cause may come to light after its effects.
        explained = [other for other, family in families.items() if explains(finding, family[0])]
        families[number] = [finding, *(member for other in explained for member in families.pop(other))]
        alike = repeats[finding.likeness]
        alike.append(number)
        if len(alike) > 1 + RECENT:
            if alike[1] in families:
                set_aside.append(families.pop(alike[1]))
            del alike[1]
    return [*families.values(), *set_aside]


def _joined(families: list[list[Finding]]) -> list[list[Finding]]:
    """Families whose cause recurs become one. A recurrence that wrecked the run stays apart from the harmless ones."""
    alike = defaultdict(list)
    for family in sorted(families, key=lambda family: family[0].order):
        alike[family[0].likeness, _urgency(family)].append(family)
    joined = []
    for each in alike.values():
        recurs = len({family[0].alert.step for family in each}) >= FEWEST
        joined += [[member for family in each for member in family]] if recurs else each
    return joined


def _as_alert(family: list[Finding]) -> Alert:
    own = family[0].likeness
    cause, *few_repeats = as_one([member.alert for member in family if member.likeness == own])
    effects = fold_recurrences((member.alert, member.kind.per_batch) for member in family if member.likeness != own)
    return replace(cause, consequences=tuple(sorted([*few_repeats, *effects], key=lambda alert: alert.step)))


def explain(findings: Iterable[Finding], window: int) -> list[Alert]:
    """The causes, each with its consequences: those that wrecked the run first, notes last, and else by their start.

    A finding that recurs is given once, at its first step, and its message says how often it came.
    """
    families = _joined(_families(findings, window))
    families.sort(key=lambda family: (_urgency(family), family[0].order))
    return list(map(_as_alert, families))
