"""The stages of a pipeline give the record of the whole model. Each test runs on every rank."""

import copy
import math
import os
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining

from observer import Observer, load
from observer.measure.shard_group import ShardGroup
from observer.model.sharding.ties import Unsummed
from tests.sharding.layouts import sampled_updates
from tests.sharding.pipelines import (
    Network,
    adam,
    assert_same_figures,
    backward,
    cut,
    in_pairs,
    messages,
    parameters_of,
    schedule_of,
    stages_of,
    tensor_parallel,
    traced,
    train,
    train_pipeline,
    train_whole,
)
from tests.support.contract import assert_same_counts
from tests.support.ranks import on_ranks
from tests.support.toys import Memory, flat
from tests.support.versions import fully_shard, needs, needs_fsdp2

# For each layout: the number of ranks, and the function that makes this rank's stages.
LAYOUTS = {
    "manual": (2, stages_of),
    "traced": (2, traced),
    "interleaved": (2, lambda: stages_of(per_rank=2)),
    "tp": (4, lambda: in_pairs(tensor_parallel)),
    "fsdp2": (4, lambda: in_pairs(lambda module, line: fully_shard(module, mesh=line))),
    "ddp": (
        4,
        lambda: in_pairs(lambda module, line: nn.parallel.DistributedDataParallel(module, device_mesh=line)),
    ),
}
interleaves = needs("torch", "2.13", "running several stages on a rank over gloo")
MARKS = {
    "manual": [],
    "traced": [pytest.mark.stacks],
    "interleaved": [interleaves],
    "tp": [pytest.mark.stacks],
    "fsdp2": [pytest.mark.stacks, needs_fsdp2],
    "ddp": [pytest.mark.stacks],
}
on_every_layout = pytest.mark.parametrize("layout", [pytest.param(name, marks=MARKS[name]) for name in LAYOUTS])


@on_every_layout
@on_ranks(lambda layout: LAYOUTS[layout][0])
def test_the_record_is_that_of_the_whole_model(layout):
    options = {"activations": True, "extras": ["logits", "drift", "spectrum"]}
    with messages() as told:
        observer = train_pipeline(LAYOUTS[layout][1](), sinks=[sink := Memory()], **options)
    assert not observer.alerts + told, observer.alerts + told
    history = train_whole(Network(), **options)
    if dist.get_rank() == 0:
        run, expected = load("pipeline"), load("whole")
        losses, weights, gradients = map(np.array, zip(*history, strict=True))
        for signal, values in {"weight": weights, "gradient": gradients, "update": np.diff(weights, axis=0)}.items():
            norms = list(run.series(signal, "norm").values())[: len(values)]
            assert norms == pytest.approx(np.linalg.norm(values, axis=1), rel=1e-5)
        assert list(run.scalar("loss").values()) == pytest.approx(losses, rel=1e-5)
        assert run.scalar("clip_factor")[1] == pytest.approx(0.5)
        assert [(b.name, b.kind, b.size, b.unoptimized) for b in run.blocks.values()] == [
            (b.name, b.kind, b.size, ()) for b in expected.blocks.values()
        ]
        assert_same_figures(run, expected)
        assert ("recorder/rank0_loss" in sink.values) == (layout == "ddp")
        assert "gradient_norm/output" in sink.values


@on_every_layout
@on_ranks(lambda layout: LAYOUTS[layout][0])
def test_single_calls_cover_the_whole_model_on_every_rank(layout):
    results = []
    for model in (LAYOUTS[layout][1](), Network()):
        observer = Observer(model, sinks=[sink := Memory()], strict=True)
        observer.log_weights_distribution(40)
        norms = [observer.get_weight_norm("both", "Layer", norm_type=p) for p in (1, 2, math.inf)]
        results.append((observer.snapshot()["weight"], sink.values, observer.get_statistics("weights", "both"), norms))
    (summaries, bins, statistics, norms), expected = results
    assert list(summaries) == list(expected[0])
    for group, summary in summaries.items():
        assert_same_counts(summary, expected[0][group])
    for key, histogram in expected[1].items():
        np.testing.assert_array_equal(bins[key].counts, histogram.counts)
    torch.testing.assert_close((statistics, norms), expected[2:], rtol=1e-6, atol=1e-9)
    weights = np.sort(flat(Network().parameters()))
    assert statistics["total_model"]["median"] == weights[(len(weights) - 1) // 2]
    assert norms[1]["total_model"] == pytest.approx(np.linalg.norm(weights), rel=1e-6)


def sequential(index, count):
    module = cut(index, count)
    return nn.Sequential(*filter(None, (module.embedding, *module.layers.values(), module.output)))


@interleaves
@on_ranks(2)
def test_names_that_collide_begin_with_their_stage():
    stages = stages_of(sequential, per_rank=2)
    train_pipeline(stages, no_split_classes="auto", activations=True)
    train_whole(Network(), no_split_classes="auto", activations=True)
    if dist.get_rank() == 0:
        run, expected = load("pipeline"), load("whole")
        names = ["stage0.0", "stage0.1", "stage1.0", "stage2.0", "stage3.0", "stage3.1"]
        assert [block.name for block in run.blocks.values()] == names
        assert [block.parameter_groups for block in run.blocks.values()] == [(0,), (0,), (2,), (1,), (3,), (3,)]
        assert {f"lr/{number}" for number in range(4)} <= set(run.scalars)
        for key in (("gradient", "norm"), ("activation", "rms")):
            np.testing.assert_allclose(run.table(*key).values, expected.table(*key).values, rtol=1e-4)
    assert list(Observer(stages, target_modules=["1", "stage2"]).get_weight_norm()) == [
        "stage0.1",
        "stage2",
        "stage3.1",
    ]


@pytest.mark.parametrize("targets", [["output"], ["embedding", "layers.3"]])
@on_ranks(2)
def test_a_target_need_be_in_one_stage_only(targets):
    train_pipeline(stages := stages_of(), target_modules=targets, activations=True)
    train_whole(Network(), target_modules=targets, activations=True)
    if dist.get_rank() == 0:
        assert_same_figures(load("pipeline"), load("whole"))
    assert list(Observer(stages, target_modules=targets).get_statistics("weights")) == targets


@on_ranks(2)
def test_stages_may_have_different_optimizers_or_none():
    stages, last = stages_of(), dist.get_rank() == 1
    schedule, parameters = schedule_of(stages), parameters_of(stages)
    optimizers = [adam(parameters[:2]), adam(parameters[2:])] if last else [torch.optim.SGD(parameters, 0.1)]
    with messages() as told, sampled_updates():
        observer = Observer(schedule, optimizers, directory="mixed", strict=True)
        train(observer, optimizers, lambda step: backward(schedule, stages, step))
    with messages():
        observer = Observer(schedule, None if last else optimizers, directory="lacking", strict=True)
        train(observer, optimizers, lambda step: backward(schedule, stages, step))
    assert sum("leaves out the total of 'adam_rms'" in text for text in told) == 1
    if not last:
        mixed, lacking = load("mixed"), load("lacking")
        assert mixed.series("update", "norm", "embedding")[0] == pytest.approx(
            0.05 * mixed.series("gradient", "norm", "embedding")[0], rel=1e-4
        )
        assert [mixed.scalar(f"lr/{number}")[0] for number in range(3)] == [0.1, 0.01, 0.01]
        assert len(mixed.series("update", "norm")) == len(lacking.series("update", "norm")) == 3
        assert mixed.series("gradient", "adam_rms", "output") and not mixed.series("gradient", "adam_rms")


@on_ranks(2)
def test_a_stage_may_be_frozen_in_eval_mode():
    """It has no optimizer either."""
    stages = stages_of(lambda index, count: cut(index, count).requires_grad_(index == 0).train(index == 0))
    schedule, optimizers = schedule_of(stages), [adam(parameters_of(stages))] * stages[0].is_first
    with messages() as told:
        observer = Observer(schedule, optimizers, directory="run", strict=True, sinks=[Memory()])
        train(observer, optimizers, lambda step: backward(schedule, stages, step), 12)
    assert not observer.alerts + told, observer.alerts + told
    if dist.get_rank() == 0:
        run = load("run")
        assert run.series("weight", "norm")[0] == pytest.approx(np.linalg.norm(flat(cut(0, 2).parameters())))
        assert len(run.series("update", "norm")) == len(run.scalar("loss")) == 12


@pytest.mark.parametrize("has_optimizer", [True, False])
@on_ranks(2)
def test_a_frozen_stage_takes_part_in_clipping(has_optimizer):
    stages = stages_of(lambda index, count: cut(index, count).requires_grad_(index == 0))
    schedule, optimizers = schedule_of(stages), [adam(parameters_of(stages))] * (has_optimizer or stages[0].is_first)
    with messages() as told, Observer(schedule, optimizers, directory="run", sinks=[Memory()]) as observer:
        for step in range(4):
            observer.step(backward(schedule, stages, step))
            dist.all_reduce(torch.zeros(()))  # as for the norm over all stages
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    assert not told, told
    if dist.get_rank() == 0:
        assert len(load("run").series("update", "norm")) == 4


@interleaves
@pytest.mark.stacks
@on_ranks(2)
def test_a_long_healthy_run_is_quiet():
    stages = stages_of(per_rank=2)
    with messages() as told:
        observer = train_pipeline(
            stages, 24, pipelining.ScheduleInterleavedZeroBubble, every=10, activations=True, sinks=[Memory()]
        )
    assert not observer.alerts + told, observer.alerts + told


@on_ranks(2)
def test_every_rank_hears_of_trouble_in_one_stage():
    stages = stages_of()
    schedule, optimizer = schedule_of(stages), adam(parameters_of(stages))
    with Observer(schedule, optimizer, directory="run", strict=True) as observer:
        for step in range(4):
            loss = backward(schedule, stages, step)
            if step == 2 and stages[0].is_last:
                stages[0].submod.layers["3"].linear.weight.grad[0, 0] = math.nan
            observer.step(loss, metrics={f"of_rank{dist.get_rank()}": 1.0})
            if not (alerts := observer.check()):
                optimizer.step()
            assert [alert.group for alert in alerts] == ["layers.3.linear"] * (step == 2)
            optimizer.zero_grad()
    assert [(alert.step, alert.group) for alert in observer.alerts] == [(2, "layers.3.linear")]
    if dist.get_rank() == 0:
        assert load("run").scalar("skipped") == {0: 0, 1: 0, 2: 1, 3: 0}
        assert {"of_rank0", "of_rank1"} <= set(load("run").scalars)


@interleaves
@on_ranks(2)
def test_a_nan_is_traced_to_the_stage_in_which_it_arose():
    stages = stages_of(per_rank=2)
    if dist.get_rank() == 1:
        stages[0].submod.layers["1"].linear.register_forward_hook(lambda module, inputs, output: output * math.nan)
    observer = train_pipeline(stages, 1, activations=True)
    assert (observer.alerts[0].kind, observer.alerts[0].group) == ("non_finite_forward", "layers.1.linear")


@on_ranks(2)
def test_a_large_pipeline_is_charted_in_coarser_groups():
    with mock.patch("observer.trackers.limited.most_groups", return_value=6):
        train_pipeline(stages_of(), 1, sinks=[sink := Memory()], activations=True)
        train_whole(Network(), 1, sinks=[expected := Memory()], activations=True)
    numbers = {
        key.removeprefix("rank0_"): value for key, value in expected.values.items() if "norm/" in key or "rms/" in key
    }
    assert {key: sink.values[key] for key in numbers} == pytest.approx(numbers, rel=1e-4)
    assert ("gradient_norm/004 layers.3" in numbers) == (dist.get_rank() == 0)


@on_ranks(2)
def test_collectives_do_not_grow_with_the_layers():
    shard_group, counts = ShardGroup.of(range(2)), []
    for depth in (2, 8):
        stages = stages_of(lambda index, count, depth=depth: cut(index, count, depth))
        schedule, optimizer = schedule_of(stages), adam(parameters_of(stages))
        with Observer(schedule, optimizer, every=2, activations=True, extras="all", strict=True) as observer:
            for step in range(3):
                loss, before = backward(schedule, stages, step), shard_group.collectives
                with mock.patch("torch.distributed.all_reduce", side_effect=AssertionError):
                    observer.step(loss)
                    optimizer.step()
                counts.append(shard_group.collectives - before)
    assert counts == [0, 4, 4] * 2  # each step is merged in the next


@on_ranks(2)
def test_a_bare_module_is_said_to_be_one_stage():
    observer = Observer(module := cut(dist.get_rank(), 2))
    (stage,) = stages_of(lambda index, count: module)
    with messages() as told:
        total = observer.get_weight_norm()["total_model"]
        Observer(module, sinks=[Memory()]).step()
        Observer(copy.deepcopy(module)).get_weight_norm()
    assert len(told) == 2 and all("total_model covers that stage alone" in text for text in told), told
    assert total == pytest.approx(np.linalg.norm(flat(stage.submod.parameters())))


@on_ranks(2)
def test_mistakes_raise_on_every_rank():
    stages = stages_of(per_rank=2)
    with pytest.raises(ValueError, match=r"has 4 stages, and its Observers were given stages \[0, 1\]"):
        Observer(stages[0]).get_weight_norm()
    with pytest.raises(ValueError, match="not those of one pipeline"):
        Observer(stages + stages)
    for options in ({"target_modules": ["output", "typo"]}, {"no_split_classes": "typo"}):
        (observer := Observer(stages, **options)).step()
        with pytest.raises(ValueError, match="'typo' matches no module in any stage"):
            observer.step()
    with pytest.raises(ValueError, match="would gather"):
        Observer(stages).get_weights()
    with pytest.raises(ValueError, match="other ranks' stages"):
        Observer(stages, target_modules="output").get_something_from_targets(repr)


@on_ranks(2)
def test_weights_that_one_stage_moves_after_the_optimizer_are_in_the_update():
    stages, weights = stages_of(), []
    schedule, optimizer = schedule_of(stages), adam(parameters := parameters_of(stages))
    with Observer(schedule, optimizer, every=2, directory="run", strict=True, sinks=[sink := Memory()]) as observer:
        for step in range(4):
            weights.append(flat(parameters))
            observer.step(backward(schedule, stages, step))
            optimizer.step()
            optimizer.zero_grad()
            if stages[0].is_last:
                parameters[0].data.mul_(0.9)
    squares = torch.from_numpy(np.diff([*weights, flat(parameters)], axis=0)).square().sum(1)
    dist.all_reduce(squares)
    if dist.get_rank() == 0:
        assert list(load("run").series("update", "norm").values()) == pytest.approx(squares.sqrt().tolist(), rel=1e-5)
        assert "update_ratio/output" in sink.values


@needs_fsdp2
@pytest.mark.stacks
@on_ranks(4)
def test_all_ranks_count_on_from_the_step_that_rank_0_resumes_at():
    stages = in_pairs(lambda module, line: fully_shard(module, mesh=line))
    schedule, optimizer = schedule_of(stages), adam(parameters_of(stages))
    with Observer(schedule, optimizer, directory="run") as observer:
        for step in range(60, 64):
            observer.step(backward(schedule, stages), step=60 if (step, dist.get_rank()) == (60, 0) else None)
            optimizer.step()
    if dist.get_rank() == 0:
        assert load("run").steps == [61, 62, 63]


@on_ranks(2)
def test_a_stage_that_skips_its_optimizer_marks_the_step_as_skipped():
    stages = stages_of()
    schedule, optimizer = schedule_of(stages), adam(parameters_of(stages))
    with messages(), Observer(schedule, optimizer, directory="run", sinks=[Memory()]) as observer:
        for step in range(5):
            optimizer.zero_grad()
            observer.step(backward(schedule, stages, step))
            if (step, dist.get_rank()) != (2, 1):
                optimizer.step()
    if dist.get_rank() == 0:
        run = load("run")
        assert run.scalar("skipped") == {0: 0, 1: 0, 2: 1, 3: 0, 4: 0}
        assert list(run.series("update", "norm")) == [0, 1, 3, 4]
        assert list(run.series("update", "norm", "embedding")) == [0, 1, 2, 3, 4]


@on_ranks(2)
def test_a_stage_that_skips_the_call_leaves_a_gap_and_hangs_nobody():
    stages = stages_of()
    schedule, optimizer = schedule_of(stages), adam(parameters_of(stages))
    with (
        messages() as told,
        mock.patch.dict(os.environ),
        Observer(schedule, optimizer, directory="run", sinks=[Memory()]) as observer,
    ):
        for step in range(7):
            optimizer.zero_grad()
            loss = backward(schedule, stages, step)
            os.environ["OBSERVER_RANK_TIMEOUT"] = "0.5" if step in (3, 4) else "120"
            if (step, dist.get_rank()) != (3, 1):
                observer.step(loss, step=step)
                optimizer.step()
    assert len(told) == 1 and "left a step out" in told[0], told
    if dist.get_rank() == 0:
        assert load("run").steps == [0, 1, 4, 5, 6]


def tied(index, count):
    module = cut(index, count)
    if module.output is not None:
        module.output.weight.data.copy_(Network().embedding.weight)
    return module


def tied_network():
    model = Network()
    model.output.weight = model.embedding.weight
    return model


def train_tied(*, sums_first):
    (stage,) = stages = stages_of(tied)
    weight = (stage.submod.embedding or stage.submod.output).weight
    schedule = schedule_of(stages)
    optimizer = adam(stage.submod.parameters())
    with Observer(schedule, optimizer, every=2, directory="pipeline", strict=True) as observer:
        for step in range(3):
            loss = backward(schedule, stages, step)
            if sums_first:
                dist.all_reduce(weight.grad)
            observer.step(loss)
            if not sums_first:
                dist.all_reduce(weight.grad)
            for parameter in stage.submod.parameters():
                parameter.grad.mul_(0.5)
            optimizer.step()
            optimizer.zero_grad()
    train_whole(tied_network())


@on_ranks(2)
def test_a_tied_embedding_counts_once():
    train_tied(sums_first=True)
    if dist.get_rank() == 0:
        assert_same_figures(load("pipeline"), load("whole"))
    statistics = Observer(stages_of(tied), strict=True).get_statistics("weights", "both")
    torch.testing.assert_close(statistics, Observer(tied_network()).get_statistics("weights", "both"))


@on_ranks(2)
def test_a_tied_gradient_that_is_not_yet_summed_gives_no_wrong_total():
    with messages() as told:
        train_tied(sums_first=False)
    assert sum("before they were added up" in text for text in told) == 1, told
    if dist.get_rank() == 0:
        run, expected = load("pipeline"), load("whole")
        for signal in ("weight", "update"):
            assert run.series(signal, "norm") == pytest.approx(expected.series(signal, "norm"), rel=1e-4)
        assert run.scalar("clip_factor") == pytest.approx(dict.fromkeys(range(3), 0.5))
        assert len(run.series("gradient", "norm", "output")) == 3
        totals = run.series("gradient", "norm")
        assert totals
        assert totals == pytest.approx({step: expected.series("gradient", "norm")[step] for step in totals}, rel=0.05)
        assert run.table("gradient", "norm").estimated.any()


@pytest.mark.parametrize(("rest", "total"), [(20.0, math.hypot(20, 3, 4)), (10.0, None), (math.inf, math.inf)])
def test_unsummed_terms_give_a_total_only_if_no_inner_product_could_spoil_it(rest, total):
    reading = Unsummed(np.array([3.0, rest, 4.0]), np.ones(3, np.int64), terms={"total_model": [[0, 2]]})
    assert reading.whole_norm("total_model", math.hypot(3, rest)) == pytest.approx(total)


@on_ranks(2)
def test_weights_that_are_merely_equal_count_twice():
    def alike(index, count):
        module = cut(index, count)
        torch.manual_seed(0)
        module.same_seed = nn.Linear(8, 8)
        module.zeros = nn.Embedding.from_pretrained(torch.zeros(5, 3), freeze=False)
        return module

    count = Observer(stages_of(alike), strict=True).snapshot()["weight"]["total_model"].count
    assert count == len(flat(Network().parameters())) + 2 * (72 + 15)

    # Here the head begins as a copy of the embedding, but trains by itself.
    train_pipeline(stages_of(tied))
    model = Network()
    model.output.weight.data.copy_(model.embedding.weight)
    train_whole(model)
    if dist.get_rank() == 0:
        assert_same_figures(load("pipeline"), load("whole"))
