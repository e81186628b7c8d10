"""Runs: what a training job saves to and resumes from."""

from __future__ import annotations

import ctypes
import json
import multiprocessing.util
import os
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from types import TracebackType
from typing import Any, Literal

from .._engine import _library as c
from .._engine._handles import Checkpoint, Stored, finish, take_list
from .._engine._library import check, create, lib, text, whole_number
from .._engine._pieces import Batch
from .._errors import CheckpointWarning, CorruptError, Error, InvalidError, MismatchError
from .._load import _loading
from .._load._loading import Loaded
from .._load._restore import LoadOptions
from .._models import _settings
from .._ranks._group import Vote
from .._save._capture import Capture
from .._save._frozen import Frozen
from .._state import _checks, _options, _values
from .._state._checks import Allow, Base, BaseLike
from .._state._markers import parts, role
from .._state._options import Seconds
from .._state._selection import Only, Rename, Selection
from . import _export
from ._exit import close_unattended
from ._refs import Reference, Sources, ref_text
from ._resume import MODES, Resumed, resume_with
from ._save import MirrorLag, Save, mirror_lag
from ._session import Session
from ._watch import Watched, follow, watch_options


class Run:
    """One thread uses a run at a time. Every rank must make the collective calls, in one order."""

    store: str
    name: str
    rank: int
    world_size: int
    is_blind: bool  # whether this rank cannot see the store, as with gather=True it may not
    nodes: int  # how many disks the ranks see between them
    node: int  # this rank's, from 0

    def __init__(self, session: Session, store: str, name: str, allow_pickle: bool) -> None:
        self.store = store
        self.name = name
        self.rank = session.ranks.rank
        self.world_size = session.ranks.size
        self.is_blind = False
        self.node, self.nodes = 0, 1
        self._session = session
        self._sources = Sources(session)
        self._allow_pickle = allow_pickle
        self._contract: Any = None
        self._base: Base | None = None  # as the caller gave it
        self._resumed_base: Base | None = None
        self._frozen = Frozen(session.ranks)
        self._by_shard: set[str] = set()  # see Capture
        # Unlike atexit, this also runs in multiprocessing's children, which leave by os._exit.
        self._finalize = multiprocessing.util.Finalize(
            self, close_unattended, [session.close_at_exit], exitpriority=0
        )

    def __repr__(self) -> str:
        return f"<chunkpoint.Run {self.name!r} in {self.store!r}>"

    def __enter__(self) -> Run:
        return self

    def __exit__(
        self, kind: object, raised: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(raised, Exception):
            self._session.leave(raised)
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

    def would_be_best(
        self, value: Any, *, metric: str | None = None, step: int | None = None
    ) -> bool:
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

        `contract` and `base` carry over from the last resume, or from a later save that had one. If
        the save before failed unnoticed, this one goes ahead and then raises that failure."""
        started = time.perf_counter()
        session = self._session

        def prepare(vote: Vote) -> tuple[Vote, tuple[int, Batch, Any, c.SaveOptions]]:
            at = whole_number(step, "the step")
            if contract is not None:
                self._contract = _options.as_json(contract, "contract")
            deferral = None if blocking else session.deferral
            frozen, by_shard = self._frozen, self._by_shard
            frozen.begin(self._base or self._resumed_base)
            known = len(by_shard)
            capture = Capture(session.ranks, self._allow_pickle, deferral, frozen, by_shard)
            batch = capture.run(state)
            vote.is_set = frozen.is_undecided or (len(by_shard) > known and self.world_size > 1)
            needed = self._base or (self._resumed_base if capture.is_partial else None)
            for name, note in self._notes(needed).items():
                batch.add_bytes(name, _values.to_blob(note))
            pieces = batch.pieces()
            flags = c.SAVE_OVERWRITE * bool(overwrite) | c.SAVE_BEST_ONLY * bool(best_only)
            flags |= c.SAVE_BLOCKING * bool(blocking)
            address = needed.address if needed else None
            options = _options.save_options(flags, metrics, tags, metadata, address)
            return vote, (at, batch, pieces, options)

        with session.calling("save"):
            if base is not None:
                self._base = self._sources.identify(base)
            (vote, prepared), earlier = session.prepare_despite_failed_save(prepare)
            try:
                if vote.is_set:
                    self._agree_on_contents()
                    with session.together() as vote:
                        prepared = prepare(vote)[1]
                handle = session.submit(*prepared, started)
                if blocking:
                    handle.wait()
            except Error as own:
                if earlier:
                    raise earlier from own
                raise
            finally:
                self._frozen.end()
            if earlier:
                raise earlier
            return handle

    def _agree_on_contents(self) -> None:
        """Collective. Settles what no rank can by itself about how to save the state."""
        session = self._session

        def unite(posts: list[bytes]) -> bytes:
            return json.dumps(sorted(set().union(*map(json.loads, posts)))).encode()

        own = json.dumps(sorted(self._by_shard)).encode()
        self._by_shard.update(json.loads(session.ranks.reduce(own, unite)))
        with ExitStack() as stack:
            self._frozen.decide(
                session.together,
                lambda base: self._sources.open_base(stack, base, True),
                session.notes.append,
            )

    def _see(self, state: Any) -> None:
        """Collective. Notes how the state is before it is trained."""
        with self._session.calling("resume"):
            _see_optimizers(state)
            self._frozen.see(state, self._session.together)

    def _notes(self, base: Base | None) -> dict[str, Any]:
        """What is saved beside the state. As with metadata, rank 0's counts."""
        notes = {}
        if self.rank == 0 and self._contract is not None:
            notes[_checks.CONTRACT] = self._contract
        if self.rank == 0 and base and base.path:
            notes[_checks.FILE_BASE] = {"path": base.path, "sha256": base.sha256}
        return notes

    def fence(self) -> None:
        """With deferred_wait: makes the current CUDA stream wait for the last save's copy. Call it
        before changing parameters or optimizer state other than by an optimizer's step()."""
        self._session.check_usable()
        if self._session.deferral:
            self._session.deferral.fence()

    def wait(self, *, mirrored: bool = False) -> None:
        """Returns once every save is durable. Raises a failure that has not been raised before.
        With `mirrored` it also waits for the mirror. Collective then, or if the ranks do not all
        see one store."""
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
        *,
        mode: Literal["auto", "must", "fresh"] = "auto",
        optional: bool | str | Iterable[str] | None = None,
        contract: Any = None,
        base: BaseLike | None = None,
        allow: Allow = None,
        rename: Rename = None,
        start_from: Reference | None = None,
        settings: Literal["saved", "mine"] | None = None,
    ) -> Resumed | None:
        """Restores `state` in place, or returns None for a fresh start. Collective.

        From "latest" it falls back past damaged checkpoints, with a warning. A run that has no
        checkpoint yet forks from `start_from`. `settings` says whose optimizer settings count, and
        a fork needs it if they differ."""
        session = self._session
        with session.calling("resume"):
            given = None if base is None else self._sources.identify(base)
            with session.together():
                session.join()
                if mode not in MODES:
                    raise InvalidError(f'mode must be "auto", "must" or "fresh", not {mode!r}')
                if settings not in (None, "saved", "mine"):
                    raise InvalidError(f'settings must be "saved" or "mine", not {settings!r}')
                _see_optimizers(state)
                found = self._sources.find(ref)
                parent = b"" if start_from is None else self._sources.find_other(start_from)
                terms = None if contract is None else _options.as_json(contract, "contract")
                waived, selection = _checks.allowed(allow), Selection(None, rename)
                absent = optional if isinstance(optional, bool) else frozenset(_names(optional))

            if session.gathers or self.nodes > 1:  # only rank 0 can tell a tag from a run's name
                found, parent = (session.ranks.share(None, each) for each in (found, parent))

            overwritten = _loading.Overwritten()

            def restore(stored: Stored) -> Resumed:
                with session.together():
                    _checks.check_contract(stored, terms, waived)
                    saved_base = _checks.base_of(stored)
                with ExitStack() as stack:
                    if "base" not in waived:
                        self._sources.check_base(stack, stored, saved_base, given)
                    below = given or saved_base
                    options = LoadOptions(
                        selection,
                        self._allow_pickle,
                        optional=absent,
                        any_optimizer="optimizer" in waived,
                        bases=self._sources.open_base(stack, below, True),
                        any_base="base" in waived,
                        preference=_settings.Preference(settings, stored.info.run != self.name),
                    )
                    ranks, together = session.ranks, session.together
                    restored = _loading.fill(state, stored, ranks, together, options, overwritten)
                self._resumed_base = below
                self._frozen.resumed(below, restored.held, restored.left_out)
                session.notes += restored.warnings
                return Resumed(
                    **vars(stored.info),
                    skipped=restored.skipped,
                    _random_states=restored.random_states,
                )

            self._contract, self._base = terms, given  # they describe the job, even if this fails
            try:
                resumed = resume_with(session, restore, found, parent or None, MODES[mode])
            except MismatchError as misfit:  # which would promise an unchanged state
                if overwritten.by is None:
                    raise
                raise CorruptError(
                    f"{overwritten.by} failed to load after it had overwritten part of the state, "
                    f"and {misfit}. Build the state anew, and resume from that checkpoint by name"
                ) from misfit
            self._frozen.see(state, session.together)
            return resumed

    def load(
        self,
        ref: Reference = "latest",
        into: Any = None,
        *,
        only: Only = None,
        rename: Rename = None,
        strict: bool = True,
        as_numpy: bool = False,
        rank0_only: bool = False,
    ) -> Any:
        """Returns the saved tree with whole tensors; or fills `into`, and returns the names that
        were missing and unexpected. It does not make this job continue from there. With
        `rank0_only` the other ranks get None, whatever they pass. Collective."""
        session = self._session
        with session.calling("load"), ExitStack() as stack:
            stored = self._sources.open(stack, ref)
            aside = rank0_only and self.rank != 0
            if rank0_only:
                fills = session.ranks.share(None, b"" if into is None else b"into")
                into = ({} if fills else None) if aside else into
            with session.together():
                selection = Selection(only, rename)
                if into is None and aside:
                    return None
                if into is None:
                    return _loading.read_whole(stored, selection, self._allow_pickle, as_numpy)
            loaded = self._fill(into, stored, selection, strict)
            return None if aside else loaded

    def _fill(
        self,
        into: Any,
        stored: Stored,
        selection: Selection,
        strict: bool,
        prefetches: bool = False,
    ) -> Loaded:
        """Collective."""
        session = self._session
        with ExitStack() as stack:
            with session.together():
                base = _checks.base_of(stored)
            bases = self._sources.open_base(stack, base, False)
            options = LoadOptions(
                selection,
                self._allow_pickle,
                strict,
                False,
                not strict,
                bases,
                prefetches=prefetches,
            )
            restored = _loading.fill(into, stored, session.ranks, session.together, options)
            restored.loaded.checkpoint = stored.info
            restored.loaded.read_bytes = sum(each.read_bytes for each in (stored, *bases))
        session.notes += restored.warnings
        return restored.loaded

    def watch(
        self,
        metric: str | None = None,
        into: Any = None,
        *,
        newest: bool = False,
        from_step: int = 0,
        until: int | str | None = None,
        timeout: Seconds | None = None,
        poll: Seconds | None = None,
        only: Only = None,
        rename: Rename = None,
        strict: bool = True,
    ) -> Iterator[Watched]:
        """Gives each checkpoint that lacks `metric` once, oldest first, and waits for more. Each
        is first loaded into `into`, as by load(). Collective.

        With `newest` it skips to the newest, and fetches and checks all of an update before `into`
        changes, so that a failure leaves it whole.

        It ends when the run has reached `until`, a step or a tag. After `timeout` seconds with
        nothing new it ends too, or raises TimedOutError if `until` was given."""
        with self._session.calling("watch"), self._session.together():
            options = watch_options(metric, from_step, until, timeout, poll, newest)
            selection = Selection(only, rename)

        def load(stored: Stored) -> Watched:
            loaded = None if into is None else self._fill(into, stored, selection, strict, newest)
            return Watched(**vars(stored.info), read_bytes=(loaded and loaded.read_bytes) or 0)

        return follow(self._session, options, load)

    def checkpoints(self, *, removed: bool = False) -> list[Checkpoint]:
        """The run's checkpoints, oldest first, once the save in flight has ended."""
        session = self._session
        with session.calling("checkpoints", collective=False):
            session.settle()
            flags = c.LIST_METADATA | c.LIST_REMOVED * bool(removed)
            return take_list(create(lib.ckpt_run_list, session.run, flags))

    def checkpoint(self, ref: Reference = "latest") -> Checkpoint:
        """One checkpoint's step, metrics and metadata, without reading its tensors."""
        session = self._session
        with session.calling("checkpoint", collective=False):
            session.settle()
            found = self._sources.find(ref)
            return take_list(create(lib.ckpt_run_resolve, session.run, found, c.LIST_METADATA))[0]

    def log_metrics(self, step: Reference, metrics: Mapping[str, Any]) -> None:
        """Adds metrics to a checkpoint that has been saved. One rank's call is enough."""
        session = self._session
        with session.calling("log_metrics", collective=False):
            session.settle()
            values = _options.metrics(metrics)
            check(lib.ckpt_run_set_metrics(session.run, ref_text(step), values, len(values)))

    def export(
        self,
        ref: Reference,
        destination: str | os.PathLike[str],
        *,
        format: _export.Format | None = None,
        only: Only = None,
        strip: str | None = None,
        dtype: Any = None,
        max_shard_size: _options.Size | None = None,
        with_base: bool = False,
        average: Reference | Iterable[Reference] = (),
        merge_adapter: bool = False,
        overwrite: bool = False,
    ) -> None:
        """Writes a checkpoint as a model's folder, safetensors, a .pt file or a DCP folder; see
        docs/exporting.md. `average` names further checkpoints to take the mean with, and
        `merge_adapter` adds a LoRA adapter into its base. Rank 0 does it alone, and on the others
        the call does nothing."""
        with self._session.calling("export", collective=False):
            if self.rank == 0:
                self._session.settle()
                _export.export(
                    self._session,
                    self._sources.find(ref),
                    destination,
                    format=format,
                    only=only,
                    strip=strip,
                    dtype=dtype,
                    max_shard_size=max_shard_size,
                    with_base=with_base,
                    average=[self._sources.find(each) for each in _listed(average)],
                    merge_adapter=merge_adapter,
                    overwrite=overwrite,
                )

    def attach(
        self, step: Reference, path: str | os.PathLike[str], *, name: str | None = None
    ) -> None:
        """Attaches a file or folder, which outlives the weights. One rank's call is enough."""
        session = self._session
        with session.calling("attach", collective=False):
            session.settle()
            source = text(_options.path(path, "the attachment"), "the path")
            title = None if name is None else text(name, "the attachment's name")
            finish(create(lib.ckpt_run_attach, session.run, ref_text(step), source, title))


def _listed(refs: Any) -> list[Reference]:
    if isinstance(refs, Iterable) and not isinstance(refs, (str, bytes, Checkpoint)):
        return list(refs)
    return [] if refs is None else [refs]


def _see_optimizers(state: Any) -> None:
    for _, each, _ in parts(state):
        if role(type(each)) == "optimizer":
            _settings.built(each, is_new=True)


def _names(names: str | Iterable[str] | None) -> Iterable[str]:
    return [names] if isinstance(names, str) else names or ()
