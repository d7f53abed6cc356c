"""The signals from inside a transformer under sharding, with and without torch.compile."""

import copy
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn import functional

from observer import Observer, ObserverWarning, load
from tests.sharding.layouts import fsdp2, mesh, network, tensor_parallel
from tests.support.ranks import on_ranks
from tests.support.versions import fully_shard, needs_fsdp2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.router = nn.Linear(8, 24), nn.Linear(8, 5)
        self.stack = nn.Parameter(torch.randn(5, 8, 8) / 3)

    def forward(self, x):
        x = x + functional.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), is_causal=True)
        weight, choice = self.router(x).softmax(-1).max(-1)
        return x + weight[..., None] * torch.einsum("btd,btde->bte", x, self.stack[choice])


def train(model, called, observe, **options):
    """All ranks get the same batches, so their mean gradient is that of one process."""
    optimizer, batches = torch.optim.SGD(model.parameters(), 0.1), torch.Generator().manual_seed(1)
    observer = Observer(model, optimizer, every=2, strict=True, **options) if observe else None
    for _ in range(4):
        (loss := called(torch.randn(4, 6, model_width(model), generator=batches)).square().mean()).backward()
        if observer:
            observer.step(loss)
        optimizer.step()
        optimizer.zero_grad()
    if observer:
        observer.close()
    return [getattr(parameter, "to_local", parameter.detach)().tolist() for parameter in model.parameters()]


def model_width(model):
    return next(module for module in model.modules() if isinstance(module, nn.Linear)).in_features


def assert_same(keys):
    if dist.get_rank() == 0:
        for key in keys:
            sharded, whole = (load(name).table(*key) for name in ("sharded", "whole"))
            assert (sharded.groups, sharded.steps.tolist()) == (whole.groups, [0, 2])
            np.testing.assert_allclose(sharded.values, whole.values, rtol=1e-4, atol=1e-9, err_msg=str(key))


@needs_fsdp2
@pytest.mark.parametrize("compiled", ["nothing", "blocks", "model", "from outside"])
@on_ranks(2)
def test_fsdp2_with_checkpointing(compiled):
    torch.manual_seed(0)
    plain = nn.Sequential(Block(), Block(), nn.Linear(8, 7))
    options = {"activations": True, "extras": ["drift"]}

    def run(observe):
        torch.compiler.reset()
        model, graphs, on = copy.deepcopy(plain), [], mesh(dp=2)
        compile_ = lambda module: torch.compile(module, backend=lambda graph, _: graphs.append(graph) or graph)  # noqa: E731
        for place in range(2):
            block = checkpoint_wrapper(model[place])
            model[place] = fully_shard(compile_(block) if compiled == "blocks" else block, mesh=on)
        fully_shard(model, mesh=on)
        called = compile_(model) if compiled in ("model", "from outside") else model
        return train(called if compiled == "model" else model, called, observe, directory="sharded", **options), len(
            graphs
        )

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ObserverWarning)
        warnings.filterwarnings("ignore", "observer found no active W&B run")
        weights, graphs = run(True)
    plain_weights, plain_graphs = run(False)
    assert weights == plain_weights
    # FSDP breaks the graph, and Dynamo then passes over the bare last layer, unless it finds a hook there.
    assert graphs == plain_graphs + (compiled == "from outside")
    train(plain, plain, True, directory="whole", **options)
    keys = [("expert", "gradient_norm"), ("expert", "update_norm"), ("weight", "drift")]
    # A side pass through the whole model would have to gather parameters. One through a single block need not.
    is_refused = compiled in ("model", "from outside")
    messages = [str(warning.message) for warning in caught if warning.category is ObserverWarning]
    assert ["gathers its parameters" in message for message in messages] == [True] * is_refused
    if not is_refused:
        keys += [("expert", "load"), ("attention", "entropy"), ("activation", "kurtosis")]
    if compiled == "nothing":
        keys.append(("logits", "log_z"))
    assert_same(keys)


@needs_fsdp2
@pytest.mark.parametrize("shard", [fsdp2, tensor_parallel])
@on_ranks(2)
def test_the_spectrum_of_split_matrices(shard):
    for name, model in (("sharded", shard(network())), ("whole", network())):
        train(model, model, True, directory=name, extras=["spectrum", "drift"])
    assert_same([("weight", statistic) for statistic in ("spectral_norm", "stable_rank", "drift")])


@needs_fsdp2
@on_ranks(2)
def test_drift_is_left_out_after_a_sharded_resume():
    with Observer(fsdp2(network()), extras="drift") as observer:
        observer.step()
        state = observer.state_dict()
    with (
        pytest.warns(ObserverWarning, match="leaves out the drift"),
        Observer(fsdp2(network()), extras="drift", every=1) as observer,
    ):
        observer.load_state_dict(state)
        observer.step()
