"""Folders that vanish, and disks that are full, slow or closed to us."""

import errno
import os
import shutil
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from observer import Observer, ObserverWarning, load
from observer.record import backlog, inlet, worker, writer
from observer.record.data import Figures, StepRecord
from tests.record.attempts import attempt, losses, new_inlet, step
from tests.runs.made import offline_run
from tests.support.toys import G


def steps(observer, numbers):
    for loss in numbers:
        observer.step(loss)


@contextmanager
def failing_disk(number=errno.ENOSPC, *, directories=False, below=""):
    """Each write gets half-way. With `directories`, no directory can be made either."""
    write_at = writer.write_at

    def refuse(*_, **__):
        raise OSError(number, os.strerror(number))

    def write_half(path, offset, parts):
        if not path.is_relative_to(Path(below).resolve()):
            return write_at(path, offset, parts)
        data = b"".join(parts)
        write_at(path, offset, [data[: len(data) // 2]])
        return refuse()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "write_at", write_half)
        if not below:
            patch.setattr(os, "link", refuse)
            patch.setattr(shutil, "copyfile", refuse)
        if directories:
            patch.setattr(Path, "mkdir", refuse)
        yield


@contextmanager
def stalled_disk():
    """No write returns. Gives an event that is set once one has begun."""
    write_at = writer.write_at
    has_begun = threading.Event()
    is_back = threading.Event()

    def stall(*arguments):
        has_begun.set()
        assert is_back.wait(60), "the training waited for the disk"
        write_at(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "write_at", stall)
        try:
            yield has_begun
        finally:
            is_back.set()


@pytest.mark.parametrize("directory", [None, "record"])
@pytest.mark.parametrize("closes_segments", [False, True])
@pytest.mark.parametrize("loss", ["folder", "segment", "contents"])
def test_recording_goes_on_after_a_deletion(directory, closes_segments, loss):
    with Observer(G(), directory=directory, config={"seed": 1}, strict=True) as observer:
        steps(observer, range(6))
        if closes_segments:
            observer.state_dict()
        load(observer.directory)
        (segment,) = observer.directory.iterdir()
        if loss == "contents":
            segment.write_bytes(b"")
        else:
            shutil.rmtree(segment.parent) if loss == "folder" else segment.unlink()
        steps(observer, range(6, 9))
    run = load(observer.directory)
    assert (run.steps, run.problems[-1], run.finished) == ([6, 7, 8], "Steps 0 to 5 are missing.", True)
    assert (run.config, list(run.blocks)) == ({"seed": 1}, ["G"])


def test_a_step_whose_later_part_alone_is_left_is_listed():
    record = new_inlet()
    step(record, 0)
    record.flush()
    shutil.rmtree("record")
    record.add_step(StepRecord(0, figures={("update", "norm"): Figures.of({"total_model": 1.0})}))
    step(record, 1)
    record.close(for_good=True)
    assert losses("record") == ([1], ["Step 0 is missing."])


def test_a_deleted_record_among_the_files_of_a_wandb_run_goes_on():
    with offline_run("."), Observer(G(), strict=True) as observer:
        steps(observer, range(3))
        load(observer.directory)
        shutil.rmtree(observer.directory)
        steps(observer, [3])
    assert losses("wandb") == ([3], ["Steps 0 to 2 are missing."])


@pytest.mark.parametrize("is_held", [True, False])
@pytest.mark.parametrize(("directory", "directories"), [(None, True), (None, False), ("record", True)])
@pytest.mark.parametrize("start", [0, 2])
def test_a_full_disk_warns_once_and_loses_only_what_memory_cannot_hold(
    start, directory, directories, is_held, monkeypatch
):
    if not is_held:
        monkeypatch.setattr(backlog, "MAX_BYTES", 0)
    with pytest.warns(ObserverWarning) as caught, Observer(G(), directory=directory, every=1) as observer:
        steps(observer, range(start))
        observer.state_dict()
        with failing_disk(directories=directories):
            for loss in range(start, 5):
                observer.step(loss)
                observer.state_dict()
        observer.step(5)
    assert sum("No space left" in str(each.message) for each in caught) == 1
    gap = [*range(start), 5], [f"Steps {start} to 4 are missing."]
    assert losses(observer.directory) == ((list(range(6)), []) if is_held else gap)
    assert len(list(Path().glob("observer-runs/*"))) == (directory is None)


@pytest.mark.parametrize("is_back", [True, False])
def test_a_disk_that_is_full_during_a_resume_gets_the_history_later(is_back):
    _, state = attempt(range(4), checkpoints=[3], directory="first")
    with pytest.warns(ObserverWarning), Observer(G(), directory="second", every=1) as observer:
        observer.load_state_dict(state)
        with failing_disk():
            observer.step(30)
            state = observer.state_dict()
            if not is_back:
                observer.close()
    attempt([40], state, directory="second")
    assert losses("second") == (([0, 1, 2, 30, 40], []) if is_back else ([0, 1, 2, 40], ["Step 3 is missing."]))


def test_strict_raises_the_writers_error_to_the_caller():
    observer = Observer(G(), directory="record", strict=True)
    with failing_disk(), pytest.raises(OSError, match="No space left"), observer:
        observer.step(0)


@pytest.mark.parametrize("how", ["below a file", "read-only", "read-only later"])
def test_a_directory_that_we_may_not_write_to_gives_way_to_another(how):
    Path("file").touch()
    directory = "file/record" if how == "below a file" else "record"
    with pytest.warns(ObserverWarning) as caught, Observer(G(), directory=directory) as observer:
        if how == "read-only later":
            observer.step(0)
            observer.state_dict()
        with failing_disk(errno.EROFS, below="record"):
            steps(observer, range(how == "read-only later", 3))
            state = observer.state_dict()
            observer.close()
    (other,) = Path("observer-runs").resolve().iterdir()
    assert sum(f"Its record is in {other}." in str(each.message) for each in caught) == 1
    assert losses(other) == ([0, 1, 2], [])
    if how != "read-only later":
        assert losses(*attempt([3], state, directory="next")) == ([0, 1, 2, 3], [])


@pytest.mark.parametrize("directory", [None, "record"])
def test_no_step_or_call_waits_for_the_disk(directory):
    with Observer(G(), directory=directory, every=2, strict=True) as observer, stalled_disk():
        for loss in range(5):
            observer.step(loss, batch=[])
            observer.log_weight_norm()
    assert losses(observer.directory) == (list(range(5)), [])


def test_a_long_stall_drops_steps_and_lists_them(monkeypatch):
    monkeypatch.setattr(inlet, "MAX_WAITING_BYTES", 10_000)
    monkeypatch.setattr(inlet, "STALL_SECONDS", 0)
    record = new_inlet()
    with stalled_disk() as has_begun, pytest.warns(ObserverWarning, match="too slow") as caught:
        step(record, 0)
        assert has_begun.wait(60)
        for number in range(1, 100):
            step(record, number)
        assert record._worker._jobs.qsize() < 25
    record.flush()
    step(record, 100)
    record.close(for_good=True)
    *kept, last = load("record").steps
    assert (len(caught), kept, last) == (1, list(range(len(kept))), 100)
    assert load("record").problems == [f"Steps {len(kept)} to 99 are missing."]


def test_a_checkpoint_and_close_give_up_on_a_disk_that_never_answers(monkeypatch):
    with pytest.warns(ObserverWarning) as caught, monkeypatch.context() as patch, stalled_disk() as has_begun:
        patch.setattr(worker, "PATIENCE_SECONDS", 0.05)
        patch.setattr(worker, "CLOSING_SECONDS", 0.05)
        with Observer(G(), directory="record") as observer:
            steps(observer, range(2))
            assert has_begun.wait(60)
            state = observer.state_dict()
    assert sum("has not answered" in str(each.message) for each in caught) == 1
    assert load("record").finished
    assert losses(*attempt([2], state, directory="record")) == ([0, 1, 2], [])
