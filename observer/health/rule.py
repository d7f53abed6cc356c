"""What a rule is, and the phrases that rules have in common."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import compress
from typing import Literal

import numpy as np

from observer.health.findings import Finding, Kind
from observer.health.frame import Frame, Span
from observer.health.history import History
from observer.health.state import First, Stateful, Streak, Tally
from observer.record.data import TOTAL, Alert
from observer.summary import Floats, Mask


class Rule(Stateful):
    """Looks for one kind of finding. What it remembers, it declares as class attributes from `state.py`."""

    kind: Kind
    # The steps that it may be shown: those that the optimizer took, those with finite weights, or all.
    sees: Literal["taken", "finite", "all"] = "taken"
    evidence: tuple[str, ...] = ()  # if it is given, the rule needs no scan: it sees the steps with any of these
    is_following = False  # whether one of its streaks is on

    def __init__(self, rank: int) -> None:
        super().__init__()
        self.rank = rank
        self._streaks = [
            state for state in self.states.values() if isinstance(state, Streak) and not isinstance(state, Tally)
        ]

    def note_streaks(self) -> None:
        self.is_following = any(streak.is_on for streak in self._streaks)

    def applies(self, span: Span) -> Mask | bool:
        """The steps that it may be shown at all."""
        return {"taken": span.is_taken, "finite": span.has_finite_weights, "all": True}[self.sees]  # type: ignore[return-value]

    def scan(self, span: Span) -> Mask | bool:
        """Take in a span as a whole, and mark the steps, or the blocks at steps, that deserve a `check`.

        This is what makes rules cheap. An unmarked step is checked only while one of the rule's streaks is on.
        """
        return span.has_evidence(*self.evidence) if self.evidence else True

    def check(self, frame: Frame) -> Iterable[Finding]:
        raise NotImplementedError

    def finish(self, history: History) -> Iterable[Finding]:
        """What is left to say at the end of a saved run."""
        return ()

    def finding(
        self,
        frame: Frame,
        message: str,
        worst: int | str | None = None,
        affected: Mask | None = None,
        since: int | None = None,
        *,
        indirect: bool = False,
        severity: str | None = None,
    ) -> Finding:
        """A finding at this step. `worst` is a column, any name, or None for the whole model."""
        names = frame.layout.names
        group = TOTAL if worst is None else worst if isinstance(worst, str) else names[worst]
        affected = frame.layout.mask([group]) if affected is None else affected
        blocks = tuple(name for name in compress(names, affected) if name != TOTAL)
        alert = Alert(frame.step, self.kind.name, group, message, blocks, (), severity or self.kind.severity)
        at_zero = bool((frame.weight[affected] == 0).any())
        return Finding(alert, self.kind, self.rank, frame.step if since is None else since, indirect, at_zero)


class EvidenceRule(Rule):
    """Reports once in a run, as soon as a step has its evidence."""

    told = First(per_block=False)
    sees = "all"

    def describe(self, frame: Frame) -> Finding | None:
        raise NotImplementedError

    def check(self, frame: Frame) -> Iterable[Finding]:
        finding = self.describe(frame) if self.told.is_pending else None
        return [finding] if finding and self.told.is_new(frame.step) else []


def highest(values: Floats, among: Mask) -> int:
    """The column of the highest value among some."""
    columns = np.flatnonzero(among)
    return int(columns[np.nan_to_num(values[columns], nan=-np.inf).argmax()])


def and_others(affected: Mask) -> str:
    """A clause for the blocks that share a finding with its worst one."""
    return and_more(int(affected.sum()), "block")


def and_more(count: int, noun: str) -> str:
    """A clause for the others among `count` things, of which one was named."""
    return f" (so too in {count - 1} other {noun}{'s' * (count > 2)})" if count > 1 else ""


def unless_all(frame: Frame, affected: Mask, worst: int, everywhere: str) -> tuple[int | None, str]:
    """The worst block and a clause for the others; or None and `everywhere`, if every trainable block is affected."""
    if affected.sum() > 1 and affected[frame.layout.watched].all():
        return None, everywhere
    return worst, and_others(affected)


def times(factor: float) -> str:
    return f"{factor:,.0f} times" if 10 <= factor < 1e6 else f"{factor:.2g} times"
