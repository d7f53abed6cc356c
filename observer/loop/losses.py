"""A step's loss is the sum of its backward passes' unscaled losses, unless the user gives another."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from observer.measure.transfer import Deferred, Transfer, is_distributed

Number = float | torch.Tensor
_SCALING = ("MulBackward", "DivBackward", "ToCopyBackward", "MeanBackward", "ViewBackward", "SqueezeBackward")
MOST_SCALINGS = 8
ROUNDING = 1e-6


def held(value: Any) -> Number:
    """A number as it is now, without waiting for a device. The user may go on to change it in place."""
    if not isinstance(value, torch.Tensor):
        return float(value)
    value = value.detach()
    if value.is_cpu and not is_distributed(value):
        return float(value)
    return value.to(torch.promote_types(value.dtype, torch.float32), copy=True).reshape(())  # type: ignore[no-any-return]


@dataclass(eq=False)
class PassLoss:
    """The unscaled loss of one backward pass."""

    value: Number | None  # None where the pass began at tensors that are no loss
    graph: Any = None  # the autograd node behind it


@dataclass(frozen=True, eq=False)
class Part:
    """One backward pass, as a part of what an optimizer's gradients hold."""

    loss: PassLoss
    found_gradient: Number = 1.0  # 0 if it found the gradients of the earlier passes set to zero


def _scaled_nodes(node: Any) -> list[Any]:
    """A node, and those of the tensors of which it is a mere multiple."""
    nodes = [node]
    while type(nodes[-1]).__name__.startswith(_SCALING) and len(nodes) < MOST_SCALINGS:
        parents = [parent for parent, _ in nodes[-1].next_functions if parent is not None]
        if len(parents) != 1:
            break
        nodes += parents
    return nodes


class TurnLoss:
    """Implements `signals.view.Loss`. A given loss that is the last pass's alone gives way to the sum of all."""

    def __init__(self, parts: Sequence[Part], given: Any = None) -> None:
        self._parts = list(parts)
        self._given = None if given is None else held(given)
        last = parts[-1].loss.graph if parts else None
        node = getattr(given, "grad_fn", None)
        is_last_alone = len(parts) > 1 and node is not None and any(node is other for other in _scaled_nodes(last))
        if is_last_alone and all(part.loss.value is not None for part in parts):
            self._given = None
        self.graph = last if self._given is None or node is None else node
        self.parts = len(parts) if self._given is None or node is None else 1

    def with_given(self, given: Any) -> TurnLoss:
        return TurnLoss(self._parts, given)

    def has_parts_of(self, other: TurnLoss) -> bool:
        """Whether both are the same sum, as when two optimizers share all their passes."""
        is_given = self._given is not None
        return not is_given and [part.loss for part in self._parts] == [part.loss for part in other._parts]

    def launch(self, transfer: Transfer) -> Deferred[float] | None:
        given = None if self._given is None else transfer.number(self._given)
        values = [part.loss.value for part in self._parts]
        if len(values) <= (given is not None) or any(value is None for value in values):
            return given
        losses = [transfer.number(value) for value in values if value is not None]
        found = [transfer.number(part.found_gradient) for part in self._parts]

        def total() -> float:
            first = max((place for place, has_found in enumerate(found) if not has_found()), default=0)
            counted = [loss() for loss in losses[first:]]
            return sum(counted) if given is None or _is_last_alone(given(), counted) else given()

        return total


def _is_last_alone(given: float, losses: Sequence[float]) -> bool:
    """Whether a plain number is the last pass's loss, before or after it was divided by the number of passes."""
    if len(losses) < 2:
        return False
    multiple = given / losses[-1] if losses[-1] else math.nan
    is_whole = 0.5 < multiple < 4096 and math.isclose(multiple, round(multiple), rel_tol=ROUNDING)
    return given == losses[-1] or (is_whole and round(multiple) >= len(losses))
