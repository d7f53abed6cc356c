"""How much of the gradient was clipped away between its reading and `optimizer.step()`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from observer.measure.optimizers import MASTERS
from observer.measure.readings import Reading
from observer.record.data import SCALAR, TOTAL, Figures
from observer.record.metrics import Metric, scalar
from observer.signals.base import Handles, Results, Series, Signal

if TYPE_CHECKING:
    import torch
    from torch.optim import Optimizer

    from observer.measure.meter import Tensors
    from observer.model.groups import Groups
    from observer.signals.view import StepView
    from observer.summary import Ints

# The most that is read again on an ordinary step.
PROBE_TENSORS = 16
PROBE_VALUES = 1 << 17
AGREEMENT = 0.02  # bfloat16 rounds each clipped value by up to 0.4%, and float16 loses more near zero


def smallest_gradients(gradients: Tensors, sizes: Ints, *, is_sharded: bool) -> Tensors:
    """A few small gradients, with None in place of the rest. Those with a negative size are passed over."""
    probe: list[torch.Tensor | None] = [None] * len(gradients)
    order = sizes.argsort(kind="stable")
    tensors = values = 0
    for index in order[np.count_nonzero(sizes < 0) :].tolist():
        # The ranks of a sharded model must choose alike, whichever has a gradient.
        if gradients[index] is not None or is_sharded:
            tensors += 1
            values += sizes.item(index)
            if tensors > 1 and (tensors > PROBE_TENSORS or values >= PROBE_VALUES):
                break
            probe[index] = gradients[index]
    return probe


class Clipping(Signal):
    """Clipping by norm scales all gradients alike, so a few small tensors give the factor.

    Snapshots read all tensors. Once those disagree, as under clipping by value or by layer, every step does.
    """

    subject = "the clipping"
    is_by_parameter = True
    metrics = (
        scalar("clip_factor", "Clip factor"),
        Metric(
            "gradient",
            "clipped_norm",
            "norm after clipping",
            every_step=True,
            chart="Gradient norm after clipping",
            label="after_clipping",
            total_only=True,
        ),
    )
    _is_uneven = False

    def before_optimizer(self, step: StepView, optimizer: Optimizer) -> Handles:
        turn = step.turns.get(optimizer) or step.turns.get(None)
        if turn is None or turn.is_labelled:
            return {}
        if step.is_two_pass or optimizer in MASTERS:  # the optimizer has other gradients than those that were read
            return {}
        reads_all = step.is_snapshot or self._is_uneven
        candidates = step.held_by([optimizer])
        if reads_all:  # clipping also reaches what no optimizer holds
            candidates = candidates | ~step.held_by(step.optimizers)
        gradients: Tensors = step.groups.gradients()
        if not candidates.all():
            gradients = [each if is_ours else None for each, is_ours in zip(gradients, candidates, strict=True)]
        if not reads_all:
            is_sharded = step.meter.shard_group is not None
            gradients = smallest_gradients(gradients, np.where(candidates, step.sizes, -1), is_sharded=is_sharded)
        return {"clipped": step.unscaler.read(step.groups, gradients, step.transfer)}

    def finish(self, results: Results, groups: Groups) -> Iterator[Series]:
        if results["after_clipping"]:
            return
        if "clipped" in results and (factor := self._factor(results["gradient"], results["clipped"])) is not None:
            yield Series(SCALAR, "clip_factor", factor)
            if (norms := results["gradient"].group_norms(groups)).groups[:1] == (TOTAL,):
                yield Series("gradient", "clipped_norm", Figures((TOTAL,), norms.values[:1] * factor))

    def _factor(self, before: Reading, after: Reading) -> float | None:
        """The total norm after clipping over that before; None where it cannot be seen."""
        seen = (before.sizes > 0) & (after.sizes > 0) & (before.norms != 0)
        was, now = before.norms[seen], after.norms[seen]
        if not len(was) or not (np.isfinite(before.norms).all() and np.isfinite(now).all()):
            return None
        factor = math.hypot(*now.tolist()) / math.hypot(*was.tolist())
        if np.abs(now / was - factor).max() > AGREEMENT * factor:
            self._is_uneven = True
            if seen.sum() != np.count_nonzero(before.norms):
                return None
        # A norm from a summary and one from a sum of squares differ in their last bits.
        return 1.0 if abs(factor - 1) < 1e-7 else factor
