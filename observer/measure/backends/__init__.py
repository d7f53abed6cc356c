"""Decides which code reads a tensor."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Protocol

import torch

from observer.errors import ErrorPolicy, SetupError, raise_if_from_outside
from observer.measure.backends import portable
from observer.measure.batch import STORE_MEASURED, Batch, Picks
from observer.measure.readings import Moments
from observer.measure.transfer import Deferred, Transfer
from observer.summary import Floats, Ints, Summaries

if TYPE_CHECKING:
    from observer.measure.backends.triton.tables import Tables

SETTING = "OBSERVER_KERNELS"
CHOICES = ("auto", "portable", "numba", "triton")

_PROCESS = ErrorPolicy()  # a failed check holds for the whole process, so it is told once
RETRY_SECONDS = 30.0  # after a self-check that ran out of memory
_NEXT_TRY: dict[torch.device, float] = {}


class _NoRoom(Exception):
    """A device had too little free memory for the self-check."""


class Follow(Protocol):
    def __call__(
        self,
        batch: Batch,
        picks: Picks,
        transfer: Transfer,
        *,
        whole: bool = False,
        subtract: bool = False,
        store: int = STORE_MEASURED,
    ) -> tuple[Deferred[Floats], Deferred[Floats]]:
        """Measure the picked values, less their copy if `subtract`, and leave in the copy what `store` says.

        Gives the L2 norms of the whole tensors, which are read only with `whole`, and those of what was measured.
        """


class Backend(Protocol):
    """Reads strided, non-empty tensors of one device. `portable` defines each result.

    The others read a `Batch` by address. Their `plan(layout)` cuts it into pieces, and is kept while the layout holds.
    """

    def norms(self, tensors: Sequence[torch.Tensor], transfer: Transfer) -> Deferred[Floats]: ...

    def summaries(self, tensors: Sequence[torch.Tensor], transfer: Transfer) -> Deferred[Summaries]: ...

    def cells(
        self, tensors: Sequence[torch.Tensor], rows: Sequence[Sequence[int]], edges: Floats, transfer: Transfer
    ) -> Deferred[Ints]: ...

    def adam_norms(self, moments: Moments, transfer: Transfer) -> tuple[Deferred[Floats], Deferred[Floats]]: ...

    def fold(self, tensors: Sequence[torch.Tensor], width: int) -> torch.Tensor:
        """A row of `width` float64 sums for each tensor, as `signs.py` defines them."""

    def unit_signs(self, tensor: torch.Tensor, axis: int, *, positive: bool) -> torch.Tensor: ...

    @property
    def follow(self) -> Follow | None:
        """None where no kernel copies and measures in one pass."""

    @property
    def power_sums(self) -> Callable[[Batch, int, torch.Tensor], torch.Tensor] | None:
        """For one tensor, rows of an origin and the sums of the first four powers of deviations from it; or None.

        The same pass raises float32 peaks to the largest magnitude of each unit along an axis.
        """

    @property
    def Tables(self) -> type[Tables] | None:
        """What counts activations on the device as they go by; None where each is summarised by itself."""


@cache
def _numba() -> Backend | Exception:
    try:
        if sys.byteorder != "little":
            raise ImportError("the kernels are little-endian")
        from observer.measure.backends import numba as cpu
    except Exception as error:  # a Numba that does not fit NumPy or LLVM fails in many ways
        raise_if_from_outside(error)
        return error
    return cpu


@cache
def _triton(device: torch.device) -> Backend | Exception:
    """The Triton backend, once it has proved itself on a device."""
    try:
        from observer.measure.backends import triton as cuda
        from observer.measure.backends.triton import self_check

        self_check.check(device)
    except Exception as error:  # Triton may be missing, or fail to compile, load or launch
        raise_if_from_outside(error)
        if _is_out_of_memory(error):
            raise _NoRoom from None  # `cache` keeps no exception, so the check is made again
        return error
    return cuda


def _is_out_of_memory(error: Exception) -> bool:
    """Torch's allocator has a class for it. The driver, as when it loads a kernel, only says so."""
    return isinstance(error, torch.cuda.OutOfMemoryError) or "out of memory" in str(error).lower()


def _triton_if_there_is_room(device: torch.device) -> Backend | Exception:
    """A full device says nothing about the kernels. The portable backend serves it until the next try."""
    if time.monotonic() < _NEXT_TRY.get(device, 0.0):
        return portable
    try:
        return _triton(device)
    except _NoRoom:
        _NEXT_TRY[device] = time.monotonic() + RETRY_SECONDS
        return portable


def _suits_triton(device: torch.device) -> bool:
    """Whether a device is of a kind that the kernels are built for. On others, a compiler may abort the process."""
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)


def _is_forced_to_triton(device: torch.device) -> bool:
    """Beside a GPU, CPU tensors keep their own backend, unless Triton's interpreter is on."""
    interpreted = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
    return device.type == "cuda" or (device.type == "cpu" and (interpreted or not torch.cuda.is_available()))


def chooser(errors: ErrorPolicy) -> Callable[[torch.device], Backend]:
    """A function that gives the backend for a device's addressable tensors, by the present setting."""
    setting = os.environ.get(SETTING) or "auto"
    if setting not in CHOICES:
        raise SetupError(f"{SETTING} is {setting!r}. Use one of: {', '.join(CHOICES)}.")

    def choose(device: torch.device) -> Backend:
        if (setting == "auto" and _suits_triton(device)) or (setting == "triton" and _is_forced_to_triton(device)):
            backend = _triton_if_there_is_room(device)
            if not isinstance(backend, Exception):
                return backend
            if setting == "triton":
                raise SetupError(
                    f"{SETTING}=triton, but the Triton kernels cannot be used on {device}: {backend}"
                ) from backend
            _PROCESS.warn(
                "triton",
                f"observer cannot use its Triton kernels on {device} ({backend}), "
                "and measures with slower torch operations.",
            )
            return portable
        if device.type != "cpu" or setting == "portable":
            return portable
        backend = _numba()
        if not isinstance(backend, Exception):
            return backend
        if setting == "numba":
            raise SetupError(f"{SETTING}=numba, but Numba cannot be used: {backend}") from backend
        errors.warn("numba", f"observer cannot use Numba ({backend}), and measures with slower torch operations.")
        return portable

    return choose
