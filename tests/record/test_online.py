"""The record on W&B's server, through the real client and a stand-in on loopback."""

import gc
import shutil
import time
from pathlib import Path

import pytest

from observer import Observer, load
from observer.record import backlog
from observer.record import writer as segments
from tests.support import online
from tests.support.online import PATH
from tests.support.process import run_python
from tests.support.toys import G

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with online.serving(tmp_path_factory.mktemp("online")) as server:
        yield server


@pytest.fixture
def server(started):
    started.reset()
    return started


def record(observer, losses, run=None):
    for loss in losses:
        observer.step(loss)
        if run is not None:
            run.log({"mine": loss}, step=loss)


def fetched(server):
    """The run as the server has it, from the files that were uploaded."""
    shutil.rmtree("fetched", ignore_errors=True)
    Path("fetched/observer").mkdir(parents=True)
    for name in (name for name in server.files if name.startswith("observer")):
        Path("fetched", name).write_bytes(server.files[name])
    return load("fetched")


@pytest.mark.parametrize("with_state", [True, False])
@pytest.mark.parametrize("keeps_folder", [True, False])
def test_a_resumed_run_keeps_its_history_and_sends_nothing_twice(server, with_state, keeps_folder):
    with online.init() as run, Observer(G(), strict=True) as observer:
        record(observer, range(60), run)
        state = observer.state_dict()
    time.sleep(1) if keeps_folder else shutil.rmtree("wandb")  # a run's folder is named by the second
    with online.init(resume="must") as run, Observer(G(), strict=True) as observer:
        if with_state:
            observer.load_state_dict(state)
        record(observer, range(60, 70), run)
    for run in (load(PATH), *([load("wandb")] * keeps_folder)):
        assert (run.scalar("loss"), run.problems, run.finished) == ({n: n for n in range(70)}, [], True)
    if not keeps_folder:
        assert load("wandb").problems == ["Steps 0 to 59 are missing."] * with_state
    sent, stored = server.record_bytes()
    assert sent == stored
    assert [(row["_step"], row["mine"]) for row in server.rows if "mine" in row] == [(n, n) for n in range(70)]
    assert [row["recorder/step"] for row in server.rows if "recorder/loss" in row] == list(range(70))


@pytest.mark.parametrize("directory", [None, "elsewhere"])
def test_segments_are_sent_once_each_while_the_run_goes_on(server, monkeypatch, directory):
    monkeypatch.setattr(segments, "MAX_SEGMENT_BYTES", 20_000)
    monkeypatch.setattr(backlog, "BATCH_BYTES", 2000)
    with online.init():
        observer = Observer(G(), every=2, directory=directory, strict=True)
        record(observer, range(60))
        deadline = time.monotonic() + 60
        while sum(name.startswith("observer/") for name in list(server.files)) < 2:
            assert time.monotonic() < deadline
            time.sleep(0.05)
    assert server.record_bytes() == (sum(path.stat().st_size for path in observer.directory.iterdir()),) * 2
    assert (load(PATH).steps, load(PATH).finished) == (list(range(60)), True)

    lost = sorted(name for name in server.files if name.startswith("observer/"))[1]
    del server.files[lost]
    steps = sorted(set(range(60)) - set(fetched(server).steps))
    assert fetched(server).problems == [f"Steps {steps[0]} to {steps[-1]} are missing."]


def test_a_call_after_close_is_sent_though_its_observer_is_dropped(server):
    with online.init():
        with Observer(G(), strict=True) as observer:
            observer.log_weight_norm()
        observer.log_weight_norm()
        del observer
        gc.collect()
    assert (load(PATH).steps, load(PATH).finished) == ([0, 1], True)
    sent, stored = server.record_bytes()
    assert sent == stored


WATCHING = """
import torch
from observer import Observer
from tests.support import online
online.init()
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters())
Observer(model, optimizer).watch()
for _ in range(90):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
"""


def test_a_program_that_just_exits_loses_nothing(server):
    assert "observer could not" not in run_python(WATCHING, PYTHONPATH=str(ROOT), WANDB_SERVICE="", timeout=200).stderr
    assert (load(PATH).steps, load(PATH).finished) == (list(range(90)), True)
    assert server.rows[-1]["recorder/step"] == 89


def test_what_a_killed_attempt_left_on_a_shared_disk_is_sent_by_the_next(server, monkeypatch):
    with monkeypatch.context() as patch, online.init():
        patch.setattr(segments, "segment_seconds", lambda count, at_checkpoint: 1e9)
        observer = Observer(G(), directory="shared", strict=True)
        record(observer, range(5))
        state = observer.state_dict()
        shutil.copytree("shared", "at the kill")
    shutil.rmtree("shared"), shutil.move("at the kill", "shared"), server.files.clear()
    with online.init(resume="must"), Observer(G(), directory="shared", strict=True) as observer:
        observer.load_state_dict(state)
        record(observer, [5])
    assert (load(PATH).steps, load(PATH).problems) == (list(range(6)), [])


def test_a_requeued_run_that_starts_over_leaves_its_first_attempt_readable_on_the_server(server):
    for resume, losses in ((None, [1, 2, 3]), ("must", [4])):
        shutil.rmtree("wandb", ignore_errors=True)
        with online.init(resume=resume), Observer(G(), strict=True) as observer:
            for step, loss in enumerate(losses):
                observer.step(loss, step=step)
    run = load(PATH)
    (problem,) = run.problems
    assert (run.scalar("loss"), load(problem.rpartition(" ")[2]).scalar("loss")) == ({0: 4}, {0: 1, 1: 2, 2: 3})


@pytest.mark.parametrize("checkpoint_seconds", [None, 10, 600, 3600])
def test_a_month_has_under_a_thousand_segments(checkpoint_seconds):
    now, count = 0.0, 0
    while now < 31 * 86400:
        count += 1
        age = segments.segment_seconds(count, at_checkpoint=False)
        if checkpoint_seconds:
            checkpoints = -(-max(segments.segment_seconds(count, at_checkpoint=True), 1) // checkpoint_seconds)
            age = min(age, checkpoints * checkpoint_seconds)
        now += age
    assert 400 < count < 1000
