"""Says what else a record's directory holds beside the run that was read, and which path reads it."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from observer.record import storage
from observer.record.attempts import Attempts

MOST_NAMED = 10


@dataclass(frozen=True)
class Replaced:
    """Steps of an earlier attempt at the run that a later one replaced."""

    attempt: str
    first: int
    last: int


def other_runs(attempts: Attempts, shown: str, replaced: list[Replaced]) -> list[str]:
    """A sentence for each other run or branch, and for each stretch that was replaced, the newest first."""
    chains = {name: [link for link, _ in attempts.chain(name)] for name in attempts.segments}
    continued = {earlier for chain in chains.values() for earlier in chain[:-1]}
    found = {
        each.attempt: f"an earlier attempt, whose steps {each.first} to {each.last} were replaced"
        for each in replaced
        if each.attempt in attempts.segments
    }
    for name in chains.keys() - continued - {shown}:
        if (what := _described(attempts, chains[name], set(chains[shown]))) is not None:
            found[name] = what
    newest = sorted(found, reverse=True)
    sentences = [
        f"The directory also holds {found[name]}. To read it, load {attempts.segments[name][0]}"
        for name in newest[:MOST_NAMED]
    ]
    if len(newest) > MOST_NAMED:
        sentences.append(f"It holds {len(newest) - MOST_NAMED} older ones too. Each is read by any of its segments.")
    return sentences


def _described(attempts: Attempts, chain: list[str], shown: set[str]) -> str | None:
    """What another chain of attempts is to the shown one. None if it has no step of its own."""
    if not attempts.is_readable(chain[-1]):
        return "a run in a newer format"
    own = [name for name in chain if name not in shown]
    last_step = _last_step(attempts, own)
    if last_step is not None:
        return f"another {'run' if own == chain else 'branch of this run'}, up to step {last_step}"
    is_damaged = not attempts.headers[chain[-1]] and attempts.segments[chain[-1]][0].stat().st_size
    return "a damaged run" if is_damaged else None


def _last_step(attempts: Attempts, chain: list[str]) -> int | None:
    """The last step that has figures, in the latest of some attempts that has any."""
    segments = [path for name in chain for path in attempts.segments.get(name, ())]
    return next((step for step in map(_last_step_in, reversed(segments)) if step is not None), None)


def _last_step_in(segment: Path) -> int | None:
    last = None
    with suppress(storage.LimitError):
        for entry in storage.read_journal(segment):
            if entry and entry["type"] == "figures" and isinstance(entry.get("last"), int):
                last = entry["last"]
    return last
