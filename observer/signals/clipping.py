"""How much of the gradient was clipped away between `Observer.step()` and `optimizer.step()`."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from observer.signals.readings import Reading

PROBE_BUDGET = 1 << 17  # values read again on an ordinary step
AGREEMENT = 0.02  # bfloat16 rounds each clipped value by up to 0.4%, and float16 loses more near zero


class Clipping:
    """Clipping by norm scales all gradients alike, so a few small tensors give the factor.

    Snapshot steps read everything. Once the tensors disagree, as under clipping by value or by layer,
    every step does.
    """

    def __init__(self) -> None:
        self._uneven = False

    def probe(
        self, parameters: Sequence[nn.Parameter], sizes: Sequence[int], *, full: bool
    ) -> list[torch.Tensor | None]:
        """The gradients to read again just before the optimizer uses them."""
        if full or self._uneven:
            return [parameter.grad for parameter in parameters]
        chosen: list[torch.Tensor | None] = [None] * len(parameters)
        spent = 0
        for rank, index in enumerate(np.argsort(sizes, kind="stable")[:32].tolist()):
            spent += sizes[index]
            if rank and spent > PROBE_BUDGET:
                break
            chosen[index] = parameters[index].grad
        return chosen

    def factor(self, before: Reading, after: Reading) -> float | None:
        """The total norm after over that before; None where it cannot be seen."""
        seen = (before.sizes > 0) & (after.sizes > 0) & (before.norms != 0)
        was, now = before.norms[seen], after.norms[seen]
        if not len(was) or not (np.isfinite(before.norms).all() and np.isfinite(now).all()):
            return None
        factor = math.hypot(*now) / math.hypot(*was)
        everything = seen.sum() == np.count_nonzero(before.norms)
        if np.abs(now / was - factor).max() > AGREEMENT * factor:
            self._uneven = True
            if not everything:
                return None
        # A norm from a summary and one from a sum of squares differ in their last bits.
        return 1.0 if abs(factor - 1) < 1e-7 else factor
