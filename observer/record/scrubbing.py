"""Earlier releases wrote text of the data, and the credentials of a config, into a record. No copy takes them along."""

from __future__ import annotations

from pathlib import Path

from observer.credentials import masked
from observer.record import storage
from observer.record.profiles import without_text


def needs_scrubbing(file: Path) -> bool:
    """Whether a file is a journal of an earlier release, whose headers named no host, with a profile or a config."""
    if file.suffix == ".arrows" or "host" in storage.header_of(file):
        return False
    try:
        return any(entry and entry["type"] in ("dataset", "config") for entry in storage.read_journal(file))
    except storage.LimitError:
        return False


def copy_scrubbed(source: Path, target: Path) -> None:
    """Copy a journal line by line. A batch has no line with a right checksum, so it passes as it is."""
    with source.open("rb") as old, target.open("wb") as new:
        for line in old:
            entry = storage.parse_line(line) or {}
            if entry.get("type") == "dataset":
                line = storage.journal_line(entry | {"profile": without_text(entry["profile"])})
            elif entry.get("type") == "config":
                line = storage.journal_line(entry | {"config": masked(entry["config"])})
            new.write(line)
