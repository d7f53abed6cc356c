"""Hooks functions and methods that offer no hook of their own.

A patch passes its calls through unchanged, and stays as a mere relay if someone else has patched on top of it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from types import MethodType
from typing import Any

import torch
from torch._dynamo.eval_frame import skip_code

After = Callable[[Any], None]
"""Takes a call's result, or `FAILED` if it raised."""
Before = Callable[..., After | None]
"""Takes a call's arguments."""
FAILED = object()


class _Tap:
    """One patch of a module's function or a class's method, for all who listen to it."""

    def __init__(self, owner: Any, name: str) -> None:
        self.listeners: tuple[Before, ...] = ()
        self.original = original = vars(owner)[name]

        @wraps(original)
        def tapped(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(*args, **kwargs)
            afters = []
            result = FAILED
            try:
                for before in self.listeners:
                    afters.append(before(*args, **kwargs))
                result = original(*args, **kwargs)
                return result
            finally:
                for after in afters:
                    if after is not None:
                        after(result)

        # Dynamo compiles what this calls just as it would without us, but never this frame itself.
        skip_code(tapped.__code__)  # type: ignore[attr-defined]
        self.tapped = tapped
        setattr(owner, name, tapped)


_TAPS: dict[tuple[Any, str], _Tap] = {}


def tap(owner: Any, name: str, before: Before) -> Callable[[], None]:
    """Have a listener called around each call of a function or method. Returns the function that undoes it.

    The listener, and what it returns, must be kept from torch.compile.
    """
    key = owner, name
    if key not in _TAPS:
        _TAPS[key] = _Tap(owner, name)
    patch = _TAPS[key]
    patch.listeners += (before,)

    def undo() -> None:
        patch.listeners = tuple(listener for listener in patch.listeners if listener is not before)
        if not patch.listeners and _TAPS.get(key) is patch:
            del _TAPS[key]
            if vars(owner)[name] is patch.tapped:
                setattr(owner, name, patch.original)

    return undo


def wrap_method(owner: Any, name: str, around: Callable[[partial[Any]], Any]) -> Callable[[], None]:
    """Have `around(call)` run in place of a method of one object. Returns the function that undoes it.

    Like a scheduler, it sets an attribute of the instance. A copy or a pickle of the object runs without the hook.
    """
    original = getattr(owner, name)
    of_class = getattr(type(owner), name)
    attributes = vars(owner)
    was_set = name in attributes
    is_live = True

    @wraps(original)
    def method(this: Any, /, *args: Any, **kwargs: Any) -> Any:
        if this is not owner:
            return of_class(this, *args, **kwargs)
        return around(partial(original, *args, **kwargs)) if is_live else original(*args, **kwargs)

    def undo() -> None:
        nonlocal is_live
        is_live = False
        if attributes.get(name) is hooked:  # else somebody has wrapped ours, which must stay
            del attributes[name]
            if was_set:
                attributes[name] = original

    # pickle finds the method again by its name, and `inspect.signature` expects what it wraps to take `self`.
    method.__name__ = name
    method.__wrapped__ = of_class
    attributes[name] = hooked = MethodType(method, owner)
    return undo
