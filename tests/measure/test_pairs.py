"""Changes and Adam's ratios, on tensors that the CPU path cuts into several pieces."""

import os
from itertools import cycle

import numpy as np
import pytest
import torch

from observer import Observer, ObserverWarning, load
from observer.errors import ErrorPolicy
from observer.measure.backends import numba as cpu
from observer.measure.copies import RUN, Copies, Sample
from observer.measure.meter import Local, Meter
from observer.measure.readings import Moments
from observer.measure.transfer import Transfer
from tests.support.contract import as_float64, normal
from tests.support.toys import G

pytestmark = pytest.mark.usefixtures("each_path")
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
SIZES = (1, 15, 129, 5003, 2 * cpu.SMALL_PIECE + 77)


def check_changes(tensors, samples, scale=1.0, norms=True):
    def values():
        pairs = zip(tensors, samples, strict=True)
        flat = [(as_float64(tensor.cpu().contiguous()).ravel(), sample) for tensor, sample in pairs]
        return [whole[sample.places() if sample else ...].copy() for whole, sample in flat]

    def assert_norms(measured, arrays, error):
        assert measured().values == pytest.approx([np.linalg.norm(array) for array in arrays], rel=error)
        assert measured().sizes.tolist() == [array.size for array in arrays]

    shards, transfer, wholes = Local(tensors), Transfer(), [as_float64(tensor.cpu()).copy() for tensor in tensors]
    copies, before = Copies(Meter(ErrorPolicy(strict=True)), shards, samples), values()
    error = 2e-6 if os.environ["OBSERVER_KERNELS"] == "portable" else 1e-12
    weights = copies.take(shards, copies.batch(shards), transfer, norms=norms)
    if norms:
        assert_norms(weights, wholes, error)
    for tensor in tensors:
        tensor.add_(normal(tensor.numel()).to(tensor).view(tensor.shape), alpha=scale / 3)
    whole, sampled = copies.peek(shards, transfer)
    assert_norms(whole, [as_float64(tensor.cpu()) for tensor in tensors], error)
    assert_norms(sampled, values(), error)
    changes = [after - old for old, after in zip(before, values(), strict=True)]
    renewing = Copies(Meter(ErrorPolicy(strict=True)), shards, samples)
    for copy, original in zip(renewing.tensors, copies.tensors, strict=True):
        copy.copy_(original)
    expected = [np.linalg.norm(change) for change in changes]
    assert renewing.change(shards, transfer, summaries=not norms)().norms == pytest.approx(expected, rel=2e-6)
    weights, change = renewing.renew(shards, renewing.batch(shards), transfer, norms=norms)
    assert_norms(change, changes, 2e-6)
    if norms:
        assert_norms(weights, [as_float64(tensor.cpu()) for tensor in tensors], error)
    assert not renewing.change(shards, transfer, summaries=False)().norms.any()
    measured = copies.subtract(shards, transfer, norms=norms)
    if norms:
        assert_norms(measured, changes, 2e-6)
    else:
        for copy, change in zip(copies.tensors, changes, strict=True):
            np.testing.assert_array_equal(copy.cpu().numpy().ravel(), change.astype(np.float32))


@each_dtype
@pytest.mark.parametrize(("scale", "norms"), [(1.0, False), (1.0, True), (1e-4, True)])
def test_the_change_of_whole_tensors_and_of_samples(dtype, scale, norms):
    runs = cpu.SMALL_PIECE // RUN + 11
    samples = [None] * len(SIZES) + [Sample(3, 7), Sample(runs, 7), Sample(4, 1_000_003)]
    tensors = [(scale * normal(size, size)).to(dtype) for size in (*SIZES, 23, 7 * runs, 4_000_000)]
    check_changes(tensors, samples, scale, norms)


def in_other_orders(dtype, device="cpu"):
    """Tensors whose memory is not in the order of their values, one that is empty, and a sample for each."""
    images = normal(4 * 6 * 5 * 7).to(device, dtype).view(4, 6, 5, 7).to(memory_format=torch.channels_last)
    return [images, images[:0], images.clone(), images.flatten().view(24, 35).T], [None, None, *[Sample(70, 11)] * 2]


@each_dtype
@pytest.mark.parametrize("norms", [False, True])
def test_the_same_values_are_followed_in_any_memory_format(dtype, norms):
    check_changes(*in_other_orders(dtype), norms=norms)


class Replacing(torch.optim.Optimizer):
    """Gives its parameter new memory at each step."""

    def __init__(self, parameters, change):
        super().__init__(parameters, {"lr": 1.0})
        self.change = change

    def step(self):
        (parameter,) = self.param_groups[0]["params"]
        parameter.data = self.change(parameter.data)


def updates(change, **options):
    model = G()
    optimizer = Replacing(model.parameters(), change)
    with Observer(model, optimizer, **options) as observer:
        for _ in range(3):
            observer.step()
            optimizer.step()
    return load(observer.directory)


@pytest.mark.parametrize(
    "change",
    [lambda w: w * 2, lambda w: (w * 2).bfloat16(), lambda w: (w * 2).repeat_interleave(2)[::2]],
    ids=["moved", "narrowed", "strided"],
)
def test_weights_that_are_replaced_during_a_step(change):
    assert updates(change, strict=True).series("update", "norm") == pytest.approx({0: 5, 1: 10, 2: 20})


@pytest.mark.parametrize("change", [lambda w: w.repeat(2), lambda w: w[:1].clone()], ids=["grown", "shrunk"])
def test_weights_that_change_shape_during_a_step_have_no_update(change):
    with pytest.warns(ObserverWarning, match="measure the update"):
        run = updates(change)
    assert "update" not in run.signals or 0 not in run.series("update", "norm")


def check_adam(gradients):
    seconds = [normal(gradient.numel(), 1).relu().square().view(gradient.shape) for gradient in gradients]
    moments = [
        (gradient, torch.empty_like(gradient).copy_(second), 0.999, step, 0.01)
        for gradient, second, step in zip(gradients, seconds, cycle([torch.tensor(3.0).to(gradients[0].device), 3]))
    ]
    plain, ratios = Meter(ErrorPolicy(strict=True)).adam_norms(
        Moments(*zip(*moments, strict=True)), range(len(moments)), len(moments), Transfer()
    )
    for moment, norm, ratio in zip(moments, plain().norms, ratios().norms, strict=True):
        g, v = (as_float64(tensor.cpu().contiguous()) for tensor in moment[:2])
        assert norm == pytest.approx(np.linalg.norm(g), rel=1e-6)
        assert ratio == pytest.approx(np.sqrt((g**2 / np.maximum(v / (1 - 0.999**3), 1e-4)).sum()), rel=1e-6)


@each_dtype
def test_adams_ratio(dtype):
    check_adam([*(normal(size).to(dtype) for size in SIZES), *in_other_orders(dtype)[0]])
