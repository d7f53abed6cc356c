"""Copies of the weights on real ranks."""

import time
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from observer import Observer, diagnose
from observer.record.data import TOTAL
from tests.health.causes import classifier, error, verdicts
from tests.support.ranks import on_ranks
from tests.support.versions import needs_fsdp2


def train(observed, forward, steps=8, around=lambda step: nullcontext(), after=lambda step: None, **options):
    """This rank's alerts, with batches of its own. The ranks keep in step, however slow one of them is."""
    torch.manual_seed(dist.get_rank())
    optimizer = torch.optim.Adam(observed.parameters(), 3e-3, foreach=False)
    is_alone = options.pop("alone", False)
    with (
        mock.patch("observer.measure.replicas.PATIENCE", 200.0),
        Observer(observed, optimizer, directory="run", strict=True, **options) as observer,
    ):
        for step in range(steps):
            with around(step):
                (loss := error(forward)).backward()
            observer.step(loss)
            if not is_alone:
                dist.barrier()
            optimizer.step()
            optimizer.zero_grad()
            after(step)
    if dist.get_rank() == 0:
        assert diagnose("run") == observer.alerts
    return observer.alerts


@pytest.mark.parametrize("bypassed", [True, False])
@pytest.mark.parametrize("bare", [True, False])
@on_ranks(2)
def test_ddp(bypassed, bare):
    model = DistributedDataParallel(classifier(), gradient_as_bucket_view=True)
    alerts = train(model.module if bare else model, model.module if bypassed else model)
    assert verdicts(alerts) == [("replica_drift", TOTAL, "error")] * bypassed
    assert all(alert.step == 1 and "rank 1 from rank 0" in alert.message for alert in alerts)


@on_ranks(2)
def test_the_last_bit_of_one_weight_is_found_at_a_snapshot():
    model = DistributedDataParallel(classifier())

    def after(step):
        if step == 9 and dist.get_rank():
            model.module[2].weight.data.view(torch.int32)[5, 7] += 1

    alerts = train(model, model, 14, after=after, every=10)
    assert verdicts(alerts) == [("replica_drift", "2", "error")]


@pytest.mark.parametrize("wrapped", [True, False])
@on_ranks(2)
def test_local_sgd(wrapped):
    model = DistributedDataParallel(classifier()) if wrapped else classifier()

    def average(step):
        for parameter in model.parameters() if step % 4 == 3 else ():
            dist.all_reduce(parameter.data.div_(2))

    around = (lambda step: model.no_sync()) if wrapped else (lambda step: nullcontext())
    alerts = train(model, model, around=around, after=average)
    assert [alert.severity for alert in alerts] == ["note"] * (not wrapped)


@on_ranks(2)
def test_models_that_differ_from_the_start_are_no_replicas():
    torch.manual_seed(dist.get_rank())
    assert not train(model := classifier(), model)


@on_ranks(2)
def test_an_observer_on_one_rank_alone_never_sleeps():
    model, sleep = DistributedDataParallel(classifier(nn.LayerNorm(64))), time.sleep
    time.sleep = None
    try:
        if dist.get_rank() == 0:
            assert not train(model, model.module, 12, every=4, alone=True)
    finally:
        time.sleep = sleep


@needs_fsdp2
@pytest.mark.parametrize("drifts", [True, False])
@on_ranks(4)
def test_hsdp(drifts):
    from torch.distributed.fsdp import fully_shard

    model = classifier()
    fully_shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))
    if drifts and dist.get_rank() == 3:
        model[2].bias.detach().to_local().add_(1e-4)
    alerts = train(model, model, 4)
    if dist.get_rank() == 0:
        assert verdicts(alerts) == [("replica_drift", "2", "error")] * drifts
        assert all("rank 3 from rank 1." in alert.message for alert in alerts)


@pytest.mark.parametrize("same_batches", [True, False])
@on_ranks(2)
def test_tensor_parallel(same_batches):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    split = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))
    parallelize_module(split, init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    model = nn.Sequential(split, nn.Linear(16, 4))
    alerts = train(model, model, 4, around=lambda step: nullcontext(same_batches and torch.manual_seed(step)))
    assert [alert.affected for alert in alerts] == [("0.2", "1")] * (not same_batches)
