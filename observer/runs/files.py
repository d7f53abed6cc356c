"""Reads and writes files, with errors that name them."""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from observer.runs.errors import RunError


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Turns an `OSError` into a `RunError` that names its file, or else `what`."""
    try:
        yield
    except OSError as error:
        raise RunError(f"{error.filename or what} cannot be read: {error.strerror or error}.") from error


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file; empty if the file holds another kind of value."""
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise RunError(f"{path} is not valid JSON: {error}") from error
    return content if isinstance(content, dict) else {}


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Where to write what takes the place of `path` once it is whole, so that a failure leaves the old file."""
    if path.exists() and not path.is_file():  # a pipe or a device
        yield path
        return
    target = path.resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield draft
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        draft.unlink(missing_ok=True)
