"""A small model, the ways to cut it into stages, and its training with and without them."""

import warnings
from contextlib import contextmanager

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn import functional as F

from observer import Observer, ObserverWarning
from tests.sharding.layouts import mesh
from tests.support.toys import flat
from tests.support.versions import has

MICRO_BATCHES, WORDS, WIDTH, CPU = 4, 11, 16, torch.device("cpu")


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.linear(self.norm(x)).tanh()


class Network(nn.Module):
    def __init__(self, depth=4):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.ModuleDict({str(number): Layer() for number in range(depth)})
        self.output = nn.Linear(WIDTH, WORDS)

    def forward(self, x):
        x = x if self.embedding is None else self.embedding(x)
        for layer in self.layers.values():
            x = layer(x)
        return x if self.output is None else self.output(x)


def cut(index, count, depth=4):
    """A stage's module, as torch's tutorial makes it: the whole model, less what other stages run."""
    module = Network(depth)
    for number in range(depth):
        if number * count // depth != index:
            del module.layers[str(number)]
    module.embedding = module.embedding if index == 0 else None
    module.output = module.output if index == count - 1 else None
    return module


def loss_function(output, target):
    return F.cross_entropy(output, target, reduction="sum") / 16


def schedule_of(stages, kind=None):
    """Its gradients are the sum over the micro-batches, in every version of torch."""
    if not has("torch", "2.13"):  # the other schedules of torch 2.6 hang on gloo
        kind = pipelining.ScheduleGPipe
    kind = kind or (pipelining.ScheduleInterleaved1F1B if len(stages) > 1 else pipelining.Schedule1F1B)
    options = {"scale_grads": False} if hasattr(stages[0], "scale_grads") else {}
    return kind(stages if len(stages) > 1 else stages[0], MICRO_BATCHES, loss_function, **options)


def stages_of(make=cut, per_rank=1, group=None):
    size, count = dist.get_world_size(group), per_rank * dist.get_world_size(group)
    indices = range(dist.get_rank(group), count, size)
    return [pipelining.PipelineStage(make(index, count), index, count, CPU, group=group) for index in indices]


def traced():
    points = {"layers.2": pipelining.SplitPoint.BEGINNING}
    return [pipelining.pipeline(Network(), (batch(0)[0][:4],), split_spec=points).build_stage(dist.get_rank(), CPU)]


def in_pairs(wrap):
    """Two stages, each of which `wrap` spreads over two ranks."""
    grid = mesh(pp=2, dp=2)
    return stages_of(lambda index, count: wrap(cut(index, count), grid["dp"]), group=grid.get_group("pp"))


def tensor_parallel(module, line):
    plan = {f"layers.{name}.linear": ColwiseParallel(output_layouts=Replicate()) for name in module.layers}
    return parallelize_module(module, line, plan)


def batch(step):
    words = torch.randint(WORDS, (16,), generator=torch.Generator().manual_seed(step))
    return words, (3 * words + 1) % WORDS


def backward(schedule, stages, step=0):
    """The loss, on the last stage. The others have a number that means nothing, as in torchtitan."""
    (words, targets), losses = batch(step), []
    inputs = [words] if stages[0].is_first else []
    schedule.step(*inputs, **{"target": targets, "losses": losses} if any(s.is_last for s in stages) else {})
    return sum(losses) if losses else -1.0


def parameters_of(stages):
    return [parameter for stage in stages for parameter in stage.submod.parameters()]


def adam(parameters):
    return torch.optim.Adam(parameters, lr=1e-2, eps=1e-3, foreach=False)


def train(observer, optimizers, run_backward, steps=3):
    with observer:
        for step in range(steps):
            observer.step(run_backward(step))
            for optimizer in optimizers:
                for parameter in optimizer.param_groups[0]["params"]:
                    if parameter.grad is not None:
                        parameter.grad.mul_(0.5)
                optimizer.step()
                optimizer.zero_grad()
    return observer


def train_pipeline(stages, steps=3, kind=None, **options):
    schedule, optimizers = schedule_of(stages, kind), [adam(stage.submod.parameters()) for stage in stages]
    observer = Observer(schedule, optimizers, **{"every": 2, "directory": "pipeline", "strict": True} | options)
    return train(observer, optimizers, lambda step: backward(schedule, stages, step), steps)


def train_whole(model, steps=3, **options):
    """In one process. It also gives each step's loss, weights and gradients."""
    optimizer, history = adam(model.parameters()), []

    def run_backward(step):
        (loss := loss_function(model(batch(step)[0]), batch(step)[1])).backward()
        history.append(
            (loss.item(), flat(model.parameters()), flat(p.grad for p in model.parameters() if p.grad is not None))
        )
        return loss

    train(
        Observer(model, optimizer, every=2, directory="whole", strict=True, **options), [optimizer], run_backward, steps
    )
    return history


def assert_same_figures(run, expected):
    assert run.groups == expected.groups
    assert {signal: set(names) for signal, names in run.signals.items()} == {
        signal: set(names) for signal, names in expected.signals.items()
    }
    for signal, statistics in expected.signals.items():
        # The two trainings round differently, which moves single values across a threshold.
        for statistic in (name for name in statistics if not name.startswith(("zeros", "underflow"))):
            actual, wanted = run.table(signal, statistic), expected.table(signal, statistic)
            np.testing.assert_allclose(actual.values, wanted.values, 1e-3, 1e-6, err_msg=f"{signal} {statistic}")


@contextmanager
def messages():
    """Fills a list with the text of our warnings."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(warning.message) for warning in caught if warning.category is ObserverWarning]
