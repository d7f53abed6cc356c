"""Tells apart the runs and branches that lie in one directory.

Each start or resume is an attempt with segments of its own, so nothing is ever overwritten. Their headers say which
attempts make up one run.
"""

from __future__ import annotations

import time
import uuid
from collections import defaultdict
from collections.abc import Iterable
from operator import index
from pathlib import Path
from typing import Any, TypeAlias

from observer.record import storage

Chain: TypeAlias = list[tuple[str, int | None]]
"""Attempts, oldest first, each with the step from which it replaces those before it."""


def new_attempt(earlier: Iterable[str]) -> str:
    """A name that begins with the time, and sorts after the earlier ones even if this node's clock is behind."""
    began = max([time.time_ns() // 1000, *(int(name[:16]) + 1 for name in earlier if name)])
    return f"{began:016d}-{uuid.uuid4().hex[:8]}"


class Attempts:
    """The attempts that wrote some segments."""

    def __init__(self, segments: Iterable[Path]) -> None:
        by_attempt: dict[str, list[Path]] = defaultdict(list)
        for path in sorted(segments, key=storage.segment_order):
            by_attempt[storage.attempt_of(path)].append(path)
        self.segments = dict(by_attempt)  # oldest first
        self.headers = {name: _first_header(paths) for name, paths in by_attempt.items()}

    def newest(self) -> str:
        """The attempt that began last. One that was cut off within its header does not displace an intact one."""
        return max(self.headers, key=lambda name: (bool(self.headers[name]), name))

    def chain(self, last: str) -> Chain:
        """The attempts that make up the run as `last` left it. Some of them may have no segment here."""
        chain = self._lineage(last)
        while (earlier := self._continued_by(chain[0][0])) is not None:
            chain[:0] = self._lineage(earlier)
        return chain

    def _lineage(self, attempt: str) -> Chain:
        """What an attempt's header names, if that is in order and ends with the attempt itself."""
        header = self.headers[attempt]
        try:
            lineage: Chain = [(str(name), index(step)) for name, step in header["lineage"]]
        except (KeyError, TypeError, ValueError):
            return [(attempt, None)]
        names = [name for name, _ in lineage]
        if names[-1:] != [attempt] or names != sorted(set(names)):
            return [(attempt, None)]
        # Every record of format 1 has the same name for its attempt, so the one here may be another run's.
        return [link for link in lineage if self.id_of(link[0]) in (None, header.get("id"))]

    def _continued_by(self, first: str) -> str | None:
        """The attempt before one that had no state, but went on with the steps of its host's run."""
        header = self.headers.get(first)
        if not header or not header.get("continues", True):
            return None
        # A header without "host" is from a writer that kept other runs out of its directory.
        host = header.get("host")
        earlier = (name for name, other in self.headers.items() if name < first and other.get("host", host) == host)
        return max(filter(self.headers.get, earlier), default=None)

    def id_of(self, attempt: str) -> Any:
        """The id of an attempt's record; None if no header tells it."""
        return self.headers.get(attempt, {}).get("id")

    def is_readable(self, attempt: str) -> bool:
        """Whether this release knows the attempt's format."""
        version = self.headers.get(attempt, {}).get("version")
        return not isinstance(version, int) or version <= storage.VERSION


def _first_header(segments: list[Path]) -> dict[str, Any]:
    return next(filter(None, map(storage.header_of, segments)), {})
