"""Every layout gives what the same model gives in one process. Each test runs on all the ranks of its layout."""

import math

import numpy as np
import pytest
import torch
import torch.distributed as dist

from observer import Observer, load
from tests.sharding.layouts import network, on_every_layout, sampled_updates, sharded_network
from tests.support.contract import assert_same_counts
from tests.support.toys import Memory

STEPS = 4


def adam(parameters):
    return torch.optim.Adam(parameters, lr=1e-3, eps=1e-3, foreach=False)


def sgd(parameters):
    """Half of the tensors have momentum."""
    parameters = list(parameters)
    groups = [{"params": parameters[:2], "momentum": 0.9}, {"params": parameters[2:]}]
    return torch.optim.SGD(groups, lr=0.02, foreach=False)


def trained(model, folder, make_optimizer=adam, **options):
    """Train on the same batches on every rank. The last has a NaN."""
    optimizer = make_optimizer(model.parameters())
    batches = torch.randn(STEPS, 8, 67, generator=torch.Generator().manual_seed(1))
    batches[-1, 0, 0] = math.nan
    with sampled_updates(), Observer(model, optimizer, every=2, directory=folder, strict=True, **options) as observer:
        for batch in batches:
            (loss := model(batch).square().mean()).backward()
            observer.step(loss)
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter.grad.mul_(0.5)
            optimizer.step()
            optimizer.zero_grad()
    return observer


@on_every_layout
def test_training_gives_the_same_record_and_alerts(layout):
    sharded = trained(sharded_network(layout), "sharded", sinks=[sink := Memory()], activations=True)
    single = trained(network(), "single", activations=True)
    alerts = [[(alert.step, alert.kind, alert.group) for alert in run.alerts] for run in (sharded, single)]
    assert alerts[0] == alerts[1] != []
    assert bool(sink.calls) == (dist.get_rank() == 0)
    if dist.get_rank() == 0:
        a, b = load(sharded.directory), load(single.directory)
        assert (a.groups, a.blocks) == (b.groups, b.blocks)
        for signal, statistics in b.signals.items():
            for statistic in {"norm", "ratio", "count", "max", "std", "adam_rms", "clipped_norm"} & set(statistics):
                if not signal.startswith("activation"):  # the two trainings round differently
                    x, y = a.table(signal, statistic), b.table(signal, statistic)
                    np.testing.assert_allclose(x.values, y.values, rtol=2e-4, err_msg=f"{signal} {statistic}")
                    np.testing.assert_array_equal(x.estimated, y.estimated)
        assert a.table("update", "norm").estimated.any()
        assert a.scalar("loss")[2] == pytest.approx(b.scalar("loss")[2], rel=1e-4)
        assert ("recorder/rank0_loss" in sink.values) == (layout in ("ddp", "fsdp1_no_shard"))
        assert "rank0_activation_rms/total_model" in sink.values


@on_every_layout
def test_sampled_updates_under_sgd_match_exact_ones(layout):
    """Here a sample's estimate rests on the gradients and the momentum too."""
    sharded = trained(sharded_network(layout), "sharded sgd", sgd)
    exact = trained(network(), "exact sgd", sgd, exact_updates=True)
    if dist.get_rank() == 0:
        actual, expected = (load(run.directory).table("update", "norm") for run in (sharded, exact))
        assert actual.estimated.any()
        np.testing.assert_allclose(actual.values[:-1], expected.values[:-1], rtol=2e-4)


class Unknown(torch.optim.SGD):
    pass


@on_every_layout
def test_folded_updates_match_exact_ones(layout):
    def unknown(parameters):
        return Unknown(parameters, lr=0.02, foreach=False)

    sharded = trained(sharded_network(layout), "sharded folds", unknown)
    exact = trained(network(), "exact folds", unknown, exact_updates=True)
    if dist.get_rank() == 0:
        actual, expected = (load(run.directory).table("update", "norm") for run in (sharded, exact))
        assert actual.estimated.any()
        np.testing.assert_allclose(actual.values[:-1], expected.values[:-1], rtol=0.01)


@on_every_layout
def test_single_calls_give_the_same_results(layout):
    """The weights are the same to the bit, so counts, medians and bins must be too."""
    results = []
    for model in (sharded_network(layout), network()):
        with torch.no_grad():
            model(torch.ones(2, 67))  # FSDP2 leaves its root gathered after this
        observer = Observer(model, sinks=[sink := Memory()], strict=True)
        observer.log_weights_distribution(40)
        statistics = observer.get_statistics("weights", "both")
        norms = [observer.get_weight_norm("both", "auto", norm_type=p) for p in (1, 2, math.inf)]
        results.append((observer.snapshot()["weight"], sink.values, statistics, norms))
    (summaries, bins, statistics, norms), expected = results
    assert list(summaries) == list(expected[0])
    for group, summary in summaries.items():
        assert_same_counts(summary, expected[0][group])
        assert statistics[group]["median"] == expected[2][group]["median"]
    for key, histogram in expected[1].items():
        assert (bins[key].counts.tolist(), bins[key].edges.tolist()) == (
            histogram.counts.tolist(),
            histogram.edges.tolist(),
        )
    torch.testing.assert_close((statistics, norms), expected[2:], rtol=1e-6, atol=1e-9)
