"""What an Observer watches."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from observer.groups import Grouper, Groups, labels
from observer.groups.matching import Classes, Targets
from observer.groups.tree import join
from observer.measure.meter import Meter, holds_data
from observer.records import TOTAL, Block
from observer.trouble import SetupError, Trouble


def _listed(given: Any) -> list[Any]:
    if isinstance(given, dict):
        return list(given.values())
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def innermost(optimizer: Any) -> Optimizer:
    """The optimizer inside wrappers such as Accelerate's and Lightning's. Only it runs step hooks."""
    given = optimizer
    while (inner := getattr(optimizer, "optimizer", None)) is not None and inner is not optimizer:
        optimizer = inner
    if not isinstance(optimizer, Optimizer):
        raise SetupError(f"`optimizer` must be a torch optimizer or a list of them, and is a {type(given).__name__}.")
    return optimizer


@dataclass(eq=False)
class Subject:
    """The user's objects, as they are now. An Observer's attributes of these names are kept here."""

    trouble: Trouble
    model: nn.Module | None = None
    optimizer: Any = None
    scheduler: Any = None
    dataset: Any = None
    target_modules: Targets = None
    no_split_classes: Classes = None
    scaler: Any = None
    include_frozen: bool = False
    _grouper: Grouper = field(default_factory=Grouper)

    def check(self, *, names: bool) -> None:
        """Raise for any mistake that shows already; with `names`, also for a target or class that matches nothing."""
        self.optimizers()
        if self.scaler is not None and not isinstance(self.scaler, torch.amp.GradScaler):
            raise SetupError(f"`scaler` must be a torch.amp.GradScaler, and is a {type(self.scaler).__name__}.")
        if self.model is not None and (names or not isinstance(self.model, nn.Module)):
            self.groups("both")

    def groups(self, strategy: str, no_split_classes: Classes = None) -> Groups:
        if not isinstance(self.model, nn.Module):
            found = "has no model" if self.model is None else f"was given a {type(self.model).__name__} as its model"
            raise SetupError(
                f"The Observer {found}. Pass a torch.nn.Module: Observer(model), or observer.model = model."
            )
        classes = self.no_split_classes if no_split_classes is None else no_split_classes
        return self._grouper.groups(self.model, strategy, classes, self.target_modules, self.include_frozen)

    def meter(self, groups: Groups) -> Meter:
        """A meter for tensors that line up with the groups' parameters."""
        return Meter(self.trouble)

    def wrappers(self) -> list[tuple[Any, Optimizer]]:
        """Each optimizer as given and unwrapped; if none was given, the schedulers'."""
        given = _listed(self.optimizer) or [each for each in _listed(self.scheduler) if hasattr(each, "optimizer")]
        return [(each, innermost(each)) for each in given]

    def optimizers(self) -> list[Optimizer]:
        return list({id(inner): inner for _, inner in self.wrappers()}.values())

    def active_scaler(self) -> Any:
        """The GradScaler that was given, or that Accelerate's optimizer holds; None if it is disabled."""
        for scaler in (self.scaler, *(getattr(each, "scaler", None) for each in _listed(self.optimizer))):
            if isinstance(scaler, torch.amp.GradScaler) and scaler.is_enabled():
                return scaler
        return None

    def describe(self, groups: Groups) -> tuple[Block, ...]:
        """The facts about each block that findings need."""
        optimizers = self.optimizers()
        held = [group["params"] for optimizer in optimizers for group in optimizer.param_groups]
        number_of = {id(parameter): number for number, parameters in enumerate(held) for parameter in parameters}
        blocks = [group for group in groups.filled if group.name != TOTAL]
        described = []
        for group, label in zip(blocks, labels([group.name for group in blocks]), strict=True):
            own = [groups.parameters[index] for index in group.members]
            left_out = {id(each) for each in own if optimizers and each.requires_grad and id(each) not in number_of}
            described.append(
                Block(
                    group.name,
                    label,
                    "Parameter" if group.attribute else group.node.kind,
                    sum(each.numel() for each in own if holds_data(each)),
                    str(max((each.dtype for each in own), key=lambda dtype: torch.finfo(dtype).eps)).removeprefix(
                        "torch."
                    ),
                    any(each.requires_grad for each in own),
                    tuple(sorted({number_of[id(each)] for each in own if id(each) in number_of})),
                    tuple(_names(group.node.walk(), left_out)) if left_out else (),
                )
            )
        return tuple(described)


def _names(nodes: Iterable[Any], wanted: set[int]) -> list[str]:
    return [join(node.path, name) for node in nodes for name, own in node.own.items() if wanted & set(map(id, own))]
