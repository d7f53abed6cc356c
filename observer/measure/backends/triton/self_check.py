"""Runs every Triton kernel on a device, in each dtype, and holds it against the portable path on the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from observer.measure.backends import portable
from observer.measure.backends import triton as cuda
from observer.measure.backends.triton import counting_kernels, launches, norm_kernels, pieces, shared_memory
from observer.measure.batch import DTYPES, RUN, STORE_NOTHING, STORE_VALUES, Picks, as_batch
from observer.measure.readings import Moments
from observer.measure.transfer import Transfer
from observer.summary import Summary

Tensors = list[torch.Tensor]


def check(device: torch.device) -> None:
    """Raise unless all the kernels are right on a device. This compiles them, and waits for it."""
    if (device.type == "cpu") != shared_memory.INTERPRETED:
        raise RuntimeError(
            "TRITON_INTERPRET is set, and the interpreter reads only CPU tensors"
            if shared_memory.INTERPRETED
            else "on the CPU they need TRITON_INTERPRET=1, set before Triton is imported"
        )
    samples = _samples()
    # Without its first value, a tensor starts between two aligned addresses.
    here, there = [sample[1:] for sample in samples], [sample.to(device)[1:] for sample in samples]
    with np.errstate(all="ignore"):
        for part in PARTS:
            part(here, there)


def _samples() -> Tensors:
    """Values that take every branch of the kernels, made without a random generator. The first has two pieces."""
    tile = pieces.TILE.value
    steps = np.arange(2 * tile + 5)
    wide = np.sin(steps) * np.exp2(steps % 41 - 26.0) * (steps % 7 > 0)
    wide[tile - 100 : tile + 8] *= 2.0**-110  # down to subnormals
    odd = np.array([1.5, 3e20, -0.0, np.nan, np.inf, -np.inf, 1e-40, -6e-8, -2.5])  # 3e20 will pad its tile
    long = torch.from_numpy(np.linspace(-1, 3, launches.PIECE + 5, dtype=np.float32))
    return [long, *(torch.from_numpy(values).to(dtype) for dtype in DTYPES for values in (wide, odd))]


def _compare(what: str, ours: Any, theirs: Any, tolerance: float = 0.0) -> None:
    if np.shape(ours) != np.shape(theirs) or not np.allclose(ours, theirs, rtol=tolerance, atol=0, equal_nan=True):
        raise RuntimeError(f"they disagree with the portable path on {what}")


def _compare_summaries(what: str, ours: Sequence[Summary], theirs: Sequence[Summary]) -> None:
    for fast, slow in zip(ours, theirs, strict=True):
        for name in ("count", "zeros", "nans", "infs", "min", "max", "buckets", "counts"):
            _compare(f"the {name} of {what}", getattr(fast, name), getattr(slow, name))
        _compare(f"the moments of {what}", [fast.norm, fast.mean + fast.rms], [slow.norm, slow.mean + slow.rms], 2e-6)


def _norms(tensors: Tensors) -> Any:
    return portable.norms(tensors, Transfer())()


def _check_norms(here: Tensors, there: Tensors) -> None:
    _compare("norms", cuda.norms(there, Transfer())(), _norms(here), 2e-6)


def _check_summaries(here: Tensors, there: Tensors) -> None:
    _compare_summaries("summaries", cuda.summaries(there, Transfer())(), portable.summaries(here, Transfer())())


def _check_cells(here: Tensors, there: Tensors) -> None:
    even = np.linspace(-2.5, 2.5, counting_kernels.MOST_CELLS.value)
    edges = np.array([even, np.minimum(np.sinh(8 * even) * 1e-7, 2.0)])  # the second is uneven, and its end repeats
    rows = [[0, 1]] * len(here)
    ours, theirs = cuda.cells(there, rows, edges, Transfer()), portable.cells(here, rows, edges, Transfer())
    _compare("bins", ours(), theirs())


def _check_copies(here: Tensors, there: Tensors) -> None:
    """Of the tensors in turn, the kernel copies a sample, all, and a list. It then takes the change to their halves."""
    batch, rows, positions, owners = as_batch(there), [], [], []
    for index, size in enumerate(batch.layout.sizes):
        sample = (np.arange(0, size - RUN + 1, 7)[:, None] + np.arange(RUN)).ravel()
        positions.append(torch.from_numpy((sample, np.arange(size), np.arange(size - 1, 0, -3))[index % 3]))
        listed = positions[-1].to(batch.layout.device)
        owners += [copy := torch.zeros_like(listed, dtype=torch.float32), listed]
        rows.append((len(copy), 7 * (index % 3 == 0), listed.data_ptr() * (index % 3 == 2), copy.data_ptr()))
    counts, strides, lists, addresses = np.array(rows, np.int64).T
    picks = Picks(counts, strides, lists, addresses, owners)
    picked = [tensor[places].float() for tensor, places in zip(here, positions, strict=True)]
    halves = [tensor / 2 for tensor in here]
    moved = as_batch([half.to(batch.layout.device) for half in halves])
    cuda.follow(moved, picks, Transfer())
    whole, renewed = cuda.follow(batch, picks, Transfer(), whole=True, subtract=True, store=STORE_VALUES)
    _, compared = cuda.follow(moved, picks, Transfer(), subtract=True, store=STORE_NOTHING)
    _, changed = cuda.follow(moved, picks, Transfer(), subtract=True)
    _, peeked = cuda.follow(batch, picks.without_copies(range(len(here))), Transfer(), whole=True)
    changes = [half[places].float() - old for half, places, old in zip(halves, positions, picked, strict=True)]
    _compare("the norms of copies", [whole(), changed(), peeked()], list(map(_norms, (here, changes, picked))), 2e-6)
    _compare("the changes of copies", [renewed(), compared()], [changed(), changed()], 2e-6)
    for copy, change in zip(owners[::2], changes, strict=True):
        _compare("copies", copy.cpu().numpy(), change.numpy())


def _check_folds(here: Tensors, there: Tensors) -> None:
    """The sums are taken in another order, so each is held to the size of its tensor's values."""
    width = 2 * norm_kernels.FOLD_COLUMNS.value - 1
    ours = cuda.fold(there, width).cpu().numpy()
    theirs = portable.fold(here, width).numpy()
    margins = np.abs(np.where(np.isfinite(theirs), theirs, 0)).max(axis=1, keepdims=True)
    _compare("folds", ours + 2 * margins, theirs + 2 * margins, 1e-12)


def _check_adam(here: Tensors, there: Tensors) -> None:
    """Half of the steps are counted on the device, as by a fused optimizer."""
    device, count = there[0].device, len(here)
    seconds = [gradient.flip(0).abs() for gradient in here]
    steps = [torch.from_numpy(np.array(5 + index, np.float32)) for index in range(count)]
    theirs = Moments(here, seconds, [0.9] * count, steps, [0.01] * count)
    ours = theirs._replace(
        gradients=there,
        seconds=[second.to(device) for second in seconds],
        steps=[step.to(device) if index // 2 % 2 else 5 + index for index, step in enumerate(steps)],
    )
    for fast, slow in zip(cuda.adam_norms(ours, Transfer()), portable.adam_norms(theirs, Transfer()), strict=True):
        _compare("Adam's ratios", fast(), slow(), 1e-5)


def _check_activations(here: Tensors, there: Tensors) -> None:
    """Tensors share tables in pairs. Then come tensors with units, some of which only a late value brings to life."""
    device = there[0].device
    counted, late = cuda.Tables(device, 4, Transfer()), counting_kernels.UNIT_HEIGHT.value + 2
    for index, tensor in enumerate(there):
        counted.add(index // 2, as_batch([tensor]), None, None, positive=False)
    summaries = portable.summaries(here, Transfer())()
    pairs = [Summary.merge(summaries[index : index + 2]) for index in range(0, len(here), 2)]
    _compare_summaries("activations", [summary for _, summary in counted.pack()()], pairs)

    values = np.zeros((late + 1, 5, 27), np.float32)  # two pieces, and two blocks of units each way
    values[0, 0], values[0, 1, 3], values[late, 1, 0], values[40, 2, -1], values[late, 4, -1] = 1, -1, 2, -3, np.nan
    outputs = [torch.from_numpy(values).to(dtype) for dtype in DTYPES]
    for index, output in enumerate(outputs):
        counted.add(index, as_batch([output.to(device)]), index, 1, positive=True)
    _compare_summaries("activations", [pair[1] for pair in counted.pack()()], portable.summaries(outputs, Transfer())())
    for (_, signs), output in zip(counted.signs()(), outputs, strict=True):
        _compare("dead units", signs, portable.unit_signs(output, 1, positive=True).numpy())


def _check_powers(here: Tensors, there: Tensors) -> None:
    """Each tensor has two blocks each way."""
    shape = norm_kernels.HEIGHT.value + 3, 5, 27
    values = np.sin(np.arange(1.0, 1 + np.prod(shape))).reshape(shape) * np.arange(1, 6)[:, None]
    values[-1, 1, 0], values[9, 4, -1] = -70, 9
    for dtype in DTYPES:
        tensor = torch.from_numpy(values).to(dtype)
        peaks = torch.zeros(shape[1], dtype=torch.float32, device=there[0].device)
        rows = cuda.power_sums(as_batch([tensor.to(peaks.device)]), 1, peaks).cpu().numpy()
        exact = tensor.double().numpy()
        expected = [((exact - rows[0, 0]) ** power).sum() for power in range(1, 5)]
        _compare("the kurtosis", rows[:, 1:].sum(axis=0), expected, 1e-9)
        _compare("channels' peaks", peaks.cpu().numpy(), np.abs(exact).max(axis=(0, 2)))


PARTS = (
    _check_norms,
    _check_summaries,
    _check_cells,
    _check_copies,
    _check_folds,
    _check_adam,
    _check_activations,
    _check_powers,
)
