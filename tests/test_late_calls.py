"""`Observer(wait=False)`, on a device whose results come late."""

import gc
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

from observer import Observer, load
from tests.support.late_gpu import LateGpu
from tests.support.process import run_python
from tests.support.wandb_log import charted, history

KEY = "observer/gradient_norm/total_model"


@pytest.fixture
def gpu(monkeypatch):
    return LateGpu().install(monkeypatch)


class Memory(list):
    def log(self, values, step):
        self.append((step, {key: getattr(value, "counts", value) for key, value in values.items()}))

    def close(self):
        pass

    def plain(self):
        return [(step, {key: torch.tensor(value).tolist() for key, value in values.items()}) for step, values in self]


def with_gradient(model, norm):
    model.weight.grad = torch.full((2, 2), norm / 2)


def one_pass_calls(observer):
    observer.log_gradient_norm()
    observer.log_weight_norm(norm_type=1, normalize=True)
    observer.log_gradients_distribution(scale="log")
    observer.log_histograms({"inputs": [observer.model.weight.grad + 1]}, scale="log")


@pytest.mark.parametrize("is_recorded", [False, True])
@pytest.mark.parametrize("lag", [1, 3, 100])
def test_no_call_waits_and_all_values_come_as_they_would_have(gpu, lag, is_recorded):
    def train(wait):
        torch.manual_seed(0)
        model, sink = nn.Linear(2, 2, bias=False), Memory()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with Observer(model, optimizer, sinks=[sink], wait=wait, strict=True) as observer:
            for step in range(5):
                with_gradient(model, step + 1)
                if is_recorded:
                    observer.step(step=10 + step)
                one_pass_calls(observer)
                optimizer.step()
                if step % lag == lag - 1:
                    gpu.catch_up()
            assert wait or gpu.waits == 0
        calls = [row for row in sink.plain() if "recorder/skipped" not in row[1]]
        return calls, load(observer.directory).series("gradient", "norm")

    late = train(wait=False)
    assert late == train(wait=True) and len(late[0]) == 20
    assert late[1] == pytest.approx({10 * is_recorded + step: step + 1 for step in range(5)})


def test_a_call_that_must_wait_and_a_checkpoint_come_after_earlier_calls(gpu):
    model, sink = nn.Linear(2, 2, bias=False), Memory()
    observer = Observer(model, sinks=[sink], wait=False, strict=True)
    with_gradient(model, 1)
    for call in (observer.log_gradient_norm, observer.log_gradient_norm, observer.log_statistics):
        call()
    assert [step for step, _ in sink] == [0, 1, 1]
    observer.log_gradient_norm()
    assert len(sink) == 3 and observer.state_dict()["next_call_step"] == 3
    observer.close()
    observer.log_gradient_norm()
    assert len(sink) == 5


def test_a_queued_call_keeps_no_gradient_alive(gpu):
    model = nn.Linear(2, 2, bias=False)
    with Observer(model, sinks=[Memory()], wait=False, strict=True) as observer:
        with_gradient(model, 1)
        one_pass_calls(observer)
        gradient = weakref.ref(model.weight.grad)
        model.zero_grad()
        gc.collect()
        assert gradient() is None and gpu.waits == 0


@pytest.mark.parametrize(
    ("passes_steps", "options"),
    [
        (False, {}),
        (True, {}),
        (False, {"commit": "always"}),
        (False, {"commit": "never"}),
        (True, {"step_key": "iteration"}),
    ],
)
def test_wandb_gets_each_value_at_its_own_step_without_a_close(gpu, wandb_run, passes_steps, options):
    model = nn.Linear(2, 2, bias=False)
    observer = Observer(model, wait=False, strict=True, **options)
    for step in range(8):
        with_gradient(model, step + 1)
        observer.log_gradient_norm()
        wandb_run.log({"loss": step, "iteration": step}, step=step if passes_steps else None)
        if step in (0, 3, 4):
            gpu.catch_up()
    points, expected = charted(wandb_run, KEY), [(step, step + 1) for step in range(8)]
    is_guest = passes_steps or options.get("commit") == "never"  # Values that come in a burst then share a row.
    assert len(points) >= 3 and set(points) <= set(expected) if is_guest else points == expected
    assert [row["loss"] for row in history(wandb_run) if "loss" in row] == list(range(8))


def test_nothing_is_lost_at_exit():
    run_python(f"""
import sys, pytest, torch
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
from observer import Observer
from tests.support.late_gpu import LateGpu

LateGpu().install(pytest.MonkeyPatch())
model = torch.nn.Linear(2, 2, bias=False)
observer = Observer(model, wait=False, directory="record")
for step in range(3):
    model.weight.grad = torch.full((2, 2), float(step))
    observer.log_gradient_norm()
""")
    assert load("record").series("gradient", "norm") == {0: 0, 1: 2, 2: 4}
