"""Hooks that tell when an optimizer is about to use its gradients, and when it has stepped."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from traceback import walk_stack
from types import FrameType
from typing import Any, NamedTuple, Protocol

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from observer.errors import ErrorPolicy
from observer.loop.forward import is_capturing
from observer.loop.methods import wrap_method
from observer.measure.eager import eager
from observer.measure.optimizers import held_by, is_schedule_free, layers_of

_STEP_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__
_FRAMEWORKS = ("accelerate.", "lightning.", "pytorch_lightning.", "lightning_fabric.")  # their wrappers move no weight


def step_depth(optimizer: Optimizer) -> int:
    """How many calls of an optimizer's `step` are under way. A subclass's `super().step()` fires hooks again.

    The stack says so reliably, where a counter would go wrong after a step that raised.
    """
    frame: FrameType | None = sys._getframe()
    depth = 0
    while frame is not None:
        depth += frame.f_code is _STEP_WRAPPER and frame.f_locals.get("self") is optimizer
        frame = frame.f_back
    return depth


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def may_step_in_backward(optimizers: Sequence[Optimizer]) -> bool:
    """Whether each of several optimizers has one parameter, or a parameter has the hook from which one would step."""
    held = list(map(held_by, optimizers))
    if len(held) > 1 and all(len(parameters) == 1 for parameters in held):
        return True
    return any(parameter._post_accumulate_grad_hooks for parameters in held for parameter in parameters)


def _outer_wrapper(candidates: Iterable[Any], optimizer: Optimizer) -> Any:
    """The first that wraps an optimizer, shares its parameter groups and may move weights itself; or None."""
    for wrapper in candidates:
        if (
            wrapper is not optimizer
            and hasattr(type(wrapper), "step")
            and not type(wrapper).__module__.startswith(_FRAMEWORKS)
            and hasattr(wrapper, "__dict__")
            and hasattr(wrapper, "param_groups")
            and layers_of(wrapper)[-1] is optimizer
        ):
            return wrapper
    return None


def _callers() -> list[Any]:
    """The objects whose methods named like a step are under way, the outermost first."""
    frames = [frame for frame, _ in walk_stack(sys._getframe()) if "step" in frame.f_code.co_name]
    return [frame.f_locals.get("self") for frame in reversed(frames)]


class _Patch(NamedTuple):
    """A hook on the `step` of a wrapper, which has none of its own."""

    wrapper: Any
    remove: Callable[[], None]


class Listener(Protocol):
    def before_optimizer(self, optimizer: Optimizer, loss: Any) -> None:
        """The optimizer is about to use its gradients. Only a closure gives a loss."""

    def after_optimizer(self, optimizer: Optimizer) -> None: ...

    def after_wrapper(self) -> None:
        """The `step` of a wrapper such as Lookahead has returned."""


class OptimizerHooks:
    """Tells a listener of each step of some optimizers, once."""

    def __init__(self, listener: Listener, errors: ErrorPolicy) -> None:
        self._before, self._after_wrapper = eager(listener.before_optimizer), eager(listener.after_wrapper)
        self._after, self._errors = listener.after_optimizer, errors
        self._handles: dict[Optimizer, list[RemovableHandle]] = {}
        self._patches: dict[Optimizer, _Patch] = {}
        self.in_wrapper: set[Optimizer] = set()  # those whose wrapper's `step` is under way

    @property
    def optimizers(self) -> list[Optimizer]:
        return list(self._handles)

    @property
    def wrappers(self) -> list[Any]:
        return [patch.wrapper for patch in self._patches.values()]

    def follow(self, pairs: Sequence[tuple[Any, Optimizer]]) -> None:
        """Have hooks on these optimizers, each as it was given and unwrapped, and on no others."""
        for optimizer in self._handles.keys() - [optimizer for _, optimizer in pairs]:
            for handle in self._handles.pop(optimizer):
                handle.remove()
            if optimizer in self._patches:
                self._patches.pop(optimizer).remove()
        for given, optimizer in pairs:
            if optimizer not in self._handles:
                before, after = optimizer.register_step_pre_hook, optimizer.register_step_post_hook
                self._handles[optimizer] = [before(self._inner_pre_hook), after(self._post_hook)]
                self._patch(layers_of(given), optimizer)

    def find_wrapper(self, optimizer: Optimizer) -> bool:
        """During an optimizer's step, hook a wrapper that has called it and was not given; say if there is one."""
        return optimizer not in self._patches and self._patch(_callers(), optimizer)

    def _patch(self, candidates: Iterable[Any], optimizer: Optimizer) -> bool:
        if (wrapper := _outer_wrapper(candidates, optimizer)) is not None:
            self._patches[optimizer] = _Patch(
                wrapper, wrap_method(wrapper, "step", partial(self._around_wrapper, optimizer))
            )
        return wrapper is not None

    def _around_wrapper(self, optimizer: Optimizer, step: partial[Any]) -> Any:
        args, kwargs = (optimizer, *step.args), step.keywords  # as a hook gets them
        if is_schedule_free(self._patches[optimizer].wrapper):  # its inner optimizer never sees the weights
            args, kwargs = self._pre_hook(optimizer, args, kwargs) or (args, kwargs)
        self.in_wrapper.add(optimizer)
        try:
            result = step.func(*args[1:], **kwargs)
        finally:
            self.in_wrapper.discard(optimizer)
        self._after_wrapper()
        return result

    @eager
    def _inner_pre_hook(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_announced = optimizer in self.in_wrapper and is_schedule_free(self._patches[optimizer].wrapper)
        return None if is_announced else self._pre_hook(optimizer, args, kwargs)

    @eager
    def _pre_hook(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if step_depth(optimizer) > 1 or is_capturing(self._errors):
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._before(optimizer, None)
            return None
        evaluated = False

        def observed() -> Any:
            """With a closure, the gradients come only once the optimizer calls it."""
            nonlocal evaluated
            loss = closure()
            if not evaluated:
                evaluated = True
                self._before(optimizer, loss)
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": observed}
        return (args[0], observed, *args[2:]), kwargs

    @eager
    def _post_hook(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if step_depth(optimizer) <= 1 and not is_capturing(self._errors):
            self._after(optimizer)
