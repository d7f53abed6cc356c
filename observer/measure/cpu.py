"""The CPU path: cuts tensors into pieces and runs the Numba kernels on torch's number of threads."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import TypeVar

import numpy as np
import torch

from observer.measure import kernels, lanes
from observer.measure.portable import float32_edges
from observer.measure.transfer import Later, Transfer
from observer.summary import Floats, Ints, Summary

KINDS = {torch.float32: lanes.FLOAT32, torch.bfloat16: lanes.BFLOAT16, torch.float16: lanes.FLOAT16}
# Pieces depend on the tensor alone, so a result is the same to the bit on any number of threads.
PIECE = 1 << 22
SHARE = 1 << 19  # the fewest values that repay waking a thread
SHARES_PER_THREAD = 16  # enough to even out threads that start late or run slowly

R = TypeVar("R")


@cache
def _pool(helpers: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(helpers, thread_name_prefix="observer")


if hasattr(os, "register_at_fork"):  # a forked child inherits the pool, but none of its threads
    os.register_at_fork(after_in_child=_pool.cache_clear)


def _cut(tensors: Sequence[torch.Tensor]) -> Ints:
    """Rows of (address, length, kind, tensor) for dense tensors."""
    whole = np.empty((len(tensors), 4), np.int64)
    whole[:, 0] = [tensor.data_ptr() for tensor in tensors]
    whole[:, 1] = [tensor.numel() for tensor in tensors]
    whole[:, 2] = [KINDS[tensor.dtype] for tensor in tensors]
    whole[:, 3] = np.arange(len(tensors))
    if whole[:, 1].max() <= PIECE:
        return whole
    repeats = -(-whole[:, 1] // PIECE)
    pieces = np.repeat(whole, repeats, axis=0)
    skipped = (np.arange(len(pieces)) - np.repeat(np.cumsum(repeats) - repeats, repeats)) * PIECE
    pieces[:, 0] += skipped * np.where(pieces[:, 2] == lanes.FLOAT32, 4, 2)
    pieces[:, 1] = np.minimum(pieces[:, 1] - skipped, PIECE)
    return pieces


def _run(kernel: Callable[[Ints], R], tensors: Sequence[torch.Tensor]) -> list[tuple[Ints, R]]:
    """Run a kernel over shares of the tensors' pieces; give each share with its result, in order."""
    pieces, threads = _cut(tensors), torch.get_num_threads()
    ends = np.cumsum(pieces[:, 1])
    count = min(int(ends[-1]) // SHARE, SHARES_PER_THREAD * threads)
    if count < 2:
        return [(pieces, kernel(pieces))]
    cuts = np.unique(np.searchsorted(ends, np.arange(1, count) * (ends[-1] / count), side="right"))
    shares = [share for share in np.split(pieces, cuts) if len(share)]
    queue, results = iter(enumerate(shares)), dict[int, R]()

    def work(keep_alive: Sequence[torch.Tensor]) -> None:  # an interrupted caller may drop the tensors
        for index, share in queue:
            results[index] = kernel(share)

    helpers = []
    with suppress(RuntimeError):  # no new work is taken while the interpreter exits
        for _ in range(min(threads, len(shares)) - 1):
            helpers.append(_pool(threads - 1).submit(work, tensors))
    work(tensors)
    for helper in helpers:
        if not helper.cancel():
            helper.result()
    return [(share, results[index]) for index, share in enumerate(shares)]


def norms(tensors: Sequence[torch.Tensor], transfer: Transfer) -> Later[Floats]:
    """Each tensor's L2 norm."""
    shares, sums = zip(*_run(kernels.sum_squares, tensors), strict=True)
    result = np.sqrt(np.bincount(np.concatenate(shares)[:, 3], np.concatenate(sums), len(tensors)))
    return lambda: result


def summaries(tensors: Sequence[torch.Tensor], transfer: Transfer) -> Later[list[Summary]]:
    """Each tensor's summary."""
    parts: list[list[Summary]] = [[] for _ in tensors]
    for share, (tallies, figures, buckets, counts) in _run(kernels.summarize, tensors):
        start = 0
        rows = zip(share.tolist(), tallies.tolist(), figures.tolist(), strict=True)
        for (_, length, _, tensor), (zeros, nans, infs, end), (low, high, mean, spread) in rows:
            sketch = buckets[start:end], counts[start:end]
            parts[tensor].append(Summary(length, zeros, nans, infs, low, high, mean, spread, *sketch))
            start = end
    result = [own[0] if len(own) == 1 else Summary.merge(own) for own in parts]
    return lambda: result


def cells(
    tensors: Sequence[torch.Tensor], rows: Sequence[Sequence[int]], edges: Floats, transfer: Transfer
) -> Later[Ints]:
    """Count each tensor's finite values between the edges of its `rows`; the last cell has no upper edge."""
    starts = np.cumsum([0, *map(len, rows)], dtype=np.int64)
    flat = np.array([row for own in rows for row in own], np.int64)
    narrow, result = float32_edges(edges), np.zeros(edges.shape, np.int64)
    _run(lambda share: kernels.count_cells(share, starts, flat, narrow, result), tensors)
    return lambda: result
