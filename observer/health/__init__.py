"""Records -> alerts. The rules read plain numbers, so they run live and on a saved run alike."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from observer.records import TOTAL, Alert, StepRecord


@dataclass(frozen=True)
class Thresholds:
    """The limits of the rules."""


class Monitor:
    """Follows a run step by step."""

    def __init__(self, thresholds: Thresholds | None = None) -> None:
        self._told = False

    def update(self, record: StepRecord) -> list[Alert]:
        """The findings that are new at this step."""
        norms = record.figures.get(("gradient", "norm"))
        if self._told or norms is None or record.scalars.get("skipped"):
            return []
        broken = [group for group, norm in norms.items() if not math.isfinite(norm)]
        self._told = bool(broken)
        return [Alert(record.step, "non_finite", TOTAL, "Gradients are not finite.", tuple(broken))] if broken else []

    def state_dict(self) -> dict[str, Any]:
        return {"told": self._told}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._told = state["told"]
