"""A signal, a rule and a sink are each one class and one entry in a tuple. Nothing else in the package changes."""

import json
import re
from pathlib import Path

import pytest
import torch

from observer import Observer, Thresholds, compare, core, diagnose, load, signals
from observer.health import Kind, Rule, rules
from observer.health.state import First
from observer.record.data import Figures
from observer.record.metrics import HISTOGRAM, Metric, histograms
from observer.report.dashboard import build_dashboard
from observer.signals.base import Series, Signal
from observer.trackers.charts import Charts
from observer.trackers.protocol import Limits, Rate, Tracker
from tests.support.toys import G
from tests.support.wandb_log import charted


class Doubled(Signal):
    """Twice the weights."""

    subject = "twice the weights"
    metrics = (Metric("doubled", "l2_size", "size", every_step=True, chart="Doubled size"), histograms("doubled"))

    def step_began(self, step):
        tensors = [2 * parameter.detach() for parameter in step.groups.parameters]
        return {"doubled": step.meter.read(tensors, step.transfer, summaries=step.is_snapshot)}

    def finish(self, results, groups):
        yield Series("doubled", HISTOGRAM, results["doubled"].group_summaries(groups))
        yield Series("doubled", "l2_size", results["doubled"].group_norms(groups))


class Calls(Signal):
    """How often each block's module ran. It needs hooks."""

    metrics = (Metric("calls", "count", "number of calls", chart="Calls", combine=sum),)
    uses_hooks = True

    def before_forward(self, hooks):
        counts = dict.fromkeys(hooks.groups.names[1:], 0)
        for group in hooks.groups.filled[1:]:

            def count(tensor, is_gradient, training, name=group.name):
                counts[name] += not is_gradient

            hooks.watch_output(group.node, count)
        return lambda: {"calls": lambda: counts}

    def finish(self, results, groups):
        yield Series("calls", "count", Figures.of(results.get("calls", {})))


class Light(Rule):
    kind = Kind("light", "Light weights", figure=("weight", "norm"))
    told = First()

    def check(self, frame):
        if (light := self.told.mark(frame.step, frame.weight < 4.6)).any():
            yield self.finding(frame, "Its weight norm is under 4.6.", int(light.argmax()), light)


def add(monkeypatch, module, name, *more):
    monkeypatch.setattr(module, name, (*getattr(module, name), *more))


def train(rate, gradient=(3.0, 4.0), **options):
    model = G()
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    with Observer(model, optimizer, every=2, strict=True, **options) as observer:
        for _ in range(3):
            (model(gradient) + 0 * model()).backward()
            observer.step()
            optimizer.step()
            optimizer.zero_grad()
    return observer


def report_data(path):
    return json.loads(re.search(r'<script id="data"[^>]*>(.*?)</script>', path.read_text())[1])


def test_a_toy_signal_shows_everywhere(monkeypatch, wandb_run):
    add(monkeypatch, signals, "SIGNALS", Doubled, Calls)
    run = load(train(0.1).directory)
    assert run.series("doubled", "l2_size", "G") == pytest.approx({0: 10, 1: 9, 2: 8})
    assert run.summary("doubled", "G", 2).max == pytest.approx(6.4)
    assert run.series("calls", "count", "G") == {0: 2, 2: 2}

    assert dict(charted(wandb_run, "doubled_l2_size/G")) == pytest.approx({0: 10, 1: 9, 2: 8})
    assert [step for step, _ in charted(wandb_run, "doubled_histogram/G")] == [0, 2]
    Path("alone.wandb").write_bytes(next(Path(wandb_run.dir).parent.glob("*.wandb")).read_bytes())
    assert load("alone.wandb").series("doubled", "l2_size", "G") == run.series("doubled", "l2_size", "G")

    comparison = compare(run, train(0.4, directory="faster").directory)
    assert dict(comparison.ranking("doubled", by="ks"))["G"] == 1
    shown = {signal["name"]: signal for signal in report_data(comparison.save("report.html"))["signals"]}
    assert shown["doubled"]["maps"][0]["title"] == "size"
    assert shown["doubled"]["frames"]["steps"] == [0, 2]


def test_a_toy_signal_gets_a_panel(monkeypatch):
    pytest.importorskip("wandb_workspaces")
    add(monkeypatch, signals, "SIGNALS", Doubled)
    sections = build_dashboard("team/project", run=load(train(0.1).directory), dry_run=True)["sections"]
    assert "Doubled size by layer" in [section["name"] for section in sections]


def test_a_toy_rule_alerts_live_on_replay_and_in_the_report(monkeypatch):
    add(monkeypatch, rules, "RULES", Light)
    with pytest.warns(UserWarning, match="found light at step 1, G"):
        observer = train(0.1)
    assert observer.alerts == diagnose(observer.directory) == load(observer.directory).alerts
    assert diagnose(observer.directory, thresholds=Thresholds(ignore=["light"])) == []
    assert "Light weights" in compare(observer.directory, train(0).directory).save("report.html").read_text()


@pytest.mark.filterwarnings("ignore::observer.AlertWarning")
@pytest.mark.parametrize(("limits", "steps"), [(Limits(), [1, 2]), (Limits(rows=Rate(4, 0, 1)), [])])
def test_a_toy_tracker_gets_steps_and_alerts_in_order_and_within_its_limits(monkeypatch, limits, steps):
    heard = []

    class Listener(Tracker):
        name = "a toy"

        def log(self, row):
            heard.append(row.step)

        def alert(self, alert):
            heard.append(alert.kind)

        def close(self):
            heard.append("closed")

    Listener.limits = limits
    monkeypatch.setattr(core, "Charts", lambda trackers, *rest, **options: Charts([*trackers, Listener()], *rest))
    train(0.1, gradient=(torch.nan, 0.0))
    assert heard == [0, "non_finite", *steps, "closed"]


@pytest.mark.parametrize("phase", ["step_began", "finish"])
def test_a_signal_or_sink_that_raises_warns_once_and_harms_no_other(monkeypatch, phase, recwarn):
    add(monkeypatch, signals, "SIGNALS", type("Broken", (Signal,), {phase: lambda *_: 1 / 0}))
    with Observer(G(), sinks=[type("Broken", (), {"log": lambda *_: 1 / 0, "close": lambda _: None})()]) as observer:
        observer.step(1.0), observer.step(2.0)
    assert sorted(str(each.message).split(" (")[0] for each in recwarn if "could not" in str(each.message)) == [
        "observer could not log to Broken",
        "observer could not measure a signal",
    ]
    assert load(observer.directory).series("weight", "norm") == pytest.approx({0: 5, 1: 5})
