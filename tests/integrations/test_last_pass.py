"""Under Lightning's manual optimisation, the gradients are read after the last backward pass of a step."""

import pytest
import torch

from observer import load
from observer.integrations.lightning import GradNormMonitor, ObserverCallback
from tests.integrations import by_hand
from tests.integrations.lightning_parts import Manual, TakingTurns, trainer, with_scaler
from tests.support.versions import has

pytestmark = [
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
]


def by_norm(module):
    torch.nn.utils.clip_grad_norm_(module.parameters(), 0.5)


def by_value(module):
    for each in module.parameters():
        each.grad.data.clamp_(-0.01, 0.01)


class Splitting(Manual):
    """Cuts each batch of 8 rows into micro-batches. The step's gradient is the same for any number of them."""

    def __init__(self, passes, clip=by_norm, between=lambda module: None):
        super().__init__()
        self.passes, self.clip, self.between = passes, clip, between

    def training_step(self, batch, index):
        passes = self.passes[index % len(self.passes)]
        for x, labels in zip(batch["x"].chunk(passes), batch["labels"].chunk(passes), strict=True):
            self.manual_backward(self.net(x, labels)["loss"] / passes)
            self.between(self)
        self.clip(self)
        self.optimizers().step()
        self.optimizers().zero_grad()


def fit(module, *others, **options):
    callback = ObserverCallback(strict=True, every=2)
    trainer(callback, *others, **options).fit(module, by_hand.loader(48, 8))
    return load(callback.observer.directory)


def true_gradients():
    return by_hand.train(by_hand.sgd, count=48, batch_size=8, clip=0.5)[1]["gradient", by_hand.TOTAL]


@pytest.mark.parametrize("clip", [by_norm, by_value, lambda module: None])
def test_eight_passes_give_what_one_does(clip):
    one = fit(Splitting([1], clip), GradNormMonitor())
    many = fit(observed := Splitting([8], clip), GradNormMonitor())
    assert many.series("gradient", "norm") == pytest.approx(one.series("gradient", "norm"), rel=1e-5)
    assert many.series("gradient", "norm")[0] == pytest.approx(true_gradients()[0], rel=1e-6)
    assert not many.after_clipping
    trainer().fit(alone := Splitting([8], clip), by_hand.loader(48, 8))
    assert all(map(torch.equal, observed.parameters(), alone.parameters()))


def drop(module):
    module.net.second.weight.grad = None
    by_norm(module)


def replace(module):
    module.net.second.weight.grad = torch.zeros(1, 8)
    by_norm(module)


def freeze(module):
    module.net.second.requires_grad_(False)
    by_norm(module)
    module.requires_grad_(True)


@pytest.mark.parametrize("change", [drop, replace, freeze])
def test_the_first_step_is_read_as_the_backward_pass_left_it(change):
    callback, module = ObserverCallback(strict=True), Splitting([4], change)
    (fitting := trainer(callback, GradNormMonitor(), max_steps=1)).fit(module, by_hand.loader(48, 8))
    found = load(callback.observer.directory).series("gradient", "norm")[0]
    assert [found, fitting.callback_metrics["train/grad_norm"]] == pytest.approx([true_gradients()[0]] * 2, rel=1e-6)


@pytest.mark.parametrize("through_data", [False, True])
def test_gradients_that_are_clipped_in_a_flat_buffer(through_data):
    class Flat(Splitting):
        def on_train_batch_start(self, *_):
            sizes = [each.numel() for each in self.parameters()]
            self.flat = torch.zeros(sum(sizes))
            for parameter, part in zip(self.parameters(), self.flat.split(sizes), strict=True):
                parameter.grad = torch.zeros_like(parameter) if through_data else part.view_as(parameter)
                parameter.grad.data = part.view_as(parameter)

    run = fit(Flat([4], lambda module: module.flat.mul_(0.5 / module.flat.norm())))
    assert run.series("gradient", "norm") == pytest.approx(true_gradients(), rel=1e-5)


def test_an_optimizer_with_fewer_passes_than_the_one_before_it():
    """As a discriminator has one pass for real samples and one for fake ones."""

    class Uneven(TakingTurns):
        def manual_backward(self, loss):
            if self.seen["first"].keys() == self.seen["second"].keys():
                super().manual_backward(loss, retain_graph=True)
            super().manual_backward(loss)

    run = fit(module := Uneven())
    for name, expected in module.seen.items():
        assert run.series("gradient", "norm", f"net.{name}") == pytest.approx(expected, rel=1e-6)
    assert not run.after_clipping


def test_a_loop_that_looks_at_its_gradients_between_passes():
    run = fit(Splitting([2, 8, 4], between=lambda module: module.net.first.bias.grad.norm()))
    assert run.series("gradient", "norm") == pytest.approx(true_gradients(), rel=1e-5)


def test_a_scaler_that_unscales_before_the_step():
    def unscale_and_clip(module):
        module.trainer.precision_plugin.scaler.unscale_(module.optimizers().optimizer)
        module.trainer.precision_plugin.scaler._per_optimizer_states.clear()  # Lightning will unscale again
        by_norm(module)

    run = fit(Splitting([4], unscale_and_clip), max_steps=1, **with_scaler(torch.amp.GradScaler("cpu", 64.0)))
    assert run.series("gradient", "norm")[0] == pytest.approx(true_gradients()[0], rel=2e-3)  # float16


@pytest.mark.parametrize("part", ["clipping", "network", "module"])
def test_compiled_code(part):
    torch.compiler.reset()
    module = Splitting([2, 4] * 3)
    if part == "clipping":
        module.clip = torch.compile(by_norm, fullgraph=has("torch", "2.13"), backend="aot_eager")
    elif part == "network":
        module.net.compile(backend="aot_eager")
    else:
        module = torch.compile(module, backend="aot_eager")
    found = fit(module, max_epochs=3).series("gradient", "norm")
    assert len(found) == 18
    assert {step: found[step] for step in range(6)} == pytest.approx(true_gradients(), rel=1e-5)


def test_gradients_keep_their_class():
    def check(module):
        assert {type(each.grad) for each in module.parameters()} == {torch.Tensor}

    assert fit(Splitting([3], between=check), GradNormMonitor()).steps == list(range(6))


def test_a_further_pass_that_lightning_did_not_run_counts_too():
    def add_a_penalty(module):
        module.net.first.weight.square().sum().backward()
        expected.append(by_hand.norm(each.grad for each in module.parameters()))
        by_norm(module)

    expected = []
    run = fit(Splitting([2], add_a_penalty))
    assert list(run.series("gradient", "norm").values()) == pytest.approx(expected, rel=1e-6)
    assert not run.after_clipping
