"""`observer dashboard`: a W&B workspace for the recorder's charts."""

from __future__ import annotations

import click

from observer.cli import terminal
from observer.cli.terminal import say


@click.command(short_help="Build a W&B workspace for the recorder's charts.")
@click.argument("target", metavar="ENTITY/PROJECT")
@click.option("--run", "source", metavar="RUN", help="Take the layers and signals from this run.")
@click.option("--name", help="The Observer's name, if it has one.")
@click.option(
    "--step-key", help="The charts' x axis: trainer/global_step under Lightning, train/global_step under Transformers."
)
@click.option("--dry-run", is_flag=True, help="Show the workspace, and save nothing to W&B.")
@terminal.json_option
def dashboard(
    target: str, source: str | None, name: str | None, step_key: str | None, dry_run: bool, as_json: bool
) -> None:
    """Save a workspace with the recorder's charts in a W&B project.

    It needs the extra torch-observer[dashboard].
    """
    from observer.report.dashboard import build_dashboard

    run = None if source is None else terminal.read(source)
    result = build_dashboard(target, run=run, name=name, step_key=step_key, dry_run=dry_run)
    if as_json:
        terminal.print_json(result)
        return
    for section in result["sections"]:
        say(section["name"], "bold")
        for panel in section["panels"]:
            say(str(panel), indent=2)
    say()
    say(f"Saved: {result['url']}" if result["url"] else "This was a dry run: nothing was saved.")
