"""What the record needs of a tracker that keeps a run's files."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Protocol


class Host(Protocol):
    """One run of a tracker. Two hosts of the same run are equal. The writer's thread calls the methods."""

    @property
    def files(self) -> Path:
        """The local folder of the run's files, resolved."""

    @property
    def root(self) -> Path:
        """The folder below which the tracker keeps its runs. A project that was moved is looked for there."""

    @property
    def id(self) -> str:
        """Stays the same when the run is resumed."""

    @property
    def title(self) -> str:
        """The run's name for display; empty if it has none."""

    @property
    def is_resumed(self) -> bool:
        """Whether the run continues an earlier one of the same `id`."""

    @property
    def is_online(self) -> bool:
        """Whether what is uploaded reaches a server, so that a resumed run need not send it again."""

    def config(self) -> dict[str, Any]:
        """The run's settings, as plain JSON values without credentials."""

    def upload(self, segment: Path, folder: Path, *, is_closed: bool) -> None:
        """Take a segment into `folder`, which is among `files`. Called when it is opened, and when it is closed."""
