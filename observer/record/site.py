"""Chooses where a record lives: its directory, and its folder among the files of a host."""

from __future__ import annotations

import tempfile
from collections import deque
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from observer.record import placement, storage
from observer.record.host import Host
from observer.record.identity import Identity


@dataclass(frozen=True)
class Options:
    """The Observer's arguments that concern the record."""

    directory: Path | None = None
    name: str | None = None
    config: dict[str, object] | None = None
    step_key: str | None = None


class Site:
    """After a failure, such as a full disk, each method can be called again, and goes on where it was."""

    def __init__(self, options: Options, host: Host | None, cwd: Path, directory: Path | None = None) -> None:
        self.host = host
        self.directory = directory or options.directory
        self.folder: Path | None = None  # among the host's files; it is `directory` unless the record is elsewhere
        self.is_chosen = False
        self.uploads: deque[tuple[Path, bool]] = deque()  # segments, and whether each is closed
        self._options = options
        self._cwd = cwd
        self._histories: list[Path] = []  # directories whose segments are still to be brought here
        self._has_sent_history = False
        self._spare_parents = [cwd / "observer-runs", Path(tempfile.gettempdir(), "observer-runs")]

    def choose(self, record: Identity) -> Path:
        """The record's directory."""
        if self.is_chosen and self.directory is not None:
            return self.directory
        history = placement.find_record(record, [self._cwd, *([self.host.root] if self.host else [])])
        self._histories = [history] if history else []
        if self.host is not None and self.folder is None:
            if history and history.parent == self.host.files:
                self.folder = history
            else:
                self.folder = placement.claim(self.host.files, record.folder or self._named("observer"))
        # A record outside the working directory may be the original of a copied project, so it stays as it is.
        in_place = history if history and history.is_relative_to(self._cwd) else None
        self.directory = self.directory or self.folder or in_place or self._claim(self._cwd / "observer-runs")
        placement.check_has_room(record, self.directory)
        self.is_chosen = True
        return self.directory

    def choose_another(self) -> Path | None:
        """The next best directory, for when we may not write to the chosen one. None if there is none left."""
        refused = self.directory
        while self.directory == refused:
            if self.folder not in (None, refused) and refused == self._options.directory:
                self.directory = self.folder
            elif not self._spare_parents:
                return None
            else:
                try:
                    self.directory = self._claim(self._spare_parents.pop(0))
                except OSError:
                    continue
        if refused is not None and refused not in self._histories:
            self._histories.append(refused)
        self.is_chosen = True
        return self.directory

    def _claim(self, parent: Path) -> Path:
        return placement.claim(parent.resolve(), self._named(datetime.now().strftime("%Y%m%d-%H%M%S")))

    def _named(self, stem: str) -> str:
        return "-".join(filter(None, (stem, self._options.name)))

    def bring_history(self, record: Identity) -> None:
        """Have the earlier attempts in the record's directory too."""
        while self._histories and self.directory is not None:
            if self._histories[0] != self.directory:
                try:
                    files = placement.files_of(record, self._histories[0])
                except PermissionError:  # A reader lists the steps that are missing.
                    files = []
                for path in files:
                    placement.bring(path, self.directory)
            del self._histories[0]

    def upload(self, record: Identity) -> None:
        """Give the host the earlier attempts that it lacks, and then `uploads`."""
        if self.host is None or self.folder is None or self.directory is None:
            self.uploads.clear()
            return
        if not self._has_sent_history:
            files = placement.files_of(record, self.directory) if len(record.lineage) > 1 else []
            earlier = [path for path in files if storage.attempt_of(path) != record.attempts[-1]]
            is_same_run = self.host.is_resumed and record.run_id == self.host.id
            missing = placement.unsent(earlier) if is_same_run else earlier
            self.uploads.extendleft((path, True) for path in reversed(missing))
            self._has_sent_history = True
        while self.uploads:
            segment, is_closed = self.uploads[0]
            if segment.exists():
                self.host.upload(segment, self.folder, is_closed=is_closed)
            self.uploads.popleft()
