"""The true gradient: accumulated, unscaled and not yet clipped."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from observer.measure.optimizers import MASTERS
from observer.record.data import SCALAR
from observer.record.metrics import HISTOGRAM, Metric, histograms, scalar
from observer.signals.base import Handles, Results, Series, Signal

if TYPE_CHECKING:
    from observer.loop.step import Step, Turn
    from observer.model.groups import Groups


class Gradient(Signal):
    subject = "the gradients"
    metrics = (
        Metric("gradient", "norm", "norm", every_step=True, chart="Gradient norm", label="after_clipping"),
        histograms("gradient", "after_clipping"),
        scalar("skipped", "Skipped steps"),
    )

    def gradients_ready(self, step: Step, turn: Turn) -> Handles:
        """In one optimizer's turn, read its gradients; in the first turn also those that no optimizer holds."""
        keep = np.ones(len(step.groups.parameters), np.bool_)
        if turn.optimizer is not None:
            keep = step.held_by([turn.optimizer])
            if len(step.read_for) == 1:
                keep = keep | ~step.held_by(step.optimizers)
        elif step.stepped:  # inside backward, and those gradients were read there
            keep = ~step.held_by(list(step.stepped))
        if (early := turn.early) is not None:
            return {"gradient": lambda: early.reading().restricted(keep.tolist())}
        gradients = step.groups.gradients()
        if turn.after_clipping and step.scale.current() is None:  # the model's may be gone once masters have theirs
            stepping = [turn.optimizer] if turn.optimizer else step.optimizers
            if len(stepping) == 1 and stepping[0] in MASTERS and all(gradient is None for gradient in gradients):
                gradients = step.gradients_of(stepping[0])
        if not keep.all():
            gradients = [gradient if kept else None for gradient, kept in zip(gradients, keep, strict=True)]
        return {"gradient": step.scale.read(step.groups, gradients, step.transfer, summaries=step.is_snapshot)}

    def finish(self, results: Results, groups: Groups) -> Iterator[Series]:
        yield Series(SCALAR, "skipped", float(results["skipped"]))
        yield Series(SCALAR, "after_clipping", float(results["after_clipping"]))
        yield Series("gradient", HISTOGRAM, results["gradient"].group_summaries(groups))
        yield Series("gradient", "norm", results["gradient"].group_norms(groups))
