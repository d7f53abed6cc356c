"""State for the rules whose subjects are modules that are no blocks, such as attention and mixtures of experts."""

from __future__ import annotations

import copy
from typing import Any

from observer.health.frame import Frame
from observer.health.state import State
from observer.record.metrics import split_part


class ByModule(State):
    """For each module, lists of JSON values that begin with the step at which they were noted."""

    arrays = ()

    def __init__(self) -> None:
        super().__init__(per_block=False)
        self.notes: dict[str, list[list[Any]]] = {}

    def of(self, module: str) -> list[list[Any]]:
        return self.notes.setdefault(module, [])

    def rewind(self, step: int) -> None:
        self.notes = {module: [note for note in notes if note[0] < step] for module, notes in self.notes.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"notes": copy.deepcopy(self.notes)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.notes = copy.deepcopy(state["notes"])


def by_module(frame: Frame, signal: str, statistic: str) -> dict[str, dict[int, float]]:
    """A figure of heads or experts, by module and then by their number."""
    modules: dict[str, dict[int, float]] = {}
    for group, value in frame.record.figures[signal, statistic].items() if frame.has(signal, statistic) else ():
        module, index = split_part(group)
        modules.setdefault(module, {})[index] = value
    return modules
