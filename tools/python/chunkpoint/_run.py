"""Runs: what a training job saves to and resumes from."""

from __future__ import annotations

import ctypes
import json
import multiprocessing.util
import os
import re
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, Union

from . import _guards, _loading, _options, _values
from . import _library as c
from ._capture import Capture
from ._engine import Checkpoint, Stored, finish, opened, take_list
from ._errors import CheckpointWarning, Error, InvalidError, MismatchError, NotFoundError, some
from ._foreign import opened_weights
from ._guards import Allow, Base, BaseLike
from ._library import check, create, lib, text, whole_number
from ._options import Best, Hold, Seconds, Size
from ._ranks import Ranks
from ._saving import Commit, MirrorLag, Save, mirror_lag
from ._session import Session
from ._signals import callback
from ._tree import Only, Rename, Selection

Reference = Union[int, str, Checkpoint]
_MODES = {"auto": c.RESUME_AUTO, "must": c.RESUME_MUST, "fresh": c.RESUME_FRESH}
_DEFAULT_TIMEOUT_S = 600
_NEVER_A_RUN = re.compile(r"latest|best|best:.*|\d+|.*@.*")


@dataclass(frozen=True)
class Resumed(Checkpoint):
    """The checkpoint that was restored. `skipped` lists the optional parts that it lacked."""

    skipped: list[str]
    _random_states: list[Callable[[], Any]] = field(repr=False, compare=False)

    def restore_rng(self) -> None:
        """Sets every generator in the state once more, after set-up that has drawn from them."""
        for set_state in self._random_states:
            set_state()


def open(
    store: str | os.PathLike[str],
    run: str = "default",
    *,
    keep_last: int | None = None,
    keep_best: Best | Sequence[Best] | None = None,
    keep_every: int | None = None,
    keep_younger: Seconds | None = None,
    hold: Hold | Sequence[Hold] | None = None,
    mirror: str | os.PathLike[str] | None = None,
    mirror_policy: Mapping[str, Any] | None = None,
    every_steps: int | None = None,
    every_seconds: Seconds | None = None,
    group: Any = None,
    timeout: Seconds | None = None,
    staging_bytes: Size | None = None,
    min_free: Size | None = None,
    compress: bool = True,
    threads: int | None = None,
    read_only: bool = False,
    on_commit: Callable[[Commit], Any] | None = None,
    allow_pickle: bool = False,
) -> Run:
    """Opens a run, and creates its store if need be. Collective.

    `group` is a process group: by default torch.distributed's own if it is initialized, and with
    False none. Without any keep rule the run's stored policy stays. `mirror` is a second store
    that gets each checkpoint in the background; `mirror_policy` holds its own keep rules."""
    timeout_ms = _options.milliseconds(timeout, "timeout")
    store = _options.path(store, "the store")
    session = Session(Ranks(group, timeout_ms / 1000 or _DEFAULT_TIMEOUT_S))
    opening = Run(session, store, run, allow_pickle)
    failure = None
    try:
        name = text(run, "the run's name")
        mirror = None if mirror is None else _options.path(mirror, "the mirror")
        if on_commit is not None and not callable(on_commit):
            raise InvalidError(f"on_commit must be a function, not {on_commit!r}")
        rules = _options.rules(keep_last, keep_best, keep_every, keep_younger, hold)
        run_options = c.RunOptions(
            rules=_options.array(c.Rule, rules),
            rule_count=len(rules),
            every_steps=whole_number(every_steps or 0, "every_steps"),
            every_ms=_options.milliseconds(every_seconds, "every_seconds"),
        )
        store_options = c.StoreOptions(
            flags=(c.STORE_READ_ONLY if read_only else c.STORE_CREATE)
            | (0 if mirror is None else c.STORE_CREATE)  # either store may be yet to come
            | (0 if compress else c.STORE_NO_COMPRESSION),
            threads=min(whole_number(threads or 0, "threads"), 1 << 16),
            staging_bytes=_options.size(staging_bytes, "staging_bytes"),
            min_free_bytes=_options.size(min_free, "min_free"),
            timeout_ms=timeout_ms,
        )
        address = text(opening.store, "the store's address")
        session.store = create(lib.ckpt_store_open, address, ctypes.byref(store_options))
        if mirror_policy is not None:
            own = _options.policy(mirror_policy)
            run_options.flags |= c.RUN_SET_MIRROR_POLICY
            run_options.mirror_rules = _options.array(c.Rule, own)
            run_options.mirror_rule_count = len(own)
        if mirror is not None:
            address = text(mirror, "the mirror's address")
            store_options.flags |= c.STORE_CREATE
            session.mirror = create(lib.ckpt_store_open, address, ctypes.byref(store_options))
            run_options.mirror = session.mirror
    except Exception as cause:
        failure = cause
    try:
        session.ranks.share(failure)
        with session.calling("open"):
            session.open_run(name, run_options, on_commit)
    except BaseException:
        session.close()
        session.ranks.close()
        raise
    return opening


class Run:
    """One thread uses a run at a time. Every rank must make the collective calls, in one order."""

    def __init__(self, session: Session, store: str, name: str, allow_pickle: bool) -> None:
        self.store = store
        self.name = name
        self.rank = session.ranks.rank
        self.world_size = session.ranks.size
        self._session = session
        self._allow_pickle = allow_pickle
        self._contract: Any = None
        self._base: Base | None = None  # as the caller gave it
        self._resumed_base: Base | None = None
        self._bases: dict[str, Base] = {}
        # Unlike atexit, this also runs in multiprocessing's children, which leave by os._exit.
        self._finalize = multiprocessing.util.Finalize(self, session.close, exitpriority=0)

    def __repr__(self) -> str:
        return f"<chunkpoint.Run {self.name!r} in {self.store!r}>"

    def __enter__(self) -> Run:
        return self

    def __exit__(
        self, kind: object, raised: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            self.close()
        except Error as failure:
            if not isinstance(raised, Exception):
                raise
            warnings.warn(str(failure), CheckpointWarning, stacklevel=2)  # keep the first cause

    def close(self) -> None:
        """Waits for the save in flight, and raises its failure if nothing else has."""
        self._session.close()
        self._finalize.cancel()

    def due(self, step: int) -> bool:
        """Whether every_steps, every_seconds or request_save() asks for a save. Collective."""
        with self._session.calling("due"):
            due = ctypes.c_uint()
            try:
                step = whole_number(step, "the step")
            except InvalidError:  # agreeing first would double the cost of every training step
                self._session.ranks.withdraw(f"due({step!r})")
                raise
            check(lib.ckpt_run_due(ctypes.byref(due), self._session.run, step))
            return bool(due.value)

    def request_save(self) -> None:
        """Makes due() true on every rank until the next save. Safe in a signal handler."""
        lib.ckpt_run_request_save(self._session.run)

    def would_be_best(self, value: Any, metric: str | None = None, step: int | None = None) -> bool:
        """Whether rank 0's value would enter the best k. Without `step`, it is taken to come after
        every other step. Collective."""
        session = self._session
        with session.calling("would_be_best"):
            with session.together():
                number = _options.number(value, "the value")
                name = None if metric is None else text(metric, "the metric's name")
                at = (1 << 63) - 1 if step is None else whole_number(step, "the step")
            best = ctypes.c_uint()
            check(lib.ckpt_run_would_be_best(ctypes.byref(best), session.run, name, number, at))
            return bool(best.value)

    def save(
        self,
        step: int,
        state: Any,
        metrics: Mapping[str, Any] | None = None,
        *,
        metadata: Any = None,
        tags: str | Iterable[str] | None = None,
        contract: Any = None,
        base: BaseLike | None = None,
        overwrite: bool = False,
        best_only: bool = False,
        blocking: bool = False,
    ) -> Save:
        """Waits for the save before, captures `state` and returns; writing goes on behind. With
        `blocking` it makes no copy, and returns once the checkpoint is durable. Collective.

        `contract` and `base` carry over from the last save or resume that had one."""
        started = time.perf_counter()
        session = self._session
        with session.calling("save"):
            if base is not None:
                self._base = self._identify(base)
            with session.together():
                session.finish_save()
                step = whole_number(step, "the step")
                if contract is not None:
                    self._contract = _options.as_json(contract, "contract")
                capture = Capture(session.ranks, self._allow_pickle)
                batch = capture.run(state)
                needed = self._base or (self._resumed_base if capture.is_partial else None)
                for name, note in self._notes(needed).items():
                    batch.add_bytes(name, _values.to_blob(note))
                pieces = batch.pieces()
                flags = c.SAVE_OVERWRITE * bool(overwrite) | c.SAVE_BEST_ONLY * bool(best_only)
                flags |= c.SAVE_BLOCKING * bool(blocking)
                address = needed.address if needed else None
                options = _options.save_options(flags, metrics, tags, metadata, address)
            lead = time.perf_counter() - started
            save = create(lib.ckpt_save_begin, session.run, step, ctypes.byref(options))
            lib.ckpt_save_add(save, pieces.ctypes.data, len(pieces))  # submitting has its failure
            op = ctypes.c_void_p()
            try:
                check(lib.ckpt_save_submit(ctypes.byref(op), save))
            finally:  # Ctrl-C during the copy is raised as it ends, and the save goes on
                if op:
                    handle = Save(op, step, time.perf_counter() - started, lead)
                    session.last_save = handle
            if blocking:
                handle.wait()
            return handle

    def _notes(self, base: Base | None) -> dict[str, Any]:
        """What is saved beside the state. As with metadata, rank 0's counts."""
        notes = {}
        if self.rank == 0 and self._contract is not None:
            notes[_guards.CONTRACT] = self._contract
        if self.rank == 0 and base and base.path:
            notes[_guards.FILE_BASE] = {"path": base.path, "sha256": base.sha256}
        return notes

    def _identify(self, base: BaseLike) -> Base:
        """Collective. Once for each base, since the job goes on with what it loaded at first."""
        session = self._session
        found = b""
        with session.together():
            if self.rank == 0:
                session.settle()
                if repr(base) not in self._bases:
                    self._bases[repr(base)] = _guards.identify(session.run, base)
                found = json.dumps(self._bases[repr(base)]).encode()
        return Base(*json.loads(session.ranks.share(None, found)))

    def wait(self, mirrored: bool = False) -> None:
        """Returns once every save is durable. Raises a failure that has not been raised before.
        With `mirrored` it also waits for the mirror, and is collective."""
        session = self._session
        with session.calling("wait"):
            if mirrored:
                session.await_mirror()
            else:
                session.finish_save()

    def mirror_lag(self) -> MirrorLag:
        """How far the mirror is behind. It answers on rank 0, even while the mirror is down."""
        with self._session.calling("mirror_lag", collective=False):
            return mirror_lag(self._session.run)

    def resume(
        self,
        state: Any,
        ref: Reference = "latest",
        mode: Literal["auto", "must", "fresh"] = "auto",
        *,
        optional: bool | str | Iterable[str] | None = None,
        contract: Any = None,
        base: BaseLike | None = None,
        allow: Allow = None,
        rename: Rename = None,
    ) -> Resumed | None:
        """Restores `state` in place, or returns None for a fresh start. Collective.

        From "latest" it falls back past damaged checkpoints, with a warning."""
        session = self._session
        with session.calling("resume"):
            given = None if base is None else self._identify(base)
            with session.together():
                session.settle()
                if mode not in _MODES:
                    raise InvalidError(f'mode must be "auto", "must" or "fresh", not {mode!r}')
                address = self._source(ref)
                terms = None if contract is None else _options.as_json(contract, "contract")
                waived, selection = _guards.allowed(allow), Selection(None, rename)
                absent = optional if isinstance(optional, bool) else frozenset(_names(optional))

            def restore(stored: Stored) -> Resumed:
                with session.together():
                    _guards.check_contract(stored, terms, waived)
                    saved_base = _guards.base_of(stored)
                with ExitStack() as stack:
                    if "base" not in waived:
                        self._check_base(stack, stored, saved_base, given)
                    self._resumed_base = below = given or saved_base
                    restored = _loading.restore(
                        state,
                        stored,
                        session.ranks,
                        session.together,
                        selection=selection,
                        allow_pickle=self._allow_pickle,
                        optional=absent,
                        bases=self._open_base(stack, below),
                    )
                if restored.skipped:
                    note = f"{stored.label} lacks {some(restored.skipped)}: not restored"
                    session.notes.append(note)
                return Resumed(
                    **vars(stored.info),
                    skipped=restored.skipped,
                    _random_states=restored.random_states,
                )

            self._contract, self._base = terms, given
            return self._resume_with(restore, address, _MODES[mode])

    def _resume_with(
        self, restore: Callable[[Stored], Resumed], address: bytes, mode: int
    ) -> Resumed | None:
        """The engine chooses each checkpoint to try, and calls back."""
        session = self._session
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

        options = c.ResumeOptions(mode=mode, ref=address, restore=c.RestoreFn(call))
        try:
            lib.ckpt_checkpoint_close(
                create(lib.ckpt_run_resume, session.run, ctypes.byref(options))
            )
        except Error as failure:
            # The engine's copy of our own error has lost its class, its cause and perhaps its end.
            own = outcomes[-1] if outcomes else None
            if isinstance(own, (KeyboardInterrupt, SystemExit)):
                raise own from None
            if isinstance(own, Error) and own.status == failure.status != c.ECORRUPT:
                raise own from own.__cause__
            raise
        return next((each for each in outcomes[-1:] if isinstance(each, Resumed)), None)

    def _check_base(
        self, stack: ExitStack, stored: Stored, saved: Base | None, given: Base | None
    ) -> None:
        """Collective."""
        if saved and saved.path and not given:
            try:
                given = self._identify(Path(saved.path))
            except InvalidError as cause:
                hint = "say where it is now with base="
                raise MismatchError(
                    f"the base of {stored.label} is gone ({cause}): {hint}"
                ) from None
        if not given or (saved and (saved.address, saved.sha256) == (given.address, given.sha256)):
            return
        difference = ""
        if saved and saved.address and given.address:
            pair = [self._open(stack, each) for each in (saved.address, given.address)]
            with self._session.together():
                name = _guards.differing_tensor(*pair) if self.rank == 0 else None
            name = self._session.ranks.share(None, json.dumps(name).encode()).decode()
            if json.loads(name) is None:
                return
            difference = f", whose tensor {name} differs"
        raise MismatchError(
            f"{stored.label} was trained on {f'the base {saved}' if saved else 'no base'}, "
            f'not on {given}{difference}. To go on, pass allow="base"'
        )

    def _open(self, stack: ExitStack, ref: Reference) -> Stored:
        """Collective."""
        with self._session.together():
            self._session.settle()
            address = self._source(ref)
        handle = create(lib.ckpt_run_checkpoint, self._session.run, address)
        with self._session.together():
            return stack.enter_context(opened(handle))

    def _open_base(self, stack: ExitStack, base: Base | None) -> list[Stored]:
        """Collective."""
        if not base or not base.path:
            return self._open_chain(stack, base.address if base else None)
        with self._session.together():
            try:
                return [stack.enter_context(opened_weights(base.path))]
            except Error as cause:
                if cause.status != c.EUNSUPPORTED:
                    raise
                return []  # not safetensors: the job has loaded it by its own means

    def _open_chain(self, stack: ExitStack, address: str | None) -> list[Stored]:
        """Collective. A base, its own base, and so on."""
        chain = []
        while address:
            chain.append(self._open(stack, address))
            address = chain[-1].info.base
        return chain

    def load(
        self,
        ref: Reference = "latest",
        into: Any = None,
        *,
        only: Only = None,
        rename: Rename = None,
        strict: bool = True,
        as_numpy: bool = False,
    ) -> Any:
        """Returns the saved tree with whole tensors; or fills `into`, and returns the names that
        were missing and unexpected. It does not make this job continue from there. Collective."""
        session = self._session
        with session.calling("load"), ExitStack() as stack:
            stored = self._open(stack, ref)
            with session.together():
                selection = Selection(only, rename)
                if into is None:
                    return _loading.read_whole(stored, selection, self._allow_pickle, as_numpy)
            return _loading.restore(
                into,
                stored,
                session.ranks,
                session.together,
                selection=selection,
                strict=strict,
                allow_pickle=self._allow_pickle,
                bases=self._open_chain(stack, stored.info.base),
            ).loaded

    def checkpoints(self, removed: bool = False) -> list[Checkpoint]:
        """The run's checkpoints, oldest first, once the save in flight has ended."""
        session = self._session
        with session.calling("checkpoints", collective=False):
            session.settle()
            flags = c.LIST_METADATA | c.LIST_REMOVED * removed
            return take_list(create(lib.ckpt_run_list, session.run, flags))

    def checkpoint(self, ref: Reference = "latest") -> Checkpoint:
        """One checkpoint's step, metrics and metadata, without reading its tensors."""
        session = self._session
        with session.calling("checkpoint", collective=False):
            session.settle()
            address = self._source(ref)
            return take_list(create(lib.ckpt_run_resolve, session.run, address, c.LIST_METADATA))[0]

    def log_metrics(self, step: Reference, metrics: Mapping[str, Any]) -> None:
        """Adds metrics to a checkpoint that has been saved. One rank's call is enough."""
        session = self._session
        with session.calling("log_metrics", collective=False):
            session.settle()
            values = _options.metrics(metrics)
            check(
                lib.ckpt_store_set_metrics(session.store, self._address(step), values, len(values))
            )

    def attach(
        self, step: Reference, path: str | os.PathLike[str], name: str | None = None
    ) -> None:
        """Attaches a file or folder, which outlives the weights. One rank's call is enough."""
        session = self._session
        with session.calling("attach", collective=False):
            session.settle()
            source = text(_options.path(path, "the attachment"), "the path")
            title = None if name is None else text(name, "the attachment's name")
            finish(create(lib.ckpt_store_attach, session.store, self._address(step), source, title))

    def _source(self, ref: Reference) -> bytes:
        """For reading. A word that names nothing in this run may be another run, for its latest."""
        own = self._address(ref)
        if not isinstance(ref, str) or _NEVER_A_RUN.fullmatch(ref):
            return own
        for address in (own, text(f"{ref}@latest", "the checkpoint's address")):
            with suppress(NotFoundError, InvalidError):
                take_list(create(lib.ckpt_run_resolve, self._session.run, address, 0))
                return address
        return own

    def _address(self, ref: Reference) -> bytes:
        if isinstance(ref, Checkpoint):
            ref = ref.address
        elif not isinstance(ref, str):
            ref = str(whole_number(ref, "a step"))
        names_run = "@" in ref and not ref.startswith("best:")
        return text(ref if names_run else f"{self.name}@{ref}", "the checkpoint's address")


def _names(names: str | Iterable[str] | None) -> Iterable[str]:
    return [names] if isinstance(names, str) else names or ()
