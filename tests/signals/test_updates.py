"""Updates of tensors that are too large to copy."""

import numpy as np
import pytest
import torch
from torch import nn

from observer import Observer, ObserverWarning, load
from observer.measure import copies, folds, updates
from observer.measure.backends import numba as cpu
from observer.measure.backends import portable, signs
from tests.support.toys import flat


@pytest.fixture(autouse=True)
def small_budget(monkeypatch, each_path):
    monkeypatch.setattr(updates, "COPY_BUDGET", 0)


def record(model, optimizer, losses, **options):
    """The run, and each step's true update norm."""
    truth = {}
    with Observer(model, optimizer, strict=True, **options) as observer:
        for step, loss in enumerate(losses):
            loss().backward()
            observer.step()
            before = flat(model.parameters())
            optimizer.step()
            optimizer.zero_grad()
            truth[step] = np.linalg.norm(flat(model.parameters()) - before)
    return load(observer.directory), truth


@pytest.mark.parametrize("shape", [(50257, 768), (768, 3072), (100_000, 1), (64, 64, 3, 3), (1_000_003,), (5, 40_000)])
def test_a_sample_stays_inside_and_meets_every_row(shape):
    sample = copies.sample_of(shape)
    if sample is None:
        assert shape[-1] <= copies.RUN
        return
    picked = (np.arange(sample.runs)[:, None] * sample.stride + np.arange(copies.RUN)).ravel()
    assert picked[-1] < np.prod(shape) and len(np.unique(picked)) == len(picked)
    assert len(shape) == 1 or len(np.unique(picked // np.prod(shape[1:]))) == shape[0]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_sampled_update_is_close_and_marked(layout):
    model = nn.Conv2d(64, 128, 3).to(memory_format=layout)
    losses = [lambda: model(torch.randn(4, 64, 5, 5)).square().mean()] * 3
    run, truth = record(model, torch.optim.AdamW(model.parameters()), losses)
    assert run.series("update", "norm") == pytest.approx(truth, rel=0.03)
    assert run.table("update", "ratio").estimated.all() and not run.table("gradient", "norm").estimated.any()
    summary = run.summary("update", "Conv2d", 0)
    assert summary.estimated and summary.count == summary.counts.sum() == 64 * 128 * 9 + 128


def heavy_tailed(model, step):
    """A loss whose gradient, as a transformer's, has a few rows and columns that outweigh the rest."""
    random = torch.Generator().manual_seed(0)
    rows, columns = (torch.randn(size, generator=random).mul(2).exp() for size in model.weight.shape)
    noise = torch.randn(model.weight.shape, generator=random.manual_seed(step))
    return (model.weight * rows[:, None] * columns * noise).sum() / 1e3


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({}, 1e-4),
        ({"maximize": True, "fused": True}, 1e-4),
        ({"lr": torch.tensor(0.1)}, 1e-4),
        ({"momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1}, 1e-4),
        ({"momentum": 0.9, "nesterov": True}, 1e-4),
        ({"momentum": 0.5, "nesterov": True, "foreach": True}, 1e-4),  # which overwrites the gradient
        ({"momentum": 0.9, "nesterov": True, "fused": True, "maximize": True}, 1e-4),
        ({"momentum": 0.9, "nesterov": True, "weight_decay": 0.01}, 0.01),
        ({"weight_decay": 1.0}, 0.01),
    ],
)
def test_sgd_is_estimated_well_where_a_sample_is_not_typical(options, error):
    model = nn.Linear(700, 300, bias=False)
    losses = [lambda step=step: heavy_tailed(model, step) for step in range(4)]
    (gradient,) = torch.autograd.grad(losses[0](), model.weight)
    sample = copies.sample_of((300, 700)).of(gradient)
    assert abs(sample.square().mean().sqrt() / gradient.square().mean().sqrt() - 1) > 0.2
    run, truth = record(model, torch.optim.SGD(model.parameters(), **{"lr": 0.1} | options), losses, every=2)
    assert run.series("update", "norm") == pytest.approx(truth, rel=error)
    assert run.summary("update", "Linear", 2).norm == pytest.approx(truth[2], rel=error)
    assert run.table("update", "norm").estimated.all()


@pytest.mark.parametrize("fused", [False, True])
def test_a_nesterov_step_under_a_loss_scale(fused):
    model, scaler, truth = nn.Linear(700, 300, bias=False), torch.amp.GradScaler("cpu"), {}
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, nesterov=True, fused=fused)
    with Observer(model, optimizer, scaler=scaler, strict=True) as observer:
        for step in range(3):
            scaler.scale(heavy_tailed(model, step)).backward()
            observer.step()
            before = flat(model.parameters())
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            truth[step] = np.linalg.norm(flat(model.parameters()) - before)
    assert load(observer.directory).series("update", "norm") == pytest.approx(truth, rel=1e-4)


def test_weights_that_are_clamped_after_the_step():
    model = nn.Linear(700, 300, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer.register_step_post_hook(lambda *_: model.weight.data.clamp_(-0.04, 0.04))
    run, truth = record(model, optimizer, [lambda step=step: heavy_tailed(model, step) for step in range(3)])
    assert run.series("update", "norm") == pytest.approx(truth, rel=0.01)


def test_an_update_is_measured_and_not_assumed_from_the_optimizers_class():
    class Signed(torch.optim.SGD):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.data -= 1e-5 * parameter.grad.sign()

    model = nn.Linear(700, 300, bias=False)
    run, truth = record(model, Signed(model.parameters(), lr=0.1), [lambda: heavy_tailed(model, 0)])
    assert run.series("update", "norm") == pytest.approx(truth, rel=1e-3)


def test_exact_updates_copies():
    model = nn.Linear(300, 300).bfloat16()
    losses = [lambda: model(torch.randn(4, 300).bfloat16()).square().mean()] * 2
    run, truth = record(model, torch.optim.SGD(model.parameters(), lr=9), losses, exact_updates=True)
    assert run.series("update", "norm") == pytest.approx(truth, rel=1e-6)
    assert not run.table("update", "norm").estimated.any()


@pytest.mark.parametrize("sparse", [False, True])
def test_one_moving_row_of_an_embedding_is_seen(sparse):
    model = nn.Embedding(5000, 64, sparse=sparse)
    losses = [lambda row=row: model(torch.tensor([row])).sum() for row in (0, 1234, 4999)]
    run, truth = record(model, torch.optim.SGD(model.parameters(), lr=0.1), losses)
    assert run.series("update", "norm") == pytest.approx(truth, rel=1e-6)
    assert run.series("gradient", "norm") == pytest.approx({0: 8, 1: 8, 2: 8})


def test_a_sample_alone_never_says_that_nothing_moved():
    model = nn.Linear(512, 512, bias=False)
    unsampled = lambda: model.weight.view(-1)[copies.RUN]  # noqa: E731
    nothing, everything = (lambda: 0 * model.weight.sum()), (lambda: model.weight.sum())
    losses = [unsampled, nothing, everything, unsampled, unsampled, nothing]
    run, truth = record(model, torch.optim.SGD(model.parameters(), lr=0.5), losses)
    assert run.series("update", "norm") == pytest.approx(truth, rel=0.01)


class Subclass(torch.optim.SGD):
    pass


class Lars(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data -= 0.01 * weight.data.norm() / weight.grad.norm() * weight.grad


def by_hand(weight):
    weight.data = weight.data - 0.1 * weight.grad


OPTIMIZERS = {
    "a subclass": lambda weights: [Subclass(weights, lr=0.1, momentum=0.9)],
    "lars": lambda weights: [Lars(weights)],
    "by hand": lambda weights: [],
    "large decay": lambda weights: [torch.optim.SGD(weights, lr=0.1, weight_decay=3.0)],
    "twice sgd": lambda weights: [torch.optim.SGD(weights, lr=0.1), torch.optim.SGD(weights, lr=0.1, momentum=0.9)],
    "adam and sgd": lambda weights: [torch.optim.Adam(weights), torch.optim.SGD(weights, lr=0.1)],
    "adam under its eps": lambda weights: [torch.optim.Adam(weights, lr=1.0, eps=100.0)],
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_heavy_tails_under_any_optimizer(name):
    model = nn.Linear(700, 300, bias=False)
    optimizers = OPTIMIZERS[name]([model.weight])
    truth = {}
    with Observer(model, optimizers or None, every=3, strict=True) as observer:
        for step in range(5):
            heavy_tailed(model, step).backward()
            observer.step()
            before = flat(model.parameters())
            for optimizer in optimizers:
                optimizer.step()
            if not optimizers:
                by_hand(model.weight)
            model.zero_grad()
            truth[step] = np.linalg.norm(flat(model.parameters()) - before)
    run = load(observer.directory)
    assert run.series("update", "norm") == pytest.approx(truth, rel=0.02)
    assert run.summary("update", "Linear", 3).norm == pytest.approx(truth[3], rel=0.02)


@pytest.mark.parametrize(
    ("kind", "sparse"),
    [(torch.optim.SGD, True), (torch.optim.SparseAdam, True), (torch.optim.Adam, False), (torch.optim.AdamW, False)],
)
def test_a_few_touched_rows(kind, sparse):
    model = nn.Embedding(5000, 64, sparse=sparse)
    losses = [lambda: (model(torch.randint(8, (3,)) * 601) * torch.randn(64).exp()).square().sum()] * 5
    run, truth = record(model, kind(model.parameters(), lr=1e-3), losses)
    assert run.series("update", "norm") == pytest.approx(truth, rel=0.02)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_a_sample_that_has_proved_itself_spares_the_ordinary_steps_a_fold(kind, monkeypatch):
    model = nn.Linear(700, 300, bias=False)
    made = []
    monkeypatch.setattr(updates, "Folds", lambda *arguments: made.append(1) or folds.Folds(*arguments))
    losses = [lambda: model(torch.randn(64, 700)).square().mean()] * 8
    run, truth = record(model, kind(model.parameters(), lr=0.01), losses, every=4)
    assert len(made) == 2
    assert run.series("update", "norm") == pytest.approx(truth, rel=0.03)


def test_a_step_that_a_trusted_sample_cannot_tell_is_left_out_with_one_message():
    model = nn.Linear(700, 300, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def loss(step):
        optimizer.param_groups[0]["weight_decay"] = 3.0 * (step >= 2)
        return heavy_tailed(model, step)

    with pytest.warns(ObserverWarning, match="left out one step's update") as seen:
        run, truth = record(model, optimizer, [lambda step=step: loss(step) for step in range(5)])
    del truth[2]
    assert run.series("update", "norm") == pytest.approx(truth, rel=0.02)
    assert sum("left out" in str(warning.message) for warning in seen) == 1
    assert not run.alerts


@pytest.mark.parametrize("backend", [portable, cpu])
@pytest.mark.parametrize(("size", "width"), [(5, 7), (300_001, 4099), (200_000, 3)])
def test_a_fold_is_as_defined(backend, size, width):
    tensors = [torch.randn(size).to(dtype) for dtype in (torch.float16, torch.float32, torch.bfloat16)]
    rows, columns = np.divmod(np.arange(size), width)
    table = signs.table_on(torch.device("cpu")).numpy()
    of_values = table[rows % signs.COLUMN_PERIOD + columns] * table[signs.ROW_SIGNS + rows % signs.ROW_PERIOD]
    expected = [np.bincount(columns, tensor.double().numpy() * of_values, width) for tensor in tensors]
    np.testing.assert_allclose(backend.fold(tensors, width).numpy(), expected, rtol=0, atol=1e-10)
