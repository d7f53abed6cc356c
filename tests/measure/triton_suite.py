"""The Triton path's tests. Triton decides at import whether it interprets, so test_triton.py runs these in a process
of their own: on CPU tensors in the interpreter, and on a GPU where there is one."""

import mmap
import os

import numpy as np
import pytest
import torch
from torch import nn

from observer import Observer, load, summarize
from observer.calls.queries import Distributions
from observer.errors import ErrorPolicy
from observer.measure import backends
from observer.measure.activations import Activations
from observer.measure.backends import portable, sketches
from observer.measure.backends import triton as cuda
from observer.measure.backends.triton import counting_kernels, launches, norm_kernels, pieces, self_check, tables
from observer.measure.batch import as_batch, is_addressable
from observer.measure.copies import Sample
from observer.measure.meter import Meter
from observer.measure.outputs import Outliers, Zeros
from observer.measure.transfer import Transfer
from tests.measure.test_pairs import check_adam, check_changes, in_other_orders
from tests.measure.test_units import LAYOUTS, check_signs
from tests.support.contract import (
    CASES,
    INF,
    NAN,
    assert_same_counts,
    check_norm,
    check_summary,
    every_pattern,
    normal,
    spoiled,
)

DEVICE = torch.device("cpu" if os.environ.get("TRITON_INTERPRET") else "cuda:0")
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
TILE = pieces.TILE.value


@pytest.fixture(autouse=True)
def forced(monkeypatch):
    monkeypatch.setenv("OBSERVER_KERNELS", "triton")
    assert backends.chooser(ErrorPolicy(strict=True))(DEVICE) is cuda


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(launches, "PIECE", 2 * TILE)


def moved(tensor):
    """On the device, with the same strides and offset."""
    whole = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()).to(DEVICE)
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def check(*tensors):
    on_device, transfer = [moved(each) for each in tensors], Transfer()
    norms, summaries = cuda.norms(on_device, transfer), cuda.summaries(on_device, transfer)
    expected = portable.summaries(tensors, Transfer())()
    for tensor, norm, summary, other in zip(tensors, norms(), summaries(), expected, strict=True):
        check_norm(norm, tensor)
        check_summary(summary, tensor)
        assert_same_counts(summary, other)


@pytest.mark.parametrize("case", CASES)
def test_contract(case):
    tensor = CASES[case]()
    if is_addressable(tensor):
        check(tensor)
    else:
        check_summary(summarize(moved(tensor)), tensor)


def test_every_16_bit_pattern():
    check(every_pattern(torch.float16), every_pattern(torch.bfloat16))


def test_random_32_bit_patterns():
    check(torch.randint(-(2**31), 2**31, (2 * TILE + 1,)).to(torch.int32).view(torch.float32))


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_start_and_end_without_reading_the_neighbours(dtype, small_pieces):
    def among_nans(offset, size):
        whole = torch.full((size + 24,), NAN, dtype=dtype)
        whole[offset : offset + size] = normal(size, offset)
        return whole[offset : offset + size]

    check(*map(among_nans, range(9), (TILE, 1, 2, TILE - 3, TILE, 2 * TILE, 2 * TILE - 5, 2 * TILE - 7, 2 * TILE + 1)))


@pytest.mark.parametrize("first", [0.0, -0.0, NAN, INF, -INF, 1e-44, -1e-30, 3e38])
def test_a_first_value_that_pads_the_tile_is_counted_once(first, small_pieces):
    check(spoiled(normal(2 * TILE + 40), first, 1, 2 * TILE)[1:])


def test_values_within_and_beyond_the_shared_table():
    scales = torch.tensor([1e-3, 1e30, 0, 1e-42, 1e-36, 1, 4, 1e-2, 1e-9, 1e37]).repeat_interleave(TILE)
    check(normal(len(scales)) * scales, torch.tensor([1, -1, 0.99, -0.99, 0.97, -0.97]) * 2.0**33)


def test_moments_merge_across_pieces(small_pieces):
    size = 7 * TILE + 3
    check(
        1e6 + normal(size),
        torch.full((size,), 0.1),
        torch.arange(size) // (2 * TILE) * 1e30,
        spoiled(1e-3 * normal(size), 1e4, 0),
        spoiled(normal(size), NAN, *range(2 * TILE, 4 * TILE)),
    )


class Counted:
    def __init__(self, kernel):
        self.kernel, self.grids = kernel, []

    def __getitem__(self, grid):
        self.grids.append(grid[0])
        return self.kernel[grid]


def test_one_launch_for_each_dtype_and_results_in_the_given_order(monkeypatch):
    for module, name in ((norm_kernels, "sum_squares"), (counting_kernels, "scan"), (counting_kernels, "merge")):
        monkeypatch.setattr(module, name, Counted(getattr(module, name)))
    check(*[(normal(10 + seed, seed) * seed).to(DTYPES[-seed % 3]) for seed in range(12)])
    assert norm_kernels.sum_squares.grids == counting_kernels.scan.grids == counting_kernels.merge.grids == [4, 4, 4]


def test_more_tensors_than_a_launch_takes(monkeypatch, small_pieces):
    monkeypatch.setattr(tables, "TABLES", 2)
    check(*[normal(size, size) for size in (3 * TILE, 5, 70, 5 * TILE, 9)])
    if DEVICE.type == "cpu":  # the interpreter takes 10 ms for each program
        monkeypatch.setattr(pieces, "MOST_TENSORS", type(pieces.TILE)(8))
    values = torch.arange(pieces.MOST_TENSORS.value + 3.0, device=DEVICE)
    assert cuda.norms(values.split(1), Transfer())().tolist() == values.tolist()


def test_results_do_not_depend_on_the_run_or_the_company(small_pieces):
    tensor, other = moved(normal(5 * TILE + 1)), moved(normal(3 * TILE, 1))
    alone, beside = cuda.summaries([tensor], Transfer())()[0], cuda.summaries([other, tensor], Transfer())()[1]
    assert (alone.mean, alone.spread) == (beside.mean, beside.spread)
    assert cuda.norms([tensor], Transfer())()[0] == cuda.norms([other, tensor], Transfer())()[1]


def test_sketches_that_do_not_fit_are_refused(monkeypatch):
    monkeypatch.setattr(sketches, "USUAL", 20)
    monkeypatch.setattr(sketches, "SPARE", 0)
    with pytest.raises(OverflowError, match="room for 40"):
        cuda.summaries([moved(normal(500)), moved(normal(500))], Transfer())()


def test_positions_beyond_32_bits():
    """Runs the last piece of a tensor of 2**32 + 5 values. On the CPU, pages that are not touched take no memory."""
    size, last = 2**32 + 5, torch.tensor([3.0, 0.0, 0.0, 0.0, -4.0], dtype=torch.bfloat16)
    if DEVICE.type == "cuda":
        if torch.cuda.mem_get_info(DEVICE)[0] < 3 * size:
            pytest.skip("needs 13 GB on the GPU")
        tensor = torch.zeros(size, dtype=torch.bfloat16, device=DEVICE)
        tensor[-5:] = last
        summary = summarize(tensor)
        assert (summary.zeros, summary.min, summary.max, summary.counts.tolist()) == (size - 2, -4, 3, [1, size - 2, 1])
        assert cuda.norms([tensor], Transfer())()[0] == 5
        return
    with open("sparse", "w+b") as file:
        file.truncate(2 * size)
        tensor = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.bfloat16)
    os.remove("sparse")
    tensor[-5:] = last
    batch = as_batch([tensor])
    plan = launches.plan(batch.layout)
    length = plan.upload(batch)[0][2].item()
    assert plan.launches[0].programs == pieces.MOST_PIECES.value
    assert (plan.total_pieces - 1) * length < size <= plan.total_pieces * length
    table, sums = torch.tensor([tensor.data_ptr(), size, TILE, -(2**32 // TILE)]), torch.zeros(1, dtype=torch.float64)
    norm_kernels.sum_squares[(1,)](table, 0, 1, sums, 0, pieces.BFLOAT16)
    assert sums.item() == 25


@pytest.mark.parametrize("dtype", DTYPES)
def test_changes_of_whole_tensors_and_of_samples(dtype, small_pieces):
    tensors = [moved(normal(size + 1, size).to(dtype))[1:] for size in (1, 2 * TILE + 9, 23, 5 * TILE)]
    others, samples = in_other_orders(dtype, DEVICE)
    check_changes(tensors + others, [None, None, Sample(3, 7), Sample(2900, 7), *samples], norms=dtype != torch.float16)


def test_adams_ratio(small_pieces):
    gradients = [moved(normal(size + 3).to(dtype))[3:] for size in (1, 2 * TILE + 5) for dtype in DTYPES]
    check_adam(gradients + in_other_orders(torch.float32, DEVICE)[0])


HARD_RANGES = {
    "ordinary": lambda: [normal(5000), (3 * normal(99, 1)).bfloat16(), normal(70, 2).half()],
    "not finite": lambda: [spoiled(spoiled(normal(99), NAN, 3), INF, 5), torch.tensor([-INF, NAN])],
    "constant": lambda: [torch.full((9,), 0.1), torch.zeros(3)],
    "narrow": lambda: [1 + torch.arange(40) * 2.0**-23, 1e-44 * torch.arange(-20.0, 20)],
    "huge": lambda: [torch.linspace(-3.4e38, 3.4e38, 99, dtype=torch.float64).float(), 1e6 + normal(999)],
    "on the edges": lambda: [torch.linspace(-1, 1, 513), torch.linspace(0, 0.7, 17)],
}


@pytest.mark.parametrize("case", HARD_RANGES)
def test_exact_bins_and_medians(case):
    tensors = HARD_RANGES[case]()
    data = {"all": [moved(tensor) for tensor in tensors]}
    distributions = Distributions.of_tensors(
        ErrorPolicy(strict=True), data | {"first": data["all"][:1]}, Transfer()
    ).wait()
    statistics, histograms = (
        distributions.statistics(),
        [distributions.histograms(bins) for bins in (1, 16, 512)],
    )
    for name, parts in (("all", tensors), ("first", tensors[:1])):
        values = np.sort(torch.cat([part.double()[part.isfinite()] for part in parts]).numpy())
        assert statistics["median"][distributions.names.index(name)] == values[(len(values) - 1) // 2]
        for histogram in histograms:
            assert histogram[name].counts.tolist() == np.histogram(values, histogram[name].edges)[0].tolist()


def test_values_on_and_beside_any_edges():
    random = np.random.default_rng(0)
    spacings = [np.arange(37) * 10.0**power + 1 for power in (-8, -7, -6.5, -6, -3, 30)]
    edges = np.array([*spacings, np.sort(random.normal(size=37)), np.minimum(np.arange(37), 20.5), np.zeros(37)])
    on = edges.astype(np.float32).ravel()
    values = np.concatenate([on, np.nextafter(on, np.float32(INF)), np.nextafter(on, np.float32(-INF))])
    counts = cuda.cells([moved(torch.from_numpy(values))], [range(len(edges))], edges, Transfer())()
    for row, counted in zip(edges, counts, strict=True):
        assert (
            counted.tolist()
            == np.bincount(np.searchsorted(row, values.astype(float), "right"), minlength=38)[1:].tolist()
        )


@pytest.mark.parametrize("layout", ["few units", "transposed", "channels", "one pixel", "channels last"])
def test_dead_units(layout):
    check_signs(layout, DTYPES[list(LAYOUTS).index(layout) % 3], [0.5], DEVICE)


def test_activations_that_outnumber_their_tables_and_change_their_scale(monkeypatch):
    monkeypatch.setattr(tables, "TABLES", 2)
    monkeypatch.setattr(tables, "MARKS", 20)
    activations, scale = Activations(Meter(ErrorPolicy(strict=True)), Transfer(), 3), torch.tensor(4.0, device=DEVICE)
    passes = [[normal(48, 3 * turn + name).relu().view(-1, 8) for name in range(3)] for turn in range(2)]
    for tensors in passes:
        for name in (0, 1, 0, 2):
            activations.add(name, moved(tensors[name]) * scale, 1, positive=True, scale=scale)
        scale *= 2
    summaries, signs = activations.send()()
    for name, repeats in enumerate((2, 1, 1)):
        values = torch.cat([tensors[name] for tensors in passes] * repeats)
        check_summary(summaries[name], values)
        assert signs[name].tolist() == [(values > 0).any(0).tolist()] * 2


def test_kurtosis_and_peaks_of_outputs_that_take_either_path(monkeypatch):
    monkeypatch.setattr(pieces, "MOST_PIECES", type(pieces.TILE)(2))  # so that a program takes several blocks
    images = [100 + turn + normal(4 * 6 * 50, turn).view(4, 6, 5, 10) ** 3 for turn in range(3)]
    outputs = [images[0], images[1].to(torch.bfloat16, memory_format=torch.channels_last), images[2][..., ::2]]
    outliers = Outliers(Meter(ErrorPolicy(strict=True)), Transfer(), Zeros())
    for output in outputs:
        outliers.add(moved(output), 1)
    mean, second, third, fourth, largest, median = outliers.send()()
    channels = torch.cat([output.double().movedim(1, 0).flatten(1) for output in outputs], 1).numpy()
    central = fourth - 4 * mean * third + 6 * mean**2 * second - 3 * mean**4
    assert central == pytest.approx(((channels - channels.mean()) ** 4).mean(), rel=1e-9)
    assert second - mean**2 == pytest.approx(channels.var(), rel=1e-9)
    assert (largest, median) == (np.abs(channels).max(), np.median(np.abs(channels).max(axis=1)))


@pytest.mark.skipif(DEVICE.type != "cpu", reason="only the interpreter shows the addresses")
@pytest.mark.parametrize("length", [1, 3, 49, 128, 300])
def test_no_two_atomics_of_a_block_meet_on_one_channel(monkeypatch, length):
    from triton.runtime.interpreter import InterpreterBuilder

    atomic = InterpreterBuilder.create_atomic_rmw
    repeats = []

    def counted(builder, operation, pointers, values, mask, *rest):
        repeats.append(np.unique(pointers.data[mask.data], return_counts=True)[1].max(initial=0))
        return atomic(builder, operation, pointers, values, mask, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_atomic_rmw", counted)
    tensor = torch.randn(2, 5, length)
    peaks = torch.zeros(5)
    cuda.power_sums(as_batch([tensor]), 1, peaks)
    assert max(repeats) == 1
    assert torch.equal(peaks, tensor.abs().amax((0, 2)))


def test_the_self_check_leaves_no_trace_and_ignores_defaults(small_pieces):
    before = torch.get_rng_state()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), torch.device("meta"):
            self_check.check(DEVICE)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), before)


class Faulty:
    """A kernel whose last program never runs, for one dtype."""

    def __init__(self, kernel, kind):
        self.kernel, self.kind = kernel, kind

    def __getitem__(self, grid):
        def launch(*arguments, **options):
            self.kernel[(grid[0] - (arguments[-1] == self.kind), *grid[1:])](*arguments, **options)

        return launch


@pytest.mark.parametrize(
    ("module", "name", "fault", "part"),
    [
        (norm_kernels, "sum_squares", 0, "norms"),
        (norm_kernels, "follow", 1, "copies"),
        (norm_kernels, "fold", 1, "folds"),
        (norm_kernels, "RUN", 2, "copies"),
        (norm_kernels, "sum_ratios", 2, "adam"),
        (pieces, "FLOAT16", 1, "powers"),
        (counting_kernels, "SHIFT", 19, "summaries"),
        (counting_kernels, "INFINITY", 0x7FC00000, "summaries"),
        (counting_kernels, "SLOT_BITS", 15, "summaries"),
        (counting_kernels, "count_cells", 1, "cells"),
        (counting_kernels, "scan_activation", 2, "activations"),
    ],
)
@pytest.mark.skipif(DEVICE.type != "cpu", reason="a compiled kernel keeps its constants")
def test_the_self_check_finds_a_faulty_kernel(monkeypatch, small_pieces, module, name, fault, part):
    monkeypatch.setattr(
        module, name, type(pieces.TILE)(fault) if name.isupper() else Faulty(getattr(module, name), fault)
    )
    monkeypatch.setattr(torch, "empty", torch.zeros)  # or what a lost program leaves might be right by chance
    monkeypatch.setattr(self_check, "PARTS", [check for check in self_check.PARTS if check.__name__.endswith(part)])
    with pytest.raises(RuntimeError, match="disagree"):
        self_check.check(DEVICE)


def train(device, directory):
    torch.manual_seed(0)
    model, batch = nn.Sequential(nn.Linear(8, 16, bias=False), nn.ReLU()).to(device), normal(32).view(4, 8).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    with Observer(model, optimizer, every=2, activations=True, directory=directory, strict=True) as observer:
        for _ in range(3):
            (loss := model(batch).square().sum()).backward()
            observer.step(loss)
            optimizer.step()
            optimizer.zero_grad()
        median = observer.get_statistics("weights")["total_model"]["median"]
    return load(directory), median


def test_a_recorded_run_equals_that_of_the_portable_path(monkeypatch):
    ours, median = train(DEVICE, "triton")
    monkeypatch.setenv("OBSERVER_KERNELS", "portable")
    theirs, other_median = train(DEVICE, "portable")
    assert median == other_median and ours.steps == theirs.steps
    for signal in ("gradient", "weight", "update"):
        assert ours.series(signal, "norm") == pytest.approx(theirs.series(signal, "norm"), rel=1e-6)
    for figure in (("gradient", "adam_rms"), ("gradient", "rms_over_eps"), ("activation", "dead")):
        assert ours.series(*figure, "0") == pytest.approx(theirs.series(*figure, "0"), rel=1e-6)
    for signal in ("gradient", "weight", "update", "activation", "activation_gradient", "exp_avg_sq"):
        assert_same_counts(ours.summary(signal, "0", 2), theirs.summary(signal, "0", 2))
    assert np.isfinite(list(ours.scalar("loss").values())).all()
