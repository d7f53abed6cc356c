"""Runs that have no record: what is rebuilt from their W&B history."""

import math
import shutil

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from observer import Observer, load
from observer.record.metrics import named
from observer.runs.comparison import RunComparison
from observer.runs.keys import blocks_of, parse_key
from observer.signals import metric_of
from tests.runs.made import file_of, histogram, normal, offline_run, record, wandb_file
from tests.support.toys import backward, flat, mlp, train


def history_of(run):
    """The run from its file alone, away from its record."""
    return load(shutil.copy(file_of(run), "."))


def from_rows(rows, name="x"):
    return load(wandb_file(f"run-{name}.wandb", rows))


def watched(scale):
    torch.manual_seed(0)
    model = mlp(32, 64, 64, 8)
    model[2].weight.data *= scale
    with offline_run(".") as run:
        run.watch(model, log="all", log_freq=2)
        for _ in range(4):
            model.zero_grad()
            run.log({"loss": (loss := backward(model).item())})
    return load(file_of(run)), model, loss


def test_wandb_watch_runs_load_as_blocks_and_compare():
    (a, model, loss), (b, doubled, _) = watched(1), watched(2)  # the second has W&B's prefix "graph_N"
    assert a.groups == b.groups == ["total_model", "0", "2", "4"]
    assert (a.approximate, a.summary_steps("gradient"), a.scalar("loss")[3]) == (True, [1, 3], loss)
    for group, module in {"total_model": model, "2": model[2]}.items():
        raw, summary = flat(each.grad for each in module.parameters()), a.summary("gradient", group, 3)
        assert (summary.count, summary.estimated) == (len(raw), True)
        assert (summary.min, summary.max) == pytest.approx((raw.min(), raw.max()))
        assert summary.norm == pytest.approx(np.linalg.norm(raw), rel=0.05)
        assert a.series("gradient", "norm", group)[3] == pytest.approx(summary.norm)
    assert a.table("gradient", "norm").estimated.all()
    comparison = RunComparison([a, b])
    top = comparison.differences("weight")[0]
    expected = stats.ks_2samp(flat(model[2].parameters()), flat(doubled[2].parameters())).statistic
    assert (top.group, top.ks, top.rms_ratio) == ("2", pytest.approx(expected, abs=0.02), pytest.approx(2, rel=0.02))
    assert top.approximate and math.isnan(top.zero_share_change)
    assert (comparison.first_divergence, comparison.shares_norms) == (None, False)
    assert f"{b.name} is approximate" in " ".join(comparison.notes())


def test_watched_parameters_get_the_observers_block_names():
    model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 8), nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)))
    expected = list(Observer(model, strict=True).get_weight_norm("block"))
    for prefix in ("", "module.", "_orig_mod.", "graph_1", "graph_12module._orig_mod."):
        blocks = blocks_of([prefix + name for name, _ in model.named_parameters()])
        assert list(dict.fromkeys(blocks.values())) == expected
    assert set(blocks_of(["graph_10.weight", "graph_10.bias"]).values()) == {"0"}


def test_the_established_calls_come_back_at_their_steps():
    model, raw = mlp(32, 64, 8), {}
    with offline_run(".") as run, Observer(model, strict=True) as observer:
        for step in (10, 20, 30):
            model.zero_grad()
            backward(model)
            observer.log_gradient_norm(step=step)
            observer.log_weight_norm(step=step)
            run.log({"train/loss": step / 100})
            observer.log_gradients_distribution(step=step)  # after the user's row, so on the late axis
            observer.log_statistics(step=step)
            raw[step] = flat(each.grad for each in model[0].parameters())
    run = history_of(run)
    assert (run.steps, run.groups, run.problems) == ([10, 20, 30], ["total_model", "0", "2"], [])
    assert run.series("gradient", "norm", "0") == pytest.approx({s: np.linalg.norm(each) for s, each in raw.items()})
    assert run.series("gradient", "std", "0") == pytest.approx({s: each.std(ddof=1) for s, each in raw.items()})
    assert run.scalar("loss") == {10: 0.1, 20: 0.2, 30: 0.3}
    assert not run.table("gradient", "norm").estimated.any()
    assert [run.summary("gradient", "0", step).max for step in raw] == pytest.approx(
        [each.max() for each in raw.values()]
    )
    assert run.summary("gradient", "0", 30).norm == pytest.approx(np.linalg.norm(raw[30]))


@pytest.mark.parametrize("options", [{}, {"name": "critic"}, {"step_key": "train/global_step", "step_offset": 1}])
def test_the_recorders_charts_agree_with_its_record(options):
    model = mlp(32, 64, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with offline_run(".") as run, Observer(model, optimizer, every=3, strict=True, **options) as observer:
        train(observer, model, optimizer, 7)
    exact, charted = load(observer.directory), history_of(run)
    assert (charted.groups, charted.summary_steps("update")) == (exact.groups, [0, 3, 6])
    assert charted.scalar("loss") == exact.scalar("loss")
    assert charted.series("update", "ratio", "2") == exact.series("update", "ratio", "2")
    assert charted.unsigned == {"gradient", "weight", "update"}
    assert "mean" not in charted.signals["gradient"]
    comparison = RunComparison([exact, charted])
    assert (comparison.first_divergence, comparison.shares_norms) == (None, True)
    for each in comparison.differences():
        assert each.ks < 0.04 and each.wasserstein < 0.1
        assert each.rms_ratio == pytest.approx(1)
    assert "have no signs" in " ".join(comparison.notes())


@pytest.mark.parametrize("group", ["layers.0.mlp", "a/b", "weight", "total_model"])
def test_every_key_that_we_write_is_understood(group):
    written = {
        f"observer/gradient_norm/{group}": ("gradient", "norm", None),
        f"train/weight_norm/{group}": ("weight", "norm", None),
        f"statistics/gradient/{group}/median": ("gradient", "median", None),
        f"observer/weights/{group}": ("weight", "histogram", None),
        f"mine/gradients/{group}": ("gradient", "histogram", None),
        f"histogram/{group}": ("histogram", "histogram", None),
        metric_of("gradient", "clipped_norm").key(group): ("gradient", "clipped_norm", None),
        metric_of("activation_gradient", "rms").key(f"007 {group}"): ("activation_gradient", "rms", None),
        metric_of("gradient", "norm").key(group, {"after_clipping": 1}): ("gradient", "norm", "after_clipping"),
        metric_of("activation", "dead").key(group, {"activations_of_rank0": 1}): (
            "activation",
            "dead",
            "activations_of_rank0",
        ),
    }
    for key, expected in written.items():
        for meaning in map(parse_key, (key, named("critic", key))):
            assert (meaning.signal, meaning.statistic, meaning.label, meaning.group) == (*expected, group)


def test_labels_survive():
    run = from_rows([{"clipped_gradient_norm/fc": 1.0, "recorder/rank0_loss": 2.0}])
    assert (run.after_clipping, run.is_labelled("loss_of_rank0"), run.scalar("loss")) == (True, True, {0: 2.0})


def test_plain_histograms_load_in_natural_order_at_a_frameworks_step():
    row = {f"observer/gradients/layers.{number}": histogram(normal(), 16) for number in (10, 2)}
    run = from_rows([row | {"trainer/global_step": 49, "lr-Adam": 0.1}, {"val_loss": 1.0}])
    assert (run.groups, run.steps, run.scalar("lr/0")) == (["layers.2", "layers.10"], [49], {49: 0.1})


def test_two_observers_keep_their_groups_apart():
    run = from_rows([{"a/gradient_norm/fc": 1.0, "b/gradient_norm/fc": 2.0}])
    assert [run.series("gradient", "norm", group) for group in ("a/fc", "b/fc")] == [{0: 1.0}, {0: 2.0}]


@pytest.mark.parametrize(
    "values", [normal(), 1e-12 * normal(), 1 + normal() / 4, -np.abs(normal()), np.zeros(9), np.ones(9)]
)
def test_the_ks_error_is_under_the_fullest_bin(values):
    bins = histogram(values.astype(float))
    approximate = from_rows([{"observer/gradients/fc": bins}])
    (difference,) = RunComparison([record("exact", {0: {"fc": values}}), approximate]).differences()
    assert difference.ks <= (max(bins["values"]) / len(values) if values.std() else 0)
    assert difference.rms_ratio == pytest.approx(1, rel=0.01)


def test_a_logged_rms_is_not_taken_for_the_norm():
    run = from_rows([{"observer/gradients/fc": histogram(normal()), "observer/gradient_norm/fc": 1.0}])
    assert run.summary("gradient", "fc", 0).rms == pytest.approx(1, rel=0.05)


def test_malformed_histograms_are_counted_and_the_rest_kept():
    good = histogram(normal(), 4)
    rows = [good | {"bins": [math.nan] * 5}, good | {"values": [1]}, good | {"values": [1, -1, 1, 1]}, good]
    run = from_rows([{"gradients/fc.weight": each} for each in rows])
    assert (run.steps, run.problems[0][:19]) == ([3], "3 of its histograms")
