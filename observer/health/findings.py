"""Kinds of finding, and the ordering of findings into causes and their consequences."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal

from observer.record.data import Alert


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


def explain(findings: Iterable[Finding], window: int) -> list[Alert]:
    """The causes, each with its consequences: those that wrecked the run first, notes last, and else by their start."""

    def explains(cause: Finding, effect: Finding) -> bool:
        is_lesser = cause.alert.severity == "note" != effect.alert.severity  # a note must not hide a warning
        return not is_lesser and cause.kind.explains(cause, effect, window)

    families: list[list[Finding]] = []  # each begins with its cause
    for finding in sorted(findings, key=lambda finding: finding.order):
        home = next((family for family in families if any(explains(member, finding) for member in family)), None)
        if home is not None:
            home.append(finding)
            continue
        # A cause may come to light after its effects.
        effects = [member for family in families if explains(finding, family[0]) for member in family]
        families = [*(family for family in families if not explains(finding, family[0])), [finding, *effects]]
    families.sort(key=lambda family: (_urgency(family), family[0].order))
    return [
        replace(cause.alert, consequences=tuple(sorted((member.alert for member in rest), key=lambda a: a.step)))
        for cause, *rest in families
    ]
