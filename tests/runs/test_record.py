"""The record on disk: crashes, resuming, damage, and the format that must open for good."""

import json
import random
import re
import shutil
import subprocess
import sys
import zlib
from itertools import accumulate
from pathlib import Path

import pyarrow as pa
import pytest
import torch
import wandb

from observer import Observer, RunError, Summary, load, summarize
from observer.record import storage
from tests.support.contract import check_summary
from tests.support.process import run_python
from tests.support.toys import G

FORMAT_1, FORMAT_2, FORMAT_3 = (Path(__file__).parent / f"format-{number}" for number in (1, 2, 3))


def record(observer, gradients):
    """Record steps whose gradient norms are as given."""
    for gradient in gradients:
        observer.model.zero_grad()
        observer.model((float(gradient), 0.0)).backward()
        observer.step(gradient)


def norms(source):
    return {step: round(norm) for step, norm in load(source).series("gradient", "norm").items()}


@pytest.fixture
def saved():
    with Observer(G(), directory="record", every=4, strict=True) as observer:
        record(observer, range(1, 13))
    return Path("record")


def test_a_program_that_never_closes_loses_nothing(monkeypatch):
    monkeypatch.setenv("OBSERVER_KERNELS", "portable")
    code = "import torch, observer\nwatcher = observer.Observer(torch.nn.LayerNorm(4), directory='record')\n"
    subprocess.run([sys.executable, "-c", code + "for _ in range(3): watcher.step()"], check=True, capture_output=True)
    assert (load("record").steps, load("record").finished) == ([0, 1, 2], True)


@pytest.mark.parametrize("directory", ["record", None])
def test_a_resumed_run_replaces_the_abandoned_steps(directory):
    with Observer(G(), directory=directory, every=2, strict=True) as first:
        record(first, [1, 2, 3])
        torch.save(first.state_dict(), "checkpoint.pt")
        record(first, [4, 5, 6, 7])
    with Observer(G(), directory=directory, every=2, strict=True) as second:
        second.load_state_dict(torch.load("checkpoint.pt", weights_only=True))
        record(second, [3, 2])
    assert second.directory == first.directory
    assert norms(first.directory) == {0: 1, 1: 2, 2: 3, 3: 3, 4: 2}
    run = load(first.directory)
    assert (run.summary_steps("gradient"), run.summary("gradient", "G", 4).max) == ([0, 2, 4], 2)


def test_rolling_back_within_one_process():
    with Observer(G(), directory="record", strict=True) as observer:
        record(observer, [1, 2])
        state = json.loads(json.dumps(observer.state_dict()))
        record(observer, [3, 4, 5])
        observer.load_state_dict(state)
        record(observer, [1])
    assert norms("record") == {0: 1, 1: 2, 2: 1}


def test_resuming_into_another_wandb_run_carries_the_history_and_leaves_the_old_record(tmp_path):
    with wandb.init(dir=tmp_path), Observer(G(), strict=True) as first:
        record(first, [1, 2])
        state = first.state_dict()
        record(first, [3, 4])
    with wandb.init(dir=tmp_path) as run, Observer(G(), strict=True) as second:
        second.load_state_dict(state)
        record(second, [1])
        assert second.directory.parent == Path(run.dir)
    assert (norms(first.directory), norms(second.directory)) == ({0: 1, 1: 2, 2: 3, 3: 4}, {0: 1, 1: 2, 2: 1})


def test_two_runs_get_a_directory_each():
    with Observer(G()) as a, Observer(G()) as b:
        record(a, [1]), record(b, [2])
        assert (norms(a.directory), norms(b.directory)) == ({0: 1}, {0: 2})


def everything(run):
    figures = {repr(row) for row in run.to_arrow().to_pylist()}
    steps = [(signal, step) for signal in run.signals for step in run.summary_steps(signal)]
    return figures | {(*key, group, repr(each)) for key in steps for group, each in run.summaries(*key).items()}


@pytest.mark.parametrize("name", ["*.segment", "000.journal.jsonl", "000.figures.arrows", "000.summaries.arrows"])
@pytest.mark.parametrize("harm", ["cut", "flip"])
def test_damage_never_gives_a_wrong_number_and_is_always_told(saved, name, harm):
    if name.startswith("000"):
        saved = shutil.copytree(FORMAT_1 / "record", Path("old"))
    name = next(saved.glob(name)).name
    whole, data, chance, losses = everything(load(saved)), (saved / name).read_bytes(), random.Random(0), []
    for _ in range(25):
        at = chance.randrange(1, len(data))
        (saved / name).write_bytes(data[:at] + (b"" if harm == "cut" else bytes([data[at] ^ 4]) + data[at + 1 :]))
        run = load(saved)
        left = everything(run)
        assert left <= whole
        assert left == whole or run.problems
        losses.append(1 - len(left) / len(whole))
    assert 0 < max(losses) < (0.5 if harm == "flip" else 1.01)


def test_a_newer_format_is_refused_by_name(saved):
    (segment,) = saved.iterdir()
    header, _, rest = segment.read_bytes().partition(b"\n")
    segment.write_bytes(storage.journal_line(json.loads(header)[1] | {"version": 7}) + rest)
    with pytest.raises(RunError, match="format 7"):
        load(saved)


def test_sketches_are_read_only_when_asked_for(saved, monkeypatch):
    calls, decode = [], storage.decode_summaries
    monkeypatch.setattr(storage, "decode_summaries", lambda batch: calls.append(batch) or decode(batch))
    run = load(saved)
    assert run.series("gradient", "max") == {0: 1, 4: 5, 8: 9} and not calls
    check_summary(run.summary("gradient", "G", 8), torch.tensor([9.0, 0.0]))
    assert len(calls) == 1


@pytest.mark.parametrize("most", [1, 127, 128, 2**31 - 1, 2**31, 2**53])
def test_sketches_of_any_size_come_back_from_one_batch(most):
    values = summarize(torch.tensor([-3e38, -1.0, 0.0, 1e-30, 3e38]))
    summaries = {
        "empty first": Summary(),
        "wide": values,
        "many": Summary.of_zeros(most),
        "no sketch": summarize(torch.tensor([torch.nan])),
        "small again": values + values,
        "empty last": Summary(),
    }
    found = storage.decode_summaries(storage.encode_summaries(0, "weight", summaries))
    assert {name: (each.buckets.tolist(), each.counts.tolist()) for name, each in found.items()} == {
        name: (each.buckets.tolist(), each.counts.tolist()) for name, each in summaries.items()
    }


def test_a_segment_is_read_by_its_description_alone(saved):
    (segment,) = saved.iterdir()
    steps = {"figures": set(), "summaries": set()}
    with segment.open("rb") as file:
        while line := file.readline():
            entry = json.loads(line)[1]
            if "length" not in entry:
                continue
            data = file.read(entry["length"])
            assert file.read(1) == b"\n"
            if entry["type"] == "summaries":
                steps["summaries"].update(
                    pa.ipc.read_record_batch(data, storage.SCHEMAS["summaries"])["step"].to_pylist()
                )
            elif entry["type"] == "figures":
                for differences, _ in json.loads(zlib.decompress(data[: entry["head"]])):
                    steps["figures"].update(entry["first"] + step for step in accumulate(differences))
    assert steps == {"figures": set(range(12)), "summaries": {0, 4, 8}}


def test_a_run_as_a_dataset(saved):
    rows = load(saved).to_dataset().filter(lambda row: row["statistic"] == "loss")
    assert (list(rows["step"]), list(rows["value"])) == (list(range(12)), list(range(1, 13)))


def test_what_is_not_there_is_named(saved):
    run = load(saved)
    with pytest.raises(KeyError, match="It has: 0, 4, 8"):
        run.summary("weight", "G", 5)
    with pytest.raises(KeyError, match="It has: total_model, G"):
        run.series("weight", "norm", "g")


@pytest.mark.parametrize("sample", [FORMAT_1, FORMAT_2, FORMAT_3], ids=["format 1", "format 2", "format 3"])
def test_each_format_opens_whole_and_can_be_resumed(sample):
    """These files are never to be made again: G under SGD at 0.1, resumed at step 2, with a NaN at step 3."""
    run = load(sample / "record")
    assert (run.steps, run.groups, run.problems, run.finished) == ([0, 1, 2, 3], ["total_model", "G"], [], True)
    assert run.scalar("lr/0") == dict.fromkeys(range(4), 0.1)
    assert run.series("weight", "norm") == pytest.approx({0: 5, 1: 4.5, 2: 4, 3: 3.5})
    assert run.series("update", "ratio", "G")[2] == pytest.approx(0.125)
    check_summary(run.summary("gradient", "G", 2), torch.tensor([3.0, 4.0]))
    assert (run.dataset["rows"], run.blocks["G"].size, run.alerts[0].step) == (3, 2, 3)
    assert run.alerts[0].severity == "error"
    shutil.copytree(sample / "record", "record")
    with Observer(G(), directory="record", strict=True) as observer:
        observer.load_state_dict(json.loads((sample / "state.json").read_text()))
        record(observer, [6])
    assert norms("record") == {0: 5, 1: 5, 2: 6}
    # From format 2 on, the sample's own resume from that checkpoint is now a second branch.
    others = [load(problem.rpartition(" ")[2]).steps for problem in load("record").problems]
    assert others == [[0, 1, 2, 3]] * (sample != FORMAT_1)


LIMITED = """
import resource, sys, time
import observer, pyarrow.compute
observer.load("record")
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (512 << 20),) * 2)
for name in ("tail", "old tail", "nested", "fields"):
    run = observer.load(name)
    print(len(run.steps), run.problems[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it limits memory through /proc")
def test_journals_past_a_limit_give_what_is_intact_under_a_memory_cap(saved):
    deep = b'{"type": "dataset", "profile": %s}' % (b"[" * 100_000 + b"]" * 100_000)
    lines = {"nested": b"[%d, %s]\n" % (zlib.crc32(deep), deep), "fields": storage.journal_line({"type": "rewind"})}
    for name in ("tail", "old tail", *lines):
        copy = shutil.copytree(FORMAT_1 / "record" if name == "old tail" else saved, Path(name))
        with storage.segments(copy)[-1].open("ab") as journal:
            journal.write(lines[name]) if name in lines else journal.truncate(3 << 30)
    tail, old_tail, nested, fields = run_python(LIMITED).stdout.splitlines()
    assert re.match("12 .* a line of over 32 MiB, which is the limit", tail)
    assert re.match("4 .* a line of over 32 MiB", old_tail)
    assert re.match("12 .* nested more than 64 deep", nested)
    assert re.match("12 .* damaged", fields)


@pytest.mark.parametrize("lines", [0, 1])
@pytest.mark.parametrize("old", [False, True])
def test_a_journal_that_is_cut_before_its_first_batch_says_so(saved, old, lines):
    directory = (
        shutil.copytree(FORMAT_1 / "record", Path("old"), ignore=shutil.ignore_patterns("001*")) if old else saved
    )
    (journal,) = storage.segments(directory)
    journal.write_bytes(b"".join(journal.read_bytes().splitlines(keepends=True)[:lines]))
    assert load(directory).steps == [] and load(directory).problems
