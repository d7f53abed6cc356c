"""Numbers the steps, and chooses those that are snapshots."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass
class Schedule:
    every: int
    next_step: int = 0
    last_step: int | None = None  # None until this run, or the one that it resumes, has had a step
    is_requested: bool = False  # an alert has asked for a snapshot, and none has served it yet
    is_counting: bool = False  # the user has given two steps the same number, so we count them ourselves
    _last_given: int | None = None
    _stride: int = 1

    @property
    def expected_step(self) -> int:
        """The likely number of the coming step, for a user who numbers them in strides."""
        return self.next_step - 1 + self._stride

    @property
    def given_number(self) -> int | None:
        """The user's number of the latest step, if that is not the step's own."""
        return self._last_given if self.is_counting else None

    def number_for(self, given: int | None) -> int:
        """The number of a new step, to which the user gives this one."""
        self.is_counting |= given is not None and given == self._last_given
        self._last_given = given
        return self.next_step if given is None or self.is_counting else given

    def is_snapshot(self, number: int) -> bool:
        """The first step is a snapshot, as is one that reaches a multiple of `every` or follows a request."""
        if self.last_step is None or self.is_requested:
            return True
        return number % self.every == 0 or number // self.every > self.last_step // self.every

    def advance(self, number: int, *, serves_request: bool) -> None:
        self._stride = 1 if self.last_step is None else max(number - self.last_step, 1)
        self.last_step = number
        self.next_step = number + 1
        self.is_requested &= not serves_request

    def renumber(self, number: int, *, was_snapshot: bool) -> None:
        """The latest step gets a higher number. If that is a snapshot's, the next step makes up for it."""
        self.is_requested |= self.is_snapshot(number) and not was_snapshot
        self._last_given = self.last_step = number
        self.next_step = number + 1

    def shift(self, steps: int) -> None:
        """Count on from a higher number, as the other ranks do."""
        self.next_step += steps
        self.last_step = self.next_step - 1

    def state_dict(self) -> dict[str, Any]:
        return {
            "next_step": self.next_step,
            "last_step": self.last_step,
            "snapshot_requested": self.is_requested,
            "is_counting": self.is_counting,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.next_step = state["next_step"]
        self.last_step = state["last_step"]
        self.is_requested = state.get("snapshot_requested", False)
        self.is_counting = state.get("is_counting", False)
        self._last_given = None
        self._stride = 1
