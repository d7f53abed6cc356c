"""Finds the run that a path names."""

from __future__ import annotations

import os
from pathlib import Path

from observer import storage
from observer.runs.record import read_record
from observer.runs.run import Run, RunError


def load(source: str | os.PathLike[str] | Run) -> Run:
    """Read a run from its record's directory, or from the W&B run folder that holds the record."""
    if isinstance(source, Run):
        return source
    path = Path(source).expanduser()
    for directory in (path, path / "observer", path / "files" / "observer"):
        if storage.segments(directory):
            home = directory.resolve().parent
            return read_record(directory, home.parent.name.rpartition("-")[2] if home.name == "files" else "")
    raise RunError(f"{path} holds no record." if path.exists() else f"{path} does not exist.")
