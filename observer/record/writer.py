"""Writes one attempt at a run to its record, as a series of segments."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from observer.record import storage
from observer.record.attempts import new_attempt
from observer.record.backlog import Backlog
from observer.record.data import StepRecord

MAX_SEGMENT_BYTES = 1 << 30
LISTING_COPIES = 2  # of a list of names in a segment, so that damage to one costs no figures
_STANDING = ("blocks", "config", "dataset", "batches")  # entries that hold until the next of their type


def segment_seconds(count: int, *, at_checkpoint: bool) -> float:
    """The age at which a segment is closed, in a record that has `count` of them.

    Only closed segments are uploaded, so early ones are short. They then grow, so that a month has under 1,000 of
    them, as W&B advises, however often the run saves checkpoints.
    """
    return 6.0 * (count - 20) if at_checkpoint else min(max(60.0, 20.0 * count), 7200.0)


def write_at(path: Path, offset: int, parts: Iterable[bytes]) -> None:
    """Write a new file, or go on with one that has `offset` bytes. No handle stays open for a fork to inherit.

    Raises:
        FileNotFoundError: If the file has lost some of those bytes, or is gone.
    """
    with open(path, "ab", opener=_open_existing if offset else None) as file:
        size = file.tell()
        if size < offset:
            raise FileNotFoundError(path)
        if size > offset:  # A failed write has left a part.
            file.truncate(offset)
        file.writelines(parts)


def _open_existing(path: str, flags: int) -> int:
    return os.open(path, flags & ~os.O_CREAT)


class RecordWriter:
    """For one thread. If a write fails, its entries stay in the backlog for the next.

    Args:
        lineage: The name and first step of each attempt at the run, with this one last. By default it is a new run.
        count: The number of segments that the record has so far, here or elsewhere.
        header: Further fields for the header of each segment.
    """

    def __init__(
        self,
        directory: Path,
        record_id: str,
        *,
        lineage: Sequence[Sequence[Any]] = (),
        count: int = 0,
        backlog: Backlog | None = None,
        **header: Any,
    ) -> None:
        lineage = lineage or [[new_attempt(()), 0]]
        self.directory = directory
        self.count = count
        self.backlog = backlog or Backlog()
        self.news: list[tuple[Path, bool]] = []  # segments that were opened (False) or closed (True), for the uploads
        self._attempt = lineage[-1][0]
        self._header = {"format": storage.FORMAT, "version": storage.VERSION, "id": record_id, "lineage": lineage}
        self._header |= {"continues": False, "host": None} | header
        self._segment: Path | None = None  # the open one
        self._last_segment: Path | None = None
        self._last_size = 0
        self._standing: dict[str, bytes] = {}  # as last written
        self._listed: Counter[int] = Counter()  # the copies of each list of names in the open segment, by hash
        self._parts = 0
        self._size = 0
        self._opened_at = 0.0

    @property
    def has_written(self) -> bool:
        return self._last_segment is not None

    def write(self, record: StepRecord) -> None:
        self.backlog.add(record)
        if self.backlog.is_full:
            self.flush()

    def flush(self) -> None:
        """Write the backlog. If the open segment or its folder has been deleted, a new one takes its place."""
        self.backlog.seal()
        entries = self.backlog.entries
        if not entries and self.has_written:
            return
        if self._segment is not None:
            parts, listed = self._with_listings(self._listed)
            try:
                self._append(self._segment, parts)
            except FileNotFoundError:
                self.close_segment()
        if self._segment is None:
            parts, listed = self._with_listings(Counter())
            self._open_segment(parts)
            self._listed.clear()
        self._listed.update(listed)
        for entry in entries:
            if entry.type in _STANDING:
                self._standing[entry.type] = entry.data
            elif entry.type == "rewind":
                self._standing.pop("blocks", None)
        entries.clear()

    def _with_listings(self, written: Counter[int]) -> tuple[list[bytes], Counter[int]]:
        """The backlog's bytes, with the lists of names that a segment still needs; and which lists those are."""
        parts = []
        added: Counter[int] = Counter()
        for entry in self.backlog.entries:
            for listing in entry.listings:
                if written[hash(listing)] + added[hash(listing)] < LISTING_COPIES:
                    parts.append(listing)
                    added[hash(listing)] += 1
            parts.append(entry.data)
        return parts, added

    def _append(self, path: Path, parts: list[bytes]) -> None:
        try:
            write_at(path, self._size, parts)
        except FileNotFoundError:
            raise
        except OSError:
            with suppress(OSError):  # A full disk may have taken a part.
                if self._size:
                    os.truncate(path, self._size)
                else:
                    path.unlink()
            raise
        self._size += sum(map(len, parts))
        self._last_size = self._size

    def _open_segment(self, parts: list[bytes]) -> None:
        opened = datetime.now(timezone.utc).isoformat(timespec="seconds")
        header = storage.journal_line({"type": "header", **self._header, "opened": opened})
        last = self._last_segment
        is_whole = last is not None and last.exists() and last.stat().st_size >= self._last_size
        repeated = [data for kind, data in self._standing.items() if kind == "blocks" or not is_whole]
        path = self.directory / f"{self._attempt}-{self._parts:04d}.segment"
        self.directory.mkdir(parents=True, exist_ok=True)
        self._size = 0
        self._append(path, [header, *repeated, *parts])
        self._segment = path
        self._last_segment = path
        self._opened_at = time.monotonic()
        self._parts += 1
        self.count += 1
        self.news.append((path, False))

    def move_to(self, directory: Path) -> None:
        """Write the further segments into another directory."""
        self.close_segment()
        self.directory = directory

    def close_segment_if_due(self, *, at_checkpoint: bool) -> None:
        is_old = time.monotonic() - self._opened_at >= segment_seconds(self.count, at_checkpoint=at_checkpoint)
        if is_old or self._size >= MAX_SEGMENT_BYTES:
            self.close_segment()

    def close_segment(self) -> None:
        if self._segment is not None:
            self.news.append((self._segment, True))
            self._segment = None

    def close(self) -> None:
        """Flush, and note that the attempt ended in order."""
        self.backlog.note("end")
        self.flush()
        self.close_segment()
