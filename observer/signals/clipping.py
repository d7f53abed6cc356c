"""How much of the gradient was clipped away between `Observer.step()` and `optimizer.step()`."""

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

    from observer.loop.step import Step
    from observer.model.groups import Groups

# The most that is read again on an ordinary step.
PROBE_TENSORS = 16
PROBE_VALUES = 1 << 17
AGREEMENT = 0.02  # bfloat16 rounds each clipped value by up to 0.4%, and float16 loses more near zero


class Clipping(Signal):
    """Clipping by norm scales all gradients alike, so a few small tensors give the factor.

    Snapshots read all tensors. Once those disagree, as under clipping by value or by layer, every step does.
    """

    subject = "the clipping"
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

    def before_optimizer(self, step: Step, optimizer: Optimizer) -> Handles:
        if step.after_clipping or not step.read_for & {None, optimizer}:
            return {}
        if step.is_two_pass or optimizer in MASTERS:  # the optimizer has other gradients than those that were read
            return {}
        reads_all, candidates = step.is_snapshot or self._is_uneven, step.held_by([optimizer])
        if reads_all:  # clipping also reaches what no optimizer holds
            candidates = candidates | ~step.held_by(step.optimizers)
        places, parameters = np.flatnonzero(candidates), step.groups.parameters
        probe: list[torch.Tensor | None] = [None] * len(parameters)
        tensors = values = 0
        for index in (places if reads_all else places[step.sizes[places].argsort(kind="stable")]).tolist():
            # The ranks of a sharded model must choose alike, whichever has a gradient.
            if (gradient := parameters[index].grad) is not None or step.meter.shard_group is not None:
                tensors, values = tensors + 1, values + step.sizes.item(index)
                if not reads_all and tensors > 1 and (tensors > PROBE_TENSORS or values >= PROBE_VALUES):
                    break
                probe[index] = gradient
        return {"clipped": step.scale.read(step.groups, probe, step.transfer)}

    def finish(self, results: Results, groups: Groups) -> Iterator[Series]:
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
