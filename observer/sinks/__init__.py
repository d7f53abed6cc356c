"""Where measurements go."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol, runtime_checkable

from observer.records import Histogram

Values = Mapping[str, float | Histogram]


@runtime_checkable
class Sink(Protocol):
    """Takes what an Observer charts. Pass any object with these two methods in `sinks=`."""

    def log(self, values: Values, step: int) -> None:
        """Take the values of one step, by key. One step may come in several calls."""

    def close(self) -> None:
        """Finish writing. Called by `Observer.close()`."""
