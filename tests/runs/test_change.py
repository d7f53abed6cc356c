"""`change`, against sorted raw values, and the order that it gives."""

import math

import numpy as np
import pytest

from observer import RunError, compare
from observer.runs.change import change, change_of_value
from tests.cli.running import observer, strict_json
from tests.report.runs import make_run, summary_of
from tests.runs.made import record

RANDOM = np.random.default_rng(0)
LARGE = RANDOM.standard_normal(200_000)


def change_of(a, b):
    return change(summary_of(a), summary_of(b))


def from_raw_values(a, b):
    distance = np.sqrt(np.mean((np.sort(a) - np.sort(b)) ** 2)) / (np.mean(a**2) * np.mean(b**2)) ** 0.25
    return 2 * math.asinh(math.hypot(distance, np.mean(a == 0) - np.mean(b == 0)) / 2) / math.log(2)


@pytest.mark.parametrize("factor", [0.95, 1.5, 4, 1000, 1e-20])
@pytest.mark.parametrize("values", [LARGE, 1 + 0.003 * LARGE[:64], np.ones(64)], ids=["large", "narrow", "constant"])
def test_a_rescaling_gives_its_number_of_doublings(values, factor):
    assert change_of(values, factor * values) == pytest.approx(abs(math.log2(factor)), abs=0.005)


@pytest.mark.parametrize(
    "other",
    [
        RANDOM.uniform(-(3**0.5), 3**0.5, len(LARGE)),
        np.sign(LARGE),
        np.abs(LARGE),
        LARGE + 0.5,
        LARGE * (np.abs(LARGE) > 0.3),
        np.append(LARGE[1:], 3000.0),
    ],
    ids=["shape", "two values", "sign", "shift", "zeros", "one outlier"],
)
def test_it_is_the_distance_of_the_sorted_values(other):
    assert change_of(LARGE, other) == pytest.approx(from_raw_values(LARGE, other), abs=0.02)
    assert change_of(other, LARGE) == pytest.approx(change_of(LARGE, other))
    assert change_of(LARGE, other) > 0.25


@pytest.mark.parametrize("size", [1, 4, 16, 64, 1024])
def test_two_draws_of_a_small_tensor_rarely_differ(size):
    draws = np.random.default_rng(size).standard_normal((100, 2, size))
    assert np.mean([change_of(a, b) > 0.1 for a, b in draws]) <= 0.05
    assert change_of(draws[0, 0], 1000 * draws[0, 0]) > 9.5


def test_what_has_no_finite_ratio():
    zeros, broken = np.zeros(9), np.append(LARGE[:99], np.nan)
    assert [change_of(*pair) for pair in ((zeros, zeros), (broken, broken), ([np.nan], [np.inf]))] == [0, 0, 0]
    assert [change_of(LARGE[:99], other) for other in (zeros, broken)] == [math.inf, math.inf]
    assert [change_of_value(*pair) for pair in ((2, 16), (0, 0), (0, 1), (1, math.nan))] == pytest.approx(
        [3, 0, math.inf, math.inf]
    )


@pytest.fixture
def rescaled():
    values = {"gain": 1 + 0.003 * LARGE[:64], "four": LARGE[:4096], "same": LARGE[:99], "thousand": LARGE[:4096]}
    factors = {"gain": 0.95, "four": 4, "same": 1, "thousand": 1000}
    record("a", {0: values}, scalars={"loss": 0.5})
    record("b", {0: {group: factors[group] * values[group] for group in values}}, scalars={"loss": 0.75})


def test_the_orders_of_a_ranking(rescaled):
    comparison = compare("a", "b")
    for by in ("change", "wasserstein", "rms"):
        groups, distances = zip(*comparison.ranking(by=by), strict=True)
        assert groups == ("thousand", "four", "gain", "same")
        assert distances == pytest.approx(np.abs(np.log2([1000, 4, 0.95, 1])), abs=0.045)
    assert comparison.ranking(by="ks")[0] == ("gain", 1.0)
    assert comparison.ranking() == comparison.ranking(by="change")
    assert {distance for _, distance in comparison.ranking(by="zeros")} == {0}
    with pytest.raises(RunError, match="Use one of: change, ks"):
        comparison.ranking(by="size")


def test_the_terminal_and_json_lead_with_change(rescaled):
    output = observer("compare", "a", "b").stdout
    assert output.index("\nthousand ") < output.index("\nfour ") < output.index("\ngain ")
    assert "The last loss is 0.5 in a, 0.75 in b." in output
    assert strict_json("compare", "a", "b")["differences"][0]["group"] == "thousand"
    assert strict_json("compare", "a", "b", "--by", "ks")["differences"][0]["group"] == "gain"


def test_runs_that_differ_from_the_start_have_no_first_divergence_to_speak_of(rescaled):
    assert "divergence" not in observer("compare", "a", "b", "-o", "report.html").stdout
    assert "first part" not in compare("a", "b")._repr_html_()
    assert compare("a", "b").first_divergence == (0, "thousand")
    later = np.ones((41, 13))
    later[7:, 3] = 2
    runs = [make_run(name, norms=norms) for name, norms in (("a", later**0), ("b", 3 * later), ("c", later))]
    assert "first part at step 7" in compare(*runs)._repr_html_()


def test_plain_numbers_are_ranked_by_their_ratio():
    for name, norms in (("a", {"x": 1.0, "y": 1.0}), ("b", {"x": 1.5, "y": 0.125})):
        record(name, norms={0: {"gradient": norms}})
    assert compare("a", "b").ranking(by="change") == [("y", pytest.approx(3)), ("x", pytest.approx(math.log2(1.5)))]
    assert "3.00" in observer("compare", "a", "b").stdout


def test_a_users_own_number_is_never_put_down_to_chance():
    from observer import Observer
    from tests.support.toys import mlp

    for name, value in (("a", 2.0), ("b", 3.0)):
        with Observer(mlp(2, 2), directory=name, signals={"mine": lambda module, value=value: value}) as recorder:
            recorder.step(1.0)
    assert compare("a", "b").ranking("mine", by="change")[0][1] == pytest.approx(math.log2(1.5))
