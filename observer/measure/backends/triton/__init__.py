"""The CUDA backend: launches the Triton kernels, on each device's current stream.

Nothing here waits for the device. In Triton's interpreter the same code serves CPU tensors.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from observer.measure.backends import portable, signs, sketches
from observer.measure.backends.triton import counting_kernels, norm_kernels, pieces, tables
from observer.measure.backends.triton.launches import OPTIONS, Plan, launching_on, plan
from observer.measure.batch import STORE_MEASURED, Batch, Picks, as_batch
from observer.measure.readings import Moments
from observer.measure.transfer import Deferred, Transfer
from observer.measure.units import around_axis
from observer.summary import Floats, Ints, Summaries

Tables = tables.Tables
unit_signs = portable.unit_signs  # `Tables` finds those of all the tensors that the kernels can read


def _sum(kernel: Any, columns: int, batch: Batch, cuts: Plan, transfer: Transfer, *more: Any) -> Deferred[Floats]:
    """Run a kernel that leaves some sums for each piece; give their roots for each tensor, a row for each column.

    `more` is the kernel's own table and further arguments, if it has any.
    """
    with launching_on(cuts.device):
        table, *own_table = cuts.upload(batch, *more[:1])
        sums = torch.empty(cuts.total_pieces, columns, dtype=torch.float64, device=cuts.device)
        for kind, first_row, rows, first_piece, programs in cuts.launches:
            kernel[(programs,)](table, first_row, rows, sums, first_piece, *own_table, *more[1:], kind, **OPTIONS)
    receive = transfer.add(sums)
    return lambda: cuts.roots(receive()).T


def norms(tensors: Sequence[torch.Tensor], transfer: Transfer) -> Deferred[Floats]:
    """Each tensor's L2 norm."""
    batch = as_batch(tensors)
    roots = _sum(norm_kernels.sum_squares, 1, batch, plan(batch.layout), transfer)
    return lambda: roots()[0]


def follow(
    batch: Batch,
    picks: Picks,
    transfer: Transfer,
    *,
    whole: bool = False,
    subtract: bool = False,
    store: int = STORE_MEASURED,
) -> tuple[Deferred[Floats], Deferred[Floats]]:
    """As `backends.Follow` says."""
    cuts = plan(batch.layout)
    shares = -(-picks.counts // cuts.pieces[cuts.row_of])
    table = np.array([picks.counts, picks.strides, picks.lists, picks.copies, shares]).T[cuts.order]
    roots = _sum(norm_kernels.follow, 2, batch, cuts, transfer, table, int(whole), int(subtract), store)
    return lambda: roots()[0], lambda: roots()[1]


def fold(tensors: Sequence[torch.Tensor], width: int) -> torch.Tensor:
    """As the portable backend's."""
    batch = as_batch(tensors)
    cuts = plan(batch.layout)
    strips = -(-width // norm_kernels.FOLD_COLUMNS.value)
    with launching_on(cuts.device):
        table, order = cuts.upload(batch, cuts.order)
        sign_table = signs.table_on(cuts.device)
        folds = torch.empty(len(batch), width, dtype=torch.float64, device=cuts.device)
        for kind, first_row, rows, _, _ in cuts.launches:
            norm_kernels.fold[(strips, rows)](table, first_row, order, sign_table, folds, width, kind, **OPTIONS)
    return folds


def adam_norms(moments: Moments, transfer: Transfer) -> tuple[Deferred[Floats], Deferred[Floats]]:
    """As the portable backend's. Each second moment has its gradient's dtype and strides."""
    batch = as_batch(moments.gradients)
    counter = batch.layout.device, torch.float32
    rows = []
    for beta, step in zip(moments.betas, moments.steps, strict=True):
        is_counter = isinstance(step, torch.Tensor) and (step.device, step.dtype) == counter
        if not (_is_at_hand(beta) and (is_counter or _is_at_hand(step))):  # reading it would wait for its device
            return portable.adam_norms(moments, transfer)
        rows.append((0, step.data_ptr()) if is_counter else (int(step), 0))
    settings = np.column_stack([list(map(float, moments.betas)), np.array(moments.epsilons) ** 2])
    cuts = plan(batch.layout)
    columns = as_batch(moments.seconds).addresses, np.array(rows, np.int64), settings.view(np.int64)
    table = np.column_stack(columns)[cuts.order]
    roots = _sum(norm_kernels.sum_ratios, 2, batch, cuts, transfer, table)
    return lambda: roots()[0], lambda: roots()[1]


def power_sums(batch: Batch, axis: int, peaks: torch.Tensor) -> torch.Tensor:
    """As `Backend.power_sums` says. `peaks` starts at a multiple of 16 bytes."""
    (tensor,), (kind,) = batch, batch.layout.kinds
    height, units, length = around_axis(tensor, axis)
    blocks = -(-units * length // norm_kernels.COLUMNS.value) * -(-height // norm_kernels.HEIGHT.value)
    with launching_on(tensor.device):
        sums = torch.empty(min(blocks, pieces.MOST_PIECES.value), 5, dtype=torch.float64, device=tensor.device)
        norm_kernels.sum_powers[(len(sums),)](
            tensor.data_ptr(), height, units, length, sums, peaks.view(torch.int32), kind, **OPTIONS
        )
    return sums


def _is_at_hand(number: Any) -> bool:
    return not isinstance(number, torch.Tensor) or number.is_cpu


def summaries(tensors: Sequence[torch.Tensor], transfer: Transfer) -> Deferred[Summaries]:
    """Each tensor's summary."""
    batch = as_batch(tensors)
    cuts = plan(batch.layout, tables.TABLES)
    with launching_on(cuts.device):
        (table, spans), sizes = cuts.upload(batch, cuts.spans), cuts.sizes.tolist()
        # Launches on one stream run in turn, so they share their scratch space.
        most_rows, most_programs = np.max([(launch.rows, launch.programs) for launch in cuts.launches], 0).tolist()
        scratch = tables.Scratch(most_rows, most_programs, cuts.device)
        packing = tables.Packing(sizes, sketches.room_for(sizes), scratch)
        for kind, first_row, rows, _, programs in cuts.launches:
            counting_kernels.scan[(programs,)](
                table, first_row, rows, scratch.partials, scratch.counts, kind, **OPTIONS
            )
            packing.merge(spans, first_row, rows)
    receive = packing.send(transfer)
    return lambda: receive().take(cuts.row_of)


def _searches(edges: NDArray[np.float32]) -> Ints:
    """For each row of edges, how the kernel `count_cells` is to find a value's cell.

    The guess rises with the value. So if it is the right cell or the one before on both sides of every edge, it is
    everywhere, and one comparison settles it. Other rows, such as very narrow or very wide ones, are bisected whole.
    """
    rows, cells = np.arange(len(edges)), np.arange(edges.shape[1])
    last = (edges == edges[:, -1:]).argmax(axis=1)
    even = np.minimum(np.maximum(last - 1, 1), cells[-1])  # the last cell of a median's search may be short
    with np.errstate(all="ignore"):
        spacing = (edges[rows, even].astype(np.float64) - edges[:, 0]) / even
        guess = np.array([edges[:, 0] + spacing / 2, 1 / spacing], np.float32)
        origin, density = guess[:, :, None]
        at, under = ((values - origin) * density for values in (edges, np.nextafter(edges, np.float32(-np.inf))))
        is_close = ((at >= cells - 1) & (under < cells)) | (cells == 0) | (cells > last[:, None])
    is_even = is_close.all(axis=1) & np.isfinite(guess).all(axis=0) & (guess[1] > 0)
    bisections = np.where(is_even, 1, int(cells[-1]).bit_length())
    return np.array([rows, last, bisections, *np.where(is_even, guess.view(np.int32), 0)]).T


def cells(
    tensors: Sequence[torch.Tensor], rows: Sequence[Sequence[int]], edges: Floats, transfer: Transfer
) -> Deferred[Ints]:
    """Count each tensor's finite values between the edges of its `rows`; the last cell has no upper edge."""
    if (width := edges.shape[1]) > counting_kernels.MOST_CELLS.value:
        return portable.cells(tensors, rows, edges, transfer)
    batch = as_batch(tensors).subset([index for index, wanted in enumerate(rows) for _ in wanted])
    cuts, narrow = plan(batch.layout), np.ascontiguousarray(portable.float32_edges(edges))
    searches = _searches(narrow)[[row for wanted in rows for row in wanted]][cuts.order]
    with launching_on(cuts.device):
        (table, search_table), bounds = cuts.upload(batch, searches), transfer.upload(narrow, cuts.device)
        counts = torch.zeros(edges.shape, dtype=torch.int64, device=cuts.device)
        for kind, first_row, count, _, programs in cuts.launches:
            counting_kernels.count_cells[(programs,)](
                table, first_row, count, search_table, bounds, counts, width, kind, **OPTIONS
            )
    return transfer.add(counts)
