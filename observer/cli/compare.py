"""`observer compare`: which layers differ between runs."""

from __future__ import annotations

import math
from dataclasses import asdict
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from observer.cli import terminal
from observer.cli.terminal import say

if TYPE_CHECKING:
    from observer.runs.comparison import Difference, RunComparison
    from observer.runs.divergence import Divergence

_UNKNOWN_IF_NAN = ("wasserstein", "zero_share", "baseline_zero_share", "zero_share_change")


def _log_to_wandb(
    comparison: RunComparison, signal: str, step: int | None, project: str | None, entity: str | None
) -> dict[str, str | None]:
    import wandb

    from observer.report.publish import publish_comparison

    with wandb.init(
        project=project,
        entity=entity,
        name=" vs ".join(comparison.names)[:128],
        job_type="comparison",
        config={"runs": comparison.names, "signal": signal, "steps": comparison.aligned(signal, step)},
        reinit="create_new",
        settings=wandb.Settings(console="off", x_disable_stats=True, quiet=True),
    ) as run:
        publish_comparison(comparison, run, signal=signal, step=step)
        return {"url": None if run.offline or run.disabled else run.url, "folder": str(Path(run.dir).parent)}


def _divergence_text(comparison: RunComparison, found: Divergence | None, tolerance: float) -> str:
    if found is None:
        agree = f"No divergence: the norms agree within {tolerance * 100:g}% at every shared step."
        return agree if comparison.shares_norms else "First divergence: not known."
    old, new = ("none" if norm is None else f"{norm:.5g}" for norm in (found.baseline_norm, found.norm))
    return (
        f"First divergence: step {found.step:,}, in {found.group}. "
        f"Its {found.signal} norm is {new} in {found.run} and {old} in {comparison.names[0]}."
    )


def _row(comparison: RunComparison, each: Difference) -> list[str]:
    mark = "~" * each.approximate
    zeros = f"{each.baseline_zero_share:.1%} -> {each.zero_share:.1%}"
    return [
        comparison.runs[0].label(each.group),
        *[each.run] * (len(comparison.runs) > 2),
        f"{mark}{each.ks:.3f}",
        "" if math.isnan(each.wasserstein) else f"{mark}{each.wasserstein:.2f}",
        f"{mark}{each.rms_ratio:#.3g}".rstrip("."),
        "" if math.isnan(each.zero_share_change) else zeros,
    ]


def _print_differences(comparison: RunComparison, differences: list[Difference], top: int) -> None:
    run = ["run"] * (len(comparison.runs) > 2)
    header = ["group", *run, "KS", "Wasserstein\n(log2)", "RMS ratio", "zeros"]
    terminal.print_table(header, (_row(comparison, each) for each in differences[: top or None]), names=1 + len(run))
    if 0 < top < len(differences):
        say(f"and {len(differences) - top:,} more; --top 0 shows all.", "dim")
    if any(each.approximate for each in differences[: top or None]):
        say("~ marks an estimate.", "dim")


def _difference_json(each: Difference) -> dict[str, Any]:
    return {name: None if name in _UNKNOWN_IF_NAN and math.isnan(own) else own for name, own in asdict(each).items()}


@click.command(short_help="Rank the layers by how much they differ between runs.")
@click.argument("baseline")
@click.argument("others", metavar="RUN...", nargs=-1, required=True)
@click.option("--signal", help="The signal to compare, such as weight or update.  [default: gradient]")
@click.option("--step", type=terminal.STEP, help="Use the nearest snapshot to this step.  [default: the last shared]")
@click.option("--tolerance", type=float, default=1e-3, show_default=True, help="Of norms, for the first divergence.")
@click.option("--top", type=click.IntRange(0), default=20, show_default=True, help="Rows to print; 0 for all.")
@click.option("-o", "--output", type=terminal.FILE, help="Also write the HTML report to this file.")
@click.option("--wandb", "to_wandb", is_flag=True, help="Log the overlays and the table to a new W&B run.")
@click.option("--project", help="The W&B project for --wandb.")
@click.option("--entity", help="The W&B entity for --wandb.")
@terminal.json_option
def compare(
    baseline: str,
    others: tuple[str, ...],
    signal: str | None,
    step: int | None,
    tolerance: float,
    top: int,
    output: Path | None,
    to_wandb: bool,
    project: str | None,
    entity: str | None,
    as_json: bool,
) -> None:
    """Hold each RUN against BASELINE: where they first part, and which groups differ most.

    Groups are ranked by the Kolmogorov-Smirnov (KS) distance between their distributions: 0 if they are alike, 1 if
    they do not overlap. The Wasserstein distance is between log2 magnitudes: 1 for a factor of two.
    """
    from observer.runs.comparison import RunComparison

    if (project or entity) and not to_wandb:
        raise ValueError("--project and --entity say where --wandb logs. Add --wandb, or leave them out.")
    output = terminal.check_output(output, (".html", ".htm"))
    comparison = RunComparison([terminal.read(source) for source in (baseline, *others)])
    ranks = bool(signal or comparison.signals or not comparison.shares_norms)  # runs may have norms alone
    signal = signal or ("gradient" if "gradient" in comparison.signals else next(iter(comparison.signals), "gradient"))
    with terminal.busy("Comparing"):
        steps = comparison.aligned(signal, step) if ranks else None
        differences = comparison.differences(signal, step) if ranks else []
        divergence, notes = comparison.divergence(tolerance), comparison.notes(signal, step)
    if not as_json:
        at = f": {signal} distributions at step {steps[0]:,}" if steps else ""
        say(f"{', '.join(comparison.names[1:])} against {comparison.names[0]}{at}", "bold")
        say(_divergence_text(comparison, divergence, tolerance))
        if differences:
            say()
            _print_differences(comparison, differences, top)
        if notes:
            say()
        for each in notes:
            terminal.note(each)
    if output:
        output = terminal.save_report(comparison.runs, output, signal, step)
        if not as_json:
            say(f"Report: {output}")
    logged = _log_to_wandb(comparison, signal, step, project, entity) if to_wandb else None
    if as_json:
        runs = zip_longest(comparison.names, comparison.runs, steps or ())
        terminal.print_json(
            {
                "runs": [{"name": name, "source": run.source, "step": at} for name, run, at in runs],
                "signal": signal if ranks else None,
                "first_divergence": divergence and asdict(divergence),
                "shares_norms": comparison.shares_norms,
                "differences": [_difference_json(each) for each in differences],
                "unshared": comparison.unshared,
                "notes": notes,
                "report": output,
                "wandb": logged,
            }
        )
    elif logged:
        say(f"W&B: {logged['url'] or logged['folder']}")
