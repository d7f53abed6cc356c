"""Calls a function just before some gradients are first used, so that they need not be read on suspicion.

A wired gradient stays the same object, with the same memory. Only its Python class differs, and the first use of
any of them gives them all their own back. Autograd and forward passes never see the class.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from observer.measure.eager import eager

_LIVE: list[Tripwire] = []


@eager
def _trip(arguments: Iterable[Any]) -> None:
    """Trip the wires on any of the arguments; all wires, if the gradient is hidden in some container."""
    Tripwire.met_compiler |= torch.compiler.is_compiling()
    used = set(map(id, arguments))
    wires = [wire for wire in _LIVE if not used.isdisjoint(wire.held)] or list(_LIVE)
    actions = [wire.cut() for wire in wires]  # all first, so that each action finds plain tensors
    for action in filter(None, actions):
        action()


class _Wired(Tensor):
    def __getattribute__(self, name: str) -> Any:
        # The compiler must find a plain tensor. At other times torch looks at attributes in the midst of
        # dispatching, where the class must not change.
        if torch.compiler.is_compiling():
            _trip([self])
        return object.__getattribute__(self, name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _LIVE:  # an instance that someone else made
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        _trip(tree_leaves((args, kwargs)))
        return function(*args, **kwargs or {})


def _users(tensor: Tensor) -> int:
    """A count that rises with each other tensor on the same memory."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


class Tripwire:
    """From now until `cut`, the first use of any of the gradients from Python is preceded by `action`."""

    # A compiled function that takes gradients would be compiled anew for each wire, and soon reach torch's limit.
    met_compiler = False

    @classmethod
    def fits(cls, gradients: Sequence[Tensor]) -> bool:
        """Whether a wire would see every use: not if another tensor shares a gradient's memory.

        A subclass of Tensor has behaviour of its own to keep.
        """
        if cls.met_compiler or not set(map(type, gradients)) <= {Tensor, _Wired}:
            return False
        with torch._C.DisableTorchFunctionSubclass():
            alone = _users(torch.empty(1, device="cpu"))
            return all(each.layout == torch.strided and _users(each) == alone for each in gradients)

    def __init__(self, gradients: Sequence[Tensor], action: Callable[[], None]) -> None:
        self._action = action
        with torch._C.DisableTorchFunctionSubclass():
            self.held = {id(each): (each, each._version) for each in gradients}
        _LIVE.append(self)
        for gradient in gradients:
            gradient.__class__ = _Wired

    def cut(self) -> Callable[[], None] | None:
        """Let go of the gradients. Gives the action, unless it was given before or they have changed unseen.

        Code outside Python changes them unseen, such as a further backward pass or a TorchScript function.
        """
        if self not in _LIVE:
            return None
        _LIVE.remove(self)
        held, action, self.held, self._action = self.held, self._action, {}, lambda: None
        for key, (gradient, _) in held.items():
            if not any(key in other.held for other in _LIVE):
                gradient.__class__ = Tensor
        with torch._C.DisableTorchFunctionSubclass():
            return action if all(gradient._version == version for gradient, version in held.values()) else None
