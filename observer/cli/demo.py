"""`observer demo`: see it work, with no account and no download."""

from __future__ import annotations

from pathlib import Path

import click


@click.command(short_help="Train two small runs and compare them.")
@click.option("--model", help="The model to train, in place of the built-in one.")
@click.option("--steps", type=click.IntRange(1), help="The number of steps of each run.")
@click.option(
    "--directory",
    type=click.Path(file_okay=False, path_type=Path),
    default="observer-demo",
    show_default=True,
    help="Where the runs and the report go.",
)
@click.option("--online", is_flag=True, help="Log to your W&B account, and not offline.")
def demo(model: str | None, steps: int | None, directory: Path, online: bool) -> None:
    """Train two small runs, compare them, and write their report."""
    from observer.demo import run_demo

    run_demo(model=model, steps=steps, directory=directory.expanduser(), online=online)
