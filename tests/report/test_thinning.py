import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from observer.report.packing import EXACT, pack
from observer.report.thinning import (
    Cell,
    choose_steps,
    column_width,
    join_grids,
    largest_rises,
    thin_series,
    thin_table,
)
from observer.runs.series import Table
from tests.report.runs import unpack


def table_of(values, steps=None, present=None, estimated=None):
    values = np.asarray(values, np.float64)
    present = np.ones(values.shape, bool) if present is None else present
    estimated = np.zeros(values.shape, bool) if estimated is None else estimated
    steps = np.arange(len(values)) if steps is None else np.array(steps)
    return Table(steps, tuple("abc"[: values.shape[1]]), np.where(present, values, np.nan), present, estimated)


@given(st.data(), st.lists(st.integers(0, 200), min_size=1, max_size=30, unique=True).map(sorted), st.integers(1, 12))
def test_each_cell_is_the_worst_of_its_steps(data, steps, columns):
    shape = (len(steps), 2)
    table = table_of(data.draw(arrays(np.float64, shape)), steps, data.draw(arrays(bool, shape)))
    width = column_width([table.steps], columns)
    is_early = table.steps <= data.draw(st.sampled_from(steps))
    portions = [table.with_rows(rows) for rows in (is_early, ~is_early) if rows.any()]
    grid = join_grids((thin_table(portion, ["b", "other", "a"], width) for portion in portions), width)

    assert len(grid.first) <= columns + 1
    assert [step for a, b in zip(grid.first, grid.last, strict=True) for step in steps if a <= step <= b] == steps
    assert not grid.cells[1].any()
    for row, group in ((0, "b"), (2, "a")):
        for column, (first, last) in enumerate(zip(grid.first, grid.last, strict=True)):
            own = [value for step, value in table.column(group).items() if first <= step <= last]
            if not own or not np.isfinite(own).all():
                assert grid.cells[row, column] == (Cell.NON_FINITE if own else Cell.ABSENT)
            else:
                assert grid.values[row, column] in own
                assert abs(grid.values[row, column]) == max(map(abs, own))


def test_a_skipped_overflow_is_no_failure_and_hides_no_spike():
    table = table_of([[1], [np.inf], [90], [np.inf]])
    assert thin_table(table, ["a"], 3, {1, 3}).cells.tolist() == [[Cell.MEASURED, Cell.SKIPPED]]
    assert thin_table(table, ["a"], 3, {1, 3}).values[0, 0] == 90
    assert thin_table(table, ["a"], 3, {3}).cells[0, 0] == Cell.NON_FINITE


def test_an_estimate_stays_marked():
    table = table_of([[1], [2], [3], [4]], estimated=np.array([[False], [True], [False], [False]]))
    assert thin_table(table, ["a"], 2).cells.tolist() == [[Cell.ESTIMATED, Cell.MEASURED]]


def test_a_thinned_curve_keeps_its_ends_spikes_dips_and_nans_at_their_steps():
    series = dict(enumerate(np.random.default_rng(0).uniform(1, 2, 100_000).tolist()))
    series |= {777: 50.0, 778: 0.01, 779: np.nan}
    steps, values = thin_series(np.array(list(series)), np.array(list(series.values())), 200)
    assert len(steps) <= 203
    assert {0, 777, 778, 779, 99_999} <= set(steps.tolist())
    np.testing.assert_array_equal(values, [series[step] for step in steps])


def test_the_chosen_snapshots_hold_the_wanted_ones_the_ends_and_the_spikes():
    values = np.ones((1000, 2))
    values[123, 0], values[700:, 1] = 30, np.nan
    chosen = choose_steps(
        range(1000), 12, [501], largest_rises([table_of(values[:700]), table_of(values[700:], range(700, 1000))])
    )
    assert len(set(chosen)) == 12
    assert {0, 123, 501, 700, 999} <= set(chosen)
    assert np.diff(chosen).max() < 200
    assert choose_steps(range(1000), 1, [501, 7], {}) == [7, 501]


@pytest.mark.parametrize("bits", [8, 16, EXACT])
@given(arrays(np.float64, st.integers(0, 20), elements=st.floats(allow_subnormal=False)))
def test_packed_numbers_come_back_within_their_precision(bits, values):
    np.testing.assert_allclose(unpack(pack(values, bits)), values, rtol=0 if bits == EXACT else 2.0**-bits)
