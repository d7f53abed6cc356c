"""A router leaves most of its experts without work, and keeps doing so.

A young router swings from one favourite to the next, so the experts' shares are pooled over `idle_steps` steps.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import compress

import numpy as np

from observer.health.findings import Finding, Kind, starvation_of_its_blocks
from observer.health.frame import Frame, Span
from observer.health.modules import ByModule, by_module
from observer.health.rule import Rule, and_more
from observer.summary import Mask

KEY = ("routing", "idle")
# An expert is starved under this share of an even load; or, where loads are not known, of the mean gradient norm.
STARVED_LOAD, STARVED_GRADIENT = 0.1, 0.02
# Few tokens leave experts idle by chance, but others each time. A collapse keeps to nearly the same ones.
MOST_TURNOVER = 1.5


class RouterCollapse(Rule):
    kind = Kind("router_collapse", "Router collapse", figure=KEY, rank_local=True, explains=starvation_of_its_blocks)
    pools, told, first = ByModule(), ByModule(), ByModule()

    def scan(self, span: Span) -> Mask | bool:
        return KEY in span.keys and span.has(*KEY)

    def check(self, frame: Frame) -> Iterator[Finding]:
        loads, gradients = by_module(frame, "expert", "load"), by_module(frame, "expert", "gradient_norm")
        collapsed = {}
        for module, idle in frame.record.figures[KEY].items():
            by_expert = loads.get(module) or gradients.get(module, {})
            work = {expert: value for expert, value in by_expert.items() if value > 0}
            if not work or not np.isfinite(total := sum(work.values())):
                continue
            # Experts in a list of modules have no gradient at all when idle, and are counted from the idle share.
            count = len(by_expert) if module in loads else max(round(len(work) / max(1 - idle, 1e-6)), max(work) + 1)
            shares = [work.get(expert, 0.0) / total for expert in range(count)]
            if not self.first.of(module):  # the share of its experts that a layer used when it was first seen
                self.first.of(module).append([frame.step, sum(share > 0 for share in shares) / count])
            starved = self._pool(frame, module, shares, STARVED_LOAD if module in loads else STARVED_GRADIENT)
            if starved is not None and not self.told.of(module):
                collapsed[module] = (*starved, count)
                self.told.of(module).append([frame.step])
        if collapsed:
            module = max(collapsed, key=lambda module: collapsed[module][0] / collapsed[module][2])
            starved_count, since, count = collapsed[module]
            evidence = "their gradients are zero, or nearly so"
            if module in loads:
                busiest, load = max(loads[module].items(), key=lambda item: item[1])
                evidence = f"expert {busiest} now has {load / sum(loads[module].values()):.0%} of the load"
            also = and_more(len(collapsed), "layer")
            message = (
                f"Since step {since}, {starved_count} of its {count} experts have had almost no tokens{also}; "
                f"{evidence}. Add a load-balancing loss or raise its weight, or lower the learning rate."
            )
            is_by_design = all(self._is_skewed_by_design(frame, name, *collapsed[name][::2]) for name in collapsed)
            if is_by_design:
                message = (
                    f"From the start, {starved_count} of its {count} experts have seldom had tokens{also}. If the "
                    "router is not meant to favour the others, check its bias and its initialisation."
                )
            inside = tuple(f"{module}." for module in collapsed)
            affected = np.array([name.startswith(inside) for name in frame.layout.names], np.bool_)
            yield self.finding(frame, message, module, affected, since, severity="note" if is_by_design else None)

    def _is_skewed_by_design(self, frame: Frame, module: str, starved: int, count: int) -> bool:
        """Whether a router has favoured some experts from the start, but still uses others between snapshots."""
        reached = compress(frame.layout.names, frame.trends.had_gradient)
        used = {match[1] for name in reached if (match := re.match(rf"{re.escape(module)}\.experts\.(\d+)", name))}
        return 1 - self.first.of(module)[0][1] >= frame.limits.starved_share and len(used) > count - starved

    def _pool(self, frame: Frame, module: str, shares: list[float], floor: float) -> tuple[int, int] | None:
        """Add a snapshot to a layer's pool. If a full one shows a collapse: how many starve, and since when."""
        pool, busy = self.pools.of(module), int((np.array(shares) >= floor / len(shares)).sum())
        fresh = [frame.step, frame.step, shares, busy]
        if not pool or len(pool[0][2]) != len(shares):
            pool[:] = [fresh]
            return None
        _, since, sums, most_busy = pool[0]
        sums, most_busy = np.add(sums, shares), max(most_busy, busy)
        if frame.step - since < frame.limits.idle_steps:
            pool[:] = [[frame.step, since, sums.tolist(), most_busy]]
            return None
        pool[:] = [fresh]
        starved = int((sums < floor * sums.mean()).sum())
        keeps_to_the_same = len(shares) - starved <= MOST_TURNOVER * most_busy
        is_collapsed = starved >= frame.limits.starved_share * len(shares) and keeps_to_the_same
        return (starved, since) if is_collapsed else None
