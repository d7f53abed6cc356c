"""A Trainer for the problem in `by_hand`."""

import torch
from transformers import PrinterCallback, Trainer, TrainingArguments

from tests.integrations import by_hand

ARGUMENTS = {
    "output_dir": "out",
    "use_cpu": True,
    "disable_tqdm": True,
    "report_to": "none",
    "save_strategy": "no",
    "logging_steps": 1,
    "num_train_epochs": 2,
    "per_device_train_batch_size": 4,
    "train_sampling_strategy": "sequential",
    "optim": "adamw_torch",
    "learning_rate": 0.01,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0.5,
}


def trainer(*callbacks, model=None, data=None, kind=Trainer, **arguments):
    data = by_hand.rows() if data is None else data
    made = kind(
        model or by_hand.Net(),
        TrainingArguments(**ARGUMENTS | arguments),
        train_dataset=data,
        eval_dataset=data,
        callbacks=list(callbacks),
    )
    made.remove_callback(PrinterCallback)
    return made


def adamw(parameters, fused=False):
    return torch.optim.AdamW(parameters, 0.01, weight_decay=0, fused=fused)


def logged(trainer, key):
    """What the Trainer logged, by the step of the record."""
    return {row["step"] - 1: row[key] for row in trainer.state.log_history if key in row}
