"""The accuracy that every measuring path owes, held against float64 NumPy, and awkward inputs to try it on."""

import math

import numpy as np
import pytest
import torch

NAN, INF = math.nan, math.inf


def normal(size, seed=0):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed))


def every_pattern(dtype):
    return torch.arange(-32768, 32768, dtype=torch.int32).to(torch.int16).view(dtype)


def spoiled(tensor, value, *places):
    tensor[list(places)] = value
    return tensor


CASES = {
    "normal": lambda: normal(5003),
    "narrow, near one": lambda: 1 + 1e-6 * normal(3001),
    "far from zero": lambda: 1e6 + normal(3001),
    "heavy tails": lambda: normal(4000) * (8 * normal(4000, 1)).exp(),
    "mostly zeros": lambda: normal(4096) * (torch.arange(4096) % 700 < 40),
    "signed zeros": lambda: torch.tensor([0.0, -0.0] * 20),
    "constant": lambda: torch.full((1000,), 0.1),
    "ones": lambda: torch.ones(8),
    "two ulp apart": lambda: torch.tensor([1.0, 1.0 + 2 * 2.0**-23]),
    "one value": lambda: torch.tensor(-3.5),
    "negative": lambda: -normal(777).abs(),
    "huge": lambda: torch.tensor([1e20, 1.0, 1.0]),
    "whole range": lambda: torch.tensor([-3.4e38, 3.4e38, 1e38, 2.0] * 9),
    "tiny": lambda: torch.tensor([3e-30, 4e-30]),
    "subnormal": lambda: normal(500) * 1e-41,
    "outlier first": lambda: spoiled(1e-3 * normal(3000), 1e4, 0),
    "nan and inf": lambda: torch.tensor([1.0, 2.0, NAN, INF]),
    "all nan": lambda: torch.full((40,), NAN),
    "nan among many": lambda: spoiled(normal(2000), NAN, 0, 17, 1999),
    "inf among many": lambda: spoiled(spoiled(normal(2000), INF, 5), -INF, 900, 1999),
    "float16 large": lambda: torch.tensor([300.0, 300.0], dtype=torch.float16),
    "float16 small": lambda: (1e-4 * normal(3000)).half(),
    "float16, every pattern": lambda: every_pattern(torch.float16)[::13].clone(),
    "bfloat16": lambda: normal(3001).bfloat16(),
    "bfloat16 few": lambda: torch.tensor([1.0, 2.0, 3.0, 4.0], dtype=torch.bfloat16),
    "bfloat16, every pattern": lambda: every_pattern(torch.bfloat16)[::13].clone(),
    "transposed": lambda: normal(1200).view(30, 40).T,
    "channels last": lambda: normal(720).view(2, 6, 6, 10).contiguous(memory_format=torch.channels_last),
    "strided": lambda: normal(1200).view(30, 40)[::2, 3:29],
    "expanded": lambda: normal(30).view(30, 1).expand(30, 7),
    "unaligned": lambda: normal(1003).bfloat16()[3:],
}


def as_float64(tensor):
    tensor = tensor.detach().cpu().to_dense().resolve_conj()
    return (tensor.to(torch.complex128).abs() if tensor.is_complex() else tensor.double()).reshape(-1).numpy()


def exact_norm(values):
    largest = np.abs(values).max(initial=0)
    return largest * np.linalg.norm(values / largest) if largest else 0.0


def check_norm(norm, tensor):
    values = as_float64(tensor)
    if np.isnan(values).any():
        assert math.isnan(norm)
    elif np.isinf(values).any():
        assert norm == INF
    else:
        assert norm == pytest.approx(exact_norm(values), rel=1e-6, abs=0)


def slow_sketch(finite):
    """The buckets from their definition: 32 even steps to an octave, and below 2**-126 those of that octave."""
    sizes = np.minimum(np.abs(finite), np.finfo(np.float32).max).astype(np.float32).astype(np.float64)
    mantissa, exponent = np.frexp(sizes)
    normal_bucket = (exponent + 126) * 32 + np.floor((2 * mantissa - 1) * 32)
    buckets = np.where(sizes >= 2.0**-126, normal_bucket, np.floor(np.minimum(sizes, 1) * 2.0**131))
    return np.unique(buckets * np.sign(finite), return_counts=True)


def check_summary(summary, tensor):
    values = as_float64(tensor)
    finite = np.sort(values[np.isfinite(values)])
    assert (summary.count, summary.zeros) == (len(values), (values == 0).sum())
    assert (summary.nans, summary.infs) == (np.isnan(values).sum(), np.isinf(values).sum())
    check_norm(summary.norm, tensor)
    buckets, counts = slow_sketch(finite)
    assert (summary.buckets.tolist(), summary.counts.tolist()) == (buckets.tolist(), counts.tolist())
    if len(finite) < len(values):
        assert not math.isfinite(summary.mean) and not math.isfinite(summary.std)
    elif len(values):
        unit = 2.0 ** np.floor(np.log2(np.abs(values).max() or 1))
        assert abs(summary.mean - (values / unit).mean() * unit) <= 1e-6 * exact_norm(values) / len(values) ** 0.5
        std = (values / unit).std(ddof=1) * unit if finite[0] < finite[-1] else 0.0
        assert summary.std == pytest.approx(std, rel=1e-6, abs=0)
    if not len(finite):
        assert math.isnan(summary.min) and math.isnan(summary.max) and math.isnan(summary.quantile(0.5))
        return
    assert (summary.min, summary.max) == (finite[0], finite[-1])
    for q in (0, 0.01, 0.25, 0.5, 0.9, 0.999, 1):
        expected = finite[math.floor(q * (len(finite) - 1))]
        if expected == 0 or 2.0**-126 <= abs(expected) <= 3.4e38:
            assert summary.quantile(q) == pytest.approx(expected, rel=0.016, abs=2.0**-131)


def assert_same_counts(a, b):
    assert (a.count, a.zeros, a.nans, a.infs) == (b.count, b.zeros, b.nans, b.infs)
    np.testing.assert_array_equal([a.min, a.max], [b.min, b.max])
    np.testing.assert_array_equal(a.buckets, b.buckets)
    np.testing.assert_array_equal(a.counts, b.counts)
