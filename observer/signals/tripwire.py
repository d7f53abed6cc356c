"""Calls a function just before some gradients are first used, so that they need not be read on suspicion.

A wired gradient stays the same object, with the same memory. Only its Python class differs, and the first use of
any of them gives them all their own back. Autograd and forward passes never see the class.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from observer.measure.eager import eager

_WIRES = "_observer_tripwires"


def _wires_on(tensor: Tensor) -> list[Tripwire]:
    wires: list[Tripwire] = object.__getattribute__(tensor, "__dict__").get(_WIRES, [])
    return wires


@eager
def _trip(tensors: Iterable[Any]) -> None:
    wires = dict.fromkeys(wire for each in tensors if type(each) is _Wired for wire in _wires_on(each))
    Tripwire.met_compiler |= torch.compiler.is_compiling()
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
        _trip(tree_leaves((args, kwargs)))
        return function(*args, **kwargs or {})


class Tripwire:
    """From now until `cut`, the first use of any of the gradients from Python is preceded by `action`."""

    # A compiled function that takes gradients would be compiled anew for each wire, and soon reach torch's limit.
    met_compiler = False

    @classmethod
    def fits(cls, gradients: Sequence[Tensor]) -> bool:
        """Whether a wire may be laid. A subclass of Tensor has behaviour of its own to keep."""
        return not cls.met_compiler and set(map(type, gradients)) <= {Tensor, _Wired}

    def __init__(self, gradients: Sequence[Tensor], action: Callable[[], None]) -> None:
        self._action: Callable[[], None] | None = action
        self._held = []
        with torch._C.DisableTorchFunctionSubclass():
            for gradient in {id(each): each for each in gradients}.values():
                self._held.append((weakref.ref(gradient), _version(gradient)))
                setattr(gradient, _WIRES, [*_wires_on(gradient), self])
                gradient.__class__ = _Wired

    def cut(self) -> Callable[[], None] | None:
        """Let go of the gradients. Gives the action, unless it was given before or they have changed unseen.

        A further backward pass changes them unseen, and so does a write through a view that was made earlier.
        """
        action, held, self._action, self._held = self._action, self._held, None, []
        with torch._C.DisableTorchFunctionSubclass():
            for reference, version in held:
                if (gradient := reference()) is not None:
                    _wires_on(gradient).remove(self)
                    if not _wires_on(gradient):
                        gradient.__class__ = Tensor
                        delattr(gradient, _WIRES)
                    action = action if _version(gradient) == version else None
        return action


def _version(tensor: Tensor) -> int:
    version: int = object.__getattribute__(tensor, "_version")
    return version
