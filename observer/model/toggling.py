"""A GAN freezes one network while the other trains. Weights that only wait for their turn are not frozen ones."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn
from torch.optim import Optimizer

from observer.measure.optimizers import held_by

MOST_TURNS = 64  # of other optimizers, after which one whose weights are frozen is no longer waiting


class Toggling:
    def __init__(self) -> None:
        self._turns = 0
        self._trainable: dict[Optimizer, tuple[int, list[nn.Parameter]]] = {}  # as of each optimizer's last turn

    def follow(self, optimizers: Sequence[Optimizer]) -> None:
        """Take note of the optimizers, if they can take turns at all."""
        if len(optimizers) < 2 or all(len(held_by(optimizer)) == 1 for optimizer in optimizers):
            self._trainable = {}
        else:
            self._trainable = {each: self._trainable.get(each) or self._now(each) for each in optimizers}

    def _now(self, optimizer: Optimizer) -> tuple[int, list[nn.Parameter]]:
        return self._turns, [parameter for parameter in held_by(optimizer) if parameter.requires_grad]

    def take_turn(self, optimizer: Optimizer) -> None:
        """Whatever an optimizer has frozen in its own turn is frozen for good."""
        if optimizer in self._trainable:
            self._turns += 1
            self._trainable[optimizer] = self._now(optimizer)

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Have the waiting weights require gradients for a moment."""
        recent = (held for turn, held in self._trainable.values() if self._turns - turn < MOST_TURNS)
        waiting = [parameter for held in recent for parameter in held if not parameter.requires_grad]
        try:
            for parameter in waiting:
                parameter.requires_grad = True
            yield
        finally:
            for parameter in waiting:
                parameter.requires_grad = False
