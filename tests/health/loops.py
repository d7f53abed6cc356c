"""Small real training loops, and made-up records, for the tests of the rules."""

import warnings

import numpy as np
import torch
from torch import nn

from observer import AlertWarning, Observer, diagnose
from observer.health import Monitor, explain
from observer.record.data import TOTAL, Block, Figures, StepRecord


class Net(nn.Module):
    def __init__(self, depth=4, width=16, activation=torch.relu):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.activation, self.width = activation, width
        self.taps = {}  # a function to apply to the output of the layer of that number

    def forward(self, x):
        for number, layer in enumerate(self.layers):
            x = self.taps.get(number, lambda x: x)(layer(x))
            x = self.activation(x) if number < len(self.layers) - 1 else x
        return x

    def loss(self, rows=32):
        x = torch.randn(rows, self.width, dtype=self.layers[0].weight.dtype)
        return (self(x) - x.flip(1)).float().square().mean()


def backward_times(factor):
    def tap(x):
        x = x.clone()
        x.register_hook(lambda gradient: gradient * factor)
        return x

    return tap


def train(model, optimizer, steps, *, before=lambda step: None, loss=None, observed=True, **options):
    """Train under an Observer; give the diagnosis of its record, once it is seen to match the live alerts."""
    scaler = options.get("scaler") or torch.amp.GradScaler("cpu", enabled=False)
    with (
        warnings.catch_warnings(),
        Observer(model, optimizer if observed else None, strict=True, **options) as observer,
    ):
        warnings.simplefilter("ignore", AlertWarning)
        for step in range(steps):
            before(step)
            value = (loss or model.loss)()
            scaler.scale(value).backward()
            observer.step(value)
            scaler.step(optimizer)
            scaler.update()
            model.zero_grad()
    found = diagnose(observer.directory, thresholds=options.get("thresholds"))
    assert sorted(map(str, flattened(found))) == sorted(map(str, observer.alerts))
    return found


def flattened(alerts):
    return [each for alert in alerts for each in (alert, *alert.consequences)]


def brief(alerts):
    return [(alert.kind, alert.group) for alert in alerts]


NAMES = ("a", "b", "c", "d")
BLOCKS = tuple(Block(name, name, "Linear", 100, "float32", parameter_groups=(i,)) for i, name in enumerate(NAMES))


def record(step, *, gradient=1.0, weight=10.0, update=0.01, lr=1e-3, blocks=BLOCKS, **scalars):
    """A made-up step of four blocks. A number stands for all four, and the gradients have a little noise."""
    noise = np.random.default_rng(step).lognormal(0, 0.05, 4)
    figures = {}
    for signal, values in (("gradient", gradient * noise), ("weight", weight), ("update", update)):
        values = np.broadcast_to(values, 4)
        figures[signal, "norm"] = Figures((TOTAL, *NAMES), np.array([np.linalg.norm(values), *values]))
    rates = {f"lr/{number}": float(rate) for number, rate in enumerate(np.broadcast_to(lr, 4))}
    return StepRecord(step, {"skipped": 0.0, "loss": float(noise[0]), **rates, **scalars}, figures, blocks=blocks)


def replay(records, thresholds=None):
    monitor = Monitor(thresholds)
    return explain(monitor.examine(records), monitor.thresholds.window)
