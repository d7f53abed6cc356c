"""What a pass in the sandbox sees, and where it is given up."""

import copy
import queue
import sys
import tempfile
import threading
import time
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional_collectives
from torch.nn.attention.flex_attention import flex_attention

from observer import Observer, ObserverWarning, compute_gradient_norm_stats, compute_gradient_norms, load, replay
from observer.errors import SetupError
from observer.sandbox import SandboxError, sandbox
from tests.support.architectures import build, tokens
from tests.support.ranks import on_ranks
from tests.support.toys import mlp


class Around(nn.Module):
    """Calls a function between two layers, the first of which is compiled."""

    def __init__(self, function, width=4):
        super().__init__()
        self.first = torch.compile(nn.Linear(width, width), backend="eager")
        self.last = nn.Linear(width, width)
        self.function = function

    def forward(self, x):
        return self.last(self.function(self.first(x)))


def train(model, *, observed, shape=(3, 4)):
    """The weights afterwards, our warnings, and the run."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    observer = Observer(model, optimizer, activations=True, every=1) if observed else None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "observer found no active W&B run")
        for x in torch.randn(3, *shape, generator=torch.Generator().manual_seed(1)):
            model(x).square().mean().backward()
            if observer:
                observer.step()
            optimizer.step()
            optimizer.zero_grad()
        if observer:
            observer.close()
    messages = [str(warning.message) for warning in caught if warning.category is ObserverWarning]
    return [parameter.tolist() for parameter in model.parameters()], messages, observer and observer.directory


def check_given_up(make, reason):
    torch.manual_seed(0)
    weights, (message,), directory = train(make(), observed=True)
    torch.manual_seed(0)
    assert weights == train(make(), observed=False)[0]
    assert reason in message
    return directory


def test_parameters_are_shared_until_they_are_written():
    model = nn.Linear(4, 4)
    before = model.weight.tolist()
    with sandbox(model) as box:
        (twin,) = box.copies
        assert twin is box.counterpart(model) and twin is not model
        assert twin.weight.data_ptr() == model.weight.data_ptr()
        row = twin.weight.detach()[0]
        twin.weight.data.zero_()
        assert row.tolist() == [0] * 4 and not twin.weight.any()
        assert twin.bias.data_ptr() == model.bias.data_ptr()
    assert model.weight.tolist() == before and model.weight._version == 1


def test_a_tensor_and_a_generator_that_were_not_copied_are_safe_too():
    tensor = torch.zeros(3)
    generator = torch.Generator()
    state = generator.get_state()
    with sandbox(nn.Identity()):
        tensor[1:] += 1
        torch.rand(3, generator=generator)
        assert tensor.sum() == 2
    assert not tensor.any() and torch.equal(generator.get_state(), state)
    with pytest.raises(SandboxError, match="reshapes"), sandbox(nn.Identity()):
        tensor.unsqueeze_(0)
    assert tensor.shape == (3,)


def test_the_bound_counts_only_what_is_held_at_once():
    with sandbox(nn.Identity(), most_bytes=1 << 20):
        total = sum(torch.ones(1 << 16).sum() for _ in range(20))
    assert total == 20 << 16
    with pytest.raises(SandboxError, match="more than 1 MiB"), sandbox(nn.Identity(), most_bytes=1 << 20):
        [torch.ones(1 << 16) for _ in range(20)]


@pytest.mark.parametrize(
    "huge",
    [
        lambda x: x[:, None] @ x[None],
        lambda x: x[:, None] - x,
        lambda x: torch.ones(len(x), len(x)),
        lambda x: x.expand(len(x), -1).contiguous(),
        lambda x: x.repeat(len(x)),
        lambda x: flex_attention(*[x.view(1, 1, -1, 1).expand(-1, -1, -1, 16)] * 3),
    ],
)
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_terabytes_are_refused_before_they_are_asked_for(huge):
    with pytest.raises(SandboxError, match="more than 64 MiB"), sandbox(nn.Identity(), most_bytes=64 << 20):
        huge(torch.ones(1 << 20))


def all_pairs(x):
    """It stands for a compiled kernel, which never holds all the pairs that its eager form does."""
    return x if torch.is_grad_enabled() else (x @ x.mT).softmax(-1) @ x


def test_one_long_row_gets_no_further_than_the_bound():
    _, (message,), directory = train(Around(all_pairs), observed=True, shape=(1, 1 << 16, 4))
    assert "more than 256 MiB" in message
    assert load(directory).table("activation", "rms").groups == ("first", "last")


def flexible(x):
    return x if torch.is_grad_enabled() else flex_attention(x, x, x)


@pytest.mark.parametrize(("length", "is_refused"), [(8, False), (8192, True)])
def test_flex_attention_runs_only_while_its_scores_are_small(length, is_refused):
    _, messages, _ = train(Around(flexible), observed=True, shape=(2, 4, length, 4))
    assert ["more than 256 MiB" in message for message in messages] == [True] * is_refused


def reduced(x):
    total = x.detach().sum()
    dist.all_reduce(total)
    return x + total / 8


def reduced_functionally(x):
    return x + functional_collectives.all_reduce(x.detach().sum(), "sum", dist.group.WORLD) / 8


def with_a_barrier(x):
    try:
        dist.barrier()
    except Exception:
        return 2 * x
    return x


@on_ranks(2)
def test_a_collective_ends_the_pass():
    for function in (reduced, reduced_functionally, with_a_barrier):
        check_given_up(lambda: Around(function), "exchanges data with other ranks")  # noqa: B023
        if dist.get_rank() == 0:
            with pytest.raises(SetupError, match="other ranks"):
                replay(Around(function), torch.ones(2, 4), lambda model, x: model(x).sum())


@on_ranks(2)
def test_a_probe_passes_through_ddp_inside_a_model():
    plain = mlp()
    model = nn.Sequential(nn.parallel.DistributedDataParallel(copy.deepcopy(plain)))
    x = torch.ones(2, 6)
    if dist.get_rank() == 0:
        expected = compute_gradient_norms(nn.Sequential(plain), x, None, None)
        assert compute_gradient_norms(model, x, None, None) == expected


class Scheduled:
    def __init__(self):
        self.factors = (1 / step for step in range(1, 100))

    def __call__(self, x):
        return x * next(self.factors)


def test_a_generator_of_pythons_cannot_be_copied():
    check_given_up(lambda: Around(Scheduled()), "cannot be copied (generator)")
    with pytest.raises(SetupError, match="generator"):
        compute_gradient_norms(Around(Scheduled()), torch.ones(2, 4), None, None)


def test_a_queue_gets_nothing_from_a_side_pass():
    outputs = queue.Queue()
    _, (message,), _ = train(Around(lambda x: outputs.put(1) or x), observed=True)
    assert outputs.qsize() == 3 and "Queue" in message


RESULTS = []


def test_another_thread_keeps_its_variables():
    begun = threading.Event()

    def report():
        begun.wait()
        RESULTS.append(1)

    model = Around(lambda x: x + len(RESULTS))
    thread = threading.Thread(target=report)
    thread.start()
    while sys._current_frames()[thread.ident].f_code.co_name != "wait":
        time.sleep(0.001)
    with sandbox(model):
        begun.set()
        thread.join()
    assert RESULTS == [1]


def test_what_is_held_and_not_used_is_no_obstacle():
    model = Around(torch.tanh)
    with tempfile.TemporaryFile() as file:
        model.trainer = SimpleNamespace(log=file, rows=[{"text": "a"}] * 50_000, model=model)
        _, messages, directory = train(model, observed=True)
    assert not messages and "total_model" in load(directory).table("activation", "rms").groups


def test_a_hook_that_collects_features_sees_only_training():
    model = Around(torch.tanh)
    features = []
    model.last.register_forward_hook(lambda module, inputs, output: features.append(output))
    train(model, observed=True)
    assert len(features) == 3


def test_a_loss_reads_what_the_copys_hooks_collect():
    model = mlp()
    collector = SimpleNamespace(features=[])
    model[0].register_forward_hook(lambda module, inputs, output: collector.features.append(output))
    x = torch.randn(1, 6)

    def loss_of(_, x):
        model(x)
        return collector.features[-1].sum()

    result = replay(model, x, loss_of)
    assert result.gradient_norm == pytest.approx((12 * (x.square().sum() + 1)).sqrt().item(), rel=1e-6)
    assert not collector.features


def test_hooks_on_gradients_and_kept_views_count():
    class Viewing(nn.Linear):
        def forward(self, x):
            return x @ self.transposed

    model = Viewing(2, 1, bias=False)
    model.transposed = model.weight.T
    model.weight.register_hook(lambda gradient: 2 * gradient)
    assert compute_gradient_norms(model, torch.tensor([[3.0, 4.0]]), None, None) == {"weight": 10.0}


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_uses_its_copied_weights(kind):
    model = kind(3, 4)
    x = torch.randn(5, 2, 3)
    norms = compute_gradient_norms(model, x, None, None)
    model(x)[0].sum().backward()
    assert norms == pytest.approx({name: each.grad.double().norm().item() for name, each in model.named_parameters()})


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_cache_of_keys_grows_only_in_the_real_pass():
    from transformers import DynamicCache

    model = build("mixtral", "sdpa")
    model.model.norm.compile(backend="eager")
    ids = tokens(2, 8, "right")["input_ids"]
    cache = DynamicCache()
    with Observer(model, activations=True, every=1, strict=True) as observer:
        with torch.no_grad():
            model(ids, past_key_values=cache, use_cache=True)
        observer.step(model(ids, labels=ids, past_key_values=cache, use_cache=True).loss.backward())
    assert cache.get_seq_length() == 16
    assert load(observer.directory).table("logits", "max").estimated.all()


def test_a_misspelt_input_is_named():
    with pytest.warns(ObserverWarning, match="'inptu'"):
        stats = compute_gradient_norm_stats(mlp(), {"inptu": torch.ones(2, 6)})
    assert stats["has_nan"] and stats["layer_norms"] == {} and "'inptu'" in stats["error"]
