"""Readers of long records read what they are asked for, a portion at a time."""

import json
import shutil
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from observer import Observer, RunError, compare, diagnose, load
from observer.errors import ErrorPolicy
from observer.record import figure_batches, storage
from observer.record.data import SCALAR, TOTAL, Figures, StepRecord
from observer.record.inlet import Inlet
from observer.record.site import Options
from observer.report.page import write_report
from observer.runs import record as reader
from observer.runs import series
from tests.cli.running import observer
from tests.record.wide import GRADIENT, WEIGHT, wide_steps, write
from tests.report.runs import data_of
from tests.runs.made import wandb_file
from tests.support.toys import G

LOGGED = (SCALAR, storage.LOGGED)


@pytest.fixture
def decoded(monkeypatch):
    """The key of each section that is decoded."""
    keys, decode = [], figure_batches.decode
    monkeypatch.setattr(figure_batches, "decode", lambda key, *rest: keys.append(key) or decode(key, *rest))
    monkeypatch.setattr(reader, "SMALL_BYTES", 0)
    return keys


def spiking(records, steps, factor=1000):
    for record in records:
        if record.step in steps:
            record.figures[GRADIENT].values[:] *= factor
        yield record


def test_show_decodes_no_more_of_a_longer_record(decoded):
    counts = []
    for steps in (30, 300):
        directory = write(f"record{steps}", wide_steps(steps, 5))
        decoded.clear()
        assert f"0 to {steps - 1} ({steps} recorded)" in observer("show", str(directory)).stdout
        counts.append(len(decoded))
    assert counts[0] == counts[1] < 10


@pytest.mark.parametrize("steps", ["95:115", (95, 115), range(95, 115), slice(95, 115)])
def test_a_stretch_is_all_that_is_read(decoded, steps):
    run = load(write("record", wide_steps(200, 5)), steps=steps)
    assert (run.steps, run.problems, decoded) == (list(range(95, 115)), [], [])
    assert list(run.series(*GRADIENT)) == run.steps
    assert decoded == [GRADIENT] * 3
    assert list(run.scalar("loss")) == [record.step for record in run.records()] == run.steps


def test_the_commands_take_a_stretch():
    write("a", wide_steps(300, 5))
    write("b", spiking(wide_steps(300, 5), {120, 250}))

    def result(*arguments, **options):
        return json.loads(observer(*arguments, "--json", **options).stdout)

    assert result("show", "b", "--steps", ":40")["steps"] == {"count": 40, "first": 0, "last": 39}
    assert [alert["step"] for alert in result("diagnose", "b", "--steps", "150:", code=1)["findings"]] == [250]
    assert result("compare", "a", "b", "--steps", "121:")["first_divergence"]["step"] == 250
    assert result("export", "b", "--steps", "7:9", "-o", "b.csv")["rows"] == 2 * (4 * 6 + 4)


def test_a_stretch_of_a_history():
    path = wandb_file("run.wandb", [{"loss": 1.0, "grad_norm": float(step)} for step in range(9)])
    assert load(path, steps="3:5").series(*GRADIENT) == {3: 3, 4: 4}


@pytest.mark.parametrize("steps", ["5", "9:3", "a:b", (-1, 4), (1.5, 4), range(0, 9, 2), 7, "20:"])
def test_a_stretch_that_is_wrong_or_empty_is_refused(steps):
    with pytest.raises(RunError, match="Its steps are 0 to 9" if steps == "20:" else "must be a stretch"):
        load(write("record", wide_steps(10, 2)), steps=steps)


def test_no_result_depends_on_the_size_of_the_portions(monkeypatch):
    write("a", wide_steps(120, 5))
    write("b", spiking(wide_steps(120, 5), {90}))

    def results():
        page = data_of(write_report([load("a"), load("b")], "page.html"))
        return diagnose("b"), compare("a", "b").first_divergence, load("b").to_arrow().to_pylist(), page

    whole = results()
    monkeypatch.setattr(series, "WINDOW_CELLS", 200)
    assert results() == whole
    assert (whole[0][0].step, whole[1][0]) == (90, 90)


def test_damage_in_a_large_record_is_told_when_it_is_read(decoded):
    (segment,) = write("record", wide_steps(30, 5)).iterdir()
    _, second, _ = (entry for entry in storage.read_journal(segment) if entry["type"] == "figures")
    data = bytearray(segment.read_bytes())
    data[second["offset"] + second["head"] + 2 * figure_batches.SECTION.size - 1] ^= 1  # the weight norms' checksum
    segment.write_bytes(data)
    run = load("record")
    assert list(run.series(*WEIGHT)) == run.table(*WEIGHT).steps.tolist() == [*range(10), *range(20, 30)]
    assert run.problems == [f"{segment.name} is cut off or damaged: figures between steps 10 and 19 are missing."]
    assert [record.step for record in run.records()] == [*range(10), *range(20, 30)]
    assert "between steps 10 and 19 are missing" in observer("diagnose", "record").stdout


@pytest.mark.parametrize("number", [1, 2])
def test_a_large_record_of_an_earlier_format_is_read_on_demand(monkeypatch, number):
    sample = shutil.copytree(Path(__file__).parent / f"format-{number}" / "record", "record")
    held = repr(load(sample).to_arrow().to_pylist())
    monkeypatch.setattr(reader, "SMALL_BYTES", 0)
    assert repr(load(sample).to_arrow().to_pylist()) == held


def test_a_new_key_at_each_step_takes_no_table_of_steps_by_keys():
    steps = 2000
    rows = (StepRecord(step, {"loss": 1.0}, {LOGGED: Figures.of({f"example/{step}": step})}) for step in range(steps))
    write("record", rows, per_batch=500)
    load("record", steps=":1").to_arrow()  # Arrow imports modules at its first use.
    tracemalloc.start()
    run = load("record")
    found = run.scalar("example/17"), run.last_scalars()["example/18"], run.to_arrow().num_rows
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == ({17: 17}, (18, 18), 2 * steps)
    assert peak < 3 * steps**2  # Such a table would take ten bytes for each cell.


def users_rows(spike_at=70):
    chance = np.random.default_rng(0)
    for step in range(100):
        size = chance.uniform(0.9, 1.1) * (1000 if step == spike_at else 1)
        yield {"loss": size, "grad_norm": 2 * size, "accuracy": 0.5}


def beside_weight_norms(rows):
    for step, row in enumerate(rows):
        yield StepRecord(
            step, figures={WEIGHT: Figures.of({TOTAL: 5 + step / 100, "a": 3 + step / 100, "b": 4 + step / 100})}
        )
        yield StepRecord(step, figures={LOGGED: Figures.of(row)})


def test_the_users_loss_and_norm_are_diagnosed_as_in_a_history():
    directory = write("record", beside_weight_norms(users_rows()))
    found = diagnose(directory)
    alone = diagnose(wandb_file("run.wandb", users_rows()))
    assert [(alert.kind, alert.step, alert.message) for alert in found] == [
        (alert.kind, 70, alert.message) for alert in alone
    ]
    assert {alert.kind for alert in (*found, *found[0].consequences)} == {"gradient_spike", "loss_spike"}
    assert load(directory).keys == {"loss": "loss", "grad_norm": "gradient norm"}


def test_a_spike_in_the_users_own_log_is_found_beside_a_single_call(wandb_run):
    with Observer(G(), directory="record", strict=True) as watcher:
        for row in users_rows():
            watcher.log_weight_norm()
            wandb_run.log(row)
    assert [(alert.kind, alert.step) for alert in diagnose("record")] == [("gradient_spike", 70)]


def test_the_users_rows_between_two_calls_keep_the_steps_that_they_are_given():
    inlet = Inlet(Options(Path("record").resolve()), ErrorPolicy(strict=True))
    for step, row in enumerate(users_rows(spike_at=73)):
        if step % 10 == 0:
            inlet.add_call(StepRecord(step, figures={WEIGHT: Figures.of({TOTAL: 5.0 + step})}))
        inlet.add_user_row(row, step)
    inlet.close(for_good=True)
    assert [(alert.kind, alert.step) for alert in diagnose("record")] == [("gradient_spike", 73)]


def test_the_users_keys_of_layers_and_of_unusual_spelling_stand_in():
    row = {"grad_norm/a.weight": 3.0, "grad_norm/a.bias": 4.0, "objective": 7.0, "param_norm": 99.0}
    run = load(write("record", beside_weight_norms([row])), keys={"objective": "loss"})
    assert (run.series(*GRADIENT, "a"), run.scalar("loss"), run.series(*WEIGHT)) == ({0: 5}, {0: 7}, {0: 5})


def test_the_recorders_own_figures_are_not_displaced():
    records = [
        replace(record, figures=record.figures | {LOGGED: Figures.of(row)})
        for record, row in zip(wide_steps(100, 3), users_rows(), strict=True)
    ]
    assert diagnose(write("record", records)) == []


@pytest.mark.parametrize(
    ("steps", "told"),
    [
        (range(100, 12_000, 100), "119 times, from step 100 to 11,900, every 100 steps."),
        ([100, 201, 300, 399, 600], "5 times, from step 100 to 600, about every 99 steps."),
        ([100, 170, 400, 1000], "4 times, from step 100 to 1,000, at uneven intervals of 70 to 600 steps."),
    ],
)
def test_a_spike_that_recurs_is_one_finding(steps, told):
    write("record", spiking(wide_steps(steps[-1] + 10, 2), steps), per_batch=1000)
    output = observer("diagnose", "record", code=1).stdout
    assert "1 finding" in output and told in output
    assert len(output.splitlines()) < 10


def test_the_spike_that_wrecks_a_run_stays_apart_from_the_harmless_ones():
    records = list(spiking(wide_steps(503, 2), range(100, 600, 100)))
    for record in records[501:]:
        record.figures[GRADIENT].values[:] = np.nan
    fatal, harmless = diagnose(write("record", records))
    assert (fatal.kind, fatal.step, fatal.consequences[0].kind) == ("gradient_spike", 500, "non_finite")
    assert (harmless.step, "4 times" in harmless.message) == (100, True)
