"""A resume, as the engine leads it from one checkpoint to the next until one loads."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, cast

from .._engine import _library as c
from .._engine._handles import Checkpoint, Stored
from .._engine._library import create, lib
from .._engine._signals import callback
from .._errors import Error
from ._session import Session

T = TypeVar("T")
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


class Restorer(Generic[T]):
    """A function for the engine to call with each checkpoint that it tries."""

    def __init__(self, session: Session, restore: Callable[[Stored], T]) -> None:
        # Not through self, since a cycle would keep the state's tensors from being freed.
        self._outcomes: list[T | BaseException] = []
        outcomes = self._outcomes

        @callback
        def call(_: Any, handle: int) -> int:
            try:
                with session.reading(handle) as stored:
                    outcomes.append(restore(stored))
            except BaseException as cause:
                outcomes.append(cause)
                if not isinstance(cause, Exception):
                    session.ranks.abandon()
                return c.report(cause)
            return 0

        self.function = c.RestoreFn(call)

    def result(self) -> T:
        """What the function returned for the checkpoint that the engine settled on."""
        return cast(T, self._outcomes[-1])

    @contextmanager
    def raising(self) -> Iterator[None]:
        """Surrounds the engine's call. Its copy of our own error has lost its class, its cause and
        perhaps its end."""
        self._outcomes.clear()
        try:
            yield
        except Error as failure:
            own = self._outcomes[-1] if self._outcomes else None
            if isinstance(own, (KeyboardInterrupt, SystemExit)):
                raise own from None
            if isinstance(own, Error) and own.status == failure.status != c.ECORRUPT:
                raise own from own.__cause__
            raise


def resume_with(
    session: Session,
    restore: Callable[[Stored], Resumed],
    ref: bytes,
    start_from: bytes | None,
    mode: int,
) -> Resumed | None:
    """The engine chooses each checkpoint to try, and calls back."""
    restorer = Restorer(session, restore)
    options = c.ResumeOptions(mode=mode, ref=ref, restore=restorer.function, start_from=start_from)
    with restorer.raising():
        handle = create(lib.ckpt_run_resume, session.run, ctypes.byref(options))
        lib.ckpt_checkpoint_close(handle)
    return restorer.result() if handle else None
