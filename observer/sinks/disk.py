"""Hands the events to the record."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Any

from observer.record.inlet import ACTION, Inlet
from observer.record.site import Options
from observer.records import Alert, StepRecord
from observer.sinks.base import (
    Destinations,
    Event,
    FinishedStep,
    Logged,
    Note,
    PartOfStep,
    RecordSink,
    Rewind,
    StepBegan,
    UserRow,
)
from observer.sinks.wandb_run import is_finished
from observer.trackers.wandb_files import WandbFiles


def _host_of(run: Any) -> WandbFiles | None:
    return None if run is None or run.disabled else WandbFiles(run)


class DiskSink(RecordSink):
    action = ACTION

    def __init__(self, to: Destinations) -> None:
        super().__init__(to)
        self._inlet = Inlet(Options(to.directory, to.name, to.config, to.step_key), to.errors)

    @property
    def directory(self) -> Path | None:
        """Where the record is, once it is open or resumed."""
        return self._inlet.directory

    def is_in(self, run: Any) -> bool:
        """Whether the record so far belongs to this W&B run, or like it to none."""
        return self._inlet.host == _host_of(run)

    def write(self, event: Event) -> None:
        match event:
            case StepBegan(step):
                self._follow_run()
                self._inlet.begin_step(step)
            case FinishedStep(unwritten=StepRecord() as record) | FinishedStep(record) | PartOfStep(record):
                self._inlet.add_step(record)
            case Logged(values, record) if values and record.figures:
                self._follow_run()
                self._inlet.add_call(record)
            case UserRow(numbers):
                self._inlet.add_user_row(numbers, _host_of(self.to.run))
            case Alert():
                self._follow_run()
                self._inlet.note("alert", {"alert": asdict(event)})
            case Note(kind, fields):
                self._follow_run()
                self._inlet.note(kind, fields)
            case Rewind(step):
                self._follow_run()
                self._inlet.rewind(step)

    def _follow_run(self) -> None:
        run = self.to.run
        if not is_finished(run):
            self._inlet.follow(_host_of(run))

    def batch_folder(self) -> Path:
        self._follow_run()
        return self._inlet.batch_folder()

    def flush(self) -> None:
        self._inlet.flush()

    def state_dict(self) -> dict[str, Any]:
        return self._inlet.state_dict()

    def resume(self, state: dict[str, Any], step: int, last_step: int | None) -> None:
        self._inlet.resume(state, step, last_step)

    def finish_run(self) -> None:
        self._inlet.close(for_good=False)

    def close(self) -> None:
        self._inlet.close(for_good=True)
