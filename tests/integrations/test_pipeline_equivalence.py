"""A pipeline of two stages meets every kind of loop that it can. test_equivalence.py states the promise."""

import os
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import pipelining
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.utils.checkpoint import checkpoint

from observer import Observer, load
from tests.integrations import by_hand
from tests.integrations.kinds import KINDS, assert_identical, check_record, clip, compiled, float64_figures, steps_of
from tests.support.ranks import on_ranks
from tests.support.versions import has, needs

CHUNKS = 2  # into which the schedule cuts a batch


class Stage(by_hand.Net):
    """The layer of one rank, under the name that it has in the whole net."""

    def __init__(self, kind, graphs):
        super().__init__()
        delattr(self, "second" if dist.get_rank() == 0 else "first")
        self.checkpointing = kind.checkpointing
        self.run = compiled(kind, self.layer, graphs)

    def layer(self, x):
        return self.first(x).tanh() if hasattr(self, "first") else self.second(x)

    def forward(self, x):
        if self.checkpointing and hasattr(self, "second"):
            return checkpoint(self.run, x, use_reentrant=False)
        return self.run(x)


def whole_weights(module):
    parts = [None, None]
    dist.all_gather_object(parts, module.state_dict())
    return parts[0] | parts[1]


def pipeline_loop(kind, way=None, *, averages=False, is_scaler_hidden=False):
    """The weights, the graphs that were compiled, and the true figures. The schedule `averages` its chunks, or adds."""
    graphs = []
    truth = []
    module = Stage(kind, graphs)
    stage = pipelining.PipelineStage(module, dist.get_rank(), 2, torch.device("cpu"))
    # This scaler has all ranks skip together.
    scaler = ShardedGradScaler(
        "cpu", init_scale=2.0 ** (16 if is_scaler_hidden else 127), growth_interval=2, enabled=kind.scaler
    )
    unscaled = []

    def loss_function(output, labels):
        loss = (output - labels).square().mean() / kind.accumulate / (1 if averages else CHUNKS)
        unscaled.append(loss.item() / (CHUNKS if averages else 1))
        return scaler.scale(loss)

    options = {"scale_grads": averages} if has("torch", "2.7") else {}
    schedule = pipelining.ScheduleGPipe(stage, CHUNKS, loss_function, **options)
    parts = [module.parameters()] if kind.optimizers == 1 else [[each] for each in module.parameters()]
    optimizers = [torch.optim.AdamW(part, 0.01, weight_decay=0, fused=kind.fused) for part in parts]
    if is_scaler_hidden:
        scaler.scale(torch.ones(()))
    given = {"watch() of stages": [stage], "watch() of a schedule": [schedule], "single calls": [schedule]}
    given["watch() alone"] = []
    arguments = given.get(way, [schedule, optimizers])
    observer = Observer(*arguments, directory="record", strict=not is_scaler_hidden) if way else None
    if way and way.startswith("watch()"):
        observer.watch()
    if not is_scaler_hidden:  # A scaler has no scale until it has been used, and the first stage has no loss.
        scaler.scale(torch.ones(()))

    with observer or nullcontext():
        for batches in steps_of(kind):
            if way is None:
                truth.append(float64_figures(whole_weights(module), batches, kind.accumulate))
            for batch in batches:
                schedule.step(batch["x"]) if stage.is_first else schedule.step(target=batch["labels"])
            if way == "step()":
                observer.step()
            elif way == "step() with a number":
                observer.step(sum(unscaled[-CHUNKS * len(batches) :]) if stage.is_last else -1.0)
            elif way == "single calls":
                observer.log_gradient_norm()
            scale = scaler.get_scale()
            for optimizer in optimizers if kind.clip else ():
                scaler.unscale_(optimizer)
            clip(kind, module.parameters())
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
            module.zero_grad()
            if way is None:
                truth[-1]["skipped"] = scaler.get_scale() < scale
    return list(module.parameters()), graphs, truth


def check(kind, way, **options):
    weights, graphs, truth = pipeline_loop(kind, **options)
    assert {figures["skipped"] for figures in truth} == {False, kind.scaler}
    observed, observed_graphs, _ = pipeline_loop(kind, way, **options)
    assert_identical(weights, observed)
    assert len(observed_graphs) == len(graphs) and bool(graphs) == kind.compiled
    if dist.get_rank() == 0:
        check_record(load("record"), truth, has_loss=way != "single calls")


SLOW_WAYS = ["step() with a number", "watch() of stages", "single calls"]
WAYS = ["step()", "watch()", "watch() of a schedule", *(pytest.param(way, marks=pytest.mark.slow) for way in SLOW_WAYS)]


# Torch's pipelines cannot run reentrant checkpoints, and with a fused optimizer each rank's scaler decides alone.
NAMES = [name for name, kind in KINDS.items() if not (kind.closure or kind.fused or kind.checkpointing == "reentrant")]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("way", WAYS)
@on_ranks(2)
def test_a_pipeline(way, name):
    check(KINDS[name], way)


@needs("torch", "2.7", "a schedule that averages")
@pytest.mark.parametrize("way", ["step()", "watch()"])
@on_ranks(2)
def test_a_schedule_that_averages_its_chunks(way):
    check(KINDS["clipping by norm"], way, averages=True)


@pytest.mark.parametrize("way", [pytest.param("step()", marks=pytest.mark.slow), "watch()"])
@on_ranks(2)
def test_a_scaler_that_was_started_before_the_observer_gives_no_scaled_norm(way):
    """The first stage learns of it only when it steps."""
    kind = KINDS["a scaler that overflows"]
    *_, truth = pipeline_loop(kind, is_scaler_hidden=True)
    with mock.patch.dict(os.environ, OBSERVER_RANK_TIMEOUT="5"):
        pipeline_loop(kind, way, is_scaler_hidden=True)
    if dist.get_rank() == 0:
        run = load("record")
        labelled = run.scalar("after_clipping") if run.after_clipping else {}
        norms = {step: norm for step, norm in run.series("gradient", "norm").items() if not labelled.get(step)}
        assert norms.keys() >= set(range(1, len(truth))), (norms, labelled, run.problems)
        assert norms == pytest.approx({step: truth[step][by_hand.TOTAL] for step in norms}, rel=1e-6), norms


@on_ranks(2)
def test_a_pipeline_is_found_by_its_first_step():
    """By then its passes are over, so that step has no loss, and gradients that may be clipped."""
    kind = KINDS["clipping by norm"]
    *_, truth = pipeline_loop(kind)
    pipeline_loop(kind, "watch() alone")
    if dist.get_rank() == 0:
        run, later = load("record"), range(1, len(truth))
        assert run.scalar("after_clipping") == {step: step == 0 for step in range(len(truth))}
        assert run.scalar("loss") == pytest.approx({step: truth[step]["loss"] for step in later}, rel=1e-6)
        norms = run.series("gradient", "norm")
        assert [norms[step] for step in later] == pytest.approx(
            [truth[step][by_hand.TOTAL] for step in later], rel=1e-6
        )
