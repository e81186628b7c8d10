"""The engine's handles behind a Run. They are apart from it so that they can be closed once the Run
is gone, or when the interpreter exits."""

from __future__ import annotations

import ctypes
import multiprocessing.util
import os
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, TypeVar

from .._engine import _library as c
from .._engine._deferral import Deferral
from .._engine._devices import Device
from .._engine._handles import Stored, finish, is_pending, take_warnings
from .._engine._library import check, create, lib
from .._engine._pieces import Batch
from .._engine._signals import callback, guarded
from .._errors import CheckpointWarning, DeviceError, Error, InvalidError, as_error
from .._ranks._communicator import transport_of
from .._ranks._group import Ranks, Vote
from .._ranks._transport import nccl_device
from ._commits import Callbacks, Commit, commit_of
from ._gather import Scattered, Scatters, SharedSave, role_of
from ._save import Save

T = TypeVar("T")
_thread = threading.local()
_OPTIONAL_CONNECT_S = 60  # for connections that a load can do without


def in_callback() -> bool:
    """Whether this is a save's own thread, which must not wait for that save."""
    return getattr(_thread, "in_callback", False)


class Session:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.store: Any = None
        self.mirror: Any = None
        self.run: Any = None
        self.last_save: Save | None = None
        self.callbacks: Callbacks | None = None
        self.notes: list[str] = []  # warnings that have yet to be given
        self._lead_seconds = [0.0]  # of the latest save; a list, to share it with the callback
        self.role = c.Role(nodes=1)
        self.gathers = False
        self.deferral: Deferral | None = None
        self._scatters = Scatters(ranks)
        self._transport = transport_of(ranks)
        self._saves: weakref.WeakSet[Save] = weakref.WeakSet()
        self._owner = os.getpid()
        self._callbacks: list[Any] = []

    def open_run(self, name: bytes, options: c.RunOptions, on_commit: Any) -> None:
        """Collective."""
        options.comm = ctypes.pointer(self.ranks.comm())
        if peer := self.ranks.peer:
            options.job = peer.job and peer.job.encode("utf-8", "surrogateescape")
            options.flags |= 0 if peer.job else c.RUN_IMPORT
        if on_commit is not None:
            options.on_commit = self._commit_callback(on_commit)
        self._callbacks.append(options)
        if options.flags & c.RUN_GATHER and self.ranks.size > 1:
            self._open_gathering(name, options)
        else:
            self._open_over_gloo(name, options)
        self.role = role_of(self.run)

    def _open_over_gloo(self, name: bytes, options: c.RunOptions) -> None:
        if not self.ranks.peer and self._transport.can_exchange:
            options.comm.contents.exchange = exchange = self._transport.function()
            self._callbacks.append(exchange)
        self.run = create(lib.ckpt_run_open, self.store, name, ctypes.byref(options))

    def _open_gathering(self, name: bytes, options: c.RunOptions) -> None:
        ranks, comm = self.ranks, options.comm.contents
        ranks.device = nccl_device(ranks)
        if ranks.device is not None:
            comm.flags, index = c.COMM_CREATE_NCCL, ranks.device
            comm.training_stream = getter = c.StreamGetterFn(
                callback(lambda _: Device(index).stream.cuda_stream)
            )
            self._callbacks.append(getter)
            try:
                with Device(ranks.device).current():
                    self.run = create(lib.ckpt_run_open, self.store, name, ctypes.byref(options))
            except Error as failure:
                if failure.status not in (c.EUNSUPPORTED, DeviceError.status):
                    raise
                self.notes.append(f"gathers go over gloo, which is slower than NCCL: {failure}")
                ranks.device, comm.flags = None, 0
        if not self.run:
            self._transport.connect()
            self._open_over_gloo(name, options)
        self.gathers = True

    def _commit_callback(self, on_commit: Callable[[Commit], Any]) -> Any:
        notes, lead = self.notes, self._lead_seconds

        def call(_: Any, event: Any) -> None:
            _thread.in_callback = True
            try:
                on_commit(commit_of(event.contents, lead[0]))
            except BaseException as cause:
                notes.append(f"on_commit failed, though the checkpoint is saved: {cause!r}")
            finally:
                _thread.in_callback = False

        return c.CommitFn(call)

    @property
    def _hears_from_others(self) -> bool:
        """Whether some rank learns how a save ended only in a collective call."""
        return bool(self.role.blind_ranks) or self.role.nodes > 1

    def submit(
        self, step: int, batch: Batch, pieces: Any, options: c.SaveOptions, started: float
    ) -> Save:
        """Hands the engine a save that was called for at `started`."""
        if self.callbacks and self.ranks.rank == 0:
            self.callbacks.saving(self.settle)
        save = create(lib.ckpt_save_begin, self.run, step, ctypes.byref(options))
        op = ctypes.c_void_p()
        try:
            with batch.on_device():
                lib.ckpt_save_add(save, pieces.ctypes.data, len(pieces))  # the submit tells
                self._lead_seconds[0] = lead = time.perf_counter() - started
                check(lib.ckpt_save_submit(ctypes.byref(op), save))
        finally:  # Ctrl-C during the copy is raised as it ends, and the save goes on
            if op:
                tracked = self._track(op, step, time.perf_counter() - started, lead)
        return tracked

    def _track(self, *arguments: Any) -> Save:
        if self._hears_from_others:
            self.last_save = SharedSave(self.run, self.ranks, self.role, *arguments)
        else:
            self.last_save = Save(*arguments)
        self.last_save._on_end = self.deferral.end if self.deferral else None
        if self.mirror:
            self.last_save._is_mirrored = self._is_mirrored
            self._saves.add(self.last_save)
        return self.last_save

    def _is_mirrored(self, checkpoint_id: str) -> bool:
        found = ctypes.c_uint()
        if self.run and self._owner == os.getpid():
            check(lib.ckpt_run_is_mirrored(ctypes.byref(found), self.run, checkpoint_id.encode()))
        return bool(found.value)

    def check_usable(self) -> None:
        if self._owner != os.getpid():
            raise Error("the run belongs to the parent of this process: open it again here")
        if self.store is None:
            raise InvalidError("the run has been closed")

    @contextmanager
    def calling(self, name: str, collective: bool = True) -> Iterator[None]:
        """Surrounds each public call."""
        self.check_usable()
        if collective:
            if in_callback():
                raise InvalidError(f"on_commit cannot call {name}()")
            self.ranks.doing = f"{name}()"
        try:
            with guarded():
                yield
        finally:
            if not in_callback():
                self.warn(stacklevel=5)

    @contextmanager
    def together(self) -> Iterator[Vote]:
        """Collective. If the block fails on any rank, it fails on all."""
        vote = Vote()
        try:
            yield vote
        except Exception as cause:
            self._agree(cause, vote)
            error = as_error(cause)
            raise error from error.__cause__
        check(self._agree(None, vote))

    def _agree(self, cause: Exception | None, vote: Vote) -> int:
        self._scatters.drain()
        wanted = ctypes.c_uint(vote.is_set)
        own = 0 if cause is None else c.report(cause)
        status = lib.ckpt_run_vote(ctypes.byref(wanted), self.run, own)
        vote.is_set = bool(wanted.value)
        return int(status)

    @contextmanager
    def reading(self, handle: Any) -> Iterator[Stored]:
        """Collective. For a ckpt_checkpoint of the run. Read it only within `together`."""
        scatters = self._scatters if self.gathers or self._connects_for(handle) else None
        with scatters.serving(handle) if scatters else nullcontext():
            with self.together():
                stored = Scattered(handle, scatters) if scatters else Stored(handle)
            yield stored

    def _connects_for(self, handle: Any) -> bool:
        """Collective. Whether the ranks are to pass a checkpoint's bytes to each other."""
        sharing = lib.ckpt_checkpoint_sharing(handle)
        if sharing == c.SHARING_NEEDED:
            self._transport.connect()
        elif sharing and not self._transport.is_fast:
            return False
        elif sharing:
            try:
                self._transport.connect(_OPTIONAL_CONNECT_S)
            except Error as failure:
                self.notes.append(f"each rank reads for itself what many need: {failure}")
                return False
        return bool(sharing)

    def settle(self) -> None:
        """Waits for the save in flight, if this rank can by itself."""
        if self.last_save and not in_callback():
            self.last_save._settle()

    def join(self) -> None:
        """Collective. Waits for the save in flight."""
        if self.last_save:
            self.last_save._join()

    def leave(self, cause: Exception) -> None:
        """Before a close that the other ranks may not be making, since this one has failed."""
        if self._hears_from_others and self.store is not None and self._owner == os.getpid():
            self.ranks.give_up(Error(f"rank {self.ranks.rank} left the run after {cause!r}"))

    def finish_save(self) -> None:
        """Waits for the save in flight, and raises its failure unless that has been raised."""
        if self.last_save:
            self.last_save._raise_unreported()

    def prepare_despite_failed_save(self, prepare: Callable[[Vote], T]) -> tuple[T, Error | None]:
        """Collective. Waits for the save in flight and calls `prepare`, as within `together`. If
        that save failed, every rank gets its error beside the result, to raise when it suits."""
        failed = False
        try:
            with self.together() as vote:
                self.join()
                failed = True
                self.finish_save()
                failed = False
                return prepare(vote), None
        except Error as first:
            with suppress(Error):
                failed = any(map(any, self.ranks.gather(bytes([failed]))))
            if not failed:
                raise
            earlier = first
        try:
            with self.together() as vote:
                return prepare(vote), earlier
        except Error as second:
            raise earlier from second

    def await_mirror(self) -> None:
        """Collective. The ranks keep in touch, since a copy may take longer than their timeout."""
        with self.together():
            self.finish_save()
        self._await_mirror_together()

    def _await_mirror_together(self) -> None:
        with self.together():
            op = create(lib.ckpt_run_await_mirror, self.run)
        try:
            while any(map(any, self.ranks.gather(bytes([is_pending(op)])))):
                pass
            with self.together():
                check(lib.ckpt_op_wait(op, 0))
        finally:
            lib.ckpt_op_cancel(op)
            lib.ckpt_op_close(op)

    def warn(self, stacklevel: int) -> None:
        for store in filter(None, (self.store, self.mirror)):
            self.notes.extend(take_warnings(store))
        while self.notes:
            warnings.warn(self.notes.pop(0), CheckpointWarning, stacklevel=stacklevel)

    def close_at_exit(self) -> None:
        """Or once the Run is gone."""
        uncaught = getattr(sys, "last_value", None)
        if isinstance(uncaught, Exception) and multiprocessing.util.is_exiting():
            self.leave(uncaught)
        self.close()

    def close(self) -> None:
        if self.store is None or self._owner != os.getpid():
            return
        if in_callback():  # the garbage collector runs on any thread
            threading.Thread(target=self.close).start()
            return
        self.ranks.doing = "close()"
        self.join()  # Ctrl-C here leaves the run open, and exiting waits again
        if self.deferral:
            self.deferral.close()
        if self.mirror and self.run:
            with suppress(Error):  # closing tries once more, and reports it
                if self.role.nodes == 1:
                    finish(create(lib.ckpt_run_await_mirror, self.run))
                elif self.last_save:
                    self._await_mirror_together()
            for save in self._saves:
                save._look_at_mirror()
        run, self.run = self.run, None
        status = lib.ckpt_run_close(run)
        failure = c.failure(status) if status else None
        self._transport.close()
        try:
            self.warn(stacklevel=4)
        finally:
            store, self.store = self.store, None
            lib.ckpt_store_close(store)
            mirror, self.mirror = self.mirror, None
            lib.ckpt_store_close(mirror)
            self.ranks.close()
            self.finish_save()
        if failure:
            raise failure
