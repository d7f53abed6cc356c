"""The rules for attention and routing."""

import json

import numpy as np
import pytest
import torch

from observer import AlertWarning, Observer, diagnose, load
from observer.health import Monitor
from observer.record.data import Figures, StepRecord
from tests.support.architectures import build, tokens


def findings(steps, figures_at):
    """The alerts of a run that is resumed after every step."""
    monitor, alerts = Monitor(), []
    for step in steps:
        figures = {key: Figures.of(values) for key, values in figures_at(step).items()}
        alerts += monitor.update(StepRecord(step, {}, figures | {("gradient", "norm"): Figures.of({"block": 1.0})}))
        state, monitor = json.loads(json.dumps(monitor.state_dict(), allow_nan=False)), Monitor()
        monitor.load_state_dict(state)
    return [(alert.kind, alert.step, alert.group) for alert in alerts]


@pytest.mark.parametrize(
    ("logit", "step"),
    [
        (lambda step: 1 + step**2 / 10, 50),  # it doubles as it passes a quarter of the limit
        (lambda step: 200 + step, 800),
        (lambda step: 20_000 + step, None),  # pretrained so
        (lambda step: 1 + 100 * np.tanh(step / 50), None),
        (lambda step: np.nan, None),
    ],
)
def test_logits_count_only_if_they_grow_large(logit, step):
    alerts = findings(range(0, 1000, 50), lambda step: {("attention", "max_logit"): {"calm": 5.0, "attn": logit(step)}})
    assert alerts == ([] if step is None else [("attention_logits", step, "attn")])


def by_chance(step):
    return np.bincount(np.random.default_rng(step).integers(64, size=6), minlength=64)


@pytest.mark.parametrize("statistic", ["load", "gradient_norm"])
@pytest.mark.parametrize(
    ("loads", "is_collapse"),
    [
        (lambda step: np.array([0, 0, 0, 3, 1, 1032, 5428, 6464]), True),
        (lambda step: np.roll([0, 0, 0, 0, 0, 500, 500, 500], step // 50 * 3), False),  # the favourites change
        (lambda step: np.array([0, 10, 300, 400, 500, 700, 900, 1000]), False),
        (by_chance, False),
    ],
)
def test_a_collapse_keeps_to_the_same_experts(statistic, loads, is_collapse):
    def figures(step):
        experts = {f"moe[{expert}]": load for expert, load in enumerate(loads(step)) if load or statistic == "load"}
        return {("routing", "idle"): {"moe": np.mean(loads(step) == 0)}, ("expert", statistic): experts}

    assert findings(range(0, 500, 50), figures) == [("router_collapse", 50, "moe")] * is_collapse


def train(model, rate, steps, **options):
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=0)
    with pytest.warns(AlertWarning), Observer(model, optimizer, every=10, strict=True, **options) as observer:
        for step in range(steps):
            (loss := model(**tokens(4, 16, seed=step % 4)).loss).backward()
            observer.step(loss)
            optimizer.step()
            optimizer.zero_grad()
    return observer.alerts, load(observer.directory)


def test_a_high_rate_grows_the_logits_and_the_head_is_named():
    alerts, run = train(build("llama", "sdpa", initializer_range=0.02), 0.2, 31, extras=["attention"])
    (alert,) = [alert for alert in alerts if alert.kind == "attention_logits"]
    logits = [run.series("attention_head", "max_logit", f"{alert.group}[{head}]")[alert.step] for head in range(4)]
    assert f"to {max(logits):,.0f} in head {np.argmax(logits)}," in alert.message
    assert alert.message in [found.message for cause in diagnose(run) for found in (cause, *cause.consequences)]


@pytest.mark.parametrize("options", [{}, {"activations": True}])
def test_a_stuck_router_is_the_one_finding(options):
    model = build("mixtral", initializer_range=0.02)
    model.model.layers[1].mlp.gate.weight.requires_grad_(False).zero_()
    alerts, _ = train(model, 1e-4, 31, **options)
    assert [(alert.kind, alert.step, alert.group.rpartition(".")[0]) for alert in alerts] == [
        ("router_collapse", 30, "model.layers.1")
    ]
    assert "6 of its 8 experts" in alerts[0].message
