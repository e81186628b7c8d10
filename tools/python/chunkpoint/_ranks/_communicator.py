"""Ranks that talk through an object of the program's own, in place of torch.distributed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Protocol

from .._engine._library import whole_number
from .._engine._signals import callback
from .._errors import Error, InvalidError, TimedOutError, from_status
from ._group import Ranks, distributed, pack, unpack
from ._transport import Transport


class Communicator(Protocol):
    """What `open` takes as a `group`, beside a process group. See docs/adapters.md."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def all_gather(self, data: bytes, timeout: float) -> Sequence[bytes]:
        """Every rank's bytes, in the ranks' order."""


_finders: list[Callable[[], Communicator | None]] = []


def register_group(find: Callable[[], Communicator | None]) -> None:
    """A run that is given no group, in a process without torch.distributed, takes what `find`
    returns, unless that is None."""
    _finders.append(find)


def ranks_of(group: Any, timeout_s: float) -> Ranks:
    if group is None and not distributed():
        found = (find() for find in reversed(_finders))
        group = next((each for each in found if each is not None), None)
    is_own = hasattr(group, "all_gather") and not hasattr(group, "group_name")
    return CommunicatorRanks(group, timeout_s) if is_own else Ranks(group, timeout_s)


def transport_of(ranks: Ranks) -> Transport:
    return (
        CommunicatorTransport(ranks) if isinstance(ranks, CommunicatorRanks) else Transport(ranks)
    )


def _lost(doing: str, cause: Exception) -> Error:
    return TimedOutError(f"the ranks lost each other in {doing}: {type(cause).__name__}: {cause}")


class CommunicatorRanks(Ranks):
    """Each half of a round is one all_gather."""

    def __init__(self, communicator: Any, timeout_s: float) -> None:
        super().__init__(False, timeout_s)
        self.communicator = communicator
        self.rank = whole_number(getattr(communicator, "rank", None), "a communicator's rank")
        self.size = whole_number(getattr(communicator, "size", None), "a communicator's size")
        if self.rank >= self.size:
            raise InvalidError(f"a communicator of {self.size} ranks has no rank {self.rank}")

    def _all_gather(self, data: bytes) -> list[bytes]:
        try:
            posts = [bytes(each) for each in self.communicator.all_gather(data, self.timeout_s)]
        except Exception as cause:
            raise _lost(self.doing, cause) from cause
        if len(posts) != self.size or posts[self.rank] != data:
            raise InvalidError("a communicator's all_gather must give each rank's bytes, in order")
        return posts

    def _exchange(self, data: bytes) -> bytes:
        return self._combine(self._all_gather(self.doing.encode() + b"\0" + data))

    def _post(self, data: bytes) -> bytes:
        posts = self._exchange(data)
        return posts if self.rank == 0 or posts[0] != 0 else pack(0, [])

    def _settle(self, outcome: bytes) -> bytes:
        return self._all_gather(outcome)[0]

    def _conclude(self, parts: list[bytes]) -> bytes:
        return self._settle(pack(0, parts))

    def _answer(self, answers: list[bytes]) -> bytes:
        outcome = self._conclude(answers if len(set(answers)) > 1 else answers[:1])
        status, parts = unpack(outcome)
        return pack(0, [parts[self.rank]]) if status == 0 and len(parts) > 1 else outcome

    def give_up(self, error: Error) -> Error:
        """Telling the others would mean waiting for them, so they are left to their timeout."""
        self._broken = self._broken or from_status(error.status, str(error))
        return from_status(self._broken.status, str(self._broken))


class CommunicatorTransport(Transport):
    """Its `exchange` may be slow, so it is used only where there is no other way."""

    is_fast = False

    def __init__(self, ranks: CommunicatorRanks) -> None:
        super().__init__(ranks)
        self._send: Any = getattr(ranks.communicator, "exchange", None)
        self.can_exchange = self._send is not None

    def connect(self, patience_s: float = 0) -> None:
        if not self.can_exchange:
            raise InvalidError("gather=True needs a communicator that has `exchange`")

    @callback
    def _exchange(self, messages: list[Any]) -> None:
        pairs = [(each.sends, (each.peer, self._memory(each))) for each in messages]
        sends = [pair for is_sent, pair in pairs if is_sent]
        receives = [pair for is_sent, pair in pairs if not is_sent]
        try:
            self._send(sends, receives, self._timeout_s)
        except Exception as cause:
            raise _lost(self._ranks.doing, cause) from None
        finally:  # the memory is the engine's
            for _, (_, memory) in pairs:
                with suppress(BufferError):
                    memory.release()
