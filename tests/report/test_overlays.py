import numpy as np
import pytest

from observer.report.overlays import QUANTILES, overlay
from tests.report.runs import summary_of

RANDOM = np.random.default_rng(0)
SAMPLES = {
    "normal": RANDOM.normal(0, 1e-3, 50_000),
    "heavy tails": RANDOM.standard_cauchy(50_000),
    "negative": -RANDOM.lognormal(0, 3, 50_000),
    "half zeros": np.maximum(RANDOM.normal(size=50_000), 0),
    "zeros in the middle": RANDOM.normal(size=50_000) * (RANDOM.random(50_000) < 0.6),
    "huge": RANDOM.normal(0, 1e30, 50_000),
    "broken": np.append(RANDOM.normal(size=5000), [np.nan] * 3000 + [np.inf]),
    "constant": np.ones(100),
    "one value": np.array([-3.0]),
    "nearly constant": 1 + RANDOM.normal(0, 1e-4, 1000),
}


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("name", SAMPLES)
def test_bins_and_quantiles_are_those_of_the_raw_values(name, log):
    samples = SAMPLES[name], SAMPLES[name] * 3
    drawn = overlay([*map(summary_of, samples), None], log=log)
    edges = 10**drawn.edges if log else drawn.edges
    assert (np.diff(edges) > 0).all()
    assert np.isnan(drawn.shares[2]).all()
    for values, shares, quantiles in zip(samples, drawn.shares, drawn.quantiles, strict=False):
        finite = values[np.isfinite(values)]
        binned = np.sort(np.abs(finite[finite != 0]) if log else finite[finite != 0])
        assert 0.998 * len(binned) <= round(shares.sum() * len(values)) <= len(binned)
        # No value is further than one bucket from its bin, and at most 0.1% lie before the first.
        counted, slack = np.cumsum(shares) * len(values), np.abs(edges[1:]) / 32
        assert (counted <= binned.searchsorted(edges[1:] + slack, "right") + 1e-6).all()
        assert (counted >= binned.searchsorted(edges[1:] - slack) - 0.001 * len(binned) - 1e-6).all()
        assert quantiles == pytest.approx(np.quantile(binned if log else finite, QUANTILES, method="lower"), rel=0.016)


@pytest.mark.parametrize("log", [False, True])
def test_zeros_and_nans_are_in_no_bin(log):
    drawn = overlay([summary_of(np.zeros(5)), summary_of([np.nan])], log=log)
    assert not drawn.shares.any()
    assert drawn.low < drawn.high
    np.testing.assert_array_equal(drawn.quantiles[:, 2], [np.nan if log else 0, np.nan])
