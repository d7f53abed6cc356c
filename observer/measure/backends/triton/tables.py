"""Tables on a device in which sketches are counted, and from which they are packed for the host."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np
import torch

from observer.measure.backends import sketches
from observer.measure.backends.triton import counting_kernels as kernels
from observer.measure.backends.triton import pieces
from observer.measure.backends.triton.launches import OPTIONS, cut, launching_on
from observer.measure.batch import Batch
from observer.measure.transfer import Deferred, Transfer, on_stream, stream_of
from observer.measure.units import Signs, around_axis
from observer.summary import Runs, Sketches, Summaries, Summary

TABLES = 128  # that are counted into at a time; each takes 128 KiB
ACTIVATION_PIECE = 1 << 15  # shorter than a weight's, since one tensor alone must fill the device
ACTIVATION_PIECES = 1 << 15  # whose partial results wait at a time
MARKS = 1 << 20  # bytes that are set aside at a time for the signs of units


class Scratch:
    """Empty tables of counts, and room for the partial results of pieces. The kernel `merge` leaves them so again."""

    def __init__(self, tables: int, most_pieces: int, device: torch.device) -> None:
        zeros = torch.zeros(tables * sketches.SLOTS + 1, dtype=torch.int64, device=device)
        self.counts, self.used = zeros[:-1], zeros[-1:]
        self.partials = torch.empty(most_pieces, kernels.PARTIALS.value, dtype=torch.float64, device=device)


class Packing:
    """Room for the summaries of tensors of some sizes, whose sketches share `room` entries."""

    def __init__(self, sizes: Sequence[int], room: int, scratch: Scratch) -> None:
        self._sizes, self._scratch, device = sizes, scratch, scratch.counts.device
        self._entries = torch.empty(room, dtype=torch.int64, device=device)
        self._results = torch.empty(len(sizes), kernels.RESULTS.value, dtype=torch.float64, device=device)

    def merge(self, spans: torch.Tensor, first_row: int, rows: int) -> None:
        scratch, entries = self._scratch, self._entries
        kernels.merge[(rows,)](
            spans, first_row, scratch.partials, scratch.counts, self._results, entries, len(entries), scratch.used,
            **OPTIONS,
        )  # fmt: skip

    def send(self, transfer: Transfer) -> Deferred[Summaries]:
        receive_results, receive_entries, sizes = transfer.add(self._results), transfer.add(self._entries), self._sizes

        def finish() -> Summaries:
            rows, entries = receive_results(), receive_entries()
            starts, ends = rows[:, -2:].astype(np.int64).T
            sketches.check_room(ends, len(entries))
            # The sketches lie in the order in which their programs happened to finish.
            runs = Runs.of_lengths(ends - starts)
            entries = entries[runs.places_from(starts)]
            buckets = ((entries & (sketches.SLOTS - 1)) - sketches.SLOTS // 2).astype(np.int16)
            counts = np.array(sizes, np.int64)
            lows, highs, means, deviations = rows[:, 3:-2].T
            with np.errstate(invalid="ignore"):
                spreads = np.sqrt(deviations / counts)
            return Summaries.measured(
                (counts, *rows[:, :3].T.astype(np.int64)),
                (lows, highs, means, spreads),
                Sketches(buckets, entries >> sketches.SLOT_BITS, runs),
            )

        return finish


class Tables:
    """Counts activations on the current stream as they go by, with one launch for each.

    Tensors of one key share a table, as do a block's outputs for several micro-batches.
    """

    def __init__(self, device: torch.device, most_keys: int, transfer: Transfer) -> None:
        self._device, self._stream, self._transfer = device, stream_of(device), transfer
        self._capacity = min(most_keys, TABLES)
        self._scratch = Scratch(self._capacity, ACTIVATION_PIECES, device)
        self._slots: dict[Hashable, int] = {}
        self._scans: list[tuple[int, int, int, int]] = []  # first piece, end of the pieces, slot, size
        self._pools = [torch.zeros(MARKS, dtype=torch.uint8, device=device)]
        self._marked = 0  # bytes of the last pool that are in use
        self._marks: dict[tuple[Hashable, int], tuple[int, int]] = {}  # pool and place, by name and number of units

    def has_room(self, key: Hashable) -> bool:
        """Whether another tensor of a key can be added before `pack`."""
        used = self._scans[-1][1] if self._scans else 0
        has_table = key in self._slots or len(self._slots) < self._capacity
        return has_table and used + pieces.MOST_PIECES.value <= ACTIVATION_PIECES

    def _marks_of(self, name: Hashable, units: int) -> tuple[torch.Tensor, int]:
        if (name, units) not in self._marks:
            if self._marked + 2 * units > len(self._pools[-1]):
                self._pools.append(torch.zeros(max(MARKS, 2 * units), dtype=torch.uint8, device=self._device))
                self._marked = 0
            self._marks[name, units] = len(self._pools) - 1, self._marked
            self._marked += 2 * units
        pool, place = self._marks[name, units]
        return self._pools[pool], place

    def add(self, key: Hashable, batch: Batch, name: Hashable, axis: int | None, *, positive: bool) -> None:
        """Count a batch of one tensor under a key, and mark the units along an axis under a name."""
        (tensor,), (kind,), (size,), (offset,) = batch, batch.layout.kinds, batch.layout.sizes, batch.layout.offsets
        piece, scans = map(int, cut(size + offset // tensor.element_size(), ACTIVATION_PIECE))
        units, length, blocks, marks = 1, 1, 0, (self._pools[0], 0)
        if axis is not None:
            height, units, length = around_axis(tensor, axis)
            blocks = -(-units * length // kernels.UNIT_COLUMNS.value) * -(-height // kernels.UNIT_HEIGHT.value)
            marks = self._marks_of(name, units)
        first, slot = self._scans[-1][1] if self._scans else 0, self._slots.get(key, len(self._slots))
        with launching_on(self._device):
            kernels.scan_activation[(scans + blocks,)](
                tensor.data_ptr(), size, piece, scans, self._scratch.partials, first, self._scratch.counts, slot,
                units, length, *marks, 1 + positive, kind, **OPTIONS,
            )  # fmt: skip
        self._slots[key] = slot
        self._scans.append((first, first + scans, slot, size))

    def pack(self) -> Deferred[list[tuple[Hashable, Summary]]]:
        """Send each key's summary so far, and start again with empty tables."""
        keys, scans = list(self._slots), np.array(self._scans, np.int64).reshape(-1, 4)
        self._slots, self._scans = {}, []
        if not keys:
            return list
        slots, sizes = scans[:, 2].copy(), scans[:, 3]
        # Each tensor brings its moments, and the first of a key the sketch of them all.
        scans[:, 2] = -1
        scans[np.unique(slots, return_index=True)[1], 2] = np.arange(len(keys))
        room = sketches.room_for(np.bincount(slots, sizes).astype(np.int64).tolist())
        with on_stream(self._stream), launching_on(self._device):
            packing = Packing(sizes.tolist(), room, self._scratch)
            packing.merge(self._transfer.upload(scans[:, :3].copy(), self._device), 0, len(scans))
            self._scratch.used.zero_()
            receive = packing.send(self._transfer)

        def finish() -> list[tuple[Hashable, Summary]]:
            by_key = receive().grouped(slots.argsort(kind="stable"), Runs.of_lengths(np.bincount(slots)))
            return list(zip(keys, by_key, strict=True))

        return finish

    def signs(self) -> Deferred[list[tuple[Hashable, Signs]]]:
        """Send the signs of all the units that were marked. No tensor may be added afterwards."""
        marks = self._marks
        with on_stream(self._stream):
            pools = [self._transfer.add(pool) for pool in (*self._pools[:-1], self._pools[-1][: self._marked])]

        def finish() -> list[tuple[Hashable, Signs]]:
            marked = [receive() != 0 for receive in pools]
            return [
                (name, marked[pool][place : place + 2 * units].reshape(2, units))
                for (name, units), (pool, place) in marks.items()
            ]

        return finish
