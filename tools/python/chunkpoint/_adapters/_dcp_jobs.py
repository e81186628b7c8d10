"""What the Writers and Readers of one run share within a process.

DCP makes a new Writer for each save. Behind them the run stays open, so that they act as one job:
it is fenced by a successor, knows which chunks have not changed, and reuses its buffers. The ranks
commit through the store, since a save may be running on one of DCP's background threads."""

from __future__ import annotations

import ctypes
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from .._engine import _library as c
from .._engine._library import create, lib
from .._engine._pieces import Batch
from .._errors import Error, NotFoundError, TimedOutError, as_error
from .._ranks._group import Peer
from .._run import _open, _run
from .._run._commits import Callbacks, Commit
from .._run._save import Save, Saved

_START_S = 10  # for DCP to begin a save that has been staged
_opened: Counter[tuple[str, str]] = Counter()  # the engine must never see a job's name twice
_jobs: dict[tuple[int, str, str], Job] = {}


class Ticket(NamedTuple):
    """What the coordinator tells a rank. It holds for any number of saves, because DCP's plan
    caching hands an old plan to the Writer, ticket and all."""

    token: str
    rank: int
    size: int


class Turn:
    """An async_save, from its staging until the staged copy is no longer read."""

    def __init__(self, stager: Any) -> None:
        self.stager = stager
        self.thread: threading.Thread | None = None
        self.started = threading.Event()
        self.ended = threading.Event()

    def wait(self) -> bool:
        """Whether it is over. DCP tells a Writer nothing of a failed plan, but its thread ends."""
        if not self.started.wait(_START_S):
            return False
        while self.thread and self.thread.is_alive():
            if self.thread is threading.current_thread() or self.ended.wait(0.05):
                break
        return True


class Job:
    def __init__(self, store: str, name: str) -> None:
        self.store, self.name = store, name
        self.lock = threading.Lock()
        self.turn: Turn | None = None
        self.loaded: str | None = None  # the checkpoint that a Reader loaded last
        self._run: _run.Run | None = None
        self._terms: tuple[Ticket, dict[str, Any]] | None = None
        self._callbacks = Callbacks([], store, [])
        self._saves = 0
        self._last_step: int | None = None

    def progress(self) -> tuple[str, int, int] | None:
        """Ranks can go on as one job only while this is the same for all of them."""
        if self._terms is None:
            return None
        token = self._terms[0].token
        return token, _opened[token, self.name], self._saves

    def close(self) -> None:
        run, self._run, self._terms, self._last_step = self._run, None, None, None
        if run:
            run.close()

    def _open(self, ticket: Ticket, options: dict[str, Any]) -> _run.Run:
        # A callback that is made anew for each Writer must not start a new job.
        options = dict(options)
        on_commit = options.pop("on_commit", None) or []
        if self._run is None or self._terms != (ticket, options):
            self.close()
            _opened[ticket.token, self.name] += 1
            job = f"{ticket.token}/{_opened[ticket.token, self.name]}/{self.name}"
            peer = Peer(job, ticket.rank, ticket.size)
            self._run = _open.open(
                self.store, self.name, group=peer, on_commit=self._committed, **options
            )
            self._terms, self._saves = (ticket, options), 0
        self._callbacks = Callbacks(on_commit, self.store, self._run._session.notes)
        return self._run

    def _committed(self, commit: Commit) -> None:
        self._callbacks(commit)

    def _continue_from_load(self, run: _run.Run, step: int) -> None:
        """A load before the first save, or before one that goes back, was a resume."""
        loaded, self.loaded = self.loaded, None
        if loaded and run.rank == 0 and (self._last_step is None or step < self._last_step):
            options = c.ResumeOptions(ref=loaded.encode())
            with suppress(NotFoundError):
                handle = create(lib.ckpt_run_resume, run._session.run, ctypes.byref(options))
                lib.ckpt_checkpoint_close(handle)

    def save(
        self,
        ticket: Ticket,
        options: dict[str, Any],
        step: int,
        collect: Callable[[], tuple[Batch, c.SaveOptions]],
    ) -> Saved:
        """Returns once the checkpoint is durable, having made no copy."""
        with self.lock:
            run = self._open(ticket, options)
            with run._session.calling("save"):
                try:
                    self._continue_from_load(run, step)
                    save = self._submit(run, step, *collect())
                except Exception as cause:
                    error = as_error(cause)
                    self._tell_others(run, step, error)
                    raise error from error.__cause__
                return self._outcome(run, save)

    def _submit(self, run: _run.Run, step: int, batch: Batch, options: c.SaveOptions) -> Save:
        options.flags |= c.SAVE_BLOCKING
        if run.rank == 0:
            self._callbacks.saving(run._session.settle)
        save = run._session.submit(step, batch, batch.pieces(), options, time.perf_counter())
        self._saves += 1
        return save

    def _tell_others(self, run: _run.Run, step: int, error: Error) -> None:
        """They are waiting for this rank's part. Data that fails to be read takes its place."""
        if run.world_size > 1:
            batch = Batch()
            batch.add_stream("failure", 1, c.StreamFn(lambda *_: c.report(error)), run.rank)
            with suppress(Error):
                self._submit(run, step, batch, c.SaveOptions()).wait()

    def _outcome(self, run: _run.Run, save: Save) -> Saved:
        try:
            saved = save.wait()
        except TimedOutError as cause:
            if run.world_size > 1 and self._last_step is None:
                raise TimedOutError(
                    f"{cause}; does every rank see the store {self.store}?"
                ) from None
            raise
        self._last_step = save.step
        return saved


def job_of(store: str, name: str) -> Job:
    """A forked child starts with none."""
    address = store if "://" in store else os.path.abspath(store)
    return _jobs.setdefault((os.getpid(), address, name), Job(address, name))


def close() -> None:
    """Ends this process's jobs and frees their buffers, as leaving the interpreter does."""
    for key in [key for key in _jobs if key[0] == os.getpid()]:
        job = _jobs.pop(key)
        if job.turn:
            job.turn.wait()
        with job.lock:
            job.close()
