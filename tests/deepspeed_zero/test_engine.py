"""DeepSpeed's engine, used directly, on two real ranks."""

import warnings
from collections import OrderedDict
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import observer as package
from observer import Observer, load
from observer.errors import ObserverWarning
from observer.measure.copies import sample_of
from observer.measure.shard_group import ShardGroup
from tests.deepspeed_zero import engines
from tests.deepspeed_zero.engines import by_block, check_record, config, engine_for, network, train, unsharded
from tests.support.ranks import on_ranks
from tests.support.toys import Memory, flat

pytestmark = engines.MARKS

OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
FLOAT32_GRADIENTS = {"data_types": {"grad_accum_dtype": "fp32"}}
SETTINGS = {
    "0-float32": config(0),
    "0-bfloat16": config(0, "bfloat16"),
    **{f"{stage}-{precision}": config(stage, precision) for stage in (1, 2, 3) for precision in engines.PRECISIONS},
    **{f"{stage}-offload": config(stage, zero=OFFLOAD) for stage in (1, 2, 3)},
    **{f"{stage}-offload-float16": config(stage, "float16", OFFLOAD) for stage in (2, 3)},
    **{f"{stage}-float32-gradients": config(stage, "bfloat16", **FLOAT32_GRADIENTS) for stage in (1, 2, 3)},
    "1-overlapped": config(1, zero={"overlap_comm": True, "contiguous_gradients": False}),
    "2-round-robin": config(2, zero={"round_robin_gradients": True}),
    "3-sub-groups": config(3, zero={"sub_group_size": 100, "stage3_param_persistence_threshold": 0}),
    "3-offload-parameters": config(3, "bfloat16", OFFLOAD | {"offload_param": {"device": "cpu"}}),
}
# In 16 bits DeepSpeed rounds as it accumulates and reduces, which the unsharded model does not.
TOLERANCES = {"float32": 1e-4, "bfloat16": 5e-2, "float16": 5e-3}


def precision_of(settings):
    return "bfloat16" if "bf16" in settings else "float16" if "fp16" in settings else "float32"


def record(observer):
    """Rank 0's record, on every rank."""
    observer.close()
    dist.barrier()
    return load(observer.directory)


def observe(engine, **options):
    return Observer(engine, **{"every": 2, "directory": "record", "strict": True, "sinks": [Memory()]} | options)


def trained_values(engine):
    return [getattr(parameter, "ds_tensor", parameter).detach().clone() for parameter in engine.parameters()]


@pytest.mark.parametrize("name", SETTINGS)
@on_ranks(2)
def test_figures_are_those_of_the_unsharded_model_and_training_is_untouched(name):
    warnings.simplefilter("error", ObserverWarning)
    engine, precision = engine_for(SETTINGS[name]), precision_of(SETTINGS[name])
    observer = observe(engine, activations=True)
    train(engine, observer.step)
    check_record(run := record(observer), unsharded(precision, primed=name == "0-bfloat16"), TOLERANCES[precision])
    assert not observer.alerts
    assert ("loss_scale" in run.scalars) == (precision == "float16")
    train(alone := engine_for(SETTINGS[name]))
    assert all(map(torch.equal, trained_values(engine), trained_values(alone)))
    assert vars(engine).keys() == vars(alone).keys()


@on_ranks(1)
def test_one_rank_with_offload():
    for stage in (2, 3):
        observer = observe(engine := engine_for(config(stage, zero=OFFLOAD)), directory=f"stage-{stage}")
        train(engine, observer.step)
        check_record(record(observer), unsharded(), 1e-4)


@on_ranks(2)
def test_stage_0_with_flat_masters():
    """DeepSpeed makes these for its FusedAdam, which must be compiled. Torch's AdamW takes its place."""
    engines.load_deepspeed()
    with mock.patch("deepspeed.runtime.engine.FusedAdam", torch.optim.AdamW):
        engine = engine_for(config(0, "bfloat16"))
    assert type(engine.optimizer).__name__ == "FP16_Optimizer"
    train(engine, (observer := observe(engine)).step)
    check_record(record(observer), unsharded("bfloat16", primed=True), TOLERANCES["bfloat16"])


@pytest.mark.parametrize("stage", [1, 2, 3])
@on_ranks(2)
def test_calls_read_the_float32_masters_as_deepspeed_gathers_them(stage):
    engine = engine_for(config(stage, "bfloat16"), optimizer=lambda model: torch.optim.AdamW(model.parameters()))
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad, safe_get_full_optimizer_state

    observer, checked = observe(engine), []
    train(engine, steps=[0])
    assert not observer.get_gradient_norm("both")  # DeepSpeed has freed them

    def compare(loss):
        if engine.is_gradient_accumulation_boundary():
            snapshot = observer.snapshot()
            for signal, gather in {
                "weight": safe_get_full_fp32_param,
                "gradient": safe_get_full_grad,
                "exp_avg": lambda parameter: safe_get_full_optimizer_state(parameter, "exp_avg"),
            }.items():
                for name, values in by_block(engine.module, gather).items():
                    summary = snapshot[signal][name]
                    assert (summary.count, summary.min, summary.max) == (values.size, values.min(), values.max())
                    assert summary.norm == pytest.approx(np.linalg.norm(values), rel=1e-6)
            gradients = by_block(engine.module, safe_get_full_grad)["total_model"]
            median = observer.get_statistics("gradients", "all")["total_model"]["median"]
            checked.append(median == np.sort(gradients)[(len(gradients) - 1) // 2])

    train(engine, compare, steps=[1])
    assert checked == [True]
    observer.close()


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_sampled_updates_are_those_of_one_process(stage):
    with mock.patch("observer.measure.updates.COPY_BUDGET", 0):
        observer = observe(engine := engine_for(config(stage), network(width=2001)))
        train(engine, observer.step, steps=[0])
    update = unsharded(model=network(width=2001))["update"][0]["0.0"]
    estimate = record(observer).series("update", "norm", "0.0")[0]
    weight, bias = update[: 13 * 2001], update[13 * 2001 :]
    sample = weight[sample_of((2001, 13)).places()]
    assert len(sample) < len(weight)
    assert estimate == pytest.approx(np.sqrt(np.mean(sample**2) * len(weight) + np.sum(bias**2)), rel=1e-5)


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_frozen_layers_are_left_out_or_counted_once(stage):
    def partly_frozen():
        model = network()
        model[0][0].requires_grad_(False)
        return model

    engine = engine_for(config(stage), partly_frozen())
    whole = Observer(engine, include_frozen=True).get_weight_norm("all")["total_model"]
    assert whole == pytest.approx(np.linalg.norm(flat(network().parameters())))
    train(engine, (observer := observe(engine)).step)
    check_record(record(observer), unsharded(model=partly_frozen()), 1e-4)


@pytest.mark.parametrize("stage", [0, 2, 3])
@on_ranks(2)
def test_watch_sees_the_gradient_before_clipping(stage):
    observer = observe(engine := engine_for(config(stage))).watch()
    train(engine)
    check_record(record(observer), unsharded(), 1e-4)


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_an_overflow_is_a_skipped_step(stage):
    settings = config(stage, fp16={"enabled": True, "initial_scale_power": 19, "hysteresis": 1})
    observer, skipped, scales = observe(engine := engine_for(settings)), {}, {}
    for step in range(8):
        before, scales[step] = engine.skipped_steps, engine.optimizer.loss_scale
        train(engine, observer.step, steps=[step])
        skipped[step] = engine.skipped_steps - before
    run = record(observer)
    assert run.scalar("skipped") == skipped and set(skipped.values()) == {0, 1}
    assert run.scalar("loss_scale") == scales
    assert list(run.series("update", "norm")) == [step for step in skipped if not skipped[step]]
    assert not observer.alerts


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@on_ranks(2)
def test_a_healthy_run_is_quiet_and_resumes_quietly(stage):
    settings = config(stage, "bfloat16")
    observer = observe(engine := engine_for(settings), every=10, scheduler=engine.lr_scheduler, extras="all")
    train(engine, observer.step, steps=range(40))
    engine.save_checkpoint("checkpoint")
    state = observer.state_dict()
    observer.close()
    resumed = observe(engine := engine_for(settings), every=10, scheduler=engine.lr_scheduler)
    engine.load_checkpoint("checkpoint")
    resumed.load_state_dict(state)
    train(engine, resumed.step, steps=range(40, 45))
    run = record(resumed)
    assert run.steps == list(range(45)) and not resumed.alerts, resumed.alerts
    assert run.scalar("lr/0")[40] == 0.01 / 8
    assert run.series("weight", "norm")[40] == pytest.approx(run.series("weight", "norm")[39], rel=1e-3)


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_an_unused_parameter_is_only_a_note(stage):
    model = network()
    model[0].mask_token = nn.Parameter(torch.ones(13))
    observer = observe(engine := engine_for(config(stage), model), every=50)
    train(engine, observer.step, steps=range(30))
    observer.close()
    assert [(alert.group, alert.severity) for alert in observer.alerts] == [("0.mask_token", "note")], observer.alerts


@on_ranks(2)
def test_parameters_outside_the_optimizer_get_one_message():
    def without_the_head(model):
        return torch.optim.AdamW(model[:-1].parameters())

    engine = engine_for(config(2), optimizer=without_the_head)
    with pytest.warns(ObserverWarning, match="treats 2 of the trainable parameters as frozen, starting with 2.weight"):
        observer = observe(engine)
    train(engine, observer.step)
    assert "2" not in record(observer).groups  # DeepSpeed does not reduce their gradients


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_collectives_do_not_depend_on_the_number_of_layers(stage):
    def deepspeeds():
        return sum(group._get_sequence_number_for_group() for group in dist.distributed_c10d._world.pg_map)

    def collectives(depth, *, observed):
        engine, ours = engine_for(config(stage), network(depth)), ShardGroup.of([0, 1])
        observer, counts = observe(engine, directory=f"depth-{depth}") if observed else None, []
        for step in range(3):
            before = ours.collectives, deepspeeds()
            train(engine, observer.step if observer else lambda loss: None, steps=[step])
            counts.append((ours.collectives - before[0], deepspeeds() - before[1]))
        if observer:
            observer.close()
        return np.array(counts).T

    shallow, deep = collectives(1, observed=True), collectives(6, observed=True)
    assert shallow[0].all() and (shallow[0] == deep[0]).all(), (shallow, deep)
    alone = collectives(6, observed=False)
    assert deep[1].all() and (deep[1] == alone[1]).all(), (deep, alone)  # so nothing is gathered


@on_ranks(2)
def test_masters_that_move_are_followed():
    observer = observe(engine := engine_for(config(2, "bfloat16")))
    train(engine, observer.step, steps=[0])
    for master in engine.optimizer.single_partition_of_fp32_groups:
        master.data = master.data.clone()  # as `offload_states` and `reload_states` do on a GPU
    train(engine, observer.step, steps=range(1, engines.STEPS))
    check_record(record(observer), unsharded("bfloat16"), TOLERANCES["bfloat16"])


class Blockwise(torch.optim.SGD):
    """Keeps a value for each block of a tensor, beside state that does line up with it."""

    def step(self):
        super().step()
        for group in self.param_groups:
            for parameter in group["params"]:
                self.state[parameter]["block_scales"] = torch.ones(3)


@on_ranks(2)
def test_state_that_cannot_be_divided_gets_one_message():
    engine = engine_for(config(2), optimizer=lambda model: Blockwise(model.parameters(), 0.01, 0.9))
    observer = observe(engine)
    with pytest.warns(ObserverWarning) as told:
        train(engine, observer.step)
    ours = [str(warning.message) for warning in told if warning.category is ObserverWarning]
    assert len(ours) == 1 and "leaves out this optimizer's state" in ours[0], ours
    signals = record(observer).signals
    assert "update" in signals and not {"momentum_buffer", "block_scales"} & set(signals)


class ScalingAsItSteps(torch.optim.AdamW):
    """Takes the clip factor as DeepSpeed's CPU Adam does, which must be compiled, and leaves `.grad` as it was."""

    def grad_scale_supported(self):
        return True

    def step(self, grad_scale=1.0):
        stored = {master: master.grad for group in self.param_groups for master in group["params"]}
        for master, gradient in stored.items():
            master.grad = gradient * grad_scale
        super().step()
        for master, gradient in stored.items():
            master.grad = gradient


@on_ranks(2)
def test_clipping_inside_the_optimizer_is_seen():
    engine = engine_for(config(3, zero=OFFLOAD), optimizer=lambda model: ScalingAsItSteps(model.parameters()))
    engine.optimizer.deepspeed_adam_offload = True
    with pytest.warns(ObserverWarning, match="leaves out Adam RMS"):
        train(engine, (observer := observe(engine)).step, steps=[0])
    run, norm = record(observer), np.linalg.norm(unsharded()["gradient"][0]["total_model"])
    assert run.scalar("clip_factor") == {0: pytest.approx(engines.CLIP / norm, rel=1e-5)}
    assert "adam_rms" not in run.signals["gradient"]


@on_ranks(2)
def test_experts_in_flat_shards_get_one_message():
    model = nn.Sequential(OrderedDict(experts=network()))
    observer = observe(engine := engine_for(config(2), model), extras=["routing"])
    with pytest.warns(ObserverWarning, match="single experts"):
        train(engine, observer.step, steps=[0])
    assert "expert" not in record(observer).signals


@on_ranks(2)
def test_calls_in_the_wrong_place_say_so():
    observer = observe(engine := engine_for(config(2)))
    train(engine, steps=[0])
    observer.step()  # The gradients were read before the engine's step, so this is not too late.
    with pytest.warns(ObserverWarning, match="has stepped and freed them"):
        assert observer.get_gradient_norm() == {}
    with pytest.raises(ValueError, match="must come before"):
        observer.check()
    verdicts = []
    train(engine, lambda loss: (observer.step(loss * np.nan), verdicts.append(observer.check())), steps=[1])
    assert [[alert.kind for alert in alerts] for alerts in verdicts] == [[], ["non_finite_forward"]]
    run, gradient = record(observer), unsharded()["gradient"][0]["total_model"]
    assert run.series("gradient", "norm")[0] == pytest.approx(np.linalg.norm(gradient), rel=1e-4)


@on_ranks(2)
def test_what_cannot_be_read_is_refused():
    deepspeed, early = engines.load_deepspeed(), Observer(model := network())
    engine = engine_for(config(3), model)
    for call in (
        early.get_weight_norm,
        lambda: Observer(engine.module),
        lambda: Observer(network(), engine.optimizer),
        lambda: package.weight_norm_fn(engine.module),
        lambda: package.grad_norm(engine),
    ):
        with pytest.raises(ValueError, match="give it the engine"):
            call()
    with pytest.raises(ValueError, match="an Observer of its own"):
        Observer(nn.ModuleList([engine]))
    with pytest.raises(ValueError, match="would gather"):
        Observer(engine).get_weights()
    with pytest.raises(ValueError, match="has no optimizer"):
        Observer(deepspeed.initialize(model=network(), config=config(3, "bfloat16"))[0])
    with pytest.raises(ValueError, match="managed_gradient_accumulation"):
        Observer(engine_for(config(2, managed_gradient_accumulation=False)))
    with pytest.raises(ValueError, match="float16 in stage 0"):
        Observer(engine_for(config(0, "float16")))
    with pytest.raises(ValueError, match="Probe it before"):
        package.compute_gradient_norms(engine, (torch.zeros(1, 13), torch.zeros(1, 1)), nn.MSELoss(), "cpu")
    engine = engine_for(config(3, zero=OFFLOAD))
    engine.zero_offload_optimizer().device = "nvme"  # the real thing needs a compiled extension
    with pytest.raises(ValueError, match="offloads to NVMe"):
        Observer(engine)


@on_ranks(2)
def test_experts_and_pipelines_are_refused():
    deepspeed = engines.load_deepspeed()
    from deepspeed.moe.layer import MoE

    with pytest.raises(ValueError, match="MoE layers"):
        Observer(engine_for(config(0), nn.Sequential(MoE(4, nn.Linear(4, 4), num_experts=2))))
    stages = deepspeed.PipelineModule(list(network()), num_stages=2, loss_fn=nn.MSELoss(), partition_method="uniform")
    with mock.patch("deepspeed.utils.groups.mpu", None), pytest.raises(ValueError, match="is a PipelineEngine"):
        Observer(engine_for(config(0), stages))
