"""What reading a run raises."""

from __future__ import annotations

import difflib
from collections.abc import Collection
from typing import Any


class RunError(ValueError):
    """A source cannot be read as a run. The message is one line that names the cause."""


def missing(what: str, wanted: object, known: Collection[Any]) -> KeyError:
    """The error for a name or a step that a run lacks, with some that it has."""
    names = [str(name) for name in known]
    if len(names) > 24:
        names = [*(difflib.get_close_matches(str(wanted), names, 8, 0.3) or names[:8]), "..."]
    return KeyError(f"The run has no {what} {wanted!r}. It has: {', '.join(names) or 'none'}.")
