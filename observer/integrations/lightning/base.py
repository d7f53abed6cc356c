"""What the two Lightning callbacks share."""

from __future__ import annotations

from typing import Any

from lightning.pytorch import Callback, Trainer

from observer.compat import other_callback_bases


class AnyCallback(Callback, *other_callback_bases()):  # type: ignore[misc]
    """A callback that the trainers of both `lightning` and `pytorch_lightning` accept."""


def scaler_of(trainer: Trainer) -> Any:
    return getattr(trainer.precision_plugin, "scaler", None)


def uses_deepspeed(trainer: Trainer) -> bool:
    return any(kind.__name__ == "DeepSpeedStrategy" for kind in type(trainer.strategy).__mro__)
