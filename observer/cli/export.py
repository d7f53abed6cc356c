"""`observer export`: a run as a table."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from observer.cli import terminal

if TYPE_CHECKING:
    from observer.runs.run import Run

FORMATS = ("csv", "parquet")


def _check_names(run: Run, wanted: dict[str, tuple[str, ...]], *, histograms: bool) -> None:
    signals = [signal for signal in run.signals if run.summary_steps(signal) or not histograms]
    known: dict[str, Collection[str]] = {
        "signal": signals + ["scalar"] * (bool(run.scalars) and not histograms),
        "statistic": dict.fromkeys([name for statistics in run.signals.values() for name in statistics] + run.scalars),
        "group": run.groups_and_parts,
    }
    if not known["signal"]:
        raise ValueError(" ".join([f"{run.name} has no {'histograms' if histograms else 'figures'}.", *run.problems]))
    for column, names in wanted.items():
        for name in (name for name in names if name not in known[column]):
            near = get_close_matches(name, known[column], 8, 0.0) if len(known[column]) > 16 else known[column]
            raise ValueError(f"{run.name} has no {column} {name!r}. It has, among others: {', '.join(near)}.")


def _counted(batches: Iterable[Any], total: int, progress: Callable[[int, int], object]) -> Iterator[Any]:
    for done, batch in enumerate(batches):
        progress(done, total)
        yield batch


@click.command(short_help="Write a run's figures or histograms as CSV or Parquet.")
@click.argument("source", metavar="RUN")
@click.option("-o", "--output", type=terminal.FILE, help="The file to write.  [default: CSV on standard output]")
@click.option("--format", "file_format", type=click.Choice(FORMATS), help="[default: by the file's ending]")
@click.option("--histograms", is_flag=True, help="Write the counts of each snapshot, in place of the figures.")
@click.option("--signal", multiple=True, help="Only this signal. Can be repeated.")
@click.option("--statistic", multiple=True, help="Only this statistic. Can be repeated.")
@click.option("--group", multiple=True, help="Only this group. Can be repeated.")
@terminal.steps_option
@terminal.key_option
@terminal.json_option
def export(
    source: str,
    output: Path | None,
    file_format: str | None,
    histograms: bool,
    stretch: str | None,
    keys: dict[str, str],
    as_json: bool,
    **wanted: tuple[str, ...],
) -> None:
    """Write RUN as a table with one figure in each row: step, signal, statistic, group, value, estimated.

    With --histograms a row is one bucket: step, signal, group, low, high, count, estimated.
    """
    from observer.runs.export import histogram_batches, select, write_table
    from observer.runs.files import replacing

    output = None if output == Path("-") else output
    if output is None and (as_json or file_format == "parquet"):
        raise ValueError(f"{'--json' if as_json else 'Parquet'} needs a file for the table. Add --output FILE.")
    if histograms and wanted["statistic"]:
        raise ValueError("Histograms have no statistics. Leave out --statistic or --histograms.")
    output = terminal.check_output(output, () if file_format else [f".{ending}" for ending in FORMATS])
    file_format = file_format or (output.suffix[1:].lower() if output else "csv")
    run = terminal.read(source, keys, stretch)
    _check_names(run, wanted, histograms=histograms)
    signals = list(dict.fromkeys(wanted["signal"] or run.signals))
    batches = select(histogram_batches(run, signals), wanted) if histograms else run.batches(**wanted)
    if output is None:
        rows = write_table(batches, sys.stdout.buffer, file_format, histograms=histograms)
        sys.stdout.buffer.flush()
    else:
        total = sum(len(run.summary_steps(signal)) for signal in signals) if histograms else 0
        with terminal.working(f"Writing {output}") as progress, replacing(output) as draft, draft.open("wb") as file:
            rows = write_table(_counted(batches, total, progress), file, file_format, histograms=histograms)
    if as_json:
        terminal.print_json({"path": output, "format": file_format, "rows": rows, "problems": run.problems})
        return
    if output:
        terminal.say(f"Wrote {rows:,} rows to {output}.")
    for problem in run.problems:
        click.echo(f"Note: {terminal.one_line(problem)}", err=True)  # the standard output may be the table
