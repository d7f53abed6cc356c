"""Looks inside torch optimizers, and the objects that wrap them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer

MASTERS: WeakKeyDictionary[Optimizer, dict[int, nn.Parameter]] = WeakKeyDictionary()
"""For each optimizer that steps master copies, the model's weight by the `id` of its master."""


def held_by(optimizer: Optimizer) -> list[nn.Parameter]:
    return list(chain.from_iterable(group["params"] for group in optimizer.param_groups))


def attributes(optimizers: Sequence[Any], name: str) -> list[Any]:
    """An attribute of those optimizers that have it. A model may have an optimizer for each parameter."""
    return [value for value in map(getattr, optimizers, repeat(name), repeat(None)) if value is not None]


def weights_of(optimizer: Optimizer, held: list[nn.Parameter]) -> list[nn.Parameter]:
    """The model's weights that some of an optimizer's tensors are, or are the masters of."""
    masters = MASTERS.get(optimizer)
    return [masters.get(id(tensor), tensor) for tensor in held] if masters else held


def states_of(
    optimizers: Sequence[Optimizer], parameters: Sequence[nn.Parameter]
) -> Iterator[tuple[int, dict[str, Any], dict[str, Any]]]:
    """The place, parameter group and state of each of the parameters that an optimizer steps."""
    place = {id(parameter): index for index, parameter in enumerate(parameters)}
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for tensor, weight in zip(group["params"], weights_of(optimizer, group["params"]), strict=True):
                if id(weight) in place:
                    yield place[id(weight)], group, optimizer.state.get(tensor, {})


def is_two_pass(wrapper: Any) -> bool:
    """Whether it moves the weights aside for a second backward pass, and back before the step, as SAM does."""
    return hasattr(type(wrapper), "first_step")


def is_schedule_free(wrapper: Any) -> bool:
    """Whether it swaps other values into the weights, for its inner optimizer's step and for evaluation."""
    return "train_mode" in vars(wrapper)


def is_in_eval_mode(optimizer: Any) -> bool:
    """Whether a schedule-free optimizer has put its average in place of the weights."""
    return getattr(optimizer, "train_mode", optimizer.param_groups[0].get("train_mode")) is False


def wrapped_by(wrapper: Any) -> Any:
    """The optimizer to which an object leaves the step; None if it takes the step itself, where hooks see it."""
    if (inner := getattr(wrapper, "optimizer", None)) is not None and inner is not wrapper:
        return inner
    if hasattr(getattr(type(wrapper), "step", None), "hooked") and not is_two_pass(wrapper):
        return None
    if not hasattr(wrapper, "param_groups"):
        return None
    parts = getattr(wrapper, "__dict__", {}).values()
    inners = {id(part): part for part in parts if hasattr(type(part), "step") and hasattr(part, "param_groups")}
    return inners.popitem()[1] if len(inners) == 1 else None


def layers_of(optimizer: Any) -> list[Any]:
    """An optimizer as it was given, and each that it wraps in turn."""
    layers = [optimizer]
    while (inner := wrapped_by(layers[-1])) is not None and not any(inner is layer for layer in layers):
        layers.append(inner)
    return layers
