"""`Trainer(..., callbacks=[ObserverCallback()])`, for Hugging Face Transformers."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from typing import Any

import torch

from observer.core import Observer
from observer.errors import ErrorPolicy, SetupError
from observer.integrations.bad_steps import BadSteps
from observer.integrations.options import checked, start, step_axis
from observer.loop.methods import wrap_method
from observer.model.engine import engine_of
from observer.model.sharding.refused import refuse

try:
    import_module("accelerate")  # the Trainer needs it
    from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
except ImportError as error:
    raise ImportError(
        'This callback needs Transformers and Accelerate. Run: pip install "torch-observer[transformers]"'
    ) from error

__all__ = ["ObserverCallback"]

STEP_KEY = "train/global_step"
AFTER_CLIPPING = (
    "observer could not reach this Trainer's training_step, so it records no loss, and reads the gradients "
    "after clipping. They are labelled so."
)
CANNOT_SKIP = (
    'Under DeepSpeed, `on_bad_step` must be "warn": the engine has stepped by the time the Trainer has a loss. '
    "DeepSpeed skips a step with an overflow by itself."
)


def _calling_trainer(state: TrainerState) -> Trainer | None:
    """The Trainer whose event is being handled, which Transformers does not pass to callbacks.

    This and `_tap` are all that relies on how the Trainer works inside.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            if isinstance(owner, Trainer) and owner.state is state:
                return owner
        frame = frame.f_back
    return None


def _tap(trainer: Trainer, after: Callable[[Any, Any, bool], None], failed: Callable[[], None]) -> Callable[[], None]:
    """Call `after(inputs, loss, is_last)` for each micro-batch, between backward and clipping, where no event fires.

    If the micro-batch raises, call `failed()`. Returns the function that undoes it.
    """

    def training_step(call: partial[Any]) -> Any:
        inputs = call.args[1] if len(call.args) > 1 else call.keywords.get("inputs")
        inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs  # the Trainer may take the labels out
        try:
            loss = call()
        except BaseException:
            failed()
            raise
        after(inputs, loss, trainer.accelerator.sync_gradients)
        return loss

    return wrap_method(trainer, "training_step", training_step)


class ObserverCallback(TrainerCallback):
    """Records each optimizer step of a Trainer, with the gradient as it is before clipping.

    Further options are Observer's. Model, optimizer, scheduler and scaler are the Trainer's unless given.
    The training data is profiled only if it is passed as `dataset`.

    Args:
        keep_batches: Keep the batch of a step that raises an alert, on the local disk, for `run.batch(step)`.
        on_bad_step: "skip" leaves the weights alone in a step whose loss or gradients are not finite or spike, and
            "stop" also ends the training. Both wait for the device in every step. "warn" only raises the alert.

    Attributes:
        observer: The Observer of the latest `train()`; None before the first.
    """

    def __init__(self, *, keep_batches: bool = False, on_bad_step: str = "warn", **options: Any) -> None:
        self.observer: Observer | None = None
        self._options, self._bad_steps = checked(options), BadSteps(keep_batches, on_bad_step)
        self._errors = ErrorPolicy(strict=bool(options.get("strict")))
        # Under the class's own name, the Trainer could replace this callback with one that has lost its options.
        self._key = "/".join(filter(None, ("observer", options.get("name"))))
        self._live: Observer | None = None
        self._untap: Callable[[], None] | None = None
        self._loss: torch.Tensor | None = None  # the sum over this step's micro-batches so far
        self._recorded = False  # whether this step has been

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        unfinished = self._live
        self._stop()  # no event tells of a `train()` that raised
        saved = json.loads(self._saved(state).get(self._key, "null"))
        if unfinished is not None and args.auto_find_batch_size:  # the same run again, with smaller batches
            saved = saved or unfinished.state_dict()
        if saved is not None:  # the Trainer's count holds, even if the state is from an earlier step
            saved |= {"next_step": state.global_step, "last_step": state.global_step - 1 if state.global_step else None}
        trainer = _calling_trainer(state)
        if args.deepspeed or getattr(kwargs["optimizer"], "__module__", "").endswith("deepspeed"):
            if self._bad_steps.options["on_bad_step"] != "warn":
                raise SetupError(CANNOT_SKIP)
            try:
                if trainer is None or engine_of(trainer.model_wrapped, self._errors) is None:
                    refuse("this Trainer's DeepSpeed engine is out of reach")
            except SetupError as error:  # a job that has queued for its GPUs should train all the same
                self._errors.warn("deepspeed", f"{error} It records nothing, and training goes on.")
                return
        from_trainer = {
            "model": kwargs["model"] if trainer is None else trainer.model_wrapped,
            "optimizer": kwargs["optimizer"],
            "scheduler": kwargs["lr_scheduler"],
        }
        from_trainer |= step_axis(STEP_KEY, 1, framework_logs=_logs_to_wandb(args, trainer))
        self.observer = self._live = start(from_trainer, self._options, saved)
        if trainer is not None:
            self._untap = _tap(trainer, partial(self._after_backward, state), partial(self._save, state))

    def _after_backward(self, state: TrainerState, inputs: Any, loss: Any, is_last: bool) -> None:
        if self._live is not None and not self._recorded:
            self._bad_steps.note_batch(self._live, inputs)
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            # The Trainer has already weighted each micro-batch's loss, so they add up to the step's.
            part = loss.detach().to(torch.promote_types(loss.dtype, torch.float32))
            self._loss = part if self._loss is None else self._loss + part
        if is_last and self._live is not None and not self._recorded:
            self._live.step(self._loss, step=state.global_step)
            self._recorded = True
            self._bad_steps.judge(self._live)

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._live is not None and not self._recorded:
            self._errors.warn("clipped", AFTER_CLIPPING)
            self._bad_steps.note_batch(self._live, None)
            self._live.step(step=state.global_step, after_clipping=True)
            self._bad_steps.judge(self._live)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._loss, self._recorded = None, False
        control.should_training_stop |= self._bad_steps.is_skipping and self._bad_steps.stops
        self._bad_steps.reset()
        # Another callback may ask for a checkpoint after this event, so the state always names the record.
        if control.should_save or self._key not in self._saved(state):
            self._save(state)

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._loss = None
        if control.should_save:
            self._save(state)

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._save(state)  # a new best metric may lead to a checkpoint

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._save(state)  # for a checkpoint that was not foreseen: the record must reach as far

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._save(state)
        self._stop()

    @staticmethod
    def _saved(state: TrainerState) -> dict[str, Any]:
        """What the Trainer keeps for callbacks in a checkpoint's trainer_state.json."""
        return state.stateful_callbacks  # type: ignore[return-value]

    def _save(self, state: TrainerState) -> None:
        """Flush the record, and leave the state where the next checkpoint takes it from."""
        if self._live is not None:
            with self._errors.guard("save its state"):
                # As text, since the Trainer would give each number a line of its own.
                self._saved(state)[self._key] = json.dumps(self._live.state_dict())

    def _stop(self) -> None:
        live, untap = self._live, self._untap
        self._live = self._untap = self._loss = None
        self._recorded = False
        self._bad_steps.reset()
        if untap is not None:
            untap()
        if live is not None:
            live.close()


def _logs_to_wandb(args: TrainingArguments, trainer: Trainer | None) -> bool:
    callbacks = [] if trainer is None else trainer.callback_handler.callbacks
    added = any(kind.__name__ == "WandbCallback" for callback in callbacks for kind in type(callback).__mro__)
    return added or "wandb" in (args.report_to or ())
