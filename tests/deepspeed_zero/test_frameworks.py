"""DeepSpeed through Accelerate and the Transformers Trainer, which step the engine inside `backward`."""

import contextlib
import io
import os
import runpy
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from observer import Observer, load
from observer.errors import ObserverWarning
from tests.deepspeed_zero import engines
from tests.deepspeed_zero.engines import MICRO_BATCHES, ROWS, STEPS, batch, check_record, config, loss_of, unsharded
from tests.support.ranks import on_ranks
from tests.support.toys import Memory

pytestmark = engines.MARKS
CASES = [(1, "float32", 1e-4), (2, "bfloat16", 5e-2), (3, "float32", 1e-4), (3, "bfloat16", 5e-2)]

ON_RANKS = {
    "use_cpu": False,
    "num_train_epochs": 1,
    "max_grad_norm": engines.CLIP,
    "per_device_train_batch_size": ROWS,
    "gradient_accumulation_steps": MICRO_BATCHES,
}


@contextlib.contextmanager
def launched():
    """What `accelerate launch` sets up, and a clean slate afterwards."""
    engines.load_deepspeed()
    from accelerate.state import AcceleratorState, DistributedType, GradientState, PartialState
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    warnings.simplefilter("error", ObserverWarning)
    with (
        mock.patch.dict(os.environ, ACCELERATE_USE_DEEPSPEED="true", MASTER_ADDR="127.0.0.1", LOCAL_WORLD_SIZE="2"),
        # Without a GPU, Accelerate would count one process, and the Trainer would refuse bfloat16.
        mock.patch.object(PartialState, "_prepare_backend", return_value=("gloo", DistributedType.NO)),
        mock.patch("transformers.training_args.is_torch_bf16_gpu_available"),
    ):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    unset_hf_deepspeed_config()


def accelerated(settings):
    from accelerate import Accelerator, DeepSpeedPlugin

    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=settings, zero3_init_flag=False))
    optimizer = engines.adamw(model := engines.network())
    scheduler = engines.halving(optimizer, calls_per_step=2)  # Accelerate steps it once for each rank
    return accelerator, *accelerator.prepare(model, optimizer, scheduler)


def train(accelerator, engine, optimizer, scheduler, after_backward):
    for step, micro_batch in np.ndindex(STEPS, MICRO_BATCHES):
        with accelerator.accumulate(engine):
            loss = loss_of(engine, batch(step, micro_batch, dist.get_rank()))
            accelerator.backward(loss)
            after_backward(step, loss)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()


@pytest.mark.parametrize(("stage", "precision", "tolerance"), CASES)
@on_ranks(2)
def test_accelerate_needs_no_change_to_the_loop(stage, precision, tolerance):
    losses = torch.zeros(STEPS)

    def after_backward(step, loss):
        losses[step] += loss.detach() / 2 / MICRO_BATCHES
        observer.step(loss, metrics={"epoch": step / 2})

    with launched():
        accelerator, *prepared = accelerated(config(stage, precision))
        with Observer(*prepared, every=2, directory="record", sinks=[Memory()], strict=True) as observer:
            train(accelerator, *prepared, after_backward)
    dist.all_reduce(losses)
    check_record(run := load("record"), unsharded(precision), tolerance)
    assert run.scalar("loss") == pytest.approx(dict(enumerate(losses.tolist())))
    assert run.scalar("epoch") == {step: step / 2 for step in range(STEPS)}
    assert not observer.alerts


@on_ranks(2)
def test_steps_take_the_numbers_that_come_after_them():
    with launched():
        accelerator, *prepared = accelerated(config(2))
        with Observer(*prepared, directory="record", sinks=[Memory()], strict=True) as observer:
            train(accelerator, *prepared, lambda step, loss: observer.step(loss, step=(10, 20, 25, 26)[step]))
    dist.barrier()
    run, gradients = load("record"), unsharded()["gradient"]
    norms = [np.linalg.norm(blocks["total_model"]) for blocks in gradients]
    assert run.series("gradient", "norm") == pytest.approx(dict(zip((10, 20, 25, 26), norms, strict=True)), rel=1e-4)


@on_ranks(2)
def test_only_the_steps_that_are_asked_for_are_recorded():
    with launched():
        accelerator, *prepared = accelerated(config(2))
        options = {"every": 3, "activations": True, "directory": "record", "sinks": [Memory()], "strict": True}
        with Observer(*prepared, **options) as observer:
            train(accelerator, *prepared, lambda step, loss: step % 2 and observer.step(loss, step=step))
    dist.barrier()
    run, values = load("record"), unsharded()
    for signal in ("gradient", "update"):
        norms = {step: np.linalg.norm(values[signal][step]["total_model"]) for step in (1, 3)}
        assert run.series(signal, "norm") == pytest.approx(norms, rel=1e-4), (signal, run.series(signal, "norm"), norms)


@on_ranks(2)
def test_steps_are_recorded_without_a_loss():
    with launched():
        accelerator, *prepared = accelerated(config(2))
        with Observer(*prepared, every=2, directory="record", sinks=[Memory()], strict=True).watch():
            train(accelerator, *prepared, lambda step, loss: None)
    dist.barrier()
    check_record(load("record"), unsharded(), 1e-4)


class Regression(nn.Sequential):
    def forward(self, inputs):
        outputs = super().forward(inputs)
        return {"loss": (outputs.float() - 2 - inputs[:, :1]).square().mean()}


def trainer_for(settings, *callbacks, **arguments):
    from tests.integrations.transformers_parts import ARGUMENTS, SequentialTrainer, TrainingArguments

    class OwnOptimizer(SequentialTrainer):
        def create_optimizer(self, *_):
            self.optimizer = self.optimizer or engines.adamw(self.model)
            return self.optimizer

        def create_scheduler(self, *_, **__):
            self.lr_scheduler = self.lr_scheduler or engines.halving(self.optimizer)
            return self.lr_scheduler

    turns = np.ndindex(STEPS, MICRO_BATCHES, dist.get_world_size())
    return OwnOptimizer(
        Regression(*engines.network()),
        TrainingArguments(deepspeed=settings, **ARGUMENTS | ON_RANKS | arguments),
        train_dataset=[{"inputs": row} for turn in turns for row in batch(*turn)],
        callbacks=list(callbacks),
    )


@pytest.mark.parametrize(("stage", "precision", "tolerance"), CASES)
@on_ranks(2)
def test_the_trainer_records_the_gradient_before_clipping(stage, precision, tolerance):
    with launched():
        from observer.integrations.transformers import ObserverCallback
        from tests.integrations.transformers_parts import logged

        callback = ObserverCallback(every=2, directory="record", sinks=[Memory()], strict=True)
        settings = config(stage, precision)
        (trainer := trainer_for(settings, callback, bf16=precision == "bfloat16")).train()
    dist.barrier()
    check_record(run := load("record"), unsharded(precision), tolerance)
    assert run.scalar("loss") == pytest.approx(logged(trainer, "loss"), rel=1e-5)
    assert not callback.observer.alerts


@on_ranks(2)
def test_the_trainer_resumes():
    for checkpoint in (None, "out/checkpoint-2"):
        with launched():
            from observer.integrations.transformers import ObserverCallback

            callback = ObserverCallback(every=2, directory="record", sinks=[Memory()], strict=True)
            trainer_for(config(3), callback, save_strategy="steps", save_steps=2).train(checkpoint)
        dist.barrier()
    check_record(load("record"), unsharded(), 1e-4)
    assert not callback.observer.alerts


@on_ranks(2)
def test_the_trainer_says_what_it_cannot_do():
    with launched():
        from observer.integrations.transformers import ObserverCallback

        with pytest.raises(ValueError, match='`on_bad_step` must be "warn"'):
            trainer_for(config(2), ObserverCallback(on_bad_step="skip")).train()
    with launched():
        trainer = trainer_for(config(2), callback := ObserverCallback())
        with (
            mock.patch("deepspeed.DeepSpeedEngine.is_deepcompile_enabled", side_effect=lambda: trainer.deepspeed),
            pytest.warns(ObserverWarning, match="uses DeepCompile.*training goes on"),
        ):
            trainer.train()
    assert callback.observer is None and trainer.state.global_step == STEPS


@on_ranks(2)
def test_the_example_runs_and_agrees_with_deepspeed():
    engines.load_deepspeed()
    warnings.simplefilter("error", ObserverWarning)
    with contextlib.redirect_stdout(printed := io.StringIO()):
        example = runpy.run_path(str(Path(__file__).parents[2] / "scripts/examples/zero3.py"))
    if dist.get_rank() == 0:
        run, last = example["run"], example["last"]
        assert "and 0 alerts" in printed.getvalue() and "model.layers.1" in printed.getvalue()
        assert run.scalar("loss")[last] < 0.7 * run.scalar("loss")[0]
        theirs = float(example["engine"].get_global_grad_norm())
        assert run.series("gradient", "norm")[last] == pytest.approx(theirs, rel=1e-5)


@on_ranks(2)
def test_a_transformer_that_is_partitioned_as_it_is_built():
    """With gradient checkpointing, evaluation between steps, and activations."""
    with launched():
        from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

        from observer.integrations.transformers import ObserverCallback
        from tests.integrations.transformers_parts import ARGUMENTS, logged

        sizes = {"vocab_size": 51, "hidden_size": 16, "intermediate_size": 33, "num_attention_heads": 2}
        LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **sizes)).save_pretrained("llama")
        dist.barrier()
        rows = [
            {"input_ids": row, "labels": row}
            for row in torch.randint(51, (32, 9), generator=torch.Generator().manual_seed(0))
        ]
        arguments = ARGUMENTS | ON_RANKS | {"gradient_checkpointing": True, "eval_strategy": "steps", "eval_steps": 1}
        callback = ObserverCallback(every=2, activations=True, directory="record", sinks=[Memory()], strict=True)
        weights = []
        for callbacks in ([callback], []):
            settings = config(3, zero={"stage3_param_persistence_threshold": 0})
            training = TrainingArguments(deepspeed=settings, **arguments | {"num_train_epochs": 2})
            model = LlamaForCausalLM.from_pretrained("llama")
            assert model.lm_head.weight.numel() == 0
            trainer = Trainer(model, training, train_dataset=rows, eval_dataset=rows[:8], callbacks=callbacks)
            trainer.train()
            weights.append([parameter.ds_tensor for parameter in model.parameters()])
    dist.barrier()
    run = load("record")
    assert all(map(torch.equal, *weights))
    assert run.series("gradient", "norm") == pytest.approx(logged(trainer, "grad_norm"), rel=1e-5)
    assert run.summary("weight", "lm_head", 2).count == 51 * 16 and run.summary_steps("activation") == [0, 2]
    assert "attention" in run.signals and not callback.observer.alerts
