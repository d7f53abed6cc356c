"""A small problem, and a plain loop over it that takes its figures in float64 NumPy."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from torch import nn

TOTAL = "total_model"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(1)
            self.first, self.second = nn.Linear(4, 8), nn.Linear(8, 1)

    def forward(self, x, labels):
        return {"loss": (self.second(self.first(x).tanh()).float() - labels).square().mean()}


def rows(count=24):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(2))
    return [{"x": each, "labels": 3 + each.sum(0, keepdim=True)} for each in x]


def loader(count=24, batch_size=4):
    return torch.utils.data.DataLoader(rows(count), batch_size)


def flat(tensors):
    return np.concatenate([each.detach().double().numpy().ravel() for each in tensors])


def norm(tensors, p=2):
    return float(np.linalg.norm(flat(tensors), p))


def train(make_optimizer, *, epochs=1, count=24, batch_size=4, accumulate=1, clip=None, scaler=None, p=2):
    """The trained model, and each figure by step. A short last step is divided by `accumulate` too."""
    model, seen = Net(), defaultdict(dict)
    optimizer, batches = make_optimizer(model.parameters()), list(loader(count, batch_size))
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    steps = [batches[start : start + accumulate] for start in range(0, len(batches), accumulate)] * epochs
    for step, micro_batches in enumerate(steps):
        optimizer.zero_grad()
        losses = []
        for batch in micro_batches:
            with torch.autocast("cpu", torch.float16, enabled=scaler.is_enabled()):
                loss = model(**batch)["loss"]
            scaler.scale(loss / accumulate).backward()
            losses.append(loss.item())
        scaler.unscale_(optimizer)
        seen["loss"][step] = sum(losses) / accumulate
        for name, module in ((TOTAL, model), *model.named_children()):
            seen["gradient", name][step] = norm((each.grad for each in module.parameters()), p)
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        before = flat(model.parameters())
        scaler.step(optimizer)
        scaler.update()
        seen["weight", TOTAL][step] = float(np.linalg.norm(before))
        seen["skipped"][step] = float(not np.isfinite(seen["gradient", TOTAL][step]))
        if not seen["skipped"][step]:
            seen["update", TOTAL][step] = float(np.linalg.norm(flat(model.parameters()) - before))
    return model, dict(seen)


def finite(series):
    return {step: value for step, value in series.items() if np.isfinite(value)}


def assert_same(run, seen, *, prefix="", rel=1e-6):
    """A record holds the loop's figures, at its steps and no others."""
    assert run.steps == list(seen["skipped"])
    assert not run.after_clipping
    for key, expected in seen.items():
        if isinstance(key, tuple):
            signal, group = key
            found = run.series(signal, "norm", group if group == TOTAL else prefix + group)
            assert finite(found) == pytest.approx(finite(expected), rel=rel), key
        else:
            assert run.scalar(key) == pytest.approx(expected, rel=rel), key


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.05)


def adamw(parameters):
    return torch.optim.AdamW(parameters, 0.01)


def fused(parameters):
    return torch.optim.AdamW(parameters, 0.01, fused=True)


def turn_on_float16(accelerator):
    """Accelerate makes a scaler only for a GPU. This sets what it would set there."""
    accelerator.state._mixed_precision, accelerator.native_amp = "fp16", True
    accelerator.scaler = overflowing_scaler()


def overflowing_scaler():
    """Its first steps overflow float16, and it grows again, so the scale keeps changing."""
    return torch.amp.GradScaler("cpu", init_scale=2.0**15, growth_interval=3)
