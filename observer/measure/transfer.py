"""The one trip from the devices to the host."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

T = TypeVar("T")
Later: TypeAlias = Callable[[], T]
"""What a device phase returns. Calling it is the host phase, which waits for the transfer."""

_NUMPY = {torch.float32: np.float32, torch.float64: np.float64, torch.int32: np.int32, torch.int64: np.int64}


class _Parcel:
    """The results that leave one device together."""

    def __init__(self) -> None:
        self.parts: list[tuple[int, torch.Tensor]] = []
        self.size = 0
        self.host: torch.Tensor | None = None
        self.event: torch.cuda.Event | None = None

    def send(self, device: torch.device) -> None:
        packed = torch.empty(self.size, dtype=torch.uint8, device=device)
        for start, part in self.parts:
            packed[start : start + part.nbytes].copy_(part.reshape(-1).view(torch.uint8))
        self.parts = []
        if device.type == "cuda":
            self.host = torch.empty(self.size, dtype=torch.uint8, device="cpu", pin_memory=True)
            self.host.copy_(packed, non_blocking=True)
            self.event = torch.cuda.Event()
            self.event.record(torch.cuda.current_stream(device))
        else:
            self.host = packed.cpu()


class Transfer:
    """Collects small result tensors, and moves them to the host in one copy for each device.

    From a CUDA device the copy is asynchronous: nothing waits until a result is asked for.
    """

    def __init__(self) -> None:
        self._open: dict[torch.device, _Parcel] = {}
        self._sent: list[_Parcel] = []

    def add(self, tensor: torch.Tensor) -> Later[NDArray[Any]]:
        """Take a result along. It must not change afterwards."""
        parcel = self._open.setdefault(tensor.device, _Parcel())
        start, size, shape, dtype = parcel.size, tensor.nbytes, tuple(tensor.shape), _NUMPY[tensor.dtype]
        parcel.parts.append((start, tensor))
        parcel.size += -(-size // 8) * 8

        def receive() -> NDArray[Any]:
            if parcel.host is None:
                self.start()
            assert parcel.host is not None
            if parcel.event is not None:
                parcel.event.synchronize()
            return parcel.host.numpy()[start : start + size].view(dtype).reshape(shape)

        return receive

    def number(self, value: float | torch.Tensor) -> Later[float]:
        """Take along the present value of a number or a one-element tensor."""
        if not isinstance(value, torch.Tensor) or value.is_cpu:
            now = float(value.detach() if isinstance(value, torch.Tensor) else value)
            return lambda: now
        dtype = torch.float64 if value.dtype == torch.float64 else torch.float32
        receive = self.add(value.detach().to(dtype, copy=True).reshape(1))
        return lambda: float(receive()[0])

    @property
    def waiting_bytes(self) -> int:
        """The size of the results that have not left their devices."""
        return sum(parcel.size for parcel in self._open.values())

    def start(self) -> None:
        """Send what has been added."""
        while self._open:
            device, parcel = self._open.popitem()
            parcel.send(device)
            self._sent.append(parcel)

    def arrived(self) -> bool:
        """Whether all that was sent can be read without waiting."""
        self._sent = [parcel for parcel in self._sent if parcel.event is not None and not parcel.event.query()]
        return not self._sent
