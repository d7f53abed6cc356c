"""How much of the gradient was clipped away between `Observer.step()` and `optimizer.step()`."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from observer.signals.readings import Reading
from observer.summary import Ints

# The most that is read again on an ordinary step.
PROBE_TENSORS = 16
PROBE_VALUES = 1 << 17
AGREEMENT = 0.02  # bfloat16 rounds each clipped value by up to 0.4%, and float16 loses more near zero


class Clipping:
    """Clipping by norm scales all gradients alike, so a few small tensors give the factor.

    Snapshot steps read everything. Once the tensors disagree, as under clipping by value or by layer,
    every step does.
    """

    def __init__(self) -> None:
        self._uneven = False

    def reads_all(self, *, full: bool) -> bool:
        return full or self._uneven

    def probe(self, sizes: Ints, candidates: NDArray[np.bool_], *, full: bool) -> list[int]:
        """Which of the candidates' gradients to read again just before the optimizer uses them."""
        places = np.flatnonzero(candidates)
        if not self.reads_all(full=full):
            places = places[np.argsort(sizes[places], kind="stable")[:PROBE_TENSORS]]
            places = places[: max(np.searchsorted(np.cumsum(sizes[places]), PROBE_VALUES), 1)]
        chosen: list[int] = places.tolist()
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
