"""A W&B run as the host of a record."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from observer import compat
from observer.record.placement import bring
from observer.trackers.wandb import runs


@dataclass(frozen=True)
class WandbFiles:
    """Implements `record.host.Host`."""

    run: Any

    @property
    def files(self) -> Path:
        return Path(self.run.dir).resolve()

    @property
    def root(self) -> Path:
        return Path(self.run.settings.root_dir)

    @property
    def id(self) -> str:
        return str(self.run.id)

    @property
    def title(self) -> str:
        return self.run.name or ""

    @property
    def is_resumed(self) -> bool:
        return bool(self.run.resumed)

    @property
    def is_online(self) -> bool:
        return not self.run.offline

    def config(self) -> dict[str, Any]:
        return runs.config_of(self.run)

    def upload(self, segment: Path, folder: Path, *, is_closed: bool) -> None:
        """Have W&B upload a segment once.

        An offline run is also told of an open segment, for `wandb sync` after a crash. Online, wandb 0.19 would then
        send it twice.
        """
        if runs.is_finished(self.run):
            return
        folder.mkdir(parents=True, exist_ok=True)
        if is_closed:
            bring(segment, folder)
        elif segment.parent != folder:
            with suppress(OSError):  # Without symbolic links, the run's folder gets the segment when it is closed.
                (folder / segment.name).symlink_to(segment)
        if is_closed or self.run.offline:
            path = Path(self.run.dir, folder.name, segment.name)
            compat.save_file(self.run, path, "now" if is_closed else "end")
