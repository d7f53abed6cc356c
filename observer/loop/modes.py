"""The ways in which a timeline is told of a loop's steps."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any


class Mode(Enum):
    """Who says when a step's gradients are whole."""

    IDLE = auto()  # nobody yet, so steps are only counted for the `log_*` calls
    CALLED = auto()  # the user, by `step()`
    WATCHED = auto()  # the optimizer's step shows that the latest pass was the last
    FRAMED = auto()  # the same, but a framework numbers the steps and says where they end
    CLOSED = auto()


@dataclass(frozen=True)
class Note:
    """What the user says of a step. It measures nothing."""

    number: int | None = None
    loss: Any = None
    metrics: Mapping[str, Any] = field(default_factory=dict)
    batch: Any = None
    after_clipping: bool = False


NO_NOTE = Note()
