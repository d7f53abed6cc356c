"""check(), step(batch=), run.batch() and replay()."""

import copy
import math
from collections import UserDict
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from observer import Observer, ObserverWarning, RunError, load, replay
from tests.support.ranks import on_ranks
from tests.support.toys import flat, mlp
from tests.support.versions import fully_shard, needs_fsdp2

pytestmark = pytest.mark.filterwarnings("ignore::observer.AlertWarning")


def batches(steps, faults, seed=0):
    """Four noisy classes. `faults` gives, by step, the factor for row 5."""
    generator = torch.Generator().manual_seed(seed)
    centres = torch.randn(4, 16, generator=torch.Generator().manual_seed(0))
    for step in range(steps):
        labels = torch.randint(4, (32,), generator=generator)
        inputs = centres[labels] + 2 * torch.randn(32, 16, generator=generator)
        if step in faults:
            inputs[5] = faults[step] * centres[(labels[5] + 1) % 4]
        yield inputs, labels


def loss_of(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def classifier():
    torch.manual_seed(0)
    return mlp(16, 64, 64, 4)


def train(model, data, *, checks=True, keep=lambda batch: batch, scaler=None, **options):
    """The Observer, and by step the alerts for which a step was skipped."""
    optimizer, refused = torch.optim.Adam(model.parameters(), 3e-3), {}
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    with Observer(model, optimizer, scaler=scaler, strict=True, **options) as observer:
        for step, batch in enumerate(data):
            optimizer.zero_grad()
            scaler.scale(loss := loss_of(model, batch)).backward()
            observer.step(loss, batch=keep(batch))
            if checks and (alerts := observer.check()):
                assert observer.check() == alerts
                refused[step] = alerts
                continue
            scaler.step(optimizer)
            scaler.update()
    return observer, refused


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("fault", [math.nan, 1000.0])
def test_every_bad_step_is_caught_before_it_does_harm(fault, scaled):
    model, twin, heard = classifier(), classifier(), []
    data = list(batches(90, dict.fromkeys((77, 78, 85), fault)))
    observer, refused = train(model, data, on_alert=heard.append, scaler=torch.amp.GradScaler("cpu", enabled=scaled))
    assert list(refused) == [77, 78, 85]
    train(twin, [batch for step, batch in enumerate(data) if step not in refused], checks=False)
    assert np.array_equal(flat(model.parameters()), flat(twin.parameters()))
    run = load(observer.directory)
    assert heard == run.alerts == [alert for alerts in refused.values() for alert in alerts]
    assert [step for step, skipped in run.scalar("skipped").items() if skipped] == [77, 78, 85]
    torch.testing.assert_close(run.batch(77), data[77], rtol=0, atol=0, equal_nan=True)
    result = replay(model, run.batch(77), loss_of)
    assert result.samples[0] == 5 and sorted(result.samples) == list(range(32))
    with pytest.raises(KeyError, match="77, 78, 85"):
        run.batch(76)


def test_checking_changes_nothing_in_a_run_with_a_standing_finding():
    runs = []
    for checks in (False, True):
        model = classifier()
        model.unused = nn.Parameter(torch.ones(3))
        observer, refused = train(
            model, batches(40, {}), checks=checks, keep=lambda batch: None, activations=True, every=7
        )
        runs.append(load(observer.directory))
    assert not refused and runs[0].alerts == runs[1].alerts != []
    assert runs[0].to_arrow().equals(runs[1].to_arrow())


def test_a_lasting_change_is_not_skipped_for_ever():
    with pytest.warns(ObserverWarning, match="now lets such steps pass"):
        _, refused = train(classifier(), batches(60, dict.fromkeys(range(30, 60), 1000.0) | {50: math.nan}))
    assert list(refused) == [*range(30, 40), 50]


def test_check_must_come_between_the_two_steps():
    model = classifier()
    optimizer = torch.optim.SGD(model.parameters())
    with Observer(model, optimizer) as observer:
        for _ in range(2):
            with pytest.raises(ValueError, match=r"between observer.step\(\) and optimizer.step\(\)"):
                observer.check()
            observer.step(loss_of(model, next(batches(1, {}))).backward())
            optimizer.step()
    with Observer(model) as observer, pytest.raises(ValueError, match="needs the optimizer"):
        observer.check()


def test_the_nesting_comes_back_without_the_other_values():
    def keep(batch):
        inputs, labels = batch
        return [UserDict(x=inputs.T.bfloat16(), text=["a", "b"], none=None), ({3: labels, "again": labels}, "name")]

    data = list(batches(21, {20: math.nan}))
    with pytest.warns(ObserverWarning, match=r"left out batch\[0\]\['text'\] \(list\), batch\[1\]\[1\] \(str\)"):
        observer, _ = train(classifier(), data, checks=False, keep=keep)
    inputs, labels = data[20]
    expected = [{"x": inputs.T.bfloat16(), "none": None}, ({3: labels, "again": labels}, None)]
    torch.testing.assert_close(kept := load(observer.directory).batch(20), expected, rtol=0, atol=0, equal_nan=True)
    assert (type(kept), type(kept[1])) == (list, tuple)
    (path,) = observer.directory.glob("batches/*/*")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(RunError, match="damaged"):
        load(observer.directory).batch(20)


def test_kept_batches_are_bounded_in_number_and_size():
    train(classifier(), batches(50, dict.fromkeys(range(20, 50, 2), math.nan)), directory="record")
    assert sorted(int(path.name[5:7]) for path in Path("record/batches").glob("*/*")) == [
        20,
        22,
        24,
        26,
        28,
        40,
        42,
        44,
        46,
        48,
    ]
    model = classifier()
    with pytest.warns(ObserverWarning, match="limit is 256 MiB"), Observer(model, directory="large") as observer:
        (loss := loss_of(model, next(batches(1, {0: math.nan})))).backward()
        observer.step(loss, batch=torch.zeros(1).expand(1 << 27))
    assert not Path("large/batches").exists()


def test_no_batch_is_among_the_files_of_a_wandb_run(wandb_run):
    observer, _ = train(classifier(), batches(3, {2: math.nan}))
    assert observer.directory.is_relative_to(Path(wandb_run.dir).resolve())
    assert load(observer.directory).batch(2)[0].isnan().any()
    assert [path.parts[0] for path in Path().rglob("*.safetensors")] == ["observer-batches"]


@pytest.mark.parametrize("layout", ["ddp", pytest.param("fsdp2", marks=needs_fsdp2)])
@on_ranks(2)
def test_all_ranks_get_the_same_verdict(layout):
    model = (
        nn.parallel.DistributedDataParallel(classifier())
        if layout == "ddp"
        else fully_shard(classifier(), mesh=dist.init_device_mesh("cpu", (2,)))
    )
    data = list(batches(30, {24: math.nan, 27: 100.0} if dist.get_rank() else {}, seed=dist.get_rank()))
    observer, refused = train(model, data)
    dist.all_gather_object(everyone := [None, None], refused)
    assert everyone[0] == everyone[1] and list(refused) == [24, 27]
    if dist.get_rank() == 0:
        run = load(observer.directory)
        assert [run.batch(24, rank=rank)[0].isnan().any() for rank in (0, 1)] == [False, True]


def test_replay_ranks_rows_by_their_own_gradients_and_leaves_no_trace():
    model, batch = classifier(), next(batches(1, {}))
    result, norms = replay(model, batch, loss_of), []
    assert all(parameter.grad is None for parameter in model.parameters())
    twin = copy.deepcopy(model).double()
    for rows in [*([row] for row in range(32)), slice(None)]:
        twin.zero_grad()
        loss_of(twin, (batch[0][rows].double(), batch[1][rows])).backward()
        norms.append(np.linalg.norm(flat(parameter.grad for parameter in twin.parameters())))
    assert result.samples == np.argsort(norms[:32])[::-1].tolist()
    assert result.gradient_norm == pytest.approx(norms[32], rel=1e-6)
    assert result.group == max(
        "024", key=lambda name: np.linalg.norm(flat(p.grad for p in twin[int(name)].parameters()))
    )


class Root(nn.Module):
    def forward(self, x):
        return x.abs().sqrt()


def test_replay_names_the_block_where_it_began():
    model, (inputs, labels) = classifier().half(), next(batches(1, {}))
    model[2].weight.data *= 100
    inputs[9] *= 3000  # float16 holds the first layer's output, and not the second's
    result = replay(model, (inputs.half(), labels), loss_of)
    assert (result.group, result.samples[0]) == ("2", 9)

    model = nn.Sequential(nn.Linear(16, 8, bias=False), nn.Linear(8, 8, bias=False), Root(), nn.Linear(8, 4))
    inputs[9] = 0  # the root is finite there, and its slope is not
    result = replay(model, (inputs, labels), loss_of)
    assert (result.group, result.samples[0], math.isfinite(result.loss)) == ("1", 9, True)


@pytest.mark.parametrize("fault", [math.nan, 1000.0])
def test_replay_under_batch_normalisation(fault):
    model = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 4))
    train(model, batches(60, {}), checks=False)
    before = copy.deepcopy(model.state_dict())
    assert replay(model, next(batches(1, {0: fault})), loss_of).samples[0] == 5
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_replay_keeps_the_class_of_a_tokenizers_output():
    from transformers import BatchEncoding

    inputs, labels = next(batches(1, {0: math.nan}))
    encoding = BatchEncoding({"inputs": inputs, "labels": labels})
    result = replay(classifier(), encoding, lambda model, batch: loss_of(model, (batch.inputs, batch.labels)))
    assert result.samples[0] == 5
