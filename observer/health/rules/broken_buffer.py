"""A buffer holds values that cannot be right."""

from __future__ import annotations

from collections.abc import Iterator

from observer.health.findings import Finding, Kind, damage_soon_after
from observer.health.frame import Frame
from observer.health.rule import Rule, and_more
from observer.health.state import First
from observer.record.data import TOTAL


def _explains(cause: Finding, effect: Finding, window: int) -> bool:
    """A poisoned buffer tells more about a recent NaN than a finding without a place does."""
    is_recent = cause.alert.step - window <= effect.since
    is_vague = effect.kind.name == "non_finite_forward" and effect.alert.group == TOTAL and is_recent
    return is_vague or damage_soon_after(cause, effect, window)


class BrokenBuffer(Rule):
    kind = Kind("broken_buffer", "A broken buffer", "error", rank_local=True, explains=_explains)
    evidence = ("broken_buffer", "broken_frequencies")
    told, told_of_frequencies = First(per_block=False), First(per_block=False)
    sees = "finite"

    def check(self, frame: Frame) -> Iterator[Finding]:
        if (tables := frame.evidence("broken_frequencies")) and self.told_of_frequencies.is_new(frame.step):
            path = next(iter(tables))
            message = (
                "Its inv_freq is no table of rotary frequencies, which fall from about 1 to near 0"
                f"{and_more(len(tables), 'table')}. Checkpoints leave this buffer out, so compute it "
                "again after to_empty() or a load on the meta device."
            )
            yield self.finding(frame, message, path.rpartition(".")[0] or None)
        if (paths := list(frame.evidence("broken_buffer"))) and self.told.is_new(frame.step):
            module, _, name = paths[0].rpartition(".")
            advice = (
                "Training does not use it, but eval mode will give NaN. A batch overflowed before this layer, and a "
                "skipped step does not undo that: restore the statistics, and run that part in float32 or bfloat16."
                if name.startswith("running_")
                else "Check what writes to it, and go back to an earlier checkpoint."
            )
            message = f"Its buffer {name} is not finite{and_more(len(paths), 'buffer')}. {advice}"
            yield self.finding(frame, message, frame.layout.block_of(module) or None)
