"""Makes the report and the plots that a W&B run is given."""

from __future__ import annotations

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from observer.report import plots
from observer.report.document import write_page
from observer.report.page import render
from observer.report.selection import Selection
from observer.report.sweep import Sweep
from observer.report.text import report_text
from observer.runs.comparison import RunComparison
from observer.runs.record import read_record

HEAT_MAP_KEY = "report/heat_map"
PAGE_KEY = "report/page"
OVERLAYS = 12  # of the layers that differ most
MAX_TABLE_ROWS = 10_000  # W&B cuts a longer table


def write_report(directory: Path) -> dict[str, Any]:
    """Write `report.html` into a record's directory. Returns its path and the heat map, by their keys in a tracker."""
    run = read_record(directory)
    if not run.groups:  # closed before its first step
        return {}
    selection = Selection.of([run])
    text = report_text(selection)
    files: dict[str, Any] = {PAGE_KEY: write_page(directory, render(selection, text))}
    if (plot := plots.heat_map(selection, text)) is not None:
        files[HEAT_MAP_KEY] = plot
    return files


def _cell(value: object) -> object:
    """JSON has no NaN, and W&B would store one as text in a column of numbers."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _table(rows: Sequence[Mapping[str, Any]]) -> Any:
    import wandb

    data = [[_cell(value) for value in row.values()] for row in rows[:MAX_TABLE_ROWS]]
    return wandb.Table(columns=list(rows[0]), data=data, allow_mixed_types=True)


def _ranked(rows: Sequence[Any]) -> Any:
    return _table([{"rank": rank} | asdict(row) for rank, row in enumerate(rows, 1)])


def _html(page: bytes) -> Any:
    import wandb

    return wandb.Html(io.StringIO(page.decode()), inject=False)


def publish_comparison(
    comparison: RunComparison, wandb_run: Any, *, signal: str = "gradient", step: int | None = None, by: str = "change"
) -> None:
    """Log the ranked table, the overlaid histograms of the layers that differ most, and the report."""
    import wandb

    selection = Selection.of(comparison, signal, step)
    media: dict[str, Any] = {"comparison/page": _html(render(selection, report_text(selection)))}
    if signal in comparison.signals and (differences := comparison.differences(signal, step, by=by)):
        steps = comparison.aligned(signal, step)
        media[f"comparison/{signal}_ranking"] = _ranked(differences)
        snapshots = [comparison.summaries(run, signal, at) for run, at in enumerate(steps)]
        names = [name + f" (step {at})" * (at != steps[0]) for name, at in zip(comparison.names, steps, strict=True)]
        # W&B makes a file name of each key and sorts panels by it, so the key has the rank and the title the layer.
        for rank, (group, distance) in enumerate(comparison.ranking(signal, step, by)[:OVERLAYS], 1):
            title = f"{selection.labels[group]} at step {steps[0]}: {by} {distance:.3f}"
            summaries = [snapshot.get(group) for snapshot in snapshots]
            plot = plots.overlaid(title, signal, names, summaries, log=selection.prefers_log(signal))
            media[f"comparison/{signal}_overlay_{rank:02d}"] = wandb.Plotly(plot)
    elif signal in comparison.shared_signals and (changes := comparison.value_changes(signal, step)):
        media[f"comparison/{signal}_ranking"] = _ranked(changes)
    wandb_run.log(media, commit=False)


def publish_sweep(sweep: Sweep, wandb_run: Any, *, signal: str, step: int | None = None) -> None:
    """Log the table of runs, the layers' effects, their sizes by setting, and the report."""
    import wandb

    runs = [row | {"findings": ", ".join(row["findings"])} for row in sweep.table()]
    media: dict[str, Any] = {"sweep/page": _html(sweep.render(signal, step)), "sweep/runs": _table(runs)}
    if sweep.signals and (effects := sweep.effects(signal, step)):
        media[f"sweep/{signal}_effects"] = _ranked(effects)
        media[f"sweep/{signal}_by_setting"] = wandb.Plotly(plots.sizes_by_setting(sweep, signal, step))
    wandb_run.log(media, commit=False)
