"""A saved W&B workspace view of the recorder's charts."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from observer.record.data import SCALAR, TOTAL
from observer.record.metrics import HISTOGRAM, LABELS, RECORDER_AXIS, VALUE, Metric, named, scalar_key
from observer.report.publish import HEAT_MAP_KEY, PAGE_KEY
from observer.runs.keys import Meaning, Origin
from observer.runs.run import Run
from observer.runs.sources import history_beside
from observer.signals import built_in_metrics, enabled_metrics, metric_of, signal_names
from observer.signals.user_functions import metrics_of
from observer.trackers.coarsening import most_groups

VIEW_NAME = "observer"
MAX_LAYER_PANELS = 200  # in one section
_ALL_LABELS = dict.fromkeys(LABELS, 1.0)


@dataclass(frozen=True)
class _Panel:
    """A line chart of some keys, or of those that match a pattern; or with `media`, the file under a key."""

    title: str
    keys: tuple[str, ...] = ()
    pattern: str | None = None
    log: bool = False
    media: bool = False
    axis: str | None = None  # its step key, if that is not the view's
    setting: str | None = None  # a key of the config, against which the last value is plotted


Sections = Iterator[tuple[str, list[_Panel]]]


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


def _in_order(groups: Iterable[str], order: Sequence[str] | None) -> list[str]:
    rank = {group: place for place, group in enumerate(order or ())}
    return sorted((group for group in groups if group != TOTAL), key=lambda group: rank.get(group, len(rank)))


def _history_sections(logged: Mapping[str, Meaning], order: Sequence[str] | None) -> Sections:
    """Panels for the numbers that `log_*` calls or the user logged, each against its own step key."""
    numbers = {
        key: meaning for key, meaning in logged.items() if meaning.origin.is_users or meaning.origin is Origin.CALL
    }
    series: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))  # the keys, by title and group
    overview = []
    for key, meaning in numbers.items():
        if meaning.signal == SCALAR:
            title = {"loss": "Loss", "lr/0": "Learning rate"}.get(meaning.group, meaning.group)
            overview.append(_Panel(title, (key,), axis=meaning.axis))
        elif meaning.statistic != HISTOGRAM:
            title = f"{meaning.signal.capitalize()} {metric_of(meaning.signal, meaning.statistic).title}"
            series[title][meaning.group].append(key)

    def panel(title: str, keys: list[str]) -> _Panel:
        return _Panel(
            title, tuple(keys), log=numbers[keys[0]].statistic in ("norm", "rms", "std"), axis=numbers[keys[0]].axis
        )

    layers = {title: _in_order(groups, order) for title, groups in series.items()}
    yield "Overview", overview + [panel(title, groups[TOTAL]) for title, groups in series.items() if TOTAL in groups]
    yield (
        "All layers",
        [
            panel(title, [key for group in groups for key in series[title][group]])
            for title, groups in layers.items()
            if groups
        ],
    )
    for title, groups in layers.items():
        yield f"{title} by layer", [panel(group, series[title][group]) for group in groups[:MAX_LAYER_PANELS]]


def _recorder_sections(
    run: Run | None, name: str | None, order: Sequence[str] | None, logged: Collection[str]
) -> Sections:
    """Panels for the recorder's charts. `logged` are the signals that the run's history is known to have."""

    def keys(key_for: Callable[[Mapping[str, float]], str]) -> tuple[str, ...]:
        """A figure that was seen after clipping, or on rank 0 alone, has a key of its own."""
        return tuple(dict.fromkeys(named(name, key_for(labels)) for labels in ({}, _ALL_LABELS)))

    def panel(metric: Metric, group: str, title: str | None = None) -> _Panel:
        """The chart of one group, or without one, of all."""
        is_log = not (metric.is_share or metric.is_signed or metric.statistic == VALUE)
        if group:
            return _Panel(title or str(metric.chart), keys(partial(metric.key, group)), log=is_log)
        return _Panel(str(metric.chart), pattern=_starting(keys(partial(metric.key, ""))), log=is_log)

    def scalar(metric: Metric) -> _Panel:
        names = keys(partial(scalar_key, metric.statistic))
        if metric.statistic.endswith("/"):
            return _Panel(metric.title, pattern=_starting(names))
        return _Panel(metric.title, names, log=metric.statistic == "loss_scale")

    def is_there(metric: Metric) -> bool:
        if run is None or metric.signal != SCALAR:
            return run is None or metric.statistic in run.signals.get(metric.signal, ())
        prefix = metric.statistic if metric.statistic.endswith("/") else None
        return any(name == metric.statistic or (prefix and name.startswith(prefix)) for name in run.scalars)

    def has_total(metric: Metric) -> bool:
        return run is None or TOTAL in run.groups_of(metric.signal, metric.statistic)

    charted = [metric for metric in built_in_metrics() if metric.chart and is_there(metric)]
    if run is not None:  # a user's own signals are declared only while they are recorded
        signals = [signal for signal, statistics in run.signals.items() if signal in logged or VALUE in statistics]
        users = (metric for signal in signals if signal not in signal_names() for metric in metrics_of(signal))
        charted += [metric for metric in users if metric.chart and is_there(metric)]
    series = [metric for metric in charted if metric.signal != SCALAR and not metric.total_only]
    series = [metric for metric in series if metric.statistic != HISTOGRAM]
    scalars = [scalar(metric) for metric in charted if metric.signal == SCALAR]
    yield (
        "Overview",
        [*scalars, *(panel(metric, TOTAL) for metric in series if metric.every_step and has_total(metric))],
    )
    yield "All layers", [panel(metric, "") for metric in series]
    media = (("Heat map", HEAT_MAP_KEY), ("Report", PAGE_KEY))
    if run is None or Path(run.source, "report.html").is_file() or named(name, PAGE_KEY) in run.media_keys:
        yield "Report", [_Panel(title, (named(name, key),), media=True) for title, key in media]
    # Past this size the recorder charts numbered spans of layers, which "All layers" lists in order.
    if run is None or len(run.blocks) > most_groups(enabled_metrics(run.signals)):
        return
    for metric in series:
        layers = _in_order(run.groups_of(metric.signal, metric.statistic), order)
        yield f"{metric.chart} by layer", [panel(metric, group, run.label(group)) for group in layers]


def _workspace(
    entity: str, project: str, sections: Mapping[str, list[_Panel]], axis: str, view: str, by: str | None
) -> Any:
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
        if panel.setting:
            return panels.ScatterPlot(
                title=panel.title, x=panels.Config(panel.setting), y=panels.SummaryMetric(panel.keys[0])
            )
        keys: list[Any] = list(panel.keys)
        return panels.LinePlot(
            title=panel.title, x=panel.axis or axis, y=keys, metric_regex=panel.pattern, log_y=panel.log
        )

    made = [
        workspaces.Section(
            name=title,
            panels=[translate(panel) for panel in section],
            is_open=not title.endswith("by layer"),  # hundreds of open panels stall a browser
            layout_settings=workspaces.SectionLayoutSettings(columns=1 if section[0].media else 3, rows=2),
        )
        for title, section in sections.items()
    ]
    settings = workspaces.WorkspaceSettings(x_axis=axis)
    runs = workspaces.RunsetSettings(groupby=[workspaces.Config(by)] if by else [])
    return workspaces.Workspace(
        entity=entity, project=project, name=view, sections=made, settings=settings, runset_settings=runs
    )


def build_dashboard(
    target: str,
    *,
    run: Run | None = None,
    dry_run: bool = False,
    name: str | None = None,
    step_key: str | None = None,
    order: Sequence[str] | None = None,
    by: str | None = None,
) -> dict[str, Any]:
    """Save a new view in the project `entity/project`; return its `url` and its `sections`, with their panels' titles.

    With `run`, only what it has logged gets a panel, against its own step axis, and each layer gets its own panels:
    in model order, or in `order`. `name` and `step_key` are those that the Observer was given, by default as `run`
    shows them. `by` groups the runs by a key of their config. A dry run builds and validates the view, contacts no
    server, and has no URL.
    """
    entity, project = _project(target)
    logged = {} if run is None else (history_beside(run) or run).logged_keys
    charted = {key: meaning for key, meaning in logged.items() if meaning.origin is Origin.RECORDER}
    if name is None and charted:
        name = min(meaning.owner for meaning in charted.values()).removesuffix("/") or None
    has_recorder = run is None or bool(charted) or not logged
    axes = Counter(meaning.axis for meaning in (charted or logged).values() if meaning.axis)
    axis = (
        step_key or (run and run.step_key) or next((key for key, _ in axes.most_common()), named(name, RECORDER_AXIS))
    )
    signals, sections = {meaning.signal for meaning in charted.values()}, dict[str, list[_Panel]]()
    for title, panels in (
        *(_recorder_sections(run, name, order, signals) if has_recorder else ()),
        *_history_sections(logged, order),
    ):
        taken = {panel.title for panel in sections.get(title, ())}
        if new := [panel for panel in panels if panel.title not in taken]:
            sections.setdefault(title, []).extend(new)
    if not sections:
        raise ValueError(f"{run and run.name} has no numbers to chart. W&B's views have no panel for histograms.")
    if by and (loss := next((panel for panel in sections.get("Overview", ()) if panel.title == "Loss"), None)):
        sections["Overview"].insert(0, _Panel(f"Last loss by {by}", loss.keys, setting=by))
    workspace = _workspace(entity, project, sections, axis, " ".join(filter(None, (VIEW_NAME, name))), by)
    url = None
    if not dry_run:
        try:
            url = workspace.save().url
        except Exception as error:  # the client raises many kinds, not all of them its own
            cause = " ".join(str(error).split())
            raise ValueError(f"W&B did not save the workspace in {entity}/{project}: {cause}") from error
    outline = [{"name": title, "panels": [panel.title for panel in panels]} for title, panels in sections.items()]
    return {"url": url, "step_key": axis, "sections": outline}
