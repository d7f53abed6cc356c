"""The rules on made-up records, on records with less in them, and across a checkpoint."""

import io
import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from observer import Observer, Thresholds, diagnose, load
from observer.health import Monitor, is_rank_local
from observer.record.data import TOTAL, Figures, StepRecord
from tests.health.loops import BLOCKS, NAMES, Net, backward_times, brief, flattened, record, replay, train


def only(block, value, others=1.0):
    return np.where(np.array(NAMES) == block, value, others)


def eventful():
    """A stuck block, a spike, a runaway and then NaNs."""
    for step in range(100):
        boost = only("c", 1.5 ** max(step - 70, 0))
        gradient = math.nan if step >= 95 else only("b", 500.0 if step == 40 else 1.0)
        yield record(step, gradient=gradient, update=0.01 * boost * only("a", 0), lr=1e-3 * boost * only("a", 0))


def test_what_wrecked_the_run_comes_first():
    found = replay(eventful(), Thresholds(window=16))
    assert brief(found) == [("runaway", "c"), ("stuck_weights", "a"), ("gradient_spike", "b")]
    assert brief(found[0].consequences) == [("non_finite", TOTAL)]


def through_torch(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


def test_resuming_at_any_step_gives_the_same_alerts():
    whole, resumed = Monitor(), Monitor()
    for step in eventful():
        state, resumed = json.loads(json.dumps(resumed.state_dict(), allow_nan=False)), Monitor()
        resumed.load_state_dict(through_torch(state) if step.step % 12 == 0 else state)
        assert resumed.update(step) == whole.update(step)
    assert through_torch(whole.state_dict()) == whole.state_dict()
    assert resumed.state_dict() == whole.state_dict()


def test_state_does_not_grow():
    monitor, sizes = Monitor(), []
    for steps in (range(100), range(100, 400)):
        monitor.examine(map(record, steps))
        sizes.append(len(json.dumps(monitor.state_dict())))
    assert sizes[1] < 1.05 * sizes[0]


def test_state_from_another_window():
    records, first, second = list(eventful()), Monitor(), Monitor(Thresholds(window=20))
    for each in records[:50]:
        first.update(each)
    second.load_state_dict(first.state_dict())
    assert brief(alert for each in records[50:] for alert in second.update(each))[0] == ("runaway", "c")


@pytest.mark.parametrize(("change", "text"), [({"version": 99}, "newer"), (None, "not the state")])
def test_foreign_state(change, text):
    with pytest.raises(ValueError, match=text):
        Monitor().load_state_dict(Monitor().state_dict() | change if change else {})


def test_rewind_forgets_the_abandoned_steps():
    records, monitor = list(eventful()), Monitor()
    first = [alert for each in records for alert in monitor.update(each)]
    monitor.rewind(60)
    again = [alert for each in records[60:] for alert in monitor.update(each)]
    assert brief(again) == brief(alert for alert in first if alert.step >= 60) != []
    monitor.rewind(60)
    assert not [alert for step in range(60, 100) for alert in monitor.update(replace(records[59], step=step))]


def test_gaps_in_the_steps():
    spread = [replace(each, step=1000 + 7 * each.step) for each in eventful()]
    assert sorted(brief(flattened(replay(spread)))) == sorted(brief(flattened(replay(eventful()))))


@pytest.mark.parametrize("scale", [1e-3, 1e6])
def test_the_scale_of_the_gradient_does_not_matter(scale):
    records = (record(step, gradient=scale * only("d", 300.0 if step == 30 else 1.0)) for step in range(40))
    (found,) = replay(records)
    assert (found.step, found.kind, found.group, found.affected) == (30, "gradient_spike", "d", ("d",))


def test_one_spike_does_not_hide_a_later_one():
    found = replay(record(step, gradient=100.0 if step in (30, 130) else 1.0) for step in range(140))
    assert [alert.step for alert in found] == [30, 130]


@pytest.mark.parametrize("seed", range(3))
def test_heavy_tails_are_no_spikes(seed):
    noise = np.random.default_rng(seed).lognormal(0, 1.5, 600)
    assert not replay(record(step, gradient=value, loss=value) for step, value in enumerate(noise))


def test_leaving_a_plateau_is_no_spike():
    rise = [0.17] * 22 + [0.24, 0.35, 0.53, 1.18, 0.83, 1.67, 1.94, 1.98, 6.0, 2.48, 3.85, 12.0, 20.0, 25.0]
    assert not replay(record(step, gradient=value) for step, value in enumerate(rise))


def test_noise_that_grows_is_no_spike():
    swings = np.concatenate([np.full(36, 0.01), np.linspace(0.05, 0.2, 12)]) * (-1) ** np.arange(48)
    assert not replay(record(step, loss=loss) for step, loss in enumerate([*2.2 * np.exp(swings), 4.0]))


@pytest.mark.parametrize(
    ("gradients", "found"),
    [
        ({30: 30.0}, []),
        ({30: 30.0, 32: 30.0}, []),
        ({30: 30.0, 31: 30.0}, [(31, TOTAL)]),
        ({30: 100.0}, [(30, TOTAL)]),
        ({30: np.array([1, 1, 800, 1])}, [(30, "c")]),
    ],
)
def test_one_hard_batch_is_no_spike(gradients, found):
    usual = np.array([1, 1, 0.05, 1])
    alerts = replay(record(step, gradient=usual * gradients.get(step, 1)) for step in range(40))
    assert [(alert.kind, alert.step, alert.group) for alert in alerts] == [("gradient_spike", *each) for each in found]


def test_an_embeddings_lone_rise_is_no_spike():
    blocks, usual = (replace(BLOCKS[0], kind="Embedding"), *BLOCKS[1:]), np.array([0.05, 1, 1, 1])
    rises = {30: np.array([800, 1, 1, 1])}
    assert not replay(record(step, gradient=usual * rises.get(step, 1), blocks=blocks) for step in range(40))


def test_a_runaway_is_not_laid_to_a_block_that_barely_moves():
    usual, later = np.array([1e-5, 0.1, 0.1, 0.1]), np.array([1e-2, 4.0, 0.1, 0.1])
    assert brief(replay(record(step, update=usual if step < 20 else later) for step in range(25))) == [("runaway", "b")]


def test_loss_spike_alone():
    assert brief(replay(record(step, **({"loss": 3.0} if step == 30 else {})) for step in range(40))) == [
        ("loss_spike", TOTAL)
    ]


def test_loss_around_zero_has_no_spikes():
    assert not replay(record(step, loss=50.0 if step == 90 else (-1.0) ** step) for step in range(100))


def test_log_calls_between_the_recorders_steps_change_nothing():
    stray = StepRecord(0, {}, {("gradient", "norm"): Figures.of({"a": math.nan, "other": 1e9})}, blocks=BLOCKS)
    mixed = [each for own in eventful() for each in (own, replace(stray, step=own.step))]
    assert replay(mixed) == replay(eventful())


NUMBERS = st.sampled_from([0.0, 1e-300, 1e-9, 0.01, 1.0, 1.0, 1.0, 1e3, 1e300, math.inf, math.nan])
FIGURES = st.dictionaries(st.sampled_from([TOTAL, *NAMES]), NUMBERS).map(Figures.of)
KEYS = [(signal, "norm") for signal in ("gradient", "weight", "update")]
KEYS += [
    ("gradient", "rms_over_eps"),
    ("update", "unchanged"),
    *(("activation", each) for each in ("dead", "nans", "rms")),
]
STEPS = st.tuples(
    st.dictionaries(st.sampled_from(["loss", "lr/0", "lr/1", "loss_scale"]), NUMBERS),
    st.dictionaries(st.sampled_from(KEYS), FIGURES),
    st.booleans(),
    st.integers(1, 4),
)


@given(st.lists(STEPS, max_size=8), st.booleans())
def test_any_numbers_are_taken_and_ranks_agree(steps, described):
    """Ranks differ in their loss and activations, and must still agree on all that asks for a snapshot."""
    limits = Thresholds(window=4, min_history=1, patience=2, idle_steps=2)
    ours, theirs, step = Monitor(limits), Monitor(limits), 0
    for scalars, figures, skipped, repeats in [({}, record(0).figures, False, 3), *steps]:
        for step in range(step + 1, step + 1 + repeats):  # noqa: B020
            own = StepRecord(step, scalars | {"skipped": float(skipped)}, figures, blocks=BLOCKS * described)
            shared = {key: each for key, each in figures.items() if key[0] != "activation"}
            other = replace(own, scalars=own.scalars | {"loss": 1.0}, figures=shared)
            kinds = [
                {alert.kind for alert in alerts if not is_rank_local(alert.kind)}
                for alerts in (ours.update(own), theirs.update(other))
            ]
            assert kinds[0] == kinds[1]
    json.dumps(ours.state_dict(), allow_nan=False)


def log_calls(model, steps, before=lambda step: None, scaler=None, **options):
    optimizer, scaler = torch.optim.Adam(model.parameters()), scaler or torch.amp.GradScaler("cpu", enabled=False)
    with Observer(model, directory="record", strict=True) as observer:
        for step in range(steps):
            before(step)
            with torch.autocast("cpu", torch.float16, enabled=scaler.is_enabled()):
                scaler.scale(model.loss()).backward()
            observer.log_gradient_norm(**options)
            observer.log_weight_norm(**options)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return diagnose("record")


@pytest.mark.parametrize("options", [{}, {"strategy": "all"}, {"strategy": "block"}, {"norm_type": 1}])
def test_healthy_run_of_log_calls_under_a_scaler(options):
    assert not log_calls(Net(), 50, scaler=torch.amp.GradScaler("cpu", 2.0**28, growth_interval=12), **options)


@pytest.mark.parametrize(("strategy", "group"), [("both", "layers.1"), ("block", "layers.1"), ("all", TOTAL)])
@pytest.mark.parametrize("steps", [4, 8])
def test_nan_in_a_run_of_log_calls(strategy, group, steps):
    model = Net()

    def before(step):
        model.taps = {1: backward_times(math.nan)} if step == 3 else {}

    (found,) = log_calls(model, steps, before, strategy=strategy)
    assert (found.step, found.kind, found.group) == (3, "non_finite", group)


@pytest.mark.filterwarnings("ignore::observer.AlertWarning")
@pytest.mark.parametrize("faulty", [False, True])
def test_run_read_from_wandb_history(wandb_run, faulty):
    model = Net()

    def before(step):
        model.taps = {1: backward_times(math.nan)} if faulty and step == 45 else {}

    train(model, torch.optim.Adam(model.parameters()), 50, before=before, directory="elsewhere")
    folder = Path(wandb_run.dir).parent
    wandb_run.finish()
    shutil.rmtree(folder / "files" / "observer")
    assert not load(folder).blocks
    assert brief(diagnose(folder)) == [("non_finite", "layers.1")] * faulty


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"window": 8}, "twice `min_history`"),
        ({"window": 10**9}, "up to 1024"),
        ({"patience": 2.5}, "`patience` must be a whole number"),
        ({"idle_steps": True}, "`idle_steps`"),
        ({"dead_share": 75}, "`dead_share` must be a share"),
        ({"spike_factor": math.nan}, "`spike_factor`"),
        ({"spike_factor": 1e200}, "at most 1e"),
        ({"eps_ratio": "1"}, "`eps_ratio`"),
        ({"ignore": ["dead"]}, "dead_units"),
        ({"ignore": None}, "no kind of finding"),
    ],
)
def test_bad_thresholds(options, text):
    with pytest.raises(ValueError, match=text):
        Thresholds(**options)
