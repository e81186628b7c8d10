"""Following a run from an evaluation job."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from .._engine import _library as c
from .._engine._handles import Checkpoint, Stored
from .._engine._library import check, create, lib, text, whole_number
from .._state import _options
from .._state._options import Seconds
from ._refs import ref_text
from ._resume import Restorer
from ._session import Session

# Python runs signal handlers only between calls, and after each call the ranks agree.
_WAIT_MS = 200


@dataclass(frozen=True)
class Watched(Checkpoint):
    """A checkpoint that a watch has come to."""

    read_bytes: int  # that this rank fetched to load it


def watch_options(
    metric: str | None,
    from_step: int,
    until: int | str | None,
    timeout: Seconds | None,
    poll: Seconds | None,
    newest: bool,
) -> c.WatchOptions:
    return c.WatchOptions(
        metric=None if metric is None else text(metric, "the metric's name"),
        from_step=whole_number(from_step, "from_step"),
        until=None if until is None else ref_text(until),
        idle_ms=0 if timeout is None else max(1, _options.milliseconds(timeout, "timeout")),
        poll_ms=_options.milliseconds(poll, "poll"),
        flags=c.WATCH_NEWEST * bool(newest),
    )


def follow(
    session: Session, options: c.WatchOptions, load: Callable[[Stored], Watched]
) -> Iterator[Watched]:
    """Collective."""
    restorer = Restorer(session, load)
    options.restore = restorer.function
    with session.calling("watch"):
        watch = create(lib.ckpt_watch_open, session.run, ctypes.byref(options))
    try:
        while True:
            handle = ctypes.c_void_p()
            try:
                with session.calling("watch"), restorer.raising():
                    status = lib.ckpt_watch_next(ctypes.byref(handle), watch, _WAIT_MS)
                    if status == c.EPENDING:
                        continue
                    check(status)
            finally:
                lib.ckpt_checkpoint_close(handle)
            if not handle:
                return
            yield restorer.result()
    finally:
        lib.ckpt_watch_close(watch)
