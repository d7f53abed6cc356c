"""Several runs and branches in one directory: each can be read, and none is mixed with another."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from observer import Observer, RunError, load
from observer.record import storage
from observer.runs.collection import expand
from tests.cli.running import observer as command
from tests.record.attempts import attempt, contents, losses, others
from tests.runs.made import offline_run
from tests.support.toys import G

FORMAT_1 = Path(__file__).parents[1] / "runs" / "format-1"


@pytest.mark.parametrize("directory", [None, "record"])
def test_two_branches_from_one_checkpoint(directory):
    place, state = attempt(range(4), checkpoints=[3], directory=directory)
    attempt([30, 40], state, directory=directory)
    attempt([31], state, directory=directory)
    steps, (problem,) = losses(place)
    assert (steps, others(place)) == ([0, 1, 2, 31], [[0, 1, 2, 30, 40]])
    assert "another branch of this run, up to step 4" in problem


def test_two_branches_at_the_same_time_and_their_resumes():
    _, state = attempt(range(3), checkpoints=[2], directory="record")
    with Observer(G(), directory="record", strict=True) as a, Observer(G(), directory="record", strict=True) as b:
        a.load_state_dict(state)
        b.load_state_dict(state)
        for loss in (20, 30):
            a.step(loss)
            b.step(loss + 1)
        state = a.state_dict()
    attempt([40], state, directory="record")
    assert (losses("record")[0], others("record")) == ([0, 1, 20, 30, 40], [[0, 1, 21, 31]])


def test_a_job_that_is_requeued_before_its_first_checkpoint():
    attempt([1, 2, 3], directory="record")
    before = contents("record")
    attempt([4], directory="record")
    with Observer(G(), directory="record", strict=True) as third:
        third.step(5, step=7)
    assert (losses("record")[0], others("record")) == ([5], [[4], [1, 2, 3]])
    assert before.items() < contents("record").items()
    assert expand(".") == [[Path("record")]]  # A sweep counts one run.
    for name in ("show", "diagnose"):
        assert min(before) in command(name, "record").stdout


def test_a_branch_takes_only_its_own_history_along():
    attempt([7, 8, 9], directory="record")
    _, state = attempt(range(3), checkpoints=[2], directory="record")
    attempt([20], state, directory="elsewhere")
    assert losses("elsewhere") == ([0, 1, 20], [])


@pytest.mark.parametrize("harm", ["header", "all", "newer"])
def test_a_record_that_cannot_be_read_stops_no_job(harm):
    attempt([1, 2], directory="record")
    (segment,) = Path("record").iterdir()
    header, _, rest = segment.read_bytes().partition(b"\n")
    newer = storage.journal_line(json.loads(header)[1] | {"version": 7})
    segment.write_bytes({"header": b"?\n" + rest, "all": b"?" * 99, "newer": newer + rest}[harm])
    before = segment.read_bytes()
    attempt([3], directory="record")
    steps, (problem,) = losses("record")
    assert (steps, segment.read_bytes()) == ([3], before)
    assert problem.endswith(str(segment.resolve()))
    if harm == "header":
        assert others("record") == [[1, 2]]
    if harm == "newer":
        with pytest.raises(RunError, match="format 7"):
            load(segment)


def test_a_new_run_beside_a_record_of_format_1():
    shutil.copytree(FORMAT_1 / "record", "record")
    attempt([3], directory="record")
    steps, (problem,) = losses("record")
    assert (steps, load(problem.rpartition(" ")[2]).steps) == ([3], [0, 1, 2, 3])


def test_the_few_steps_that_a_resume_replaces_are_no_news_and_can_be_read():
    _, state = attempt(range(6), checkpoints=[3], directory="record")
    segment = min(Path("record").iterdir())
    attempt([30], state, directory="record")
    assert (losses("record"), losses(segment)[0]) == (([0, 1, 2, 30], []), list(range(6)))


@pytest.mark.parametrize(("crashes", "saves_again"), [(False, False), (True, True), (True, False)])
def test_many_replaced_steps_are_named_unless_a_crash_cost_them(crashes, saves_again):
    with suppress(ZeroDivisionError), Observer(G(), directory="record", strict=True) as observer:
        observer.step(1)
        state = observer.state_dict()
        for _ in range(25):
            observer.step(1)
        if saves_again:
            observer.state_dict()
        if crashes:
            raise ZeroDivisionError
    attempt([2], state, directory="record")
    assert (losses("record")[0], others("record")) == ([1, 2], [[1] * 26] * (saves_again or not crashes))


def test_a_second_training_that_counts_from_0_again_does_not_hide_the_first():
    with Observer(G(), directory="record", strict=True) as observer:
        for loss, steps in ((1, 25), (2, 3)):
            for step in range(steps):
                observer.step(loss, step=step)
    assert (losses("record")[0], others("record")) == ([2] * 3, [[1] * 25])


def test_a_wandb_run_gets_only_its_own_record():
    attempt([1, 2], directory="record")
    with offline_run(".") as run, Observer(G(), directory="record", strict=True) as observer:
        observer.step(3, step=5)
    assert losses(Path(run.dir, "observer")) == ([3], [])
    assert (losses("record")[0], others("record")) == ([3], [[1, 2]])


@pytest.mark.filterwarnings("ignore::observer.AlertWarning")
def test_each_run_keeps_its_own_batches():
    for value in (1.0, 2.0):
        with Observer(G(), directory="record", strict=True) as observer:
            observer.model((torch.nan, 0.0)).backward()
            observer.step(torch.nan, batch=torch.tensor(value))
    shutil.move("record", "moved")
    assert [load(path).batch(0).item() for path in storage.segments(Path("moved"))] == [1, 2]
