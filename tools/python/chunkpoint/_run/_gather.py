"""What ranks do together where they could not alone: loading by way of each other, and waiting for
a save that some of them cannot see all of."""

from __future__ import annotations

import ctypes
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from .._engine import _devices
from .._engine import _library as c
from .._engine._handles import Stored
from .._engine._library import check, lib
from .._engine._pieces import Batch
from .._engine._signals import guarded
from .._errors import Error, from_status
from .._ranks._group import Ranks
from ._save import Save

_CONFER_S = 0.25  # the ranks talk after each such wait


class Scatters:
    """Every rank must join each scatter, though they differ in what they read, how often, and where
    they fail. So a rank asks for one, and all who have finished keep joining until none asks."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._open: list[Any] = []  # checkpoints, in one order on all ranks
        self._failure: Error | None = None

    @property
    def device(self) -> int | None:
        return self._ranks.device

    @contextmanager
    def serving(self, handle: Any) -> Iterator[None]:
        self._open.append(handle)
        try:
            yield
        finally:
            self._open.remove(handle)

    def fill(self, handle: Any, batch: Batch) -> None:
        """Within Session.together."""
        batch.device = batch.device or _devices.choose((), self.device)
        own, pieces = self._open.index(handle), batch.pieces()
        while self._round(own, batch, pieces) != own:
            pass

    def drain(self) -> None:
        """Collective. Joins the others' scatters. Whoever asked for one reports its failure."""
        if self._open:
            nothing = Batch()
            nothing.device = _devices.choose((), self.device)
            with suppress(Error):
                while self._round(None, nothing, None) is not None:
                    pass
        self._failure = None

    def _round(self, own: int | None, batch: Batch, pieces: Any) -> int | None:
        """Returns the checkpoint that was read, if any. A scatter fails on all ranks, so after one
        has, none of them expects another before the end of the block."""
        if self._failure:
            raise from_status(self._failure.status, str(self._failure))
        try:
            with self._ranks.within_call("a load"):
                asked = self._ranks.gather(b"" if own is None else b"%d" % own)
            chosen = min((int(each) for each in asked if each), default=None)
            if chosen is not None:
                wanted = (pieces.ctypes.data, len(pieces)) if chosen == own else (None, 0)
                with batch.on_device():
                    check(lib.ckpt_checkpoint_scatter(self._open[chosen], *wanted))
        except Error as failure:
            self._failure = from_status(failure.status, str(failure))
            raise
        return chosen


class Scattered(Stored):
    """A checkpoint that some ranks read for all."""

    def __init__(self, handle: Any, scatters: Scatters) -> None:
        super().__init__(handle)
        self.device = scatters.device
        self._scatters = scatters

    def fill(self, batch: Batch) -> None:
        if batch.names:
            self._scatters.fill(self.handle, batch)


class SharedSave(Save):
    """A save of a run with blind ranks or several nodes, which hear how it ended from the
    others."""

    def __init__(self, run: Any, ranks: Ranks, role: c.Role, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._run, self._ranks = run, ranks
        self._ends_alone = not role.is_blind and role.nodes == 1
        self._shared = False

    def _settle(self) -> None:
        if self._ends_alone:
            super()._settle()

    def _await(self, seconds: float) -> bool:
        """Collective, until it has once been true. Rank 0's `seconds` count."""
        deadline = time.monotonic() + seconds
        with guarded(), self._ranks.within_call("wait()"):
            while not self._shared:
                left_s = max(0, min(_CONFER_S, deadline - time.monotonic()))
                # A failure is also the operation's, even that of the ranks to reach each other.
                self._shared = lib.ckpt_run_wait(self._run, math.ceil(left_s * 1000)) != c.EPENDING
                late = b"late" if time.monotonic() >= deadline else b""
                with suppress(Error):
                    if not self._shared and self._ranks.gather(late)[0]:
                        return False
        return super()._await(math.inf)


def role_of(run: Any) -> c.Role:
    role = c.Role()
    check(lib.ckpt_run_role(ctypes.byref(role), run))
    return role
