"""An Observer's signals, sorted by the phases that they take part in."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from observer.record.metrics import EVIDENCE
from observer.signals.base import Signal


class Signals(tuple[Signal, ...]):
    """Most signals have nothing to do in most phases, and a step should not pay for asking them."""

    def __init__(self, signals: Iterable[Signal]) -> None:
        self._by_phase: dict[str, list[Signal]] = {}

    def with_phase(self, phase: str) -> list[Signal]:
        """Those that override the method of this name."""
        if phase not in self._by_phase:
            idle = getattr(Signal, phase)
            self._by_phase[phase] = [signal for signal in self if getattr(type(signal), phase) is not idle]
        return self._by_phase[phase]

    @cached_property
    def corrected(self) -> list[Signal]:
        return [signal for signal in self if signal.is_corrected]

    @cached_property
    def evidence(self) -> set[str]:
        """The names of the results that are only for the rules."""
        return {metric.statistic for signal in self for metric in signal.metrics if metric.signal == EVIDENCE}

    @cached_property
    def names(self) -> set[str]:
        return {metric.signal for signal in self for metric in signal.metrics}
