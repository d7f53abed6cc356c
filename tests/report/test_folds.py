"""Every fold of every kind of page opens by a real click."""

import re
from pathlib import Path

import numpy as np
import torch

import observer.report
from observer import Alert, compare, diff, sweep
from observer.report.page import write_report
from tests.cli.running import observer as command
from tests.report.runs import make_run

PROBLEMS = ["One part is missing.", "Another is missing.", "A third is missing."]  # Three notes start out folded.


def open_every_fold(page):
    """The titles of the folds, outermost first. Each is closed and opened by a click, and is left open."""
    titles = []
    for fold in page.locator("details").all():
        title = fold.locator("> summary")
        body = fold.locator("> :not(summary)")
        for expected in (False, True) if body.is_visible() else (True, False, True):
            title.click()
            assert body.is_visible() == expected, title.inner_text()
        titles.append(title.inner_text())
    return titles


def with_findings(name):
    later = (Alert(30, "loss_spike", "total_model", "The loss jumped."),)
    alerts = [
        Alert(10 + at, "no_gradient", f"layers.{at}", "It has no gradient.", consequences=later) for at in range(3)
    ]
    return make_run(name, alerts=alerts, problems=PROBLEMS)


def test_a_run(visit, tmp_path):
    page = visit(write_report([with_findings("a")], tmp_path / "run.html"))
    assert open_every_fold(page) == ["1 consequence", "1 consequence", "1 more", "1 consequence", "3 notes on the data"]
    page.click(".more .where button")
    assert page.inner_text("#ranking .picked button") == "layers.2"


def test_a_comparison(visit, tmp_path):
    titles = open_every_fold(visit(compare(make_run("a"), with_findings("b")).save(tmp_path / "comparison.html")))
    assert {"1 consequence", "1 more"} < set(titles)
    assert titles[-1].endswith("notes on the data")


def test_a_sweep(visit, tmp_path):
    runs = [
        make_run(f"run-{rate}", norms=np.full((41, 13), rate), config={"lr": rate}, problems=PROBLEMS)
        for rate in (1.0, 2.0)
    ]
    (title,) = open_every_fold(visit(sweep(runs).save(tmp_path / "sweep.html")))
    assert title.endswith("on the data")


def test_a_diff(visit, tmp_path):
    for name, value in (("before.pt", 1.0), ("after.pt", 2.0)):
        torch.save({"model": {"weight": torch.full((9,), value)}, "ema": {"weight": torch.ones(9)}}, name)
    (title,) = open_every_fold(visit(diff("before.pt", "after.pt").save(tmp_path / "diff.html")))
    assert title.endswith("on the data")


def test_the_demo(visit):
    """The demo's one finding may need no fold, so this also checks that no click among the findings is cancelled."""
    command("demo", "--steps", "7")
    page = visit(Path("observer-demo/report.html"))
    open_every_fold(page)
    page.evaluate("addEventListener('click', (event) => (window.wasCancelled = event.defaultPrevented))")
    page.click("#findings .number")
    assert page.evaluate("window.wasCancelled") is False


def test_no_handler_can_cancel_an_event_by_its_result():
    """A script sets a handler only through `handle`, which drops the result."""
    for script in Path(observer.report.__file__).with_name("assets").glob("*.js"):
        assert re.findall(r"\.on[a-z]+ *=(?!=)|\bon[a-z]{3,}:", script.read_text("utf-8")) == [], script.name
