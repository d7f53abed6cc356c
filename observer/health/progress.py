"""Where each block stands in its schedule, and whether it moves. Several rules need to know."""

from __future__ import annotations

import numpy as np

from observer.health.frame import Frame
from observer.health.memory import History

NORM_ERROR = 1e-6  # two ways of reading the same weights may differ by this much


class Progress:
    """Made once for each step that was taken."""

    def __init__(self, frame: Frame) -> None:
        memory, lr, weight = frame.memory, frame.lr, frame.weight
        self.peak_lr, self.last_lr = memory.array("peak lr"), memory.array("last positive lr")
        np.fmax(self.peak_lr, lr, out=self.peak_lr)
        # In a warm-up or late in a decay, small gradients and updates are to be expected.
        self.steady = (lr > 0) & (lr >= self.peak_lr / 2) & ~(lr > self.last_lr)
        np.copyto(self.last_lr, lr, where=lr > 0)
        self.converging = bool(frame.total("gradient") < 0.1 * History(memory, "total", per_block=False).usual[0])

        # The weight norm also shows changes made outside the optimizer's step.
        anchor, previous = memory.array("anchor weight"), memory.array("previous weight")
        drifted = np.abs(weight - anchor) > NORM_ERROR * anchor
        self.moves = drifted | (frame.update > 0)
        # Snapshots and other steps read the norm in their own ways, so either of two earlier values may match.
        self.same_norm = np.minimum(np.abs(weight - previous), np.abs(weight - anchor)) <= 1e-13 * previous
        previous[:] = weight
        np.copyto(anchor, weight, where=drifted | np.isnan(anchor))
        np.copyto(anchor, np.nan, where=frame.update > 0)  # the next norm will differ, for a reason already counted
        first_move = memory.stamps("first move")
        np.fmin(first_move, frame.step, out=first_move, where=self.moves)
        self.never_moved = np.isnan(first_move)
