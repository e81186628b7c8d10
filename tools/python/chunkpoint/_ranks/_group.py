"""The ranks of a run, and how they talk.

They exchange their few bytes through the key-value store behind the process group, and not through
its collectives. That needs no CPU backend and no new connection, cannot interleave with training's
own collectives, can be interrupted, and shows which rank is missing when the time is up."""

from __future__ import annotations

import ctypes
import os
import struct
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._engine import _library as c
from .._engine._signals import callback
from .._errors import Error, InvalidError, TimedOutError, as_error, from_status, some

_opened: Counter[str] = Counter()  # how many runs each process group has had
_LINGER_S = 2.0
_INTERRUPTED = "an earlier call was interrupted, so the ranks are out of step"


@dataclass
class Vote:
    """Set it within a block. After the block, it is true if it was on any rank."""

    is_set: bool = False


# A block whose failure on any rank is raised on all of them.
Together = Callable[[], AbstractContextManager[Vote]]


def distributed() -> Any:
    """torch.distributed, if there is a process group."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def pack(status: int, parts: list[bytes]) -> bytes:
    return bytes([status]) + b"".join(struct.pack("<I", len(part)) + part for part in parts)


def unpack(packed: bytes) -> tuple[int, list[bytes]]:
    parts, at = [], 1
    while at < len(packed):
        (size,) = struct.unpack_from("<I", packed, at)
        parts.append(packed[at + 4 : at + 4 + size])
        at += 4 + size
    return packed[0], parts


def _refusal(error: Error) -> bytes:
    return pack(error.status, [str(error).encode("utf-8", "backslashreplace")])


def _poll(ready: Callable[[], bool], seconds: float) -> bool:
    start = time.monotonic()
    while not ready():
        waited = time.monotonic() - start
        if waited >= seconds:
            return False
        time.sleep(min(waited / 8, 0.05))
    return True


class Peer(NamedTuple):
    """In place of a group: a rank that hears of the others through the store alone. They share the
    text `job`. A peer without one only loads, so it needs no write access."""

    job: str | None = None
    rank: int = 0
    size: int = 1


class Ranks:
    """`group` is a process group, None for the default one if there is any, or False for none."""

    def __init__(self, group: Any = False, timeout_s: float = 600) -> None:
        self.rank, self.size = 0, 1
        self.doing = "open()"  # the collective call in progress, which all ranks must share
        self.timeout_s = timeout_s
        self.device: int | None = None  # where the run has an NCCL communicator
        self.backends = ""  # such as "cpu:gloo,cuda:nccl"
        self._round = 0
        self._broken: Error | None = None
        self._store: Any = None
        self.peer = group if isinstance(group, Peer) else None
        if self.peer:
            self.rank, self.size = self.peer.rank, self.peer.size
            return
        dist = None if group is False else distributed()
        if not dist:
            if group not in (None, False):
                raise InvalidError(
                    "a group was given, but it has no all_gather(), "
                    "and torch.distributed is not initialized"
                )
            self._members = [distributed().get_rank() if distributed() else 0]
            return
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise InvalidError(f"`group` must be a process group that has this rank, not {group!r}")
        self._members = dist.get_process_group_ranks(group)
        self.rank, self.size = dist.get_rank(group), len(self._members)
        if self.size > 1:
            self.backends = dist.get_backend_config(group)
            _opened[group.group_name] += 1
            # The launcher's store outlives a restart, and may hold the keys of the last attempt.
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            shared = dist.distributed_c10d._get_process_group_store(group)
            prefix = f"chunkpoint/{attempt}/{_opened[group.group_name]}"
            self._store = dist.PrefixStore(prefix, shared)

    def keys(self, name: str) -> Any:
        """A part of the key-value store that is this run's alone."""
        return sys.modules["torch.distributed"].PrefixStore(name, self._store)

    @contextmanager
    def within_call(self, name: str) -> Iterator[None]:
        """For a stage that the ranks must be in together, whichever call led them there."""
        outer, self.doing = self.doing, name
        try:
            yield
        finally:
            self.doing = outer

    def within(self, group: Any) -> tuple[int, int]:
        """This process's rank in a marker's group, and that group's size."""
        if group is None:
            return self.rank, self.size
        dist = distributed()
        if not dist or not isinstance(group, dist.ProcessGroup):
            raise InvalidError(f"`group` must be a process group that has this rank, not {group!r}")
        return dist.get_rank(group), dist.get_world_size(group)

    def members(self, group: Any) -> list[int]:
        """A group's processes, by their ranks in the run."""
        self.within(group)
        own = {member: rank for rank, member in enumerate(self._members)}
        members = distributed().get_process_group_ranks(group)
        if not own.keys() >= set(members):
            raise InvalidError("its group has ranks that are not in the run's")
        return [own[member] for member in members]

    def gather(self, data: bytes) -> list[bytes]:
        """Collective. Every rank's bytes. After one failure, every call fails."""
        if self.size == 1 or self.peer:
            return [data]
        return self._step(self._exchange, data)

    def reduce(self, data: bytes, combine: Callable[[list[bytes]], bytes]) -> bytes:
        """Collective. What `combine` makes of every rank's bytes, which only rank 0 reads."""
        if self.size == 1 or self.peer:
            return combine([data])

        def exchange(own: bytes) -> bytes:
            status, parts = unpack(posts := self._post(own))
            return posts if status else self._conclude([combine(parts)] if parts else [])

        return self._step(exchange, data)[0]

    def _step(self, step: Callable[[Any], bytes], argument: Any) -> list[bytes]:
        if self._broken is None:
            self._broken = Error(_INTERRUPTED)
            try:
                status, parts = unpack(step(argument))
            except Error as cause:
                status, parts = cause.status, [str(cause).encode("utf-8", "backslashreplace")]
            except RuntimeError as cause:
                reason = f"the process group's store is out of reach; rank 0 may have died: {cause}"
                status, parts = TimedOutError.status, [reason.encode()]
            if status == 0:
                self._broken = None
                return parts
            self._broken = from_status(status, parts[0].decode())
        raise from_status(self._broken.status, str(self._broken))

    def _key(self, name: object) -> str:
        return f"{self._round}/{name}"

    def _keys(self) -> list[str]:
        return [self._key(rank) for rank in range(self.size)]

    def _settle(self, outcome: bytes) -> bytes:
        """Rank 0 posts a round's outcome, and so does a rank whose time is up. The first counts."""
        return bytes(self._store.compare_set(self._key("all"), b"", outcome))

    def _exchange(self, data: bytes) -> bytes:
        posts = self._post(data)
        return self._conclude(unpack(posts)[1]) if posts[0] == 0 else posts

    def _post(self, data: bytes) -> bytes:
        """The first half of a round: each rank posts its bytes, and rank 0 reads them all."""
        store = self._store
        self._round += 1
        store.set(self._key(self.rank), self.doing.encode() + b"\0" + data)
        if self.rank != 0:
            return pack(0, [])
        awaited = [self._keys(), [self._key("all")]]
        if not _poll(lambda: any(map(store.check, awaited)), self.timeout_s):
            return self._settle(_refusal(self._name_absent()))
        if store.check([self._key("all")]):
            return bytes(store.get(self._key("all")))
        posts = self._combine(store.multi_get(self._keys()))
        return posts if posts[0] == 0 else self._settle(posts)

    def _conclude(self, parts: list[bytes]) -> bytes:
        """The second half: every rank gets rank 0's `parts`. Without any, it gets what rank 0 has
        left in place of its post."""
        store, own = self._store, self._key(self.rank)
        if self.rank == 0:
            outcome = self._settle(pack(0, parts))
            store.delete_key(f"{self._round - 1}/all")
        elif _poll(lambda: store.check([self._key("all")]), self.timeout_s):
            outcome = bytes(store.get(self._key("all")))
        else:
            outcome = self._settle(_refusal(self._name_absent()))
        if outcome == pack(0, []):
            outcome = pack(0, [bytes(store.get(own))])
        if outcome[0] == 0:
            store.delete_key(own)
        return outcome

    def _answer(self, answers: list[bytes]) -> bytes:
        """A second half in which rank 0 has an answer for each rank."""
        if len(set(answers)) <= 1:
            return self._conclude(answers[:1])
        self._store.multi_set(self._keys(), answers)
        return self._conclude([])

    def _name_absent(self) -> Error:
        absent = [
            str(rank) for rank, key in enumerate(self._keys()) if not self._store.check([key])
        ]
        return TimedOutError(
            f"rank{'s' if len(absent) > 1 else ''} {some(absent or ['0'])} "
            f"did not join {self.doing} within {self.timeout_s:g} s"
        )

    def _combine(self, posts: list[bytes]) -> bytes:
        split = [bytes(post).partition(b"\0") for post in posts]
        for rank, (doing, _, _) in enumerate(split):
            if doing != split[0][0]:
                first = split[0][0].decode()
                calls = f"rank 0 called {first} while rank {rank} called {doing.decode()}"
                return _refusal(InvalidError(f"{calls}: every rank must make the same calls"))
        return pack(0, [data for _, _, data in split])

    def withdraw(self, call: str) -> None:
        """In place of an exchange that this rank cannot make: the others fail, naming `call`."""
        self.doing = call
        with suppress(Error):
            self.gather(b"")

    def give_up(self, error: Error) -> Error:
        """In place of all further exchanges: the next one fails at once on the other ranks. Returns
        the reason of the first rank to give up, which is the nearest to the cause."""
        if self._broken is None:
            self._broken = from_status(error.status, str(error))
            with suppress(RuntimeError):  # the store's host may be the rank that was lost
                first = self._store.compare_set(f"{self._round + 1}/all", b"", _refusal(error))
                status, parts = unpack(bytes(first))
                self._broken = from_status(status, parts[0].decode())
        return from_status(self._broken.status, str(self._broken))

    def share(self, cause: BaseException | None, data: bytes = b"") -> bytes:
        """Collective. Rank 0's bytes, unless any rank failed. It works before a run is open."""
        posts = self.gather(pack(0, [data]) if cause is None else _refusal(as_error(cause)))
        if cause is not None:
            raise as_error(cause) if isinstance(cause, Exception) else cause
        for rank, (status, parts) in enumerate(map(unpack, posts)):
            if status != 0:
                raise from_status(status, f"rank {rank}: {parts[0].decode()}")
        return unpack(posts[0])[1][0]

    def abandon(self) -> None:
        """After a Ctrl-C or an exit in a callback: the engine must return without waiting."""
        self._broken = Error(_INTERRUPTED)

    def comm(self) -> c.Comm:
        """The engine's view, which must be kept for as long as the run."""

        def fan_out(send: int | None, size: int) -> list[bytes]:
            starts = range(send, send + size * self.size, size) if send else ()
            return self._step(self._answer, [ctypes.string_at(at, size) for at in starts])

        if self.peer:
            return c.Comm(rank=self.rank, world_size=self.size)
        return c.Comm(
            rank=self.rank,
            world_size=self.size,
            all_gather=self._for_engine(
                lambda send, size: self.gather(ctypes.string_at(send, size)), self.size
            ),
            fan_in=self._for_engine(
                lambda send, size: self._step(self._post, ctypes.string_at(send, size)),
                self.size if self.rank == 0 else 0,
            ),
            fan_out=self._for_engine(fan_out, 1),
        )

    def _for_engine(self, talk: Callable[[Any, int], list[bytes]], count: int) -> Any:
        """`talk` takes what is to be sent and a size, and brings `count` parts of that size."""

        @callback
        def call(_: Any, send: int | None, receive: int, size: int) -> int:
            try:
                joined = b"".join(talk(send, size))
                if len(joined) != size * count:
                    error = InvalidError(f"the ranks are out of step in {self.doing}")
                    self._settle(_refusal(error))  # after a `fan_in` the others are still waiting
                    raise error
                ctypes.memmove(receive, joined, len(joined))
            except BaseException as cause:
                if not isinstance(cause, Exception):
                    self.abandon()
                return c.report(cause)
            return 0

        return c.GatherFn(call)

    def close(self) -> None:
        """Rank 0 may be the store's host, so it stays until all have read the last outcome."""
        store, self._store = self._store, None
        if store is not None and self.rank == 0:
            with suppress(RuntimeError):
                _poll(lambda: not any(store.check([key]) for key in self._keys()), _LINGER_S)
                if self._broken is None and not any(store.check([key]) for key in self._keys()):
                    store.delete_key(f"{self._round}/all")
