"""The stages of `torch.distributed.pipelining` that one rank runs, as one module."""

from __future__ import annotations

import gc
import re
import sys
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import nn

from observer.errors import SetupError
from observer.measure.shard_group import ShardGroup
from observer.model.tree import is_a

_STAGE = ("torch.distributed.pipelining.stage", "_PipelineStageBase")
SCHEDULE = ("torch.distributed.pipelining.schedules", "_PipelineSchedule")
STAGE_NAME = re.compile(r"^stage(\d+)(\.|$)")

ONE_STAGE = (
    "observer was given one stage of a pipeline, so total_model covers that stage alone, and only the stage on rank 0 "
    "is recorded. For the whole model, give it the schedule on every rank: Observer(schedule, optimizer)."
)


class Stages(nn.Module):
    """Its children are named `stage0`, `stage1` and so on, by their place in the whole pipeline. It is never called."""

    def __init__(self, stages: Sequence[Any], schedule: Any = None) -> None:
        super().__init__()
        self.stages = tuple(stages)
        self.schedule = schedule
        self.is_in_micro_batch = False  # whether a stage is running on data, as the pipeline's driver says
        first = stages[0]
        self.indices = tuple(sorted(stage.stage_index for stage in stages))
        self.count: int = first.num_stages
        if len(set(self.indices)) < len(stages) or any(stage.num_stages != self.count for stage in stages):
            raise SetupError("These stages are not those of one pipeline. Give each pipeline an Observer of its own.")
        for stage in sorted(stages, key=lambda stage: stage.stage_index):
            self.add_module(f"stage{stage.stage_index}", stage.submod)
        self.shard_group = ShardGroup.of(dist.get_process_group_ranks(first.group or dist.group.WORLD))

    @property
    def training(self) -> bool:
        return any(stage.training for stage in self.children())

    @training.setter
    def training(self, mode: bool) -> None:
        pass  # `train()` goes on to the stages


def stages_of(schedule: Any) -> list[Any]:
    return list(schedule._stages) if hasattr(schedule, "_stages") else [getattr(schedule, "_stage", None)]


def as_model(given: Any) -> Any:
    """A schedule, a stage or a list of stages as a module. Anything else stays as it is."""
    if is_a(given, SCHEDULE):
        return Stages(stages_of(given), given)
    stages = given if isinstance(given, list | tuple) else [given]
    return Stages(stages) if stages and all(is_a(stage, _STAGE) for stage in stages) else given


def is_one_stage(model: nn.Module) -> bool:
    """Whether a model is the module of one of several stages. A module does not know its stage, so this searches."""
    if isinstance(model, Stages) or _STAGE[0] not in sys.modules or not dist.is_initialized():
        return False
    kinds = [getattr(sys.modules[_STAGE[0]], _STAGE[1])]
    for kind in kinds:
        kinds += kind.__subclasses__()
    stages = [item for item in gc.get_referrers(*kinds) if type(item) in kinds and hasattr(item, "num_stages")]
    ours = set(map(id, model.parameters()))
    held = [stage for stage in stages if not ours.isdisjoint(map(id, stage.submod.parameters()))]
    return any(len(held) < stage.num_stages for stage in held)
