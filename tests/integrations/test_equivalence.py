"""Every way in meets every kind of loop that it can, and gives the figures of a float64 computation by hand.

The weights stay bit-identical to those of the same loop without an Observer, and no further graph is compiled.
Pipelines are in test_pipeline_equivalence.py, and DeepSpeed in tests/deepspeed_zero/test_equivalence.py.
"""

from contextlib import nullcontext

import lightning.pytorch as pl
import pytest
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn

from observer import Observer, load
from observer.integrations import lightning, transformers
from tests.integrations import by_hand, lightning_parts, transformers_parts
from tests.integrations.kinds import (
    BATCHES,
    EPOCHS,
    KINDS,
    LIMIT,
    Net,
    assert_identical,
    check_record,
    clip,
    compiled,
    float64_figures,
    optimizers_for,
    scaler_for,
    steps_of,
)
from tests.support.ranks import on_ranks
from tests.support.versions import needs

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


def plain_loop(kind, way=None, wrap=None):
    """The weights, the graphs that were compiled, and the true figures of each step."""
    net, graphs, truth, scaler = Net(kind), [], [], scaler_for(kind)
    model = compiled(kind, wrap(net) if wrap else net, graphs)
    optimizers = optimizers_for(kind, net)
    observer = {
        None: nullcontext,
        "watch() alone": lambda: Observer(directory="record", strict=True).watch(),
        "watch() of a model": lambda: Observer(model, directory="record", strict=True).watch(),
        "watch() of optimizers": lambda: Observer(optimizer=optimizers, directory="record", strict=True).watch(),
        "watch()": lambda: Observer(model, optimizers, directory="record", strict=True).watch(),
        "single calls": lambda: Observer(model, directory="record", strict=True),
    }.get(way, lambda: Observer(model, optimizers, directory="record", strict=True))()

    def backward(micro_batches):
        for batch in micro_batches:
            loss = model(**batch)["loss"] / kind.accumulate
            scaler.scale(loss).backward()
            if way == "step() after each pass":
                observer.step(loss)
        if way == "step()":
            observer.step(loss)
        elif way == "step() with a number":
            observer.step(loss.item() * kind.accumulate if len(micro_batches) > 1 else loss.item())
        elif way == "single calls":
            observer.log_gradient_norm()
        for optimizer in optimizers if kind.clip else ():
            scaler.unscale_(optimizer)
        clip(kind, net.parameters())
        return loss

    with observer:
        for micro_batches in steps_of(kind):
            truth += [float64_figures(net.state_dict(), micro_batches, kind.accumulate)] if not (way or wrap) else []
            scale = scaler.get_scale()
            if kind.closure:
                optimizers[0].step(lambda micro_batches=micro_batches: backward(micro_batches))
            else:
                backward(micro_batches)
                for optimizer in optimizers:
                    scaler.step(optimizer)
                scaler.update()
            for figures in truth[-1:]:
                figures["skipped"] = scaler.get_scale() < scale
            net.zero_grad()
    return list(net.parameters()), graphs, truth


WAYS = ["step()", "step() with a number", "step() after each pass", "watch()", "single calls"]
SEARCHES = ["watch() of a model", "watch() of optimizers", "watch() alone"]


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("way", WAYS + SEARCHES)
def test_a_plain_loop(way, name):
    weights, graphs, truth = plain_loop(kind := KINDS[name])
    weights, graphs = [weight.detach() for weight in weights], len(graphs)
    assert any(figures["skipped"] for figures in truth) == kind.scaler
    observed, observed_graphs, _ = plain_loop(kind, way)
    check_record(load("record"), truth, has_loss=way != "single calls")
    assert_identical(weights, observed)
    assert len(observed_graphs) == graphs == kind.compiled


def accelerate_loop(kind, way):
    accelerator, net = Accelerator(cpu=True, gradient_accumulation_steps=kind.accumulate), Net(kind)
    accelerator.scaler = scaler_for(kind) if kind.scaler else None
    loader, *optimizers = accelerator.prepare(by_hand.loader(), *optimizers_for(kind, net))
    model = compiled(kind, net, graphs := [])
    with Observer(model, optimizers, directory="record", strict=True) as observer:
        if way == "watch()":
            observer.watch()
        for batch in (batch for _ in range(EPOCHS) for batch in loader):
            with accelerator.accumulate(model):
                accelerator.backward(loss := model(**batch)["loss"])
                if way == "step()":
                    observer.step(loss)
                if accelerator.sync_gradients and kind.clip:
                    for optimizer in optimizers if kind.scaler else ():
                        accelerator.scaler.unscale_(optimizer.optimizer)
                    clip(kind, net.parameters())
                for optimizer in optimizers:
                    optimizer.step(), optimizer.zero_grad()
    return list(net.parameters()), graphs


@pytest.mark.parametrize("name", [name for name in KINDS if name != "a closure"])
@pytest.mark.parametrize("way", ["step()", "watch()"])
def test_accelerate(way, name):
    weights, graphs, truth = plain_loop(KINDS[name])
    observed, observed_graphs = accelerate_loop(KINDS[name], way)
    check_record(load("record"), truth)
    assert_identical(weights, observed)
    assert len(observed_graphs) == len(graphs)


class Module(pl.LightningModule):
    def __init__(self, kind, *, is_manual):
        super().__init__()
        self.kind, self.net, self.automatic_optimization = kind, Net(kind), not is_manual
        self.graphs = []
        self.run = [compiled(kind, self.net, self.graphs)]

    def training_step(self, batch, index):
        if self.automatic_optimization:
            return self.run[0](**batch)["loss"]

        def backward():
            self.manual_backward(loss := self.run[0](**batch)["loss"] / self.kind.accumulate)
            if is_last:
                clip(self.kind, self.parameters())
            return loss

        is_last = (index + 1) % self.kind.accumulate == 0 or index == BATCHES - 1
        optimizers = self.optimizers() if self.kind.optimizers > 1 else [self.optimizers()]
        if not self.kind.closure:
            backward()
        for optimizer in optimizers if is_last else ():
            optimizer.step(closure=backward if self.kind.closure else None)
            optimizer.zero_grad()
        return None

    def configure_gradient_clipping(self, *_, **__):
        clip(self.kind, self.parameters())

    def configure_optimizers(self):
        return optimizers_for(self.kind, self.net)


def can_run_under_lightning(kind, is_manual):
    """By hand there is no way to unscale before clipping, and automatically there is one optimizer."""
    return not (kind.scaler and kind.clip) if is_manual else kind.optimizers == 1


@pytest.mark.parametrize(
    ("name", "is_manual"),
    [
        (name, manual)
        for name, kind in KINDS.items()
        for manual in (False, True)
        if can_run_under_lightning(kind, manual)
    ],
)
def test_lightning(name, is_manual):
    weights, graphs, truth = plain_loop(kind := KINDS[name])
    options = {"max_epochs": EPOCHS} | ({} if is_manual else {"accumulate_grad_batches": kind.accumulate})
    if kind.scaler:
        options |= lightning_parts.with_scaler(scaler_for(kind))
        options["plugins"][0].forward_context = nullcontext  # It stays in float32.
    callback = lightning.ObserverCallback(directory="record", strict=True)
    lightning_parts.trainer(callback, **options).fit(module := Module(kind, is_manual=is_manual), by_hand.loader())
    check_record(Renumbered(load("record")), truth, prefix="net.")
    assert_identical(weights, module.parameters())
    assert len(module.graphs) == len(graphs)


class Renumbered:
    """Under manual optimisation Lightning counts batches, and this counts the steps."""

    def __init__(self, run):
        self.run, self.after_clipping, self.problems, self.alerts = run, run.after_clipping, run.problems, run.alerts

    def scalar(self, name):
        return {self.run.steps.index(step): value for step, value in self.run.scalar(name).items()}

    def series(self, *key):
        return {self.run.steps.index(step): value for step, value in self.run.series(*key).items()}


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, kind in KINDS.items()
        # The Trainer has one optimizer, clips by norm, and divides a short last step by its own length.
        if kind.optimizers == 1 and kind.clip in ("norm", None) and not kind.closure and kind.accumulate < 4
    ],
)
def test_the_trainer(name):
    weights, graphs, truth = plain_loop(kind := KINDS[name])
    net, observed_graphs = Net(kind), []
    if kind.compiled:
        net.head = compiled(kind, net.head, observed_graphs)
    trainer = transformers_parts.trainer(
        transformers.ObserverCallback(directory="record", strict=True),
        model=net,
        gradient_accumulation_steps=kind.accumulate,
        max_grad_norm=LIMIT if kind.clip else 0,
    )
    (trainer.optimizer,) = optimizers_for(kind, net)
    if kind.scaler:
        trainer.accelerator.state._mixed_precision = "fp16"
        trainer.accelerator.scaler = scaler_for(kind)
        trainer.accelerator.unscale_gradients = lambda *_: trainer.accelerator.scaler.unscale_(
            trainer.optimizer.optimizer
        )
    trainer.train()
    check_record(load("record"), truth)
    assert_identical(weights, net.parameters())
    assert len(observed_graphs) == len(graphs)


def sharded(net):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(net, mesh=dist.init_device_mesh("cpu", (2,)))


def replicated(net):
    return nn.parallel.DistributedDataParallel(net)


@pytest.mark.parametrize("name", ["uneven accumulation", "checkpointing", "several optimizers"])
@pytest.mark.parametrize("way", ["step()", "step() after each pass", "watch()", "watch() alone", "single calls"])
@pytest.mark.parametrize("wrap", [replicated, pytest.param(sharded, marks=needs("torch", "2.7", "FSDP2 on a CPU"))])
@on_ranks(2)
def test_two_ranks(wrap, way, name):
    """Both ranks have the same rows, so that the truth is that of one process."""
    *_, truth = plain_loop(kind := KINDS[name])
    weights = [weight.detach() for weight in plain_loop(kind, wrap=wrap)[0]]
    observed, *_ = plain_loop(kind, way, wrap)
    local = [[getattr(weight, "_local_tensor", weight) for weight in listed] for listed in (weights, observed)]
    assert_identical(*local)
    if dist.get_rank() == 0:
        check_record(load("record"), truth, has_loss=way != "single calls")
