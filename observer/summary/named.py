"""Summaries by name, kept as arrays."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np

from observer.summary.runs import Runs
from observer.summary.summaries import Summaries, Summary


@dataclass(frozen=True, eq=False)
class NamedSummaries(Mapping[str, Summary]):
    """A mapping that makes each `Summary` on demand."""

    names: tuple[str, ...]
    summaries: Summaries

    @classmethod
    def of(cls, by_name: Mapping[str, Summary]) -> NamedSummaries:
        """Any mapping of summaries in this form."""
        return by_name if isinstance(by_name, cls) else cls(tuple(by_name), Summaries.of(by_name.values()))

    @classmethod
    def merged(cls, summaries: Summaries, places: Mapping[str, Sequence[int]]) -> NamedSummaries:
        """For each name, the merge of the summaries at its places."""
        members = np.fromiter(chain.from_iterable(places.values()), np.int64)
        return cls(tuple(places), summaries.grouped(members, Runs.of_lengths(list(map(len, places.values())))))

    @cached_property
    def _places(self) -> dict[str, int]:
        return dict(zip(self.names, range(len(self.names)), strict=True))

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __getitem__(self, name: str) -> Summary:
        return self.summaries[self._places[name]]
