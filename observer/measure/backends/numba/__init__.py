"""The CPU backend: cuts tensors into pieces and runs the Numba kernels on torch's number of threads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import chain, pairwise
from typing import TypeVar

import numpy as np
import torch

from observer.measure.backends import signs
from observer.measure.backends.numba import fold_kernels, kernels, lanes, pair_kernels, unit_kernels
from observer.measure.backends.numba.threads import together
from observer.measure.backends.portable import float32_edges
from observer.measure.batch import DTYPES, RUN, STORE_MEASURED, Batch, Layout, Picks, as_batch
from observer.measure.readings import Moments
from observer.measure.transfer import Deferred, Transfer
from observer.measure.units import around_axis
from observer.summary import Floats, Ints, Runs, Sketches, Summaries

KINDS = {torch.float32: lanes.FLOAT32, torch.bfloat16: lanes.BFLOAT16, torch.float16: lanes.FLOAT16}
# Pieces depend on the tensors alone, so a result is the same to the bit on any number of threads.
PIECE = 1 << 22
SMALL_PIECE = 1 << 18  # where there is too little to give each thread a large one
SHARE = 1 << 19  # the fewest values that repay waking a thread
SCATTERED = 8  # the cost of a value of a sample, which is fetched with a cache line of its own
SHARES_PER_THREAD = 16  # enough to even out threads that start late or run slowly

R = TypeVar("R")


Tables = None  # summaries come straight to the host, so there is nothing to pack
power_sums = None  # torch's own operations serve, on chunks that fit the cache


class Plan:
    """How tensors are cut into pieces, and which pieces go to a thread together."""

    def __init__(self, kinds: bytes, lengths: tuple[int, ...], cost: int, piece: int, threads: int) -> None:
        sizes = np.array(lengths, np.int64)
        piece = min(piece, max(sum(lengths) // (8 * SMALL_PIECE), 1) * SMALL_PIECE)
        repeats = np.maximum(-(-sizes // piece), 1)
        self._tensors = tensors = np.repeat(np.arange(len(sizes)), repeats)
        skipped = (np.arange(len(tensors)) - (np.cumsum(repeats) - repeats)[tensors]) * piece
        kind = np.array([KINDS[dtype] for dtype in DTYPES])[np.frombuffer(kinds, np.uint8)][tensors]
        offsets, sizes = skipped * np.where(kind == lanes.FLOAT32, 4, 2), np.minimum(sizes[tensors] - skipped, piece)
        self._pieces = np.stack([offsets, sizes, kind, tensors, skipped], axis=1)
        count = min(cost * sum(lengths) // SHARE, SHARES_PER_THREAD * threads)
        cuts = sizes.cumsum().searchsorted([sum(lengths) * number // count for number in range(1, count)], "right")
        self._shares = [slice(*ends) for ends in pairwise([0, *cuts.tolist(), len(sizes)]) if ends[0] < ends[1]]

    def shares(self, addresses: Ints) -> list[Ints]:
        """Runs of pieces with about as many values each. A piece is (address, length, kind, tensor, place in it)."""
        pieces = self._pieces.copy()
        pieces[:, 0] += addresses[self._tensors]
        return [pieces[share] for share in self._shares]


_kept_plan = lru_cache(maxsize=32)(Plan)


def plan(layout: Layout, cost: int = 1) -> Plan:
    """`cost` is a kernel's time for a value, in plain reads."""
    return _kept_plan(layout.kinds, layout.sizes, cost, PIECE, torch.get_num_threads())


def _shares(tensors: Sequence[torch.Tensor], cost: int = 1) -> list[Ints]:
    batch = as_batch(tensors)
    return plan(batch.layout, cost).shares(batch.addresses)


def _run(kernel: Callable[[Ints], R], shares: list[Ints], tensors: Sequence[torch.Tensor]) -> list[tuple[Ints, R]]:
    """Run a kernel over the shares of some tensors; give each share with its result, in order."""
    if len(shares) == 1:
        return [(shares[0], kernel(shares[0]))]
    queue, results = iter(enumerate(shares)), dict[int, R]()

    def work(keep_alive: Sequence[torch.Tensor] = tensors) -> None:  # an interrupted caller may drop the tensors
        for index, share in queue:
            results[index] = kernel(share)

    together(work, len(shares))
    return [(share, results[index]) for index, share in enumerate(shares)]


def _roots(results: list[tuple[Ints, Floats]]) -> Floats:
    """For each tensor, the root of the sum over its pieces."""
    pieces, sums = results[0] if len(results) == 1 else map(np.concatenate, zip(*results, strict=True))
    return np.sqrt(np.bincount(pieces[:, 3], sums))


def norms(tensors: Sequence[torch.Tensor], transfer: Transfer) -> Deferred[Floats]:
    """Each tensor's L2 norm."""
    result = _roots(_run(kernels.sum_squares, _shares(tensors), tensors))
    return lambda: result


def adam_norms(moments: Moments, transfer: Transfer) -> tuple[Deferred[Floats], Deferred[Floats]]:
    """As the portable backend's. Each second moment has its gradient's dtype and strides."""
    gradients = as_batch(moments.gradients)
    seconds = as_batch(moments.seconds)
    betas, steps = (np.fromiter(map(float, column), np.float64) for column in (moments.betas, moments.steps))
    corrections = 1 - betas**steps
    floors = np.array(moments.epsilons) ** 2 * corrections

    def kernel(share: Ints) -> Floats:
        return pair_kernels.sum_ratios(share, seconds.addresses, floors)

    roots = _roots(_run(kernel, _shares(gradients, 3), gradients + seconds))
    with np.errstate(invalid="ignore"):  # A fused Adam that has skipped its first step has a correction of 0.
        ratios = roots * np.sqrt(corrections)
    return norms(gradients, transfer), lambda: ratios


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
    alive = [*batch, *picks.owners]

    def in_one_pass(share: Ints) -> Floats:
        return pair_kernels.read_and_copy(share, picks.copies, picks.strides, picks.counts // RUN, RUN, subtract, store)

    def picked_only(share: Ints) -> Floats:
        return pair_kernels.follow(share, picks.copies, picks.strides, picks.lists, RUN, subtract, store)

    if whole and not picks.lists.any() and picks.counts.all():
        sums = _run(in_one_pass, _shares(batch), alive)
        return (
            lambda: _roots([(share, pairs[0]) for share, pairs in sums]),
            lambda: _roots([(share, pairs[1]) for share, pairs in sums]),
        )
    sizes = tuple(picks.counts.tolist())
    cost = 1 if sizes == batch.layout.sizes else SCATTERED
    picked = _roots(_run(picked_only, plan(batch.layout._replace(sizes=sizes), cost).shares(batch.addresses), alive))
    return norms(batch, transfer) if whole else lambda: np.zeros(len(picked)), lambda: picked


def fold(tensors: Sequence[torch.Tensor], width: int) -> torch.Tensor:
    """As the portable backend's. Each sum is made by one thread, so their number does not change it."""
    batch = as_batch(tensors)
    kinds = [KINDS[DTYPES[kind]] for kind in batch.layout.kinds]
    rows = np.stack([batch.addresses, batch.layout.sizes, kinds, np.arange(len(batch))], axis=1)
    firsts = np.arange(0, width, fold_kernels.STRIP)
    strips = np.column_stack([np.repeat(rows, len(firsts), axis=0), np.tile(firsts, len(batch))])
    count = min(sum(batch.layout.sizes) // SHARE, SHARES_PER_THREAD * torch.get_num_threads(), len(strips))
    table = signs.table_on(batch.layout.device).numpy()
    folds = np.zeros((len(batch), width))
    _run(lambda share: fold_kernels.fold(share, table, folds), np.array_split(strips, max(count, 1)), batch)
    return torch.from_numpy(folds)


def summaries(tensors: Sequence[torch.Tensor], transfer: Transfer) -> Deferred[Summaries]:
    """Each tensor's summary."""
    results = _run(kernels.summarize, _shares(tensors, 2), tensors)
    columns = zip(*((share, *result) for share, result in results), strict=True)
    pieces, tallies, figures, buckets, counts = (np.concatenate(parts) if parts[1:] else parts[0] for parts in columns)
    zeros, nans, infs, lengths = tallies.T
    sketches = Sketches(buckets, counts, Runs.of_lengths(lengths))
    by_piece = Summaries.measured((pieces[:, 1], zeros, nans, infs), figures.T, sketches)
    result = by_piece if len(pieces) == len(tensors) else by_piece.merged(Runs.of_lengths(np.bincount(pieces[:, 3])))
    return lambda: result


def unit_signs(tensor: torch.Tensor, axis: int, *, positive: bool) -> torch.Tensor:
    """As the portable backend's, for an addressable tensor."""
    rows, units, length = around_axis(tensor, axis)
    address, kind, wanted = tensor.data_ptr(), KINDS[tensor.dtype], int(positive)
    if length == 1:
        found = unit_kernels.of_columns(address, rows, units, kind, wanted)
    else:
        found = unit_kernels.of_channels(address, rows, units, length, kind, wanted)
    return torch.from_numpy(found)


def cells(
    tensors: Sequence[torch.Tensor], rows: Sequence[Sequence[int]], edges: Floats, transfer: Transfer
) -> Deferred[Ints]:
    """Count each tensor's finite values between the edges of its `rows`; the last cell has no upper edge."""
    starts = Runs.of_lengths(list(map(len, rows))).bounds
    flat = np.fromiter(chain.from_iterable(rows), np.int64)
    narrow, result = float32_edges(edges), np.zeros(edges.shape, np.int64)
    _run(lambda share: kernels.count_cells(share, starts, flat, narrow, result), _shares(tensors, 2), tensors)
    return lambda: result
