"""What a checkpoint keeps of the record."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Identity:
    """It is replaced and never changed, so any thread may read it. Version 1 of the state has the first two fields."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    directory: str | None = None
    lineage: list[list[Any]] = field(default_factory=list)  # the name and first step of each attempt so far
    segments: int = 0
    run_id: str | None = None  # the host's run to which the segments were sent
    folder: str | None = None  # their folder among that run's files
    last_call: int | None = None  # the last step of a `log_*` call

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> Identity:
        """The inverse of `dataclasses.asdict`. A record of format 1 is one attempt, with the empty name."""
        format_1: dict[str, Any] = {"lineage": [["", 0]]}
        known = {name: value for name, value in state.items() if name in cls.__dataclass_fields__}
        return cls(**deepcopy(format_1 | known))

    @property
    def attempts(self) -> list[str]:
        return [name for name, _ in self.lineage]
