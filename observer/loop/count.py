"""Numbers the `log_*` calls of a loop that has no recorder: by the optimizer's steps, if any are seen."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field


@dataclass
class CallCount:
    step: int = 0
    has_ended: bool = False  # an optimizer has taken this step, and no backward pass has followed
    _is_driven: bool = False  # an optimizer has been seen to step
    _is_given: bool = False  # the user numbers the calls
    _has_pass: bool = False  # in this step
    _is_accumulating: bool = False
    _calls: set[Hashable] = field(default_factory=set)  # of this step
    _early_calls: set[Hashable] = field(default_factory=set)  # those that the loop makes ahead of each step
    _stepped: set[int] = field(default_factory=set)  # the optimizers that have taken this step, by `id`

    @property
    def next_step(self) -> int:
        """Where a resumed run goes on."""
        return self.step + bool(self.has_ended or (self._calls and not self._is_driven))

    @property
    def optimizer_step(self) -> int | None:
        """The present step, if it is an optimizer's. Without one, only the calls show where a step ends."""
        return self.step if self._is_driven and not self._is_given else None

    def _advance(self) -> None:
        self.step += 1
        self.has_ended = self._has_pass = self._is_accumulating = False
        self._calls = set()
        self._stepped = set()

    def backward(self, optimizers: Iterable[object], *, adds: bool) -> None:
        """A pass has reached these optimizers' gradients. It `adds` to those of an earlier pass, or begins anew."""
        is_next_turn = not self._stepped.issuperset(map(id, optimizers))
        was_given_up = self._is_driven and self._has_pass and not (adds or self.has_ended) and bool(self._calls)
        if (self.has_ended and not is_next_turn) or was_given_up:
            self._advance()
        self._is_accumulating = adds and is_next_turn
        self._has_pass = True

    def optimizer_stepped(self, optimizer: object) -> None:
        if id(optimizer) in self._stepped:
            self._advance()
        self._stepped.add(id(optimizer))
        self.has_ended = self._is_driven = True

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    def number(self, calls: Collection[Hashable], given: int | None) -> int:
        """The step of some calls, each of which is anything that tells it from the loop's other calls."""
        if given is not None:
            self._is_given = True
            if given != self.step:
                self._calls = set()
            self.step = given
        elif self.has_ended:
            if not self._early_calls.isdisjoint(calls):
                self._advance()
        elif not (self._calls.isdisjoint(calls) or self._is_driven or self._is_accumulating):
            self._advance()  # Without an optimizer, a call that comes again is all that shows a new step.
        if not (self._has_pass or self._is_driven):
            self._early_calls.update(calls)
        self._calls.update(calls)
        return self.step
