"""Figures in format 3: how small they are, and what stays exact."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from observer import diagnose, load
from observer.health import Monitor, explain
from observer.record import storage
from observer.record.data import Figures, StepRecord
from observer.record.rounding import rounded
from tests.record.wide import GRADIENT, RATIO, UPDATE, WEIGHT, wide_steps, without, write

SAMPLE = Path(__file__).parents[1] / "runs" / "format-3" / "wide"


def assert_holds(run, records):
    for found, record in zip(run.records(), records, strict=True):
        assert (found.step, found.scalars, found.figures.keys()) == (record.step, record.scalars, record.figures.keys())
        for key, figures in record.figures.items():
            assert found.figures[key].groups == figures.groups
            np.testing.assert_allclose(found.figures[key].values, figures.values, rtol=2.5e-7)


def size_of(directory):
    return sum(path.stat().st_size for path in directory.iterdir())


def with_idle_experts(records):
    for record in records:
        without(record, GRADIENT, {1 + (7 * record.step + 13 * number) % 70 for number in range(20)})
        yield record


@pytest.mark.parametrize("per_batch", [1, 20])
@pytest.mark.parametrize("change", [iter, with_idle_experts])
def test_a_step_of_300_groups_takes_under_4_kb(per_batch, change):
    records = list(change(wide_steps(60)))
    early, whole = write("early", records[:20], per_batch), write("whole", records, per_batch)
    assert (size_of(whole) - size_of(early)) / 40 < 4000
    assert_holds(load(whole), records)


@given(arrays(np.float64, 20))
def test_rounding_keeps_any_number_within_its_error(values):
    np.testing.assert_allclose(rounded(values), values, rtol=1.2e-7)
    np.testing.assert_array_equal(rounded(rounded(values)), rounded(values))


def test_extreme_norms_stay_and_other_figures_are_exact():
    extremes = [0.0, 5e-324, 1.234567e-310, 1.23456789e-200, 1.23456789e200, np.finfo(float).max, np.inf, np.nan]
    records = list(wide_steps(3, 100))
    for record in records:
        groups, values = record.figures[GRADIENT].groups, record.figures[GRADIENT].values.copy()
        record.figures[GRADIENT].values[:8] = extremes
        record.figures[WEIGHT].values[:64] = np.repeat(extremes, 8)
        record.figures[UPDATE].values[:64] = np.tile(extremes, 8)
        with np.errstate(all="ignore"):
            record.figures[RATIO].values[:90] = (record.figures[UPDATE].values / record.figures[WEIGHT].values)[:90]
        record.figures[RATIO].values[90:] *= 3
        record.figures["mine", "value"] = Figures(groups, -values, np.arange(101) % 3 == record.step)
        record.figures["gradient", "count"] = Figures(groups, 2.0**53 - np.arange(101))
    run = load(write("record", records))
    assert_holds(run, records)
    for key in (("mine", "value"), ("gradient", "count")):
        np.testing.assert_array_equal(run.table(*key).values, [record.figures[key].values for record in records])
    assert run.table("mine", "value").estimated[:, :3].tolist() == np.eye(3, dtype=bool).tolist()


@pytest.mark.parametrize(("drift", "kinds"), [(0.0, ["not_optimized"]), (1e-10, [])])
def test_a_replay_sees_the_last_digits_of_a_weight_that_has_no_update(drift, kinds):
    records = list(wide_steps(60, 100))
    blocks = (replace(records[0].blocks[0], parameter_groups=(), unoptimized=("weight",)), *records[0].blocks[1:])
    records = [replace(record, blocks=blocks) for record in records]
    for record in records:
        record.figures[WEIGHT].values[1] = 3.3 * (1 + drift * record.step)
        without(record, UPDATE, {1})
        without(record, RATIO, {1})
    live = explain(Monitor().examine(records), Monitor().thresholds.window)
    assert diagnose(write("record", records)) == live
    assert [alert.kind for alert in live] == kinds


@settings(max_examples=40, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 4), st.sets(st.integers(0, 23), max_size=9)), min_size=1, max_size=12))
def test_the_later_of_two_values_holds(tmp_path_factory, rows):
    records, expected = [], {}
    for value, (step, absent) in enumerate(rows):
        figures = Figures.of({str(group): value for group in range(24) if group not in absent})
        records.append(StepRecord(step, figures={GRADIENT: figures}))
        expected.setdefault(step, {}).update(figures.items())
    run = load(write(tmp_path_factory.mktemp("record"), records, per_batch=5))
    assert {step: run.table(*GRADIENT).row(step) for step in run.steps} == expected
    assert {record.step: dict(record.figures[GRADIENT].items()) for record in run.records()} == expected


def test_a_damaged_list_of_names_costs_no_figures():
    records = list(wide_steps(4, 100))
    (segment,) = write("record", records, per_batch=1).iterdir()
    first = next(entry for entry in storage.read_journal(segment) if entry["type"] == "names")
    data = bytearray(segment.read_bytes())
    data[first["offset"] + 5] ^= 1
    segment.write_bytes(data)
    assert_holds(load("record"), records)


def test_the_sample_of_rounded_figures_opens():
    """It is never to be made again."""
    assert_holds(load(SAMPLE), with_idle_experts(wide_steps(5, 70)))
    assert load(SAMPLE).problems == []
