"""What happens to an alert while the run goes on."""

import math
import warnings
from types import SimpleNamespace

import pytest
import torch

from observer import Alert, AlertWarning, Observer, diagnose, load
from observer.errors import ErrorPolicy
from observer.health import Monitor
from observer.loop import alerting
from observer.loop.schedule import Schedule
from observer.record.inlet import Inlet
from observer.record.site import Options
from observer.trackers import wandb as wandb_tracker
from observer.trackers.charts import Charts
from tests.health.loops import Net, backward_times, brief, record
from tests.support.wandb_log import records


def steps(observer, count):
    for _ in range(count):
        observer.model.loss().backward()
        observer.step()
        observer.optimizer.step()
        observer.model.zero_grad()


def faulty(**options):
    model = Net()
    return Observer(model, torch.optim.Adam(model.layers[1:].parameters()), strict=True, **options)


def test_alert_reaches_everyone_once(wandb_run):
    heard = []
    with pytest.warns(AlertWarning) as caught, faulty(on_alert=heard.append) as observer:
        steps(observer, 20)
    (alert,) = observer.alerts
    assert heard == load(observer.directory).alerts == diagnose(observer.directory) == [alert]
    assert [str(each.message) for each in caught if each.category is AlertWarning] == [
        f"observer found not_optimized at step {alert.step}, layers.0: {alert.message}"
    ]
    assert load(observer.directory).summary_steps("gradient") == [0, alert.step + 1]
    sent = [(each.alert.title, each.alert.text) for each in records(wandb_run) if each.HasField("alert")]
    assert sent == [("observer: not_optimized in layers.0", str(alert))]


def test_warning_never_raises():
    with warnings.catch_warnings(record=True) as shown, faulty() as observer:
        warnings.simplefilter("error", AlertWarning)
        steps(observer, 10)
    assert len(observer.alerts) == sum(each.category is AlertWarning for each in shown) == 1


def test_other_ranks_do_not_warn(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    heard = []
    with warnings.catch_warnings(record=True) as shown, faulty(on_alert=heard.append) as observer:
        warnings.simplefilter("always")
        steps(observer, 10)
    assert len(heard) == 1
    assert not [each for each in shown if each.category is AlertWarning]


def test_wandb_alerts_are_bounded_and_repeats_do_not_warn(wandb_run, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(wandb_tracker, "time", SimpleNamespace(monotonic=lambda: clock.now))
    errors = ErrorPolicy(strict=True)
    charts = Charts([wandb_tracker.WandbTracker(errors)], (), errors)
    with pytest.warns(AlertWarning) as caught:
        for step in range(20, 121, 20):
            clock.now = 601.0 * (step > 110)
            charts.alert(Alert(step, "gradient_spike", "total_model", "It jumped."))
    assert sum(each.category is AlertWarning for each in caught) == 1
    sent = [each.alert.text for each in records(wandb_run) if each.HasField("alert")]
    assert [text.split(",")[0] for text in sent] == ["step 20", "step 40", "step 60", "step 120"]
    assert sent[-1].endswith("in the record: 2.")


@pytest.mark.filterwarnings("ignore::observer.AlertWarning")
@pytest.mark.parametrize("distributed", [False, True])
def test_no_rank_asks_for_a_snapshot_on_its_own_loss(monkeypatch, distributed):
    monkeypatch.setattr(alerting, "has_other_ranks", lambda: distributed)
    errors, schedule = ErrorPolicy(strict=True), Schedule(50)
    live = alerting.Alerting(Inlet(Options(), errors), Charts([], (), errors), Monitor(), schedule, None, errors)
    requests = []
    for step in range(32):
        live.check([record(step, **{30: {"loss": 9.0}, 31: {"gradient": 100.0}}.get(step, {}))])
        requests.append(schedule.is_requested)
        schedule.advance(step, serves_request=True)
    assert requests == [False] * 30 + [not distributed, True]
    assert [alert.kind for alert in live.alerts] == ["loss_spike", "gradient_spike"]


@pytest.mark.filterwarnings("ignore::observer.AlertWarning")
@pytest.mark.parametrize("stop", [3, 12])
def test_resumed_run_alerts_once_and_at_the_same_step(stop):
    with faulty(directory="whole") as whole:
        steps(whole, 20)
    torch.manual_seed(0)
    with faulty(directory="parts") as first:
        steps(first, stop)
        torch.save(first.state_dict(), "state.pt")
    with Observer(first.model, first.optimizer, directory="parts", strict=True) as second:
        second.load_state_dict(torch.load("state.pt", weights_only=True))
        steps(second, 20 - stop)
    assert second.alerts == whole.alerts == load("parts").alerts == diagnose("parts") != []


@pytest.mark.filterwarnings("ignore::observer.AlertWarning")
def test_going_back_to_an_earlier_step_withdraws_its_alerts():
    model = Net()
    with Observer(model, strict=True) as observer:
        for step, factor in [(0, 1.0), (1, 1.0), (2, math.nan), (1, 1.0), (2, 1.0), (3, math.nan)]:
            model.taps[1] = backward_times(factor)
            model.zero_grad()
            model.loss().backward()
            observer.step(step=step)
    assert [alert.step for alert in observer.alerts] == [3]
    assert observer.alerts == diagnose(observer.directory)


def test_watch_sees_a_nan_before_clipping_spreads_it():
    model = Net()
    model.taps[1] = backward_times(math.nan)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.warns(AlertWarning), Observer(model, optimizer, strict=True).watch() as observer:
        model.loss().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    assert brief(observer.alerts) == [("non_finite", "layers.1")]


def test_a_warning_points_at_the_users_line():
    model = Net()
    optimizer = torch.optim.SGD(model.layers[0].parameters())
    with pytest.warns(UserWarning) as caught, Observer(model, optimizer) as observer:
        steps(observer, 8)
    assert {each.filename for each in caught} == {__file__}
