"""Finds a record again after a resume, and brings its files to where they are needed."""

from __future__ import annotations

import errno
import os
import shutil
import uuid
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path

from observer.record import storage
from observer.record.attempts import Attempts
from observer.record.identity import Identity
from observer.record.scrubbing import copy_scrubbed, needs_scrubbing

_REFUSALS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST)


def is_refusal(error: OSError) -> bool:
    """Whether an error says that we may not write there. Other errors, such as a full disk, may pass."""
    return error.errno in _REFUSALS


def claim(parent: Path, name: str) -> Path:
    """Make a new directory, whoever else is making one of that name."""
    parent.mkdir(parents=True, exist_ok=True)
    numbers = count(2)
    directory = parent / name
    while True:
        with suppress(FileExistsError):
            directory.mkdir()
            return directory
        directory = parent / f"{name}-{next(numbers)}"


def find_record(record: Identity, bases: Iterable[Path]) -> Path | None:
    """Where a record is now. The project may have been copied or moved, so its place below each base comes first."""
    if record.directory is None:
        return None
    saved = Path(record.directory)
    tails = [Path(*saved.parts[start:]) for start in range(1, len(saved.parts))]
    for directory in (*(base / tail for base in bases for tail in tails), saved):
        with suppress(PermissionError):
            attempts = Attempts(storage.segments(directory))
            if record.id in map(attempts.id_of, attempts.headers):
                return directory.resolve()
    return None


def files_of(record: Identity, directory: Path) -> list[Path]:
    """The files of a record's attempts, without those of other runs and branches in the same directory."""
    attempts = Attempts(storage.segments(directory))
    own = {name for name in record.attempts if attempts.id_of(name) in (None, record.id)}
    if intact := list(filter(attempts.id_of, own)):
        own.update(name for name, _ in attempts.chain(min(intact)))
    return [path for path in sorted(storage.record_files(directory)) if storage.attempt_of(path) in own]


def check_has_room(record: Identity, directory: Path) -> None:
    """All records of format 1 have the same file names, so a directory can hold only one of them."""
    if "" in record.attempts:
        old = Attempts(path for path in storage.segments(directory) if not storage.attempt_of(path))
        if old.id_of("") not in (None, record.id):
            raise FileExistsError(errno.EEXIST, "It holds another record of format 1")


def bring(source: Path, directory: Path) -> None:
    """Have a file of a record in another directory too. It appears there whole, or not at all."""
    target = directory / source.name
    source = source.resolve()
    if target.is_symlink() or not target.exists() or target.stat().st_size < source.stat().st_size:
        draft = directory / f".{uuid.uuid4().hex}.tmp"  # Two branches may bring the same file at once.
        try:
            _copy(source, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def _copy(source: Path, target: Path) -> None:
    if needs_scrubbing(source):
        copy_scrubbed(source, target)
        return
    try:
        os.link(source, target)  # A long run's history is large, and a closed segment never changes.
    except OSError:
        shutil.copyfile(source, target)


def unsent(files: Iterable[Path]) -> list[Path]:
    """What the latest attempt among some files may have failed to upload: its last two segments, unless it ended."""
    written = sorted((path for path in files if path.suffix != ".arrows"), key=storage.segment_order)
    last = [path for path in written[-2:] if storage.attempt_of(path) == storage.attempt_of(written[-1])]
    if last:
        with last[-1].open("rb") as file:
            end = storage.journal_line({"type": "end"})
            file.seek(max(last[-1].stat().st_size - len(end), 0))
            return [] if file.read() == end else last
    return []
