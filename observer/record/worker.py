"""The writer's thread, and the queue that leads to it.

A caller may be interrupted at any bytecode, and a signal handler may call again in the midst of its call. So callers
share no lock: they only use `SimpleQueue.put`, which is atomic and re-entrant, and each waits on a lock of its own.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Protocol

from observer.record.keeper import Keeper

PATIENCE_SECONDS = 15.0  # with a stalled disk; a preempted job must still have time to save its checkpoint
CLOSING_SECONDS = 60.0
IDLE_SECONDS = 0.25  # between looks at the queue. Waking the thread for each job would cost a step far more.
POLL_SECONDS = 0.01

_WORKERS: weakref.WeakValueDictionary[int, Worker] = weakref.WeakValueDictionary()

BEFORE_SETTLING: list[Callable[[], None]] = []  # They submit what the Observers of this process still hold.


class Owner(Protocol):
    def add_overdue(self, keeper: Keeper) -> None: ...


class Worker:
    """Runs jobs in order, and the keeper's flushes when they are due.

    Its thread starts with the first job, and ends when the record is closed or `owner` is gone.
    """

    def __init__(self, keeper: Keeper, owner: Owner) -> None:
        self.keeper = keeper
        self.process = os.getpid()
        self._owner = weakref.ref(owner)
        self._jobs: SimpleQueue[tuple[Callable[[], object], int]] = SimpleQueue()
        self._bell: SimpleQueue[None] = SimpleQueue()  # It wakes the thread, for a caller that waits.
        self._serving = threading.Lock()  # held by the one thread that runs jobs
        self._thread_id: int | None = None
        self._busy_since: float | None = None
        # Each job carries the running total of sizes, so that an update which a race loses leaves no lasting error.
        self._sent = 0
        self._taken = 0
        _WORKERS[id(self)] = self

    @property
    def waiting_bytes(self) -> int:
        return self._sent - self._taken

    @property
    def busy_seconds(self) -> float:
        """How long the present job or flush has taken so far."""
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def submit(self, job: Callable[[], object], size: int = 0) -> None:
        total = self._sent + size
        self._jobs.put((job, total))
        self._sent = total
        if not self._serving.locked():
            self._start()

    def _start(self) -> None:
        if sys.is_finalizing():
            self._serve(stays=False)
            return
        try:
            threading.Thread(target=self._serve, name="observer-record", daemon=True).start()
        except RuntimeError as error:  # From Python 3.12 on, no thread starts while the interpreter exits.
            if "new thread" not in str(error):  # It came from a signal handler.
                raise
            self._serve(stays=False)

    def wait(self, job: Callable[[], object], seconds: float, until: Callable[[], object] | None = None) -> bool:
        """Run a job, and wait for it or for `until`. Gives False if the disk has stalled for `seconds`."""
        done = threading.Lock()
        done.acquire()
        self.submit(job)
        self.submit(done.release)
        self._bell.put(None)
        if self._thread_id == threading.get_ident() or sys.is_finalizing():  # The garbage collector calls anywhere.
            return True
        deadline = time.monotonic() + seconds - self.busy_seconds
        while not done.acquire(timeout=POLL_SECONDS):
            if until is not None and until():
                break
            if time.monotonic() >= deadline:
                return False
        return True

    def settle(self) -> None:
        """Wait until all that was submitted can be read."""
        is_idle = self._jobs.empty() and not self._serving.locked()
        if self.process == os.getpid() and not is_idle:
            self.wait(self.keeper.sync, PATIENCE_SECONDS)

    def _serve(self, *, stays: bool = True) -> None:
        # A job that comes just as the thread leaves starts no other, so the queue is checked after the release.
        while not self._jobs.empty() and self._serving.acquire(blocking=False):
            try:
                self._thread_id = threading.get_ident()
                while self._work(stays=stays):
                    pass
                if self.keeper.due is not None:
                    self._run(self.keeper.flush)
            finally:
                self._thread_id = None
                self._serving.release()

    def _work(self, *, stays: bool) -> bool:
        """Do the next thing, or wait for it. Gives False when the thread may leave."""
        keeper = self.keeper
        is_idle = self._jobs.empty()
        seconds = IDLE_SECONDS if keeper.due is None else keeper.due - time.monotonic()
        if is_idle and not (stays and keeper.is_open and self._owner() is not None):
            return False
        if seconds <= 0 or (is_idle and keeper.is_urgent):
            self._run(keeper.flush)
            return True
        if is_idle:
            self._run(self._add_overdue)
            with suppress(Empty):
                self._bell.get(timeout=min(seconds, IDLE_SECONDS))
        else:
            job, self._taken = self._jobs.get()
            self._run(job)
        return True

    def _add_overdue(self) -> None:
        if (owner := self._owner()) is not None:
            owner.add_overdue(self.keeper)

    def _run(self, job: Callable[[], object]) -> None:
        self._busy_since = time.monotonic()
        try:
            job()
        except Exception as error:
            self.keeper.failures.append(error)
        finally:
            self._busy_since = None


@atexit.register
def settle_all() -> None:
    """Wait until all that this process has recorded so far can be read."""
    for submit in BEFORE_SETTLING:
        submit()
    for reference in _WORKERS.valuerefs():
        if (worker := reference()) is not None:
            worker.settle()
