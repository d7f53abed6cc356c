"""DeepSpeed meets every kind of loop that it can. tests/integrations/test_equivalence.py states the promise.

Both ranks have the same rows, so that the truth is that of one process.
"""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn

from observer import Observer, load
from tests.deepspeed_zero import engines
from tests.integrations import kinds
from tests.integrations.kinds import KINDS, LIMIT, assert_identical, check_record, float64_figures, steps_of
from tests.support.ranks import on_ranks
from tests.support.toys import G

pytestmark = engines.MARKS

FLOAT16 = {"enabled": True, "initial_scale_power": 16, "hysteresis": 1, "loss_scale_window": 2}


class Summing(nn.Linear):
    def forward(self, factor):
        return (factor * (self.weight.double().sum() + self.bias.double().sum())).float()


class ExactNet(nn.Module):
    """Its gradients are small whole numbers, which float16 holds exactly unless the scale makes them overflow."""

    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(1)
        self.first = Summing(4, 8)
        self.second = Summing(8, 1)

    def forward(self, x, labels):
        return {"loss": self.first(x[0, 0].abs().ceil()) + self.second(labels[0, 0].abs().ceil())}


def whole_weights(engine, net):
    from deepspeed.utils import safe_get_full_fp32_param

    is_partitioned = engine.zero_optimization_stage() == 3
    return {
        name: safe_get_full_fp32_param(parameter).to(parameter.dtype) if is_partitioned else parameter.detach().clone()
        for name, parameter in net.named_parameters()
    }


def engine_loop(kind, stage, way=None, *, is_bare=False):
    """The weights, the graphs that were compiled, and the true figures of each step.

    A loop that `is_bare` runs the backward passes itself, and also those of another model.
    """
    graphs = []
    truth = []
    make = ExactNet if kind.scaler else kinds.Net
    net = make(kind)
    if kind.compiled:
        net.head = kinds.compiled(kind, net.head, graphs)
    settings = engines.config(
        stage, gradient_accumulation_steps=kind.accumulate, gradient_clipping=LIMIT * bool(kind.clip)
    )
    settings |= {"fp16": FLOAT16} if kind.scaler else {}
    engine = engines.engine_for(settings, net, lambda net: kinds.optimizers_for(kind, net)[0])
    observer = Observer(None if way == "watch() alone" else engine, directory="record", strict=True) if way else None
    if way and way.startswith("watch()"):
        observer.watch()

    with observer or nullcontext():
        for batches in steps_of(kind):
            if way is None:
                truth.append(float64_figures(whole_weights(engine, net), batches, kind.accumulate, make))
            skipped = engine.skipped_steps
            for batch in batches:
                is_last = batch is batches[-1]
                if kinds.BATCHES % kind.accumulate:
                    engine.set_gradient_accumulation_boundary(is_last)
                loss = engine(**batch)["loss"]
                if is_bare:
                    engine.scale(loss).backward()
                    G()().backward()
                else:
                    engine.backward(loss)
                if way == "step() after each pass" or (way == "step()" and is_last):
                    observer.step(loss)
                elif way == "single calls" and is_last:
                    observer.log_gradient_norm()
                engine.step()
            if way == "step() after the engine's":
                observer.step(loss)
            if way is None:
                truth[-1]["skipped"] = engine.skipped_steps > skipped
    return list(whole_weights(engine, net).values()), graphs, truth


# The engine has one optimizer, takes no closure and clips by norm. It cannot be read in float16 in stage 0.
CASES = [
    (stage, name)
    for stage in (0, 1, 2, 3)
    for name, kind in KINDS.items()
    if kind.optimizers == 1 and not kind.closure and kind.clip in ("norm", None) and not (kind.scaler and stage == 0)
]
WAYS = ["step()", "step() after each pass", "step() after the engine's", "watch()", "watch() alone", "single calls"]


def check(kind, stage, way, **options):
    weights, graphs, truth = engine_loop(kind, stage, **options)
    assert {figures["skipped"] for figures in truth} == {False, kind.scaler}, truth
    observed, observed_graphs, _ = engine_loop(kind, stage, way, **options)
    assert_identical(weights, observed)
    assert len(observed_graphs) == len(graphs) and bool(graphs) == kind.compiled
    if dist.get_rank() == 0:
        check_record(load("record"), truth, has_loss=way != "single calls")


@pytest.mark.parametrize(("stage", "name"), CASES)
@pytest.mark.parametrize("way", WAYS)
@on_ranks(2)
def test_an_engine(way, stage, name):
    check(KINDS[name], stage, way)


@pytest.mark.parametrize("name", ["accumulation", "a scaler that overflows"])
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("way", ["step()", "watch()", "watch() alone"])
@on_ranks(2)
def test_a_loop_that_calls_backward_itself(way, stage, name):
    check(KINDS[name], stage, way, is_bare=True)
