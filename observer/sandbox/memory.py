"""The tensors of a pass. They lie on training's memory until they are written, and then on a copy of it."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any, TypeGuard

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from observer.sandbox.refusal import Stop

# A compiled extension can write without torch's knowledge. It does so to small state, which is copied beforehand.
SMALL_BYTES = 64 << 10
ALL_SMALL_BYTES = 8 << 20


def is_wrapper(kind: type) -> bool:
    """Whether it is a class like DTensor, which turns each operation into operations on the tensors inside it."""
    return getattr(kind, "__torch_dispatch__", None) is not torch.Tensor.__torch_dispatch__


def has_storage(value: object) -> TypeGuard[torch.Tensor]:
    """Whether it is an ordinary tensor: a strided view of one block of memory."""
    if not isinstance(value, torch.Tensor) or is_wrapper(type(value)) or nn.parameter.is_lazy(value):
        return False
    return value.layout == torch.strided and not (value.is_nested or value.is_quantized or value.is_meta)


def _address(tensor: torch.Tensor) -> int:
    """Identifies a tensor's storage for as long as that exists."""
    return int(tensor.untyped_storage()._cdata)


def shares_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    return has_storage(first) and has_storage(second) and _address(first) == _address(second)


def _stored_bytes(tensor: torch.Tensor) -> int:
    if tensor.is_sparse or tensor.is_sparse_csr:
        return tensor._nnz() * (tensor.element_size() + 8 * tensor.dim())
    return 0 if tensor.is_meta else tensor.numel() * tensor.element_size()


def _placed_on(storage: torch.UntypedStorage, tensor: torch.Tensor) -> torch.Tensor:
    placed = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    placed.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return placed.conj() if tensor.is_conj() else placed


class Memory:
    """Knows what a pass has made. Whatever else it meets belongs to training, and is copied before a write."""

    def __init__(self, most_bytes: float) -> None:
        self._most_bytes = most_bytes
        self._held_bytes = 0
        self._small_bytes = 0
        self._tensors: set[int] = set()
        self._storages: set[int] = set()
        self._allocations: list[tuple[StorageWeakRef, int]] = []
        self._aliases: dict[int, list[torch.Tensor]] = defaultdict(list)
        # Each copy is kept with its original, so that no other storage can take the original's address.
        self._copies: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}

    @property
    def is_bounded(self) -> bool:
        return math.isfinite(self._most_bytes)

    def has_room(self, size: int) -> bool:
        if self._held_bytes + size > self._most_bytes:
            self._allocations = [(storage, held) for storage, held in self._allocations if not storage.expired()]
            self._held_bytes = sum(held for _, held in self._allocations)
        return self._held_bytes + size <= self._most_bytes

    def require(self, size: int) -> None:
        """Give up unless the pass may hold this many more bytes."""
        if not self.has_room(size):
            raise Stop(f"it would need more than {self._most_bytes / (1 << 20):,.0f} MiB")

    def alias(self, tensor: torch.Tensor) -> torch.Tensor:
        """A new tensor of the same class on the same memory, with no graph, gradient, hooks or attributes."""
        kind: Any = type(tensor)
        needs_gradient = tensor.requires_grad and tensor.is_leaf
        if nn.parameter.is_lazy(tensor):
            alias: torch.Tensor = kind(tensor.requires_grad, device=tensor.device, dtype=tensor.dtype)
        elif is_wrapper(kind):
            alias = tensor.detach().requires_grad_(needs_gradient)
        elif tensor.is_inference() or not has_storage(tensor):
            # Autograd refuses a tensor from inference mode, and a sparse one has no single block to copy later.
            self.require(_stored_bytes(tensor))
            alias = tensor.detach().clone().requires_grad_(needs_gradient)
            alias = nn.Parameter(alias, needs_gradient) if isinstance(tensor, nn.Parameter) else alias
        else:
            # Unlike `detach()`, `data` has its own version counter, so training's graph notices no write.
            alias = torch.Tensor._make_subclass(kind, tensor.data, needs_gradient)
        self._tensors.add(alias._cdata)
        if has_storage(alias):
            self._aliases[_address(alias)].append(alias)
            size = alias.untyped_storage().nbytes()
            if not isinstance(alias, nn.Parameter) and size <= min(SMALL_BYTES, ALL_SMALL_BYTES - self._small_bytes):
                self._small_bytes += size
                self.before_write(alias)
            self.current(alias)
        return alias

    def owns(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor object is the pass's own, wherever its values lie."""
        return tensor._cdata in self._tensors or (has_storage(tensor) and _address(tensor) in self._storages)

    def note(self, tensor: torch.Tensor, *, is_view: bool) -> None:
        """An operation has made a tensor."""
        self._tensors.add(tensor._cdata)
        if not is_view and has_storage(tensor):
            self._allocated(tensor.untyped_storage())

    def _allocated(self, storage: torch.UntypedStorage) -> None:
        self._storages.add(storage._cdata)
        if self.is_bounded:
            self.require(storage.nbytes())
            self._allocations.append((StorageWeakRef(storage), storage.nbytes()))
            self._held_bytes += storage.nbytes()

    def before_write(self, tensor: torch.Tensor) -> None:
        """Copy a tensor's memory if it is training's. The tensors that shared that memory share the copy."""
        if not has_storage(tensor):
            if not (tensor.is_meta or self.owns(tensor)):
                raise Stop("it writes to a sparse, nested or quantised tensor that it shares with training")
            return
        address = _address(tensor)
        if address in self._storages or address in self._copies:
            return
        original = tensor.untyped_storage()
        self.require(original.nbytes())
        copy = original.clone()
        self._allocated(copy)
        self._copies[address] = original, copy
        for alias in self._aliases.pop(address, ()):
            self.current(alias)

    def current(self, value: Any) -> Any:
        """The tensor as the pass must see it: on the copy of its memory, if there is one."""
        if not (self._copies and has_storage(value) and _address(value) in self._copies):
            return value
        _, copy = self._copies[_address(value)]
        moved = _placed_on(copy, value)
        if not self.owns(value):
            return moved
        value.data = moved
        return value
