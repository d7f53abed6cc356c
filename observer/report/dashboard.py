"""A saved W&B workspace view of the recorder's charts."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from observer import records
from observer.records import TOTAL, named
from observer.report.publish import HEAT_MAP_KEY, PAGE_KEY
from observer.runs.run import Run
from observer.sinks.charts import ACTIVATION_SERIES, SERIES, most_groups

VIEW_NAME = "observer"
_TITLES = {
    ("gradient", "norm"): "Gradient norm",
    ("weight", "norm"): "Weight norm",
    ("update", "ratio"): "Update ratio",
    ("activation", "rms"): "Activation RMS",
    ("activation", "dead"): "Dead units",
    ("activation_gradient", "rms"): "Activation gradient RMS",
}
_ALL_LABELS = dict.fromkeys(records.LABELS, 1.0)


@dataclass(frozen=True)
class _Panel:
    """A line chart of some keys, or of those that match a pattern; or with `media`, the file under a key."""

    title: str
    keys: tuple[str, ...] = ()
    pattern: str | None = None
    log: bool = False
    media: bool = False


def _project(target: str) -> tuple[str, str]:
    """Of a pasted URL only the path is used: the server is the one that W&B is set up for."""
    text = target.strip()
    is_url = text.startswith(("https://", "http://"))
    parts = (urlsplit(text).path if is_url else text).strip("/").split("/")
    if is_url:
        parts = parts[:-1] if len(parts) > 2 and parts[-1] in ("workspace", "overview", "table") else parts
        parts = [] if len(parts) > 3 else parts[-2:]
    if len(parts) != 2 or not all(parts):
        raise ValueError(f"A project is named entity/project, or by its URL; got {target!r}.")
    return parts[0], parts[1]


def _starting(prefixes: tuple[str, ...]) -> str:
    """A pattern for the keys with one of these beginnings, in the syntax that JavaScript and Python share."""
    return "^(" + "|".join(re.escape(prefix).replace("\\ ", " ").replace("\\-", "-") for prefix in prefixes) + ")"


def _sections(run: Run | None, name: str | None) -> Iterator[tuple[str, list[_Panel]]]:
    # A figure that was seen after clipping, or on rank 0 alone, has a key of its own.
    variants: list[Mapping[str, float]] = [{}, _ALL_LABELS]

    def scalar(figure: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(named(name, records.scalar_key(figure, labels)) for labels in variants))

    def chart(signal: str, statistic: str, group: str) -> tuple[str, ...]:
        keys = (records.chart_key(signal, statistic, group, labels) for labels in variants)
        return tuple(dict.fromkeys(named(name, key) for key in keys))

    series = [
        (signal, statistic)
        for signal, statistic in (*SERIES, *ACTIVATION_SERIES)
        if run is None or statistic in run.signals.get(signal, ())
    ]
    overview = [_Panel("Loss", scalar("loss")), _Panel("Learning rate", pattern=_starting(scalar("lr/")))]
    overview += [_Panel(_TITLES[each], chart(*each, TOTAL), log=True) for each in series if each in SERIES]
    overview += [
        _Panel(title, scalar(figure), log=figure == "loss_scale")
        for figure, title in (("clip_factor", "Clip factor"), ("loss_scale", "Loss scale"))
        if run is None or figure in run.scalars
    ]
    yield "Overview", overview
    yield (
        "All layers",
        [_Panel(_TITLES[each], pattern=_starting(chart(*each, "")), log=each[1] != "dead") for each in series],
    )
    media = (("Heat map", HEAT_MAP_KEY), ("Report", PAGE_KEY))
    yield "Report", [_Panel(title, (named(name, key),), media=True) for title, key in media]
    # Past this size the recorder charts numbered spans of layers, which "All layers" lists in order.
    if run is None or len(run.blocks) > most_groups(activations="activation" in run.signals):
        return
    for each in series:
        layers = [group for group in run.table(*each).groups if group != TOTAL]
        panels = [_Panel(run.label(group), chart(*each, group), log=each[1] != "dead") for group in layers]
        yield f"{_TITLES[each]} by layer", panels


def _workspace(entity: str, project: str, sections: list[tuple[str, list[_Panel]]], axis: str, view: str) -> Any:
    try:
        import wandb_workspaces.reports.v2 as panels
        import wandb_workspaces.workspaces as workspaces
    except ImportError as error:
        raise ImportError(
            'The dashboard needs wandb-workspaces. Run: pip install "torch-observer[dashboard]"'
        ) from error

    def translate(panel: _Panel) -> Any:
        if panel.media:
            return panels.MediaBrowser(title=panel.title, media_keys=list(panel.keys), num_columns=1)
        keys: list[Any] = list(panel.keys)
        return panels.LinePlot(title=panel.title, x=axis, y=keys, metric_regex=panel.pattern, log_y=panel.log)

    made = [
        workspaces.Section(
            name=title,
            panels=[translate(panel) for panel in own],
            is_open=not title.endswith("by layer"),  # hundreds of open panels stall a browser
            layout_settings=workspaces.SectionLayoutSettings(columns=1 if own[0].media else 3, rows=2),
        )
        for title, own in sections
    ]
    settings = workspaces.WorkspaceSettings(x_axis=axis)
    return workspaces.Workspace(entity=entity, project=project, name=view, sections=made, settings=settings)


def build_dashboard(
    target: str,
    *,
    run: Run | None = None,
    dry_run: bool = False,
    name: str | None = None,
    step_key: str | None = None,
) -> dict[str, Any]:
    """Save a new view in the project `entity/project`; return its `url` and its `sections`, with their panels' titles.

    With `run`, each of its layers also gets its own panels, in model order. `name` and `step_key` are those that
    the Observer was given. A dry run builds and validates the view, contacts no server, and has no URL.
    """
    entity, project = _project(target)
    sections = [(title, panels) for title, panels in _sections(run, name) if panels]
    axis = step_key or named(name, records.RECORDER_AXIS)
    workspace = _workspace(entity, project, sections, axis, " ".join(filter(None, (VIEW_NAME, name))))
    url = None
    if not dry_run:
        try:
            url = workspace.save().url
        except Exception as error:  # the client raises many kinds, not all of them its own
            cause = " ".join(str(error).split())
            raise ValueError(f"W&B did not save the workspace in {entity}/{project}: {cause}") from error
    listed = [{"name": title, "panels": [panel.title for panel in panels]} for title, panels in sections]
    return {"url": url, "sections": listed}
