"""A queue of work for the record, the charts and the rules.

Ctrl-C, or an exception from a signal's handler, can strike between any two bytecodes. So work leaves its queue only
once it is done, and whatever was cut short is done again by the next delivery, or by `close()`.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from observer.errors import ErrorPolicy, raise_if_from_outside
from observer.loop.step import Sliced, completed
from observer.ranks import is_main_rank
from observer.record import inlet


class Job(NamedTuple):
    action: str  # as in "observer could not ..."
    run: Callable[[], object]


def writing(method: Callable[..., None], *arguments: Any) -> list[Job]:
    """Only rank 0 writes the record."""
    return [Job(inlet.ACTION, partial(method, *arguments))] if is_main_rank() else []


def charting(method: Callable[..., None], *arguments: Any) -> list[Job]:
    return [Job("chart a step", partial(method, *arguments))] if is_main_rank() else []


def pop(queue: deque[Any], done: object) -> None:
    """A job may deliver in its turn, and so may a signal's handler. Then the work has left its queue already."""
    if queue and queue[0] is done:
        queue.popleft()


class Jobs:
    def __init__(self, errors: ErrorPolicy) -> None:
        self.queue: deque[Job] = deque()
        self._errors = errors

    def working(self) -> Sliced[None]:
        while self.queue:
            job = self.queue[0]
            try:
                job.run()
            except Exception as error:
                raise_if_from_outside(error)
                pop(self.queue, job)
                self._errors.failed(job.action, error)
            pop(self.queue, job)
            yield

    def do(self, jobs: Iterable[Job] = ()) -> None:
        """Do what is queued, and then these."""
        self.queue += jobs
        if self.queue:
            completed(self.working())
