"""Buffers that hold what they cannot have been meant to, at snapshots. Each rank reads its own."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from observer.signals.base import Handles, Options
from observer.signals.evidence import Evidence, declare

if TYPE_CHECKING:
    from observer.signals.view import StepView

_STATISTICS = ("running_mean", "running_var")
# Rotary frequencies fall from about 1, or from 1 over a factor that stretches the context.
HIGHEST_FREQUENCY = (1e-4, 1e2)
LARGEST = 1 << 20  # values in a buffer that is read; larger ones are masks and caches


class Buffers(Evidence):
    subject = "the buffers"
    metrics = declare(
        broken_buffer="1 for each running statistic that is not finite, and for any other buffer that gained a NaN",
        broken_frequencies="the highest value of each table of rotary frequencies that cannot be right",
    )

    def __init__(self, options: Options) -> None:
        self._were_sound: set[str] = set()

    def step_began(self, step: StepView) -> Handles:
        if not step.is_snapshot:
            return {}
        import torch

        from observer.measure.meter import Meter
        from observer.model.tree import join

        buffers = {
            join(node.path, name): buffer
            for node in step.groups.root.walk()
            for name, buffer in node.module._buffers.items()
            if type(buffer) is torch.Tensor and buffer.is_floating_point() and not buffer.is_meta
            if 0 < buffer.numel() <= LARGEST
        }
        if not buffers:
            return {}
        reading = Meter(step.errors).read(list(buffers.values()), step.transfer)
        tables = {
            path: [step.transfer.number(limit) for limit in buffer.float().aminmax()]
            for path, buffer in buffers.items()
            if path.rpartition(".")[2] == "inv_freq" and buffer.dim() == 1
        }
        paths = list(buffers)
        return {
            "broken_buffer": lambda: self._broken(dict(zip(paths, reading().norms.tolist(), strict=True))),
            "broken_frequencies": lambda: {
                path: high()
                for path, (low, high) in tables.items()
                if not (low() >= 0 and HIGHEST_FREQUENCY[0] <= high() <= HIGHEST_FREQUENCY[1])
            },
        }

    def _broken(self, norms: dict[str, float]) -> dict[str, float]:
        """A mask may hold infinities, and a NaN from the start may mean "not set yet"."""
        self._were_sound |= {path for path, norm in norms.items() if math.isfinite(norm)}
        return {
            path: 1.0
            for path, norm in norms.items()
            if not math.isfinite(norm)
            if path.endswith(_STATISTICS) or (math.isnan(norm) and path in self._were_sound)
        }
