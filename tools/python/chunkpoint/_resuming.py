"""A resume, as the engine leads it from one checkpoint to the next until one loads."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from . import _library as c
from ._engine import Checkpoint, Stored
from ._errors import Error
from ._library import create, lib
from ._session import Session
from ._signals import callback

MODES = {"auto": c.RESUME_AUTO, "must": c.RESUME_MUST, "fresh": c.RESUME_FRESH}


@dataclass(frozen=True)
class Resumed(Checkpoint):
    """The checkpoint that was restored. `skipped` lists the optional parts that it lacked."""

    skipped: list[str]
    _random_states: list[Callable[[], Any]] = field(repr=False, compare=False)

    def restore_rng(self) -> None:
        """Sets every generator in the state once more, after set-up that has drawn from them."""
        for set_state in self._random_states:
            set_state()


def resume_with(
    session: Session, restore: Callable[[Stored], Resumed], ref: bytes, mode: int
) -> Resumed | None:
    """The engine chooses each checkpoint to try, and calls back."""
    outcomes: list[Resumed | BaseException] = []

    @callback
    def call(_: Any, handle: int) -> int:
        try:
            with session.together():
                stored = Stored(handle)
            outcomes.append(restore(stored))
        except BaseException as cause:
            outcomes.append(cause)
            if not isinstance(cause, Exception):
                session.ranks.abandon()
            return c.report(cause)
        return 0

    options = c.ResumeOptions(mode=mode, ref=ref, restore=c.RestoreFn(call))
    try:
        lib.ckpt_checkpoint_close(create(lib.ckpt_run_resume, session.run, ctypes.byref(options)))
    except Error as failure:
        # The engine's copy of our own error has lost its class, its cause and perhaps its end.
        own = outcomes[-1] if outcomes else None
        if isinstance(own, (KeyboardInterrupt, SystemExit)):
            raise own from None
        if isinstance(own, Error) and own.status == failure.status != c.ECORRUPT:
            raise own from own.__cause__
        raise
    return next((each for each in outcomes[-1:] if isinstance(each, Resumed)), None)
