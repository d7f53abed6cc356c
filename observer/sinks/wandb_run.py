"""What the sinks ask of a W&B run, other than rows."""

from __future__ import annotations

import json
import sys
from typing import Any

from observer.credentials import masked


def active_run() -> Any:
    """The run of `wandb.init()`, or None. There can be none if wandb was never imported."""
    return getattr(sys.modules.get("wandb"), "run", None)


def is_finished(run: Any) -> bool:
    return bool(getattr(run, "_is_finished", False))


def config_of(run: Any) -> dict[str, Any]:
    """A run's settings as plain JSON values, without W&B's own, and with their credentials masked."""
    settings = {key: value for key, value in run.config.as_dict().items() if key != "_wandb"}
    return masked(json.loads(json.dumps(settings, default=str), parse_constant=str))


def next_step_of(run: Any, axis: str) -> int:
    """The step after the last that a resumed run has charted on an axis; 0 for any other run."""
    last = run.summary.get(axis) if not run.disabled and run.resumed else None
    return int(last) + 1 if isinstance(last, int | float) and 0 <= last < 2**53 else 0
