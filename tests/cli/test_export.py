import csv
import errno
import io
import math
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from observer import Observer
from observer.runs import export, series
from tests.cli.running import fails, observer, strict_json
from tests.runs.made import normal, record
from tests.support.toys import mlp


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


@pytest.fixture
def small():
    norms = {step: {"gradient": {"fc": step + 1 / 3, "out": math.nan}} for step in range(5)}
    return record("a", norms=norms, scalars={"loss": 0.5})


def test_csv_and_parquet_hold_every_figure_exactly(small, monkeypatch):
    monkeypatch.setattr(series, "WINDOW_CELLS", 16)
    assert strict_json("export", "a", "-o", "a.parquet")["rows"] == 15
    assert observer("export", "a", "-o", "a.CSV").stdout == "Wrote 15 rows to a.CSV.\n"
    assert Path("a.CSV").read_text() == observer("export", "a").stdout
    for rows in (rows_of(Path("a.CSV").read_text()), pq.read_table("a.parquet").to_pylist()):
        values = {(int(row["step"]), row["statistic"], row["group"]): float(row["value"]) for row in rows}
        assert len(values) == 15
        for step in range(5):
            assert (values[step, "norm", "fc"], values[step, "loss", "total_model"]) == (step + 1 / 3, 0.5)
            assert math.isnan(values[step, "norm", "out"])


def test_rows_can_be_chosen(small):
    rows = rows_of(observer("export", "a", "--signal", "gradient", "--statistic", "norm", "--group", "fc").stdout)
    assert [(row["step"], row["group"]) for row in rows] == [(str(step), "fc") for step in range(5)]


def test_histograms_count_the_raw_values():
    finite = normal() * (normal(1) > 0)
    record("a", {3: {"fc": np.append(finite, [math.nan, math.inf, -math.inf]), "out": [1.0]}})
    observer("export", "a", "--histograms", "--group", "fc", "-o", "a.parquet")
    *buckets, infinite, undefined = pq.read_table("a.parquet").to_pylist()
    assert (infinite["count"], infinite["low"], undefined["count"]) == (2, math.inf, 1)
    assert sum(row["count"] for row in buckets) == len(finite)
    for row in buckets:
        assert row["count"] == np.sum((row["low"] <= finite) & (finite <= row["high"]))


def test_text_stays_text_in_a_spreadsheet():
    guarded = ["=1+1", "+a", "-a", "@SUM(1)", "\t=a", " =a", "'a", "1.10", "007", "1e5", "1-2"]
    plain = ["0", "12", "0.1", "layers.1", 'a,"b"\nc', "層"]
    record("a", norms={0: {"gradient": dict.fromkeys(guarded + plain, 1.0)}})
    assert [row["group"] for row in rows_of(observer("export", "a").stdout)] == ["'" + each for each in guarded] + plain
    observer("export", "a", "-o", "a.parquet")
    assert pq.read_table("a.parquet")["group"].to_pylist() == guarded + plain


def test_a_failure_leaves_the_old_file(small, monkeypatch):
    def full(batches, file, *_, **__):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("a.csv").write_text("old")
    monkeypatch.setattr(export, "write_table", full)
    assert fails("export", "a", "-o", "a.csv").endswith("a.csv: No space left on device.")
    assert (Path("a.csv").read_text(), sorted(map(str, Path().iterdir()))) == ("old", ["a", "a.csv"])


def test_damage_is_told_beside_the_data(small):
    with next(Path("a").glob("*.segment")).open("ab") as journal:
        journal.write(b"[123, {")
    result = observer("export", "a")
    assert len(rows_of(result.stdout)) == 15
    assert "damaged" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-o a.xlsx", "must end in .csv or .parquet"),
        ("--format parquet", "Add --output"),
        ("--json", "Add --output"),
        ("--group fx", "no group 'fx'. It has, among others: fc, out"),
        ("--histograms", "has no histograms"),
    ],
)
def test_bad_input_is_one_line(small, arguments, message):
    assert message in fails("export", "a", *arguments.split())


def test_the_users_own_scalars_are_exported_from_a_run_of_single_calls(wandb_run):
    with Observer(mlp(), strict=True) as calls:
        calls.log_weight_norm()
        wandb_run.log({"loss": 0.5})
    rows = rows_of(observer("export", str(calls.directory), "--signal", "scalar").stdout)
    assert [(row["statistic"], row["value"]) for row in rows] == [("loss", "0.5")]
