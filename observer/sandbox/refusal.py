"""How a pass in the sandbox is given up."""

from __future__ import annotations

from typing import Any, NoReturn


class SandboxError(Exception):
    """The pass could not be safe or bounded. The message is a clause that begins with "it", the model."""


class Stop(BaseException):
    """Unwinds a pass, and leaves the sandbox as a `SandboxError`. A model's own `except Exception` lets it by."""


class Withheld:
    """Stands in for an object that cannot be copied. A pass may hold it, and is given up if it uses it."""

    _kind: str

    def __init__(self, kind: type) -> None:
        vars(self)["_kind"] = kind.__name__

    def _stop(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Stop(f"it uses an object that cannot be copied ({self._kind})")

    __getattr__ = __setattr__ = __call__ = __bool__ = __len__ = __iter__ = __next__ = _stop
    __getitem__ = __setitem__ = __contains__ = __enter__ = __exit__ = _stop
