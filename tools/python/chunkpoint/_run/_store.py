"""A whole store, as experiment tools see it. docs/store.md is the manual."""

from __future__ import annotations

import ctypes
import numbers
import os
import threading
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Literal, Union

from .._engine import _library as c
from .._engine._handles import (
    Checkpoint,
    finish,
    opened,
    opened_store,
    take_list,
    take_table,
    take_warnings,
)
from .._engine._library import check, create, lib, text, whole_number
from .._errors import CheckpointWarning, InvalidError
from .._state import _options
from .._state._options import Best, Hold, Seconds, Size
from .._state._selection import Only, Rename
from . import _export
from ._open import open as open_run
from ._run import Run

Place = Union[str, "os.PathLike[str]"]
Address = Union[str, Checkpoint]
Rows = list[dict[str, Any]]


def _address(address: Address) -> bytes:
    if not isinstance(address, (str, Checkpoint)):
        raise InvalidError(f'an address is "RUN@REF" or a Checkpoint, not {address!r}')
    return text(address if isinstance(address, str) else address.address, "the address")


def _run(name: str | None) -> bytes | None:
    return None if name is None else text(name, "the run's name")


def _removal(tagged: bool, everywhere: bool, local_only: bool) -> int:
    flags = c.REMOVE_TAGGED * bool(tagged) | c.REMOVE_EVERYWHERE * bool(everywhere)
    return flags | c.REMOVE_LOCAL_ONLY * bool(local_only)


def _value(value: Any) -> c.Value:
    if value is None:
        return c.Value(c.VALUE_NULL)
    if isinstance(value, str):
        return c.Value(c.VALUE_TEXT, text=text(value, "a parameter"))
    if isinstance(value, numbers.Integral) and -(1 << 63) <= int(value) < 1 << 63:
        return c.Value(c.VALUE_INTEGER, integer=int(value))
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
        return c.Value(c.VALUE_REAL, real=float(value))
    raise InvalidError(f"a parameter must be text, a 64-bit number or None, not {value!r}")


class Store:
    """All the runs at a path or a URL, which must exist. No call is collective, and threads may
    share one. An address is `RUN@REF` or a Checkpoint.

    `force` resolves latest, best and tags although the log is damaged."""

    address: str

    def __init__(
        self,
        store: Place,
        *,
        read_only: bool = False,
        force: bool = False,
        threads: int | None = None,
        timeout: Seconds | None = None,
        min_free: Size | None = None,
        allow_pickle: bool = False,
    ) -> None:
        self.address = _options.path(store, "the store")
        self._for_runs: dict[str, Any] = {
            "threads": threads,
            "timeout": timeout,
            "allow_pickle": allow_pickle,
        }
        self._settings = {
            "threads": min(whole_number(threads or 0, "threads"), 1 << 16),
            "timeout_ms": _options.milliseconds(timeout, "timeout"),
            "min_free_bytes": _options.size(min_free, "min_free"),
        }
        flags = c.STORE_READ_ONLY * bool(read_only) | c.STORE_FORCE * bool(force)
        self._flags = c.STORE_MUST_EXIST | flags
        address, options = self._opening(self.address, self._flags)
        self._handle = create(lib.ckpt_store_open, address, ctypes.byref(options))
        self._close = weakref.finalize(self, lib.ckpt_store_close, self._handle)
        self._calls, self._idle = 0, threading.Condition()

    def __repr__(self) -> str:
        return f"<chunkpoint.Store {self.address!r}>"

    def __enter__(self) -> Store:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Waits for other threads' calls, and until what was removed has been cleaned away."""
        with self._idle:
            self._idle.wait_for(lambda: self._calls == 0)
            self._close()

    def _opening(self, store: Place, flags: int) -> tuple[bytes, c.StoreOptions]:
        address = text(_options.path(store, "the store"), "the store's address")
        return address, c.StoreOptions(flags=flags, **self._settings)

    @contextmanager
    def _calling(self) -> Iterator[ctypes.c_void_p]:
        with self._idle:
            if not self._close.alive:
                raise InvalidError(f"the store {self.address} has been closed")
            self._calls += 1
        try:
            yield self._handle
        finally:
            notes = list(take_warnings(self._handle))
            with self._idle:
                self._calls -= 1
                self._idle.notify_all()
            for note in notes:
                _warn(note)

    def _other(self, store: Place | Store, flags: int) -> AbstractContextManager[ctypes.c_void_p]:
        place = store.address if isinstance(store, Store) else store
        return opened_store(*self._opening(place, flags), _warn)

    @contextmanager
    def _changing(self, dry_run: bool) -> Iterator[ctypes.c_void_p]:
        with self._calling() as store, ExitStack() as stack:
            flags = self._flags & ~c.STORE_READ_ONLY | c.STORE_DRY_RUN
            yield stack.enter_context(self._other(self, flags)) if dry_run else store

    @contextmanager
    def _opened(self, address: Address) -> Iterator[ctypes.c_void_p]:
        with self._calling() as store:
            handle = create(lib.ckpt_checkpoint_open, store, _address(address))
            with opened(handle):
                yield handle

    def _run_of(self, checkpoint: Checkpoint) -> Run:
        return open_run(self.address, checkpoint.run, group=False, read_only=True, **self._for_runs)

    # Looking

    def runs(self, pattern: str | None = None) -> list[str]:
        """The names that match, as a shell matches them, or all."""
        with self._calling() as store:
            rows = take_table(create(lib.ckpt_store_runs, store, _run(pattern)))
            return [row["run"] for row in rows]

    def checkpoints(self, runs: str | None = None, *, removed: bool = False) -> list[Checkpoint]:
        """Those of a run, of a pattern's runs or of all, by run and oldest first. With `@REF` after
        it, that one checkpoint of each."""
        flags = c.LIST_PATTERN | c.LIST_METADATA | c.LIST_REMOVED * bool(removed)
        with self._calling() as store:
            return take_list(create(lib.ckpt_store_list, store, _run(runs), flags))

    def checkpoint(self, address: Address, *, removed: bool = False) -> Checkpoint:
        """With `removed`, a step or an id may name one that has been removed."""
        flags = c.LIST_METADATA | c.LIST_REMOVED * bool(removed)
        with self._calling() as store:
            return take_list(create(lib.ckpt_store_resolve, store, _address(address), flags))[0]

    def best(
        self,
        metric: str | None = None,
        mode: Literal["min", "max"] | None = None,
        runs: str | None = None,
    ) -> Checkpoint:
        """The best checkpoint of all those runs. Their keep_best rules say what is left out."""
        if mode not in (None, "min", "max"):
            raise InvalidError(f'mode must be "min" or "max", not {mode!r}')
        if mode and metric is None:
            raise InvalidError("a mode needs its metric")
        if not isinstance(runs := "*" if runs is None else runs, str):
            raise InvalidError(f"runs must be one name or pattern, not {runs!r}")
        given = [each for each in (metric, mode) if each is not None]
        return self.checkpoint(":".join([f"{runs}@best", *given]))

    def sql(self, query: str, parameters: Sequence[Any] = ()) -> Rows:
        """Runs one statement that only reads the catalog, with a parameter for each `?`."""
        if not isinstance(parameters, (list, tuple)):
            raise InvalidError(f"the parameters must be a list, not {parameters!r}")
        values = _options.array(c.Value, list(map(_value, parameters)))
        with self._calling() as store:
            statement = text(query, "the query"), values, len(values)
            return take_table(create(lib.ckpt_store_query_with, store, *statement))

    def usage(self) -> Rows:
        """The space that each run takes. The last row, whose run is None, is the whole store."""
        with self._calling() as store:
            return take_table(create(lib.ckpt_store_usage, store))

    def lineage(self, address: Address) -> Rows:
        """A checkpoint's parent and base, what its run was forked from, and its own forks."""
        with self._calling() as store:
            return take_table(create(lib.ckpt_store_lineage, store, _address(address)))

    def stats(self, address: Address) -> Rows:
        """Reads each tensor for its norm, range and mean, and counts its NaN and infinities."""
        with self._opened(address) as checkpoint:
            return finish(create(lib.ckpt_checkpoint_stats, checkpoint), True, "Reading")

    def diff(self, one: Address, other: Address, *, values: bool = False) -> Rows:
        """How each entry differs between two checkpoints, and with `values` how far."""
        with self._opened(one) as first, self._opened(other) as second:
            if not values:
                return take_table(create(lib.ckpt_checkpoint_diff, first, second))
            return finish(create(lib.ckpt_checkpoint_diff_values, first, second), True, "Comparing")

    # Reading

    def load(
        self,
        address: Address,
        into: Any = None,
        *,
        only: Only = None,
        rename: Rename = None,
        strict: bool = True,
        as_numpy: bool = False,
    ) -> Any:
        """As `Run.load`."""
        with self._run_of(found := self.checkpoint(address)) as run:
            return run.load(found, into, only=only, rename=rename, strict=strict, as_numpy=as_numpy)

    def export(
        self,
        address: Address,
        destination: Place,
        *,
        format: _export.Format | None = None,
        only: Only = None,
        strip: str | None = None,
        dtype: Any = None,
        max_shard_size: Size | None = None,
        with_base: bool = False,
        average: Address | Iterable[Address] = (),
        merge_adapter: bool = False,
        overwrite: bool = False,
    ) -> None:
        """As `Run.export`."""
        with self._run_of(found := self.checkpoint(address)) as run:
            run.export(
                found,
                destination,
                format=format,
                only=only,
                strip=strip,
                dtype=dtype,
                max_shard_size=max_shard_size,
                with_base=with_base,
                average=average,
                merge_adapter=merge_adapter,
                overwrite=overwrite,
            )

    def export_attachment(
        self, address: Address, name: str, destination: Place, *, overwrite: bool = False
    ) -> None:
        """Writes an attachment's files into a folder."""
        options = c.ExportOptions(flags=c.EXPORT_OVERWRITE * bool(overwrite))
        path = text(_options.path(destination, "the destination"), "the destination")
        names = _address(address), text(name, "the attachment's name")
        with self._calling() as store:
            handle = create(lib.ckpt_checkpoint_open_attachment, store, *names)
            with opened(handle):
                op = create(lib.ckpt_checkpoint_export, handle, path, ctypes.byref(options))
                finish(op, doing="Exporting")

    # Changing

    def log_metrics(self, address: Address, metrics: Mapping[str, Any]) -> None:
        """Adds or replaces metrics."""
        values = _options.metrics(metrics)
        with self._calling() as store:
            check(lib.ckpt_store_set_metrics(store, _address(address), values, len(values)))

    def tag(self, address: Address, name: str) -> None:
        """Names a checkpoint, which also keeps it. The tag leaves any other of its run."""
        with self._calling() as store:
            check(lib.ckpt_store_tag(store, _address(address), text(name, "the tag")))

    def untag(self, address: Address, name: str) -> None:
        with self._calling() as store:
            check(lib.ckpt_store_untag(store, _address(address), text(name, "the tag")))

    def attach(self, address: Address, path: Place, *, name: str | None = None) -> None:
        """Attaches a file or folder, which outlives the weights."""
        source = text(_options.path(path, "the attachment"), "the path")
        title = None if name is None else text(name, "the attachment's name")
        with self._calling() as store:
            op = create(lib.ckpt_store_attach, store, _address(address), source, title)
            finish(op, doing="Attaching")

    def detach(self, address: Address, name: str) -> None:
        with self._calling() as store:
            title = text(name, "the attachment's name")
            check(lib.ckpt_store_detach(store, _address(address), title))

    def remove(
        self,
        address: Address,
        *,
        tagged: bool = False,
        everywhere: bool = False,
        local_only: bool = False,
        dry_run: bool = False,
    ) -> None:
        """Removes a checkpoint, whose metrics and attachments stay. With `tagged` it may have a
        tag. A run that has a mirror needs `everywhere` or `local_only`."""
        if not (name := _address(address)).partition(b"@")[2]:
            raise InvalidError(
                f"{address!r} does not say which checkpoint: remove() needs RUN@REF, and "
                "remove_run() takes all of a run"
            )
        with self._changing(dry_run) as store:
            check(lib.ckpt_store_remove(store, name, _removal(tagged, everywhere, local_only)))

    def remove_run(
        self,
        run: str,
        *,
        tagged: bool = False,
        everywhere: bool = False,
        local_only: bool = False,
        dry_run: bool = False,
    ) -> Rows:
        """Removes a run, or those of a pattern, with their metrics, metadata and attachments."""
        request = text(run, "the run's name"), _removal(tagged, everywhere, local_only)
        with self._changing(dry_run) as store:
            return finish(create(lib.ckpt_store_remove_run, store, *request), True, "Removing")

    def policy(self, run: str | None = None) -> Rows:
        """The keep rules of a run, of a pattern's runs or of all."""
        with self._calling() as store:
            return take_table(create(lib.ckpt_store_policy, store, _run(run)))

    def set_policy(
        self,
        run: str,
        *,
        keep_last: int | None = None,
        keep_best: Best | Sequence[Best] | None = None,
        keep_every: int | None = None,
        keep_younger: Seconds | None = None,
        hold: Hold | Sequence[Hold] | None = None,
    ) -> None:
        """Replaces a run's rules, from its next save or prune on. With none, it keeps all."""
        rules = _options.rules(keep_last, keep_best, keep_every, keep_younger, hold)
        name = text(run, "the run's name")
        with self._calling() as store:
            if not rules:  # clearing those of a misspelt run would leave the real one pruning
                lib.ckpt_list_free(create(lib.ckpt_store_list, store, name, 0))
            check(lib.ckpt_store_set_policy(store, name, _options.array(c.Rule, rules), len(rules)))

    # Upkeep

    def prune(self, run: str | None = None, *, dry_run: bool = False) -> Rows:
        """Applies the rules of those runs, or of all, and says what became of each checkpoint."""
        with self._calling() as store:
            flags = c.PRUNE_DRY_RUN * bool(dry_run)
            return take_table(create(lib.ckpt_store_prune, store, _run(run), flags))

    def gc(self, *, silent_for: Seconds | None = None, dry_run: bool = False) -> Rows:
        """Deletes what killed jobs left behind. It is safe beside any other use of the store."""
        options = c.GcOptions(silent_ms=_options.milliseconds(silent_for, "silent_for"))
        with self._changing(dry_run) as store:
            op = create(lib.ckpt_store_gc, store, ctypes.byref(options))
            return finish(op, True, "Collecting")

    def verify(self, address: Address | None = None) -> None:
        """Checks a checkpoint, or the whole store. Damage raises CorruptError, whose `report` has
        each finding."""
        with self._calling() as store:
            name = None if address is None else _address(address)
            finish(create(lib.ckpt_store_verify, store, name), True, "Verifying")

    def repair(self, donor: Place | Store | None = None) -> Rows:
        """Rebuilds a damaged log, and mends checkpoints from good copies here or in `donor`."""
        with self._calling() as store, ExitStack() as stack:
            flags = c.STORE_MUST_EXIST | c.STORE_READ_ONLY
            other = None if donor is None else stack.enter_context(self._other(donor, flags))
            return finish(create(lib.ckpt_store_repair, store, other), True, "Repairing")

    def sync(
        self,
        destination: Place | Store,
        only: Address | Iterable[Address] | None = None,
        *,
        as_run: str | None = None,
        prune: bool = False,
        dry_run: bool = False,
    ) -> Rows:
        """Copies what `destination` lacks, and creates it if need be. `only` has runs and
        addresses."""
        chosen = [only] if isinstance(only, (str, Checkpoint)) else only
        names = _options.array(ctypes.c_char_p, list(map(_address, chosen or ())))
        if chosen is not None and not names:  # which to the engine means everything
            return []
        flags = c.STORE_DRY_RUN * bool(dry_run)
        options = c.SyncOptions(flags=c.SYNC_PRUNE * bool(prune), **{"as": _run(as_run)})
        with self._calling() as store, self._other(destination, flags) as other:
            request = store, other, names, len(names), ctypes.byref(options)
            return finish(create(lib.ckpt_store_sync_with, *request), True, "Syncing")

    def drain(self, to: Place | None = None, *, dry_run: bool = False) -> Rows:
        """Sends what a dead job has left on this disk to its mirror, or else `to` a store."""
        other = None if to is None else text(_options.path(to, "the store"), "the store's address")
        with self._changing(dry_run) as store:
            return finish(create(lib.ckpt_store_drain, store, other), True, "Draining")


def _warn(note: str) -> None:
    warnings.warn(note, CheckpointWarning, stacklevel=5)
