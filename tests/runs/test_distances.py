"""Distances from sketches, against SciPy on the raw values."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from observer.runs.distances import ks_bounds, log_wasserstein, magnitudes, rms_ratio
from observer.summary import bucket_of
from tests.runs.made import normal, summary_of

SIZE = 5000
WIDE = {
    "normal": lambda rng: rng.standard_normal(SIZE),
    "shifted": lambda rng: rng.standard_normal(SIZE) + 0.5,
    "tiny": lambda rng: 1e-20 * rng.standard_normal(SIZE),
    "cauchy": lambda rng: rng.standard_cauchy(SIZE),
    "uniform": lambda rng: rng.uniform(-1, 1, SIZE),
    "negative": lambda rng: -rng.lognormal(0, 3, SIZE),
    "a third zeros": lambda rng: rng.standard_normal(SIZE) * (rng.random(SIZE) > 0.29),
    "two thirds zeros": lambda rng: rng.standard_normal(SIZE) * (rng.random(SIZE) > 0.66),
    "relu": lambda rng: np.maximum(rng.standard_normal(SIZE), 0),
}


def scipy_ks(a, b):
    return stats.ks_2samp(a, b, method="asymp").statistic


def bounds(a, b):
    return ks_bounds(summary_of(a), summary_of(b))


def shared_share(a, b):
    """The most that both samples have in any one bucket, zeros aside."""
    shares = [np.bincount(bucket_of(each[each != 0]) + 8192, minlength=16384) / len(each) for each in (a, b)]
    return np.minimum(*shares).max()


@pytest.mark.parametrize("first", WIDE)
def test_wide_distributions_match_scipy(first):
    rng = np.random.default_rng(0)
    a = WIDE[first](rng).astype(np.float32)
    for make in WIDE.values():
        b = make(rng).astype(np.float32)
        assert bounds(a, b)[0] == pytest.approx(scipy_ks(a, b), abs=0.01)
        expected = stats.wasserstein_distance(*(np.log2(np.abs(each[each != 0], dtype=float)) for each in (a, b)))
        assert log_wasserstein(summary_of(a), summary_of(b)) == pytest.approx(expected, abs=0.045)


@pytest.mark.parametrize("spread", [0, 1e-6, 1e-3, 1e-2, 1e-1])
@pytest.mark.parametrize("shift", [0, 1e-3, 1e-2, 1e-1])
def test_narrow_distributions_keep_the_stated_bound(spread, shift):
    a, b = (1.01 + spread * normal(0)).astype(np.float32), (1.01 + shift + spread * normal(1)).astype(np.float32)
    least, most = bounds(a, b)
    assert least - 1e-9 <= scipy_ks(a, b) <= most + 1e-9
    assert most - least <= shared_share(a, b) + 1e-9


def test_extremes_and_moments_separate_what_one_bucket_holds():
    assert bounds(np.full(8, 1.001), np.full(8, 1.002)) == (1, 1)
    assert bounds(np.ones(8), np.ones(8)) == (0, 0)
    a, b = (np.append(centre + 1e-4 * normal(), [1.001, 1.03]) for centre in (1.005, 1.025))
    assert 0.99 < bounds(a, b)[0] <= scipy_ks(a, b)


values = st.one_of(st.floats(width=32, allow_nan=False, allow_infinity=False), st.sampled_from([0.0, -0.0, 1.0, 1.01]))
samples = st.lists(values, min_size=1, max_size=30).map(lambda each: np.array(each, np.float32))


@pytest.mark.filterwarnings("ignore::RuntimeWarning:scipy")
@given(samples, samples)
def test_the_bounds_hold_for_any_values(a, b):
    least, most = bounds(a, b)
    assert least - 1e-9 <= scipy_ks(a, b) <= most + 1e-9
    assert bounds(b, a) == pytest.approx((least, most))
    assert bounds(a, a)[0] == 0


def test_zeros_are_one_value():
    assert bounds([0.0] * 9 + [1.0], [0.0] * 9 + [2.0]) == pytest.approx((0.1, 0.1))


def test_values_that_are_not_finite_are_a_difference():
    assert bounds([1.0, 2.0], [math.nan, math.nan])[0] == 1
    assert bounds([1.0, 2.0, 1.0, 2.0], [1.0, 2.0, math.inf, math.nan])[0] == 0.5
    assert bounds([math.nan], [math.nan]) == (0, 0)


def test_doubling_is_one_octave():
    a, b, zeros = summary_of(normal()), summary_of(2 * normal()), summary_of([0.0])
    assert (log_wasserstein(a, b), rms_ratio(a, b)) == pytest.approx((1, 2))
    assert (log_wasserstein(zeros, zeros), rms_ratio(zeros, zeros), rms_ratio(zeros, a)) == (0, 1, math.inf)
    assert math.isnan(log_wasserstein(zeros, a))


def test_magnitudes_are_those_of_the_raw_values():
    folded, expected = magnitudes(summary_of(normal())), summary_of(np.abs(normal()))
    assert ks_bounds(folded, expected)[0] == 0
    assert (folded.max, folded.rms) == pytest.approx((expected.max, expected.rms))
