"""A saved run, whatever it was read from."""

from __future__ import annotations

import difflib
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from observer.credentials import masked
from observer.record import batch_files
from observer.record.data import SCALAR, TOTAL, Alert, Block, Figures, StepRecord
from observer.record.metrics import EVIDENCE, VALUE
from observer.record.profiles import without_text
from observer.summary import Floats, Ints, Summary

if TYPE_CHECKING:
    import datasets

    from observer.runs.keys import Meaning

Rows = Sequence[tuple[int, Figures]]  # by step; where two give the same figure, the later one holds
SummaryReader = Callable[[], Mapping[str, Summary]]
Progress = Callable[[int, int], object]  # is told how much is done, of how much

_PART = re.compile(r".+\[\d+\]", re.S)  # one head or expert of a module, as the recorder names it
BATCH_ROWS = 1 << 18
FIGURE_SCHEMA = pa.schema(
    {"step": pa.int64()}
    | dict.fromkeys(("signal", "statistic", "group"), pa.string())
    | {"value": pa.float64(), "estimated": pa.bool_()}
)


class RunError(ValueError):
    """A source cannot be read as a run. The message is one line that names the cause."""


@dataclass(frozen=True)
class Table:
    """One statistic of one signal, with a row for each step and a column for each group."""

    steps: Ints
    groups: tuple[str, ...]
    values: Floats  # NaN where absent, and where the figure itself is NaN
    present: NDArray[np.bool_]
    estimated: NDArray[np.bool_]

    def row(self, step: int) -> dict[str, float]:
        """The value of each group that has one at a step."""
        at = self.steps.tolist().index(step)
        return dict(compress(zip(self.groups, self.values[at].tolist(), strict=True), self.present[at]))

    def column(self, group: str) -> dict[int, float]:
        index = self.groups.index(group)
        present = self.present[:, index]
        return dict(zip(self.steps[present].tolist(), self.values[present, index].tolist(), strict=True))


def no_progress(done: int, total: int) -> None:
    """The `Progress` that shows nothing."""


def _missing(what: str, wanted: object, known: Collection[Any]) -> KeyError:
    names = [str(name) for name in known]
    if len(names) > 24:
        names = [*(difflib.get_close_matches(str(wanted), names, 8, 0.3) or names[:8]), "..."]
    return KeyError(f"The run has no {what} {wanted!r}. It has: {', '.join(names) or 'none'}.")


@dataclass(eq=False, repr=False)
class Run:
    """What was recorded of one training run. `load` makes one."""

    name: str
    source: str  # where it was read from
    _figures: Mapping[tuple[str, str], Rows]
    _summaries: Mapping[str, Mapping[int, SummaryReader]]  # by signal and step
    _layouts: Sequence[tuple[int, tuple[Block, ...]]] = ()  # the blocks from each step on
    alerts: list[Alert] = field(default_factory=list)  # those raised while it ran
    dataset: dict[str, Any] | None = None  # the profile of its training data
    problems: list[str] = field(default_factory=list)  # what is missing or damaged, in sentences
    approximate: bool = False  # its summaries were rebuilt from coarse histograms
    unsigned: frozenset[str] = frozenset()  # the signals whose summaries are of magnitudes, from log2|x| histograms
    finished: bool = False  # it was closed in order
    config: dict[str, Any] = field(default_factory=dict)  # its settings, with credentials masked
    step_key: str | None = None  # the x axis of the recorder's charts, if the record tells it
    logged_keys: dict[str, Meaning] = field(default_factory=dict)  # of a history, those that were read
    unread_keys: list[str] = field(default_factory=list)  # of a history, the other keys of numbers or histograms
    media_keys: set[str] = field(default_factory=set)  # of a history, those of pages and plots
    _logged: Rows = ()  # scalars that the user logged to W&B beside the record. The rules do not read them
    _batch_folders: Sequence[Path] = ()  # where its kept batches may be

    def __setattr__(self, name: str, value: Any) -> None:
        # Old records and other tools' logs hold credentials and text of the data. Every reader's result passes here.
        if name == "config":
            value = masked(value) if isinstance(value, Mapping) else {}
        elif name == "dataset":
            value = without_text(value)
        super().__setattr__(name, value)

    def __post_init__(self) -> None:
        # A signal of plain numbers is compared and shown as if each number were a distribution of one value.
        numeric = {
            signal: {step: partial(_as_summaries, figures) for step, figures in rows}
            for (signal, statistic), rows in self._figures.items()
            if statistic == VALUE and signal not in self._summaries
        }
        self._summaries = {**self._summaries, **numeric}

    @cached_property
    def steps(self) -> list[int]:
        """Every step of which something was recorded."""
        steps = {step for rows in self._figures.values() for step, _ in rows}
        return sorted(steps.union(*self._summaries.values()))

    @cached_property
    def blocks(self) -> dict[str, Block]:
        """The last description of each block. Empty for a run that the recorder did not write."""
        return {block.name: block for _, blocks in self._layouts for block in blocks}

    @cached_property
    def groups(self) -> list[str]:
        """`total_model`, and then the other groups in model order. The heads and experts of a module are left out."""
        return [group for group in self.groups_and_parts if not (self.blocks and _PART.fullmatch(group))]

    @cached_property
    def layer_signals(self) -> list[str]:
        """The signals that have values for `groups`, and not only for heads or experts."""
        of_groups, known = set(self._summaries), set(self.groups)
        for (signal, _), rows in self._figures.items():
            if signal not in of_groups and any(not known.isdisjoint(names) for names in _group_lists([rows])):
                of_groups.add(signal)
        return [signal for signal in self.signals if signal in of_groups]

    @cached_property
    def groups_and_parts(self) -> list[str]:
        """`groups`, with the heads and experts."""
        lists = [tuple(block.name for block in blocks) for _, blocks in self._layouts]
        lists += _group_lists(rows for (signal, _), rows in self._figures.items() if signal not in (SCALAR, EVIDENCE))
        return sorted(merge_orders(lists), key=lambda group: group != TOTAL)

    @property
    def keys(self) -> dict[str, str]:
        """What the keys of a history were taken as, by pattern. An Observer's own keys are left out."""
        return {
            key.pattern: f"{key.signal} {key.statistic}" if key.signal else key.group
            for key in self.logged_keys.values()
            if key.origin.is_foreign
        }

    def label(self, group: str) -> str:
        """A group's short name, for display."""
        return self.blocks[group].label if group in self.blocks else group

    @property
    def signals(self) -> dict[str, list[str]]:
        """The statistics of each signal."""
        signals: dict[str, list[str]] = {signal: [] for signal in self._summaries}
        for signal, statistic in self._figures:
            if signal not in (SCALAR, EVIDENCE):
                signals.setdefault(signal, []).append(statistic)
        return signals

    @cached_property
    def _scalars(self) -> Table:
        rows = [*self._figures.get((SCALAR, ""), ()), *self._logged]
        return _tabulate(rows, merge_orders(_group_lists([rows])))

    @property
    def scalars(self) -> list[str]:
        """The names that `scalar` takes."""
        return list(self._scalars.groups)

    @property
    def after_clipping(self) -> bool:
        """Whether any gradient was read at a stage where it may already have been clipped."""
        return self.is_labelled("after_clipping")

    def is_labelled(self, label: str) -> bool:
        """Whether one of `metrics.LABELS` is set at any step."""
        return bool(self.flagged_steps(label))

    def flagged_steps(self, flag: str) -> list[int]:
        """The steps at which a scalar such as "skipped" is set."""
        return [step for step, value in self.scalar(flag).items() if value] if flag in self.scalars else []

    def scalar(self, name: str) -> dict[int, float]:
        """A figure of the whole run, such as "loss" or "lr/0", by step."""
        if name not in self._scalars.groups:
            raise _missing("scalar", name, self._scalars.groups)
        return self._scalars.column(name)

    def _rows(self, signal: str, statistic: str) -> Rows:
        if signal not in self.signals:
            raise _missing("signal", signal, self.signals)
        if (signal, statistic) not in self._figures:
            raise _missing(f"{signal} statistic", statistic, self.signals[signal])
        return self._figures[signal, statistic]

    def table(self, signal: str, statistic: str) -> Table:
        """A statistic for all steps and all the groups that have it."""
        rows = self._rows(signal, statistic)
        seen = {group for groups in _group_lists([rows]) for group in groups}
        return _tabulate(rows, [group for group in self.groups_and_parts if group in seen])

    def series(self, signal: str, statistic: str, group: str = TOTAL) -> dict[int, float]:
        """A statistic of one group, by step. Steps at which the group had none are left out."""
        rows = self._rows(signal, statistic)
        if group not in self.groups_and_parts:
            raise _missing("group", group, self.groups)
        place = {id(groups): groups.index(group) for groups in _group_lists([rows]) if group in groups}
        values = {step: float(row.values[place[id(row.groups)]]) for step, row in rows if id(row.groups) in place}
        return dict(sorted(values.items()))

    def summary_steps(self, signal: str) -> list[int]:
        """The steps at which a signal has summaries."""
        return sorted(self._summaries.get(signal, ()))

    def summaries(self, signal: str, step: int) -> Mapping[str, Summary]:
        """Each group's summary at a step. The sketches are read now, and not kept."""
        if signal not in self._summaries:
            raise _missing("summaries of", signal, self._summaries)
        if step not in self._summaries[signal]:
            raise _missing(f"{signal} summaries at step", step, self.summary_steps(signal))
        return self._summaries[signal][step]()

    def summary(self, signal: str, group: str, step: int) -> Summary:
        """One group's summary at a step."""
        summaries = self.summaries(signal, step)
        if group not in summaries:
            raise _missing(f"{signal} summary at step {step} of", group, summaries)
        return summaries[group]

    def batch(self, step: int, *, rank: int | None = None) -> Any:
        """The tensors of the batch that raised an alert at a step, in their nesting; by default the lowest rank's."""
        kept = {place: folder for folder in reversed(self._batch_folders) for place in batch_files.listed(folder)}
        wanted = sorted(place for place in kept if rank in (None, place[1]))
        if (place := next((place for place in wanted if place[0] == step), None)) is None:
            steps = dict.fromkeys(step for step, _ in wanted)
            raise _missing("kept batch on this machine for step", step, steps)
        try:
            return batch_files.read(batch_files.path_of(kept[place], *place))
        except ValueError as error:
            raise RunError(str(error)) from None

    def records(self) -> Iterator[StepRecord]:
        """The steps in order, as they were recorded but without their summaries."""
        by_step: dict[int, dict[tuple[str, str], Figures]] = defaultdict(dict)
        for key, rows in self._figures.items():
            for step, figures in rows:
                earlier = by_step[step].get(key)
                by_step[step][key] = (
                    figures if earlier is None else Figures.of(dict([*earlier.items(), *figures.items()]))
                )
        layouts, blocks = list(reversed(self._layouts)), tuple[Block, ...]()
        for step in sorted(by_step):
            while layouts and layouts[-1][0] <= step:
                blocks = layouts.pop()[1]
            scalars = by_step[step].pop((SCALAR, ""), Figures.of({}))
            yield StepRecord(step, dict(scalars.items()), by_step[step], blocks=blocks)

    def to_arrow(self) -> Any:
        """A `pyarrow.Table` with one row for each figure: step, signal, statistic, group, value, estimated.

        The figures of the whole run have the signal "scalar", and their name as the statistic.
        """
        return pa.Table.from_batches(self.batches(), FIGURE_SCHEMA)

    def batches(self) -> Iterator[Any]:
        """The rows of `to_arrow` as `pyarrow.RecordBatch`es, for a run too long to hold as one table."""
        keys = dict.fromkeys([*self._figures, (SCALAR, "")])  # the user's own scalars may be the only ones
        for signal, statistic in (key for key in keys if key[0] != EVIDENCE):
            table = self._scalars if signal == SCALAR else self.table(signal, statistic)
            groups, height = pa.array(table.groups, pa.string()), max(BATCH_ROWS // max(len(table.groups), 1), 1)
            for start in range(0, len(table.steps), height):
                rows, columns = np.nonzero(table.present[start : start + height])
                rows, names, count = rows + start, groups.take(columns), len(rows)
                if signal == SCALAR:
                    labels = [pa.repeat("scalar", count), names, pa.repeat(TOTAL, count)]
                else:
                    labels = [pa.repeat(signal, count), pa.repeat(statistic, count), names]
                figures = table.values[rows, columns], table.estimated[rows, columns]
                yield pa.record_batch([table.steps[rows], *labels, *figures], FIGURE_SCHEMA)

    def to_dataset(self) -> datasets.Dataset:
        """The table of `to_arrow`, as a `datasets.Dataset`."""
        import datasets

        return datasets.Dataset(self.to_arrow())

    def _repr_html_(self) -> str:
        from observer.runs.overview import overview_html

        return overview_html(self)

    def __repr__(self) -> str:
        steps = f"steps {self.steps[0]} to {self.steps[-1]}" if self.steps else "no steps"
        marks = ", approximate" * self.approximate + f", {len(self.problems)} problems" * bool(self.problems)
        return f"<Run {self.name!r}: {steps}, {len(self.groups)} groups, {len(self.alerts)} alerts{marks}>"


def _as_summaries(figures: Figures) -> dict[str, Summary]:
    return {group: Summary.of_number(value) for group, value in figures.items()}


def why_empty(run: Run) -> str:
    """A sentence on why a run has no norms or histograms."""
    return " ".join(run.problems[:2]) if run.problems else "It is empty, or has not written a step yet."


def _group_lists(many: Iterable[Rows]) -> list[tuple[str, ...]]:
    """The lists of groups in some rows. Readers share one object among rows with equal lists."""
    return list({id(figures.groups): figures.groups for rows in many for _, figures in rows}.values())


def merge_orders(lists: Iterable[tuple[str, ...]]) -> list[str]:
    """All the names, each new one placed before the next known name of its own list."""
    order: list[str] = []
    for names in dict.fromkeys(lists):
        known, new = set(order), list[str]()
        before: dict[str, list[str]] = {}
        for name in names:
            if name not in known:
                new.append(name)
            elif new:
                before[name], new = new, []
        order = [placed for name in order for placed in (*before.get(name, ()), name)] + new
    return order


def _tabulate(rows: Rows, groups: Sequence[str]) -> Table:
    steps, row_of = np.unique(np.array([step for step, _ in rows], np.int64), return_inverse=True)
    column_of = {group: index for index, group in enumerate(groups)}
    columns = {id(names): np.array([column_of[name] for name in names], np.intp) for names in _group_lists([rows])}
    values = np.full((len(steps), len(groups)), np.nan)
    present, estimated = np.zeros(values.shape, np.bool_), np.zeros(values.shape, np.bool_)
    for row, (_, figures) in zip(row_of.tolist(), rows, strict=True):
        places = columns[id(figures.groups)]
        values[row][places], present[row][places] = figures.values, True
        estimated[row][places] = False if figures.estimated is None else figures.estimated
    return Table(steps, tuple(groups), values, present, estimated)
