"""Reads a record's directory. Whatever is intact is kept, and the rest is named in `Run.problems`."""

from __future__ import annotations

import re
import zlib
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from operator import index
from pathlib import Path
from typing import Any

import pyarrow as pa

from observer.health import kind_of
from observer.record import batch_files, storage
from observer.record.attempts import Attempts
from observer.record.data import SCALAR, Alert, Block, Figures
from observer.record.metrics import LABELS
from observer.runs.branches import Replaced, other_runs
from observer.runs.keys import USER_SCALARS, is_axis
from observer.runs.run import Progress, Run, RunError, no_progress
from observer.summary import Summary

_EMPTY_STREAM = 2048  # bytes that a stream of format 1 has before its first batch, at most
MAX_GAPS = 1000  # that are listed one by one
ABRUPT_END = "The record ends abruptly, and may lack its last steps: the run was killed, or is still going."


@dataclass(frozen=True)
class _Batch:
    """Where the journal says that a batch is."""

    path: Path
    stream: str
    offset: int
    length: int
    crc: int

    def is_in_file(self) -> bool:
        return self.path.is_file() and 0 <= self.offset <= self.offset + self.length <= self.path.stat().st_size

    def read(self) -> Any:
        """The batch; None if it is cut off or damaged."""
        if not self.is_in_file():
            return None
        with self.path.open("rb") as file:
            file.seek(self.offset)
            data = file.read(self.length)
        if zlib.crc32(data) != self.crc:
            return None
        return pa.ipc.read_record_batch(pa.py_buffer(data), storage.SCHEMAS[self.stream])


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


def _read_summaries(batches: list[_Batch], what: str, problems: list[str]) -> dict[str, Summary]:
    summaries: dict[str, Summary] = {}
    for batch in batches:
        data = batch.read()
        if data is not None:
            summaries |= storage.decode_summaries(data)
        elif (problem := f"The {what} are damaged in {batch.path.name}.") not in problems:
            problems.append(problem)
    return summaries


class _Replay:
    """The state of a record after the journal entries read so far."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.header: dict[str, Any] = {}
        self.figures: dict[tuple[str, str], list[tuple[int, Figures]]] = defaultdict(list)
        self.summaries: dict[tuple[str, int], list[_Batch]] = defaultdict(list)
        self.layouts: list[tuple[int, tuple[Block, ...]]] = []
        self.alerts: list[Alert] = []
        self.dataset: dict[str, Any] | None = None
        self.config: dict[str, Any] = {}
        self.expected: dict[str, set[int]] = defaultdict(set)  # steps that the "recorder" or the "calls" had
        self.lost: list[tuple[int, int]] = []  # the first and last step of stretches that the writer dropped
        self.checkpoint: int | None = None  # the last step before the attempt's latest `state_dict()`
        self.is_stopped = False  # whether an exception ended the attempt
        self.batch_folders: list[Path] = []  # the latest first
        self.problems: list[str] = []
        self.finished = False
        self._names: dict[str, tuple[str, ...]] = {}

    def read_segment(self, segment: Path, on_figures: Callable[[int], object]) -> None:
        """Replay one segment, telling `on_figures` how far into its file the figures have been read."""
        paths = {stream: storage.stream_path(segment, stream) for stream in storage.SCHEMAS}
        lost: dict[str, list[int]] = defaultdict(list)
        listed_bytes, is_damaged, self.finished = dict.fromkeys(paths, 0), False, False
        try:
            for entry in storage.read_journal(segment):
                try:
                    if entry is None:
                        is_damaged = True
                    elif (stream := entry["type"]) in paths:
                        batch = _Batch(
                            paths[stream], stream, *(index(entry[key]) for key in ("offset", "length", "crc"))
                        )
                        listed_bytes[stream] = batch.offset + batch.length
                        lost[stream] += self._add_batch(batch, entry)
                        on_figures(listed_bytes["figures"])
                    else:
                        self._apply(entry)
                except RunError:
                    raise
                except (AttributeError, LookupError, TypeError, ValueError, pa.ArrowException):
                    is_damaged = True  # the checksum is right, but the fields are not
        except storage.LimitError as error:
            self.problems.append(f"{segment.name} has {error}, which is the limit; the rest of it was left out.")
        if is_damaged or not _size(segment):
            self.problems.append(f"{segment.name} has damaged or cut-off lines; what they list is missing.")
        for stream, path in paths.items():
            if steps := lost[stream]:
                span = f"between steps {min(steps)} and {max(steps)}"
                self.problems.append(f"{path.name} is cut off or damaged: {stream} {span} are missing.")
            elif path != segment and _size(path) > (listed_bytes[stream] or _EMPTY_STREAM):
                rest = _size(path) - listed_bytes[stream]
                self.problems.append(f"The last {rest} bytes of {path.name} are not in the journal, and were left out.")

    def _add_batch(self, batch: _Batch, entry: dict[str, Any]) -> list[int]:
        """Take a batch in; if it is lost, return the steps at its ends."""
        if batch.stream == "summaries":
            if not batch.is_in_file():
                return [index(entry["step"])]
            self.summaries[str(entry["signal"]), index(entry["step"])].append(batch)
            return []
        if (data := batch.read()) is None:
            return [index(entry["first"]), index(entry["last"])]
        for step, signal, statistic, figures in storage.decode_figures(data, self._names):
            self.figures[signal, statistic].append((step, figures))
        return []

    def _apply(self, entry: dict[str, Any]) -> None:
        match entry["type"]:
            case "header":
                if entry["version"] > storage.VERSION:
                    raise RunError(
                        f"{self.directory} is in record format {entry['version']}, and this torch-observer reads "
                        f"formats up to {storage.VERSION}. Upgrade torch-observer."
                    )
                self.header = entry
            case "blocks":
                blocks = tuple(map(storage.decode_block, entry["blocks"]))
                if not self.layouts or self.layouts[-1][1] != blocks:  # each segment repeats them
                    self.layouts.append((index(entry["step"]), blocks))
            case "expected":
                for source, steps in entry["steps"].items():
                    self.expected[source].update(map(index, steps))
            case "alert":
                default = {"severity": kind_of(entry["alert"]["kind"]).severity}  # format 1 has none
                self.alerts.append(storage.decode_alert(default | entry["alert"]))
            case "dataset":
                self.dataset = entry["profile"]
            case "batches":
                folder = Path(entry["folder"])
                # The record may have been moved since, with the batches inside it.
                inside = self.directory / batch_files.FOLDER
                self.batch_folders[:0] = [inside if folder.name == inside.name else inside / folder.name, folder]
            case "lost":
                self.lost.append((index(entry["first"]), index(entry["last"])))
            case "stopped":
                self.is_stopped = True
            case "checkpoint":
                self.checkpoint = index(entry["step"])
            case "config":
                self.config = entry["config"]
            case "rewind":
                self.rewind(index(entry["step"]))
            case "end":
                self.finished = True

    def rewind(self, step: int) -> None:
        for rows in self.figures.values():
            rows[:] = [row for row in rows if row[0] < step]
        for key in [key for key in self.summaries if key[1] >= step]:
            del self.summaries[key]
        self.layouts = [layout for layout in self.layouts if layout[0] < step]
        for steps in self.expected.values():
            steps -= {later for later in steps if later >= step}
        self.alerts = [alert for alert in self.alerts if alert.step < step]
        self.lost = [(first, min(last, step - 1)) for first, last in self.lost if first < step]

    def was_cut_short_at(self, step: int) -> bool:
        """Whether the attempt crashed with no checkpoint from `step` on. A resume then replaces the rest by rights."""
        has_crashed = self.is_stopped or not self.finished
        return has_crashed and (self.checkpoint is None or self.checkpoint < step)

    def steps_from(self, first: int) -> list[int]:
        """The steps that have figures, from one on."""
        return sorted({step for rows in self.figures.values() for step, _ in rows if step >= first})

    def gaps(self) -> Iterator[tuple[int, int]]:
        """The first and last step of each stretch that the run had and the record lacks."""
        yield from self.lost
        for source, expected in self.expected.items():
            lists = [self.figures[SCALAR, ""]] if source == "recorder" else self.figures.values()
            present = sorted({step for rows in lists for step, _ in rows})
            missing = sorted(expected.difference(present))
            ends = {(present[at - 1] + 1 if (at := bisect_left(present, step)) else 0): step for step in missing}
            yield from ends.items()


def _users_scalars(rows: list[tuple[int, Figures]], taken: set[str]) -> list[tuple[int, Figures]]:
    """The numbers of the user's own `wandb.log`. A loss or a rate also stands in where the recorder has none."""
    keys = {key for _, figures in rows for key in figures.groups}
    names = {key: [key] for key in keys - taken if not is_axis(key)}
    for name in USER_SCALARS.keys() - taken:
        if key := next((key for key in USER_SCALARS[name] if key in keys), None):
            names |= {name: []} if name in keys else {}
            names[key] = list(dict.fromkeys([key, name]))
    shared: dict[tuple[str, ...], tuple[str, ...]] = {}
    renamed = (
        (step, Figures.of({name: value for key, value in row.items() for name in names.get(key, ())}))
        for step, row in rows
    )
    return [
        (step, Figures(shared.setdefault(row.groups, row.groups), row.values)) for step, row in renamed if row.groups
    ]


def record_name(run_name: str, folder: str) -> str:
    """The name of the record in a W&B run's files/observer, or in files/observer-{name} for a named Observer."""
    return run_name + re.sub(r"^observer(-|$)|^", "/", folder, count=1).rstrip("/")


def _joined(gaps: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Stretches of steps in order, with those that touch made one."""
    joined: list[tuple[int, int]] = []
    for first, last in sorted(gaps):
        if joined and first <= joined[-1][1] + 1:
            joined[-1] = joined[-1][0], max(joined[-1][1], last)
        else:
            joined.append((first, last))
    return joined


def _replay_chain(replay: _Replay, attempts: Attempts, last: str, progress: Progress) -> list[Replaced]:
    """Replay the attempts that led to `last`. Gives those that lost more steps than an ordinary resume replaces."""
    chain = attempts.chain(last)
    segments = {name: attempts.segments.get(name, []) for name, _ in chain}
    if (old := segments.get("")) and len(old) < (count := storage.segment_order(old[-1])[1] + 1):
        replay.problems.append(f"Of {count} segments, only {len(old)} have a journal; the others are missing.")
    sizes = [_size(storage.stream_path(path, "figures")) for paths in segments.values() for path in paths]
    starts = accumulate(sizes, initial=0)
    total = sum(sizes)
    replaced = []
    previous = None
    for attempt, first_step in chain:
        if first_step is not None:
            steps = [] if replay.was_cut_short_at(first_step) else replay.steps_from(first_step)
            if previous is not None and len(steps) > storage.FEW_STEPS:
                replaced.append(Replaced(previous, steps[0], steps[-1]))
            replay.rewind(first_step)
        replay.checkpoint = None
        replay.is_stopped = False
        if attempt != last and not attempts.is_readable(attempt):
            replay.problems.append(f"{segments[attempt][0].name} is in a newer format. Upgrade torch-observer.")
            continue
        for path, start in zip(segments[attempt], starts, strict=False):
            replay.read_segment(path, lambda done: progress(start + done, total))  # noqa: B023
            previous = attempt
    return replaced


def read_record(
    directory: Path,
    name: str = "",
    progress: Progress = no_progress,
    earlier: Sequence[Path] = (),
    *,
    segment: Path | None = None,
) -> Run:
    """The newest run in a record's directory, called `name` if it has none. No sketch is read until it is asked for.

    `earlier` names further directories with attempts at the same run. With `segment`, the run is read as the attempt
    that wrote this file left it.
    """
    segments = [path for folder in (*earlier, directory) for path in storage.segments(folder.resolve())]
    longest = {path.name: path for path in sorted(segments, key=_size)}
    attempts = Attempts(longest.values())
    if not longest or (segment is not None and storage.attempt_of(segment) not in attempts.segments):
        raise RunError(f"{directory} holds no record.")
    last = attempts.newest() if segment is None else storage.attempt_of(segment)
    replay = _Replay(directory.resolve())
    replaced = _replay_chain(replay, attempts, last, progress)
    logged = replay.figures.pop((SCALAR, storage.LOGGED), [])
    has_steps = any(replay.figures.values()) or bool(replay.summaries)
    if not (replay.finished or replay.problems or has_steps):
        replay.problems.append("The record has no step: it has just begun, or was cut off before its first batch.")
    gaps = _joined(replay.gaps())
    for first, end in gaps[:MAX_GAPS]:
        replay.problems.append(f"Step {end} is missing." if first == end else f"Steps {first} to {end} are missing.")
    if len(gaps) > MAX_GAPS:
        replay.problems.append(
            f"{len(gaps) - MAX_GAPS:,} further gaps lie between steps {gaps[MAX_GAPS][0]} and {gaps[-1][1]}."
        )
    if has_steps and not replay.finished:
        replay.problems.append(ABRUPT_END)
    replay.problems += other_runs(attempts, last, replaced)
    taken = {scalar for groups in {row.groups for _, row in replay.figures[SCALAR, ""]} for scalar in groups}
    summaries: dict[str, dict[int, Any]] = defaultdict(dict)
    for (signal, step), batches in replay.summaries.items():
        summaries[signal][step] = partial(
            _read_summaries, batches, f"{signal} summaries of step {step}", replay.problems
        )
    return Run(
        replay.header.get("name") or name or replay.directory.name,
        str(segment or directory),
        {key: rows for key, rows in replay.figures.items() if rows},
        dict(summaries),
        replay.layouts,
        alerts=replay.alerts,
        dataset=replay.dataset,
        config=replay.config,
        _batch_folders=replay.batch_folders,
        problems=replay.problems,
        finished=replay.finished,
        step_key=replay.header.get("step_key"),
        _logged=_users_scalars(logged, taken | set(LABELS)),
    )
