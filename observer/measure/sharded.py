"""Measures tensors that are spread over ranks. Each rank reads its shards; no tensor is gathered."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

import torch

from observer.errors import ErrorPolicy, raise_if_from_outside
from observer.measure import merging
from observer.measure.meter import Local, Measured, Meter, Tensors
from observer.measure.shard_group import ShardGroup
from observer.measure.transfer import Deferred, Transfer
from observer.summary import Floats, Ints, Summaries

T = TypeVar("T")


class Sharding(Protocol):
    """How one library spreads some of a list of parameters over ranks. Parameters are named by their place in it."""

    spans: list[set[int]]  # the sets of ranks that share a parameter
    shapes: dict[int, tuple[int, ...]]  # the whole shape of each parameter that this library manages

    def local(self, tensors: Tensors, group: ShardGroup) -> dict[int, torch.Tensor | None]:
        """This rank's part of the tensors that it manages, of a list that lines up with the parameters.

        Each value is counted by one rank of the group. The others give None.
        """

    def locate(self, index: int, places: Ints) -> Ints:
        """Of some places in a whole parameter's flat order, those that this rank has, as places in its shard."""


class _Round:
    """The results of one transfer. They are merged together when the first is asked for."""

    def __init__(self, shard_group: ShardGroup) -> None:
        self._shard_group = shard_group
        self._shares: list[Deferred[merging.Share]] = []
        self._results: list[Any] = []
        self._failure: Exception | None = None
        self._elsewhere: list[Deferred[Any]] = []  # the results, if another round merges them

    def take_along(self, other: _Round) -> None:
        if not other._results:
            other._elsewhere = [self.add(share) for share in other._shares]

    def add(self, share: Deferred[merging.Share]) -> Deferred[Any]:
        self._shares.append(share)
        return partial(self._result, len(self._shares) - 1)

    def _result(self, index: int) -> Any:
        if self._elsewhere:
            return self._elsewhere[index]()
        if self._failure is None and index >= len(self._results):
            shares = None
            try:
                try:
                    shares = [later() for later in self._shares[len(self._results) :]]
                finally:  # the others wait for this rank even if it has failed
                    self._results += merging.merge(self._shard_group, shares)
            except Exception as error:
                raise_if_from_outside(error)
                self._failure = error
        if self._failure is not None:
            raise self._failure
        return self._results[index]


class ShardedMeter(Meter):
    """Gives every rank the results for the whole tensors. Each list of tensors lines up with the parameters."""

    def __init__(self, errors: ErrorPolicy, shard_group: ShardGroup, shardings: Sequence[Sharding]) -> None:
        super().__init__(errors)
        self.shard_group: ShardGroup = shard_group
        self._shardings = shardings

    @torch.no_grad()
    def local(self, tensors: Tensors) -> Local:
        if isinstance(tensors, Local):
            return tensors
        # A tensor that no library manages is the same on all ranks, so the first rank counts it.
        shards = Local(tensors if self.shard_group.place == 0 else [None] * len(tensors))
        for sharding in self._shardings:
            for index, shard in sharding.local(tensors, self.shard_group).items():
                shards[index] = shard
        return shards

    def shapes(self, parameters: Tensors) -> list[tuple[int, ...] | None]:
        whole = {index: shape for sharding in self._shardings for index, shape in sharding.shapes.items()}
        return [None if shape is None else whole.get(at, shape) for at, shape in enumerate(super().shapes(parameters))]

    def locate(self, index: int, places: Ints) -> Ints:
        owner = next((sharding for sharding in self._shardings if index in sharding.shapes), None)
        return places if owner is None else owner.locate(index, places)

    def _round(self, transfer: Transfer) -> _Round:
        merge: _Round = transfer.merges.setdefault(self.shard_group, _Round(self.shard_group))
        return merge

    def norms(self, tensors: Tensors, transfer: Transfer, p: float = 2.0) -> Deferred[Measured[Floats]]:
        return self.merged(super().norms(self.local(tensors), transfer, p), transfer, p)

    def merged(
        self, norms: Deferred[Measured[Floats]], transfer: Transfer, p: float = 2.0
    ) -> Deferred[Measured[Floats]]:
        return self._round(transfer).add(lambda: merging.NormsShare(norms(), p))

    def summaries(self, tensors: Tensors, transfer: Transfer) -> Deferred[Measured[Summaries]]:
        local = super().summaries(self.local(tensors), transfer)
        return self._round(transfer).add(lambda: merging.SummariesShare(local()))

    def cells(self, tensors: Tensors, rows: Sequence[Sequence[int]], edges: Floats) -> Ints:
        counts = super().cells(self.local(tensors), rows, edges)
        self.shard_group.meet(("cells", counts.shape))
        return self.shard_group.sum(counts)

    def mean(self, value: Deferred[float] | None, transfer: Transfer) -> Deferred[float | None]:
        return self._round(transfer).add(lambda: merging.MeanShare(value and value()))

    def highest(self, values: Ints) -> Ints:
        self.shard_group.meet(("highest", values.shape))
        return self.shard_group.max(values)

    def union(self, names: Iterable[str]) -> list[str]:
        return self.shard_group.union(names)

    def first(self, value: T) -> T:
        self.shard_group.meet("first")
        return self.shard_group.broadcast(value)
