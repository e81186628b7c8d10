"""How data travels between ranks: over gloo, or in a gather over NCCL if it can."""

from __future__ import annotations

import ctypes
import time
from collections import Counter
from datetime import timedelta
from typing import Any

from .._engine import _library as c
from .._engine._devices import engine_has_cuda
from .._engine._signals import callback
from .._engine._tensors import torch
from .._errors import Error, TimedOutError, from_status
from ._group import Ranks

_LONGEST_S = 1e8  # gloo's clock overflows


def nccl_device(ranks: Ranks) -> int | None:
    """Collective. This rank's device, if every rank can use NCCL."""
    if not ranks.backends:
        return None
    cuda, index, failure = torch().cuda, None, None
    try:
        wanted = "nccl" in ranks.backends and cuda.is_initialized() and not torch().version.hip
        index = cuda.current_device() if wanted and engine_has_cuda() else None
    except Exception as cause:
        failure = cause
    ranks.share(failure)
    return index if all(ranks.gather(b"" if index is None else b"1")) else None


class Transport:
    """Gloo connections of the run's own. Messages on the training's would have to share its tags,
    and one timeout there would close them for the training too."""

    is_fast = True
    can_exchange = True

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._timeout_s = min(ranks.timeout_s, _LONGEST_S)
        self._counts: Counter[tuple[int, int]] = Counter()  # messages, by peer and direction
        self._gloo: Any = None
        self._works: list[Any] = []
        self._has_tried = False
        self._refusal: Error | None = None

    def connect(self, patience_s: float = _LONGEST_S) -> None:
        """Collective. It tries once, and raises the same failure at every later call."""
        ranks = self._ranks
        if not self._has_tried:
            self._has_tried, failure = True, None
            timeout = timedelta(seconds=min(self._timeout_s, patience_s))
            try:
                self._gloo = torch().distributed.ProcessGroupGloo(
                    ranks.keys("gloo"), ranks.rank, ranks.size, timeout
                )
            except Exception as cause:
                failure = Error(f"the ranks cannot connect over gloo: {cause}")
            try:
                ranks.share(failure)
            except Error as refusal:
                self._gloo, self._refusal = None, from_status(refusal.status, str(refusal))
        if self._refusal:
            raise from_status(self._refusal.status, str(self._refusal))

    def function(self) -> Any:
        """The engine's `exchange`."""

        @callback
        def exchange(_: Any, messages: Any, count: int) -> int:
            try:
                self._exchange(messages[:count])
            except BaseException as cause:
                # Say why first: the peers fail as soon as the connections close.
                left = Error(f"rank {self._ranks.rank} left a transfer after {cause!r}")
                first = self._ranks.give_up(cause if isinstance(cause, Error) else left)
                self.close()
                return c.report(first)
            return 0

        return c.ExchangeFn(exchange)

    @staticmethod
    def _memory(message: Any) -> memoryview:
        return memoryview((ctypes.c_char * message.size).from_address(message.data)).cast("B")

    @callback  # so that Ctrl-C waits for the end of the save's copy, as it does without a gather
    def _exchange(self, messages: list[Any]) -> None:
        if self._gloo is None:
            raise Error("an earlier transfer failed, so the run can only be closed")
        deadline, peer = time.monotonic() + self._timeout_s, 0
        try:
            for message in messages:
                peer = message.peer
                tensor = torch().frombuffer(self._memory(message), dtype=torch().uint8)
                tag = self._counts[peer, message.sends] % (1 << 31)
                self._counts[peer, message.sends] += 1
                start = self._gloo.send if message.sends else self._gloo.recv
                self._works.append(start([tensor], peer, tag))
            for index, message in enumerate(messages):
                peer = message.peer
                self._works[index].wait(timedelta(seconds=max(deadline - time.monotonic(), 0.01)))
        except RuntimeError as cause:
            late = f"did not answer within {self._timeout_s:g} s"
            what = late if time.monotonic() >= deadline - 0.01 else "was lost"
            raise TimedOutError(f"rank {peer} {what} during {self._ranks.doing}: {cause}") from None
        self._works.clear()

    def close(self) -> None:
        """Once the works are gone, gloo no longer touches the engine's memory."""
        self._works.clear()
        self._gloo = None
