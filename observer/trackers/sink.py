"""A user's `Sink` as a tracker."""

from __future__ import annotations

from observer.trackers.protocol import Row, Sink, Tracker


class SinkTracker(Tracker):
    def __init__(self, sink: Sink) -> None:
        self.name = type(sink).__name__
        self._sink = sink

    def log(self, row: Row) -> None:
        self._sink.log(row.values, row.step)

    def close(self) -> None:
        self._sink.close()
