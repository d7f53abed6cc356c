"""Healthy runs raise no alert."""

import math
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch import nn

from observer import Observer, diagnose
from tests.health.loops import Net, record, replay, train

pytestmark = pytest.mark.filterwarnings("error::observer.AlertWarning")

SCHEDULES = {
    "warm-up from zero": lambda step: min(step / 60, 1),
    "geometric warm-up": lambda step: 1e-8 ** max(1 - step / 40, 0),
    "decay to zero": lambda step: max(1 - step / 30, 0),
    "cosine to zero": lambda step: 0.5 + 0.5 * math.cos(math.pi * min(step / 40, 1)),
    "restart": lambda step: 0.8 ** (step % 60),
}


def scheduled(optimizer, schedule, groups=slice(None)):
    def before(step):
        for group in optimizer.param_groups[groups]:
            group["lr"] = optimizer.defaults["lr"] * schedule(step)

    return before


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_schedules(name, dtype):
    model = Net().to(dtype)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    assert not train(model, optimizer, 80, before=scheduled(optimizer, SCHEDULES[name]), every=20)


@pytest.mark.parametrize("name", SCHEDULES)
def test_schedule_of_one_group(name):
    model = Net()
    optimizer = torch.optim.AdamW([{"params": each.parameters()} for each in model.layers], 1e-2)
    assert not train(model, optimizer, 80, before=scheduled(optimizer, SCHEDULES[name], slice(1)))


@pytest.mark.parametrize(("kind", "lr"), [(torch.optim.SGD, 0.5), (torch.optim.Adam, 0.05)])
def test_convergence_to_the_last_bit(kind, lr):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)), torch.randn(3, 4)
    losses = []

    def loss():
        losses.append((model(x) - 0.5).square().mean() / 4)
        return losses[-1]

    assert not train(model, kind(model.parameters(), lr), 500, loss=loss)
    assert min(losses) < 1e-12


@pytest.mark.parametrize(("last_loss", "kinds"), [(0.02, []), (5.0, ["vanishing_gradients"])])
def test_first_blocks_that_converge_before_the_last(last_loss, kinds):
    losses, early = np.geomspace(5, last_loss, 200), np.geomspace(1, 1e-6, 200)
    records = [record(step, gradient=np.array([early[step]] * 3 + [1]), loss=losses[step]) for step in range(200)]
    assert [alert.kind for alert in replay(records)] == kinds


def test_hinge_loss_that_is_met():
    model, x = Net(), torch.randn(4, 16)
    assert not train(model, torch.optim.Adam(model.parameters(), 0.02), 70, loss=lambda: (1 - model(x)).relu().mean())
    assert (model(x) >= 1).all()


@pytest.mark.parametrize("include_frozen", [False, True])
def test_frozen_and_unfrozen_layers(include_frozen):
    model = Net()
    model.layers[:3].requires_grad_(False)
    optimizer = torch.optim.Adam(model.layers[3].parameters())

    def before(step):
        if step == 40:
            optimizer.add_param_group({"params": model.layers[2].requires_grad_(True).parameters()})

    assert not train(model, optimizer, 80, before=before, include_frozen=include_frozen)


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.lora_A, self.lora_B = nn.Linear(16, 4, bias=False), nn.Linear(4, 16, bias=False)
        nn.init.zeros_(self.lora_B.weight)

    def forward(self, x):
        return self.base(x) + self.lora_B(self.lora_A(x))


@pytest.mark.parametrize("schedule", [lambda step: 1, SCHEDULES["warm-up from zero"], SCHEDULES["geometric warm-up"]])
@pytest.mark.parametrize(("kind", "lr"), [(torch.optim.SGD, 1.0), (torch.optim.AdamW, 1e-4), (torch.optim.AdamW, 1e-2)])
def test_lora(kind, lr, schedule):
    model = Net()
    model.layers = nn.ModuleList(map(Lora, model.layers))
    optimizer = kind([each for each in model.parameters() if each.requires_grad], lr)

    def loss():
        x = torch.randn(32, 16)
        return (model(x) - x).square().mean()

    assert not train(model, optimizer, 65, before=scheduled(optimizer, schedule), loss=loss, activations=True)


@pytest.mark.parametrize(
    ("kind", "sparse", "dtype"),
    [(torch.optim.SparseAdam, True, torch.float32), (torch.optim.Adam, False, torch.bfloat16)],
)
def test_sparse_embedding(kind, sparse, dtype):
    model = nn.Embedding(20_000, 4, sparse=sparse, dtype=dtype)
    optimizer = kind(model.parameters(), 0.05)
    assert not train(model, optimizer, 35, loss=lambda: model(torch.randint(20_000, (4,))).square().mean(), every=15)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize(("name", "periods"), [("experts", (1, 45, 1000)), ("branches", (1, 7, 60))])
def test_rarely_used_experts(name, periods, set_to_none):
    model = nn.ModuleDict({name: nn.ModuleList(nn.Linear(8, 8) for _ in periods)})
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    with Observer(model, optimizer, activations=True, strict=True) as observer:
        for step in range(1, 130):
            used = [each for each, period in zip(model[name], periods, strict=True) if step % period == 0]
            loss = sum((each(torch.randn(8, 8)) - 1).square().mean() for each in used) / len(used)
            loss.backward()
            observer.step(loss)
            optimizer.step()
            optimizer.zero_grad(set_to_none)
    assert not diagnose(observer.directory)


@pytest.mark.parametrize("name", ["k_bias", "b_K", "key_bias"])
@pytest.mark.parametrize("exact", [True, False])
def test_attention_key_bias(name, exact):
    model = nn.ModuleDict({"query": nn.Linear(8, 8), "key": nn.Linear(8, 8, bias=False), "value": nn.Linear(8, 8)})
    model.register_parameter(name, bias := nn.Parameter(torch.zeros(8)))

    def loss():
        x = torch.randn(4, 6, 8)
        key = model["key"](x) + bias * (not exact)
        return (
            (nn.functional.scaled_dot_product_attention(model["query"](x), key, model["value"](x)) - x).square().mean()
        )

    assert not train(model, torch.optim.Adam(model.parameters()), 40, loss=loss)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("known", [True, False])
def test_steps_that_a_scaler_skips(fused, known):
    model, scaler, scales = Net(), torch.amp.GradScaler("cpu", 2.0**36, growth_interval=4), []
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    with Observer(model, optimizer, scaler=scaler if known else None, activations=True, strict=True) as observer:
        while len(scales) < 70 or scales[-1] >= scales[-2]:  # it ends on a skipped step
            with torch.autocast("cpu", torch.float16):
                loss = model.loss()
            scaler.scale(loss).backward()
            observer.step(loss)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scales.append(scaler.get_scale())
    assert sum(now < before for before, now in pairwise(scales)) > 15
    assert diagnose(observer.directory) == []


def test_small_batches_do_not_make_units_look_dead():
    model = Net(width=8)
    for layer in model.layers:
        layer.bias.data -= 0.15
    optimizer = torch.optim.Adam(model.parameters())
    assert not train(model, optimizer, 20, loss=lambda: model.loss(1), activations=True, every=1)


def test_layer_held_by_an_optimizer_that_the_observer_lacks():
    model = Net()
    other = torch.optim.SGD(model.layers[0].parameters(), 1e-3)
    with Observer(model, optimizer := torch.optim.Adam(model.layers[1:].parameters()), strict=True) as observer:
        for _ in range(40):
            model.loss().backward()
            observer.step()
            optimizer.step()
            other.step()
            model.zero_grad()
    assert not diagnose(observer.directory)


def test_gan_whose_halves_take_turns():
    model = nn.ModuleDict({"generator": Net(2), "critic": Net(2)})
    optimizers = {name: torch.optim.Adam(half.parameters()) for name, half in model.items()}
    with Observer(model, list(optimizers.values()), strict=True).watch() as observer:
        for step in range(90):
            turn = "generator" if step % 3 == 0 else "critic"
            for name, half in model.items():
                half.requires_grad_(name == turn)
            score = model["critic"](model["generator"](torch.randn(16, 16)))
            (score - (turn == "generator") * 1.0).square().mean().backward()
            optimizers[turn].step()
            model.zero_grad()
    assert not diagnose(observer.directory)
