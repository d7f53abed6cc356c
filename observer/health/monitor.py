"""Follows a run, and applies every rule."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from observer.errors import ErrorPolicy, SetupError
from observer.health import rules
from observer.health.findings import Finding
from observer.health.frame import Frame, Span
from observer.health.history import History
from observer.health.layout import Layout
from observer.health.migration import from_version_1
from observer.health.rule import Rule
from observer.health.state import State, Stateful
from observer.health.thresholds import Thresholds
from observer.record.data import Alert, StepRecord
from observer.summary import Mask

STATE_VERSION = 2
SPAN_STEPS, SPAN_VALUES = 1024, 1 << 16  # the most steps, and steps times blocks, that a replay takes at once


class Monitor:
    """The same records give the same findings, whether they come live, after `load_state_dict` or from disk."""

    def __init__(self, thresholds: Thresholds | None = None, errors: ErrorPolicy | None = None) -> None:
        if thresholds is not None and not isinstance(thresholds, Thresholds):
            raise SetupError(f"`thresholds` must be an observer.Thresholds, and is a {type(thresholds).__name__}.")
        self.thresholds, self._errors = thresholds or Thresholds(), errors or ErrorPolicy()
        self._reset()

    def _reset(self) -> None:
        self._is_torn = False  # an interrupt has come while the states were getting new columns
        self._history, self._layout, ignored = History(), Layout((), ()), self.thresholds.ignore
        self._rules = [rule(rank) for rank, rule in enumerate(rules.RULES) if rule.kind.name not in ignored]
        self._owners: dict[str, Stateful] = {"history": self._history, **{rule.kind.name: rule for rule in self._rules}}
        self._states: dict[str, State] = {
            f"{name}.{attribute}": state
            for name, owner in self._owners.items()
            for attribute, state in owner.states.items()
        }
        self._wake()

    def _wake(self) -> None:
        """Note the rules that a step without evidence concerns."""
        self._awake = [rule for rule in self._rules if rule.is_following or not rule.evidence]

    def update(self, record: StepRecord) -> list[Alert]:
        """The alerts that are new at this step."""
        return [finding.alert for finding in self.examine([record])]

    def preview(self, record: StepRecord) -> list[Alert]:
        """A bad batch's alerts for a step yet to be taken, even if they repeat. Nothing is remembered."""
        trial = copy.copy(self)
        trial._history = copy.deepcopy(self._history)
        trial._rules = [type(rule)(rule.rank) for rule in self._rules if rule.kind.per_batch]
        trial._states = dict(trial._history.states)
        trial._wake()
        return trial.update(record)

    def examine(self, records: Iterable[StepRecord]) -> list[Finding]:
        """What `update` gives for each record in turn, with what `explain` needs. Many at once are much faster."""
        if self._is_torn:
            self._reset()
        findings, batch = list[Finding](), list[StepRecord]()
        for record in records:
            if record.blocks and "skipped" not in record.scalars:
                continue  # a log call between the recorder's steps, which the live rules do not see
            layout = self._layout.extended(record)
            if layout is not self._layout or len(batch) >= SPAN_STEPS or len(batch) * len(layout.names) > SPAN_VALUES:
                findings += self._apply_rules(batch)
                batch = []
                self._adopt(layout)
            batch.append(record)
        return findings + self._apply_rules(batch)

    def finish(self) -> list[Finding]:
        """What the rules have left to say at the end of a saved run."""
        return [finding for rule in self._rules for finding in rule.finish(self._history)]

    def _adopt(self, layout: Layout) -> None:
        if layout.names != self._layout.names:
            source = np.array([self._layout.column.get(name, -1) for name in layout.names], np.intp)
            self._is_torn = True
            for state in self._states.values():
                state.rearrange(source)
        self._layout = layout
        self._is_torn = False

    def _apply_rules(self, records: list[StepRecord]) -> list[Finding]:
        if not (records and self._layout.names):
            return []
        findings: list[tuple[int, Finding]] = []
        with np.errstate(all="ignore"), self._errors.guard("check a step for findings"):
            span = Span(records, self._layout, self.thresholds, self._history)
            for rule in self._rules if span.evidence else self._awake:
                try:
                    marked: Any = rule.scan(span)
                    is_marked = marked is not False and marked is not np.False_ and np.count_nonzero(marked)
                    if is_marked or rule.is_following:
                        findings += _check(rule, span, marked)
                        if rule.evidence:
                            self._wake()
                except Exception as error:
                    self._errors.failed(f"check for {rule.kind.name}", error)
        return [finding for _, finding in sorted(findings, key=lambda pair: (pair[0], pair[1].order))]

    def rewind(self, step: int) -> None:
        """Forget `step` and later ones, as far as that can be done without a state from before them."""
        for state in self._states.values():
            state.rewind(step)

    def state_dict(self) -> dict[str, Any]:
        """Plain Python values, without NaNs."""
        states = {key: state.state_dict() for key, state in self._states.items() if not self._is_torn}
        return {"version": STATE_VERSION, "names": list(self._layout.names), "states": states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A rule of which the state knows nothing starts afresh."""
        if not isinstance(state, dict) or "version" not in state or not state.keys() & {"memory", "states"}:
            raise SetupError("This is not the state of observer's rules.")
        if state["version"] > STATE_VERSION:
            raise SetupError(f"The rules' state has version {state['version']}, which needs a newer torch-observer.")
        state = from_version_1(state, self._owners) if state["version"] == 1 else state
        self._reset()
        self._adopt(Layout(state["names"], ()))
        for key in state["states"].keys() & self._states.keys():
            self._states[key].load_state_dict(state["states"][key])
        for rule in self._rules:
            rule.note_streaks()
        self._wake()


def _check(rule: Rule, span: Span, marked: Mask | bool) -> Iterator[tuple[int, Finding]]:
    """Check the marked steps, and those at which one of the rule's streaks is on."""
    always = np.ones((len(span.records), 1), np.bool_)
    is_marked = np.ravel((always & marked).any(1)).tolist()
    for row in np.flatnonzero(always & rule.applies(span)).tolist():
        if rule.is_following or is_marked[row]:
            yield from ((row, finding) for finding in rule.check(Frame(span, row)))
            rule.note_streaks()
