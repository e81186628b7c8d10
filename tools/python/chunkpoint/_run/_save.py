"""A save in flight, and what it reports."""

from __future__ import annotations

import ctypes
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from .._engine import _library as c
from .._engine._handles import POLL_MS
from .._engine._library import check, lib
from .._errors import Error, TimedOutError
from .._state._options import Seconds, milliseconds


@dataclass(frozen=True)
class Saved:
    """A durable save. Bytes are this rank's share."""

    step: int
    id: str
    stall_seconds: float  # how long save() held the caller
    seconds: float  # from the call until it was durable, and on_commit had returned
    total_bytes: int  # before compression
    written_bytes: int
    reused_bytes: int  # of total_bytes, found to be stored already
    mirrored: bool = False  # whether the mirror had all of it too, when wait() returned


@dataclass(frozen=True)
class MirrorLag:
    """What is saved here and still to be copied to the mirror."""

    checkpoints: int
    logical_bytes: int
    seconds: float  # the age of the oldest of them
    mirrored_step: int | None  # of the mirror's latest checkpoint
    error: str | None  # why the last attempt failed; it is tried again


def mirror_lag(run: ctypes.c_void_p) -> MirrorLag:
    lag = c.MirrorLag()
    check(lib.ckpt_run_mirror_lag(ctypes.byref(lag), run))
    return MirrorLag(
        checkpoints=lag.checkpoints,
        logical_bytes=lag.logical_bytes,
        seconds=lag.behind_ms / 1000,
        mirrored_step=lag.mirrored_step if lag.mirrored_step >= 0 else None,
        error=lag.message.decode() if lag.status else None,
    )


class Save:
    """A save whose state has been captured. It goes on whether or not this handle is kept."""

    step: int
    stall_seconds: float

    def __init__(self, op: ctypes.c_void_p, step: int, stall_seconds: float, lead_seconds: float):
        self.step = step
        self.stall_seconds = stall_seconds
        self._lead_seconds = lead_seconds  # from the call until the engine had it
        self._op = op
        self._outcome: Saved | Error | None = None
        self._reported = False
        self._lock = threading.RLock()
        self._on_end: Callable[[], None] | None = None
        self._is_mirrored: Callable[[str], bool] = lambda _: False

    def done(self) -> bool:
        """Whether it has ended, in success or not."""
        return self._await(0)

    def wait(self, timeout: Seconds | None = None) -> Saved:
        """Returns once the checkpoint is durable, or raises why it is not. After `timeout` seconds
        it raises TimedOutError, and the save goes on."""
        seconds = math.inf if timeout is None else milliseconds(timeout, "timeout") / 1000
        if not self._await(seconds):
            raise TimedOutError(f"step {self.step} is still being saved after {seconds:g} s")
        if isinstance(self._outcome, Error):
            self._reported = True
            raise self._outcome
        self._look_at_mirror()
        assert self._outcome is not None
        return self._outcome

    def _look_at_mirror(self) -> None:
        saved = self._outcome
        if isinstance(saved, Saved) and not saved.mirrored and self._is_mirrored(saved.id):
            self._outcome = replace(saved, mirrored=True)

    def _await(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self._poll(math.ceil(max(0, min(POLL_MS, (deadline - time.monotonic()) * 1000)))):
            if time.monotonic() >= deadline:
                return False
        return True

    def _join(self) -> None:
        """Waits, and leaves a failure to be reported later."""
        while not self._await(math.inf):
            pass

    def _settle(self) -> None:
        """The same, in a call that the other ranks may not be making."""
        while not self._poll(POLL_MS):
            pass

    def _raise_unreported(self) -> None:
        self._join()
        if not self._reported:
            self.wait()

    def _poll(self, timeout_ms: int) -> bool:
        with self._lock:
            if self._outcome is not None:
                return True
            status = lib.ckpt_op_wait(self._op, timeout_ms)
            if status != c.EPENDING and self._outcome is None:  # a signal handler may have waited
                self._end(c.failure(status) if status else self._result())
            return self._outcome is not None

    def _end(self, outcome: Saved | Error) -> None:
        self._outcome = outcome
        lib.ckpt_op_close(self._op)
        if self._on_end:
            self._on_end()

    def _result(self) -> Saved:
        progress = c.Progress()
        check(lib.ckpt_op_progress(ctypes.byref(progress), self._op))
        in_engine = progress.elapsed_us / 1e6
        return Saved(
            step=self.step,
            id=progress.id.decode(),
            stall_seconds=self.stall_seconds,
            seconds=max(self._lead_seconds + in_engine, self.stall_seconds),
            total_bytes=progress.total_bytes,
            written_bytes=progress.written_bytes,
            reused_bytes=progress.reused_bytes,
        )
