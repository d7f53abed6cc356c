"""What the keys of a W&B history mean: the inverse of the keys in `observer.records`, and those of `wandb.watch`."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from enum import IntEnum

from observer import records
from observer.storage import SCALAR

HISTOGRAM = "histogram"  # in place of a statistic

# Step keys of frameworks, with the value that each has in the first step.
FRAMEWORK_AXES = {"trainer/global_step": 0, "train/global_step": 1}
_OWN_AXES = (records.RECORDER_AXIS, records.CALL_AXIS, records.LATE_CALL_AXIS, records.HISTOGRAM_AXIS)

# What people call the figures of the whole run, the likeliest first.
USER_SCALARS = {
    "loss": ("train/loss", "train_loss", "loss", "train/loss_step", "train_loss_step", "training_loss", "Loss/train"),
    "lr/0": ("train/learning_rate", "train/lr", "learning_rate", "lr", "lr-AdamW", "lr-Adam", "lr-SGD"),
}


class Origin(IntEnum):
    """What logged a key. Where several logged the same figure, the first is used."""

    RECORDER = 0
    CALL = 1
    WATCH = 2


@dataclass(frozen=True)
class Key:
    """The meaning of a key."""

    origin: Origin
    owner: str  # what precedes the known part: an Observer's name or a section of the user's, with its slash
    signal: str
    statistic: str
    group: str  # for wandb.watch, a parameter's name
    label: str | None = None  # one of `records.LABELS`

    @property
    def axis(self) -> str | None:
        """The step key that it has unless the run says otherwise."""
        if self.origin is Origin.WATCH:
            return None
        return self.owner + (records.RECORDER_AXIS if self.origin is Origin.RECORDER else records.CALL_AXIS)


_SIGNALS = {"gradients": "gradient", "weights": "weight", "parameters": "weight"}
_LABELS = {"clipped_": "after_clipping", "rank0_": "activations_of_rank0"}
_WATCH = re.compile(r"(gradients|parameters)/(.+)", re.S)
_SCALAR = re.compile(r"([^/]+/)?recorder/(.+)", re.S)
_STATISTIC = re.compile(r"(.*?)(?:statistics/)?\b(weight|gradient)/(.+)/(mean|std|median)", re.S)
_CALL = re.compile(r"(|[^/]+/)observer/([^/]+)/(.+)", re.S)
_CHART = re.compile(
    r"(|.+?/)(clipped_|rank0_)?(activation_gradient|gradient|weight|update|activation)"
    r"_(clipped_norm|norm|ratio|rms|dead|histogram)/(?:\d{3} )?(.+)",  # the groups of a large model are numbered
    re.S,
)
_DISTRIBUTION = re.compile(r"(|.+?/)(gradients|weights|histogram)/(.+)", re.S)
MAX_KEY_LENGTH = 1024


def is_axis(key: str) -> bool:
    return key == "_step" or key in FRAMEWORK_AXES or key.endswith(_OWN_AXES)


def parse_key(key: str) -> Key | None:
    """None for a key that is not about the model."""
    if len(key) > MAX_KEY_LENGTH or is_axis(key):
        return None
    if match := _WATCH.fullmatch(key):
        return Key(Origin.WATCH, "", _SIGNALS[match[1]], HISTOGRAM, match[2])
    if match := _SCALAR.fullmatch(key):
        name, label = ("loss", "loss_of_rank0") if match[2] == "rank0_loss" else (match[2], None)
        return Key(Origin.RECORDER, match[1] or "", SCALAR, "", name, label)
    if match := _CALL.fullmatch(key):
        owner, name, group = match.groups()
        if name in ("gradient_norm", "weight_norm"):
            return Key(Origin.CALL, owner, name.removesuffix("_norm"), "norm", group)
        return Key(Origin.CALL, owner, _SIGNALS.get(name, name), HISTOGRAM, group)
    if match := _CHART.fullmatch(key):
        return Key(Origin.RECORDER, match[1], match[3], match[4], match[5], _LABELS.get(match[2]))
    if match := _STATISTIC.fullmatch(key):
        return Key(Origin.CALL, match[1], match[2], match[4], match[3])
    if match := _DISTRIBUTION.fullmatch(key):
        return Key(Origin.CALL, match[1], _SIGNALS.get(match[2], match[2]), HISTOGRAM, match[3])
    return None


def natural(name: str) -> list[str | tuple[int, str]]:
    """A sort key that puts layer 2 before layer 10."""
    return [(len(part), part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def _without_graph_prefix(names: list[str]) -> list[str]:
    """From a process's second `wandb.watch` on, names begin with "graph_1" and so on, with nothing in between."""
    match = re.match(r"graph_\d+", os.path.commonprefix(names))  # noqa: RUF071 (these are not paths)
    if not match:
        return names
    length = match.end() - any(name[match.end() :][:1] in ("", ".") for name in names)  # as in "graph_1" + "0.bias"
    return [name[length:] for name in names] if length > len("graph_") else names


def blocks_of(parameters: Collection[str]) -> dict[str, str]:
    """The block of each parameter that `wandb.watch` names, as an Observer would have called it."""
    paths = _without_graph_prefix(list(parameters))
    paths = [re.sub(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.", "", path) for path in paths]
    if all(path.startswith("module.") for path in paths):
        paths = [path.removeprefix("module.") for path in paths]
    paths = [re.sub(r"\bparametrizations\.(\w+)\.original\d*$", r"\1", path) for path in paths]
    parts = [path.split(".") for path in paths]
    with_children = {".".join(each[:length]) for each in parts for length in range(len(each) - 1)} | {""}
    owners = (".".join(each[:-1]) for each in parts)
    return {
        name: path if owner in with_children else owner
        for name, path, owner in zip(parameters, paths, owners, strict=True)
    }
