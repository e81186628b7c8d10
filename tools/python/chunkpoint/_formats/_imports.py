"""Importing files and folders. The engine does it, and calls back for PyTorch's own formats."""

from __future__ import annotations

import ctypes
import importlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Union

from .._engine import _library as c
from .._engine._handles import Checkpoint, is_pending, opened_store, read_table, take_list
from .._engine._library import create, lib, text, whole_number
from .._engine._tensors import has_torch
from .._errors import CheckpointWarning, Error, InvalidError
from .._state import _options
from .._state._options import Seconds, Size
from ._request import Request

Place = Union[str, "os.PathLike[str]"]


@dataclass(frozen=True)
class ImportedFolder:
    """What became of one step's folder."""

    folder: str
    step: int
    action: str  # "imported", "present", "removed" or "skipped"
    id: str | None
    logical_bytes: int
    new_bytes: int
    problem: str | None  # why it was skipped


def pickle_reader(address: str) -> Any:
    """The module that reads PyTorch's formats, which needs PyTorch."""
    if not has_torch():
        raise InvalidError(f"{address} is in a format that needs PyTorch: pip install torch")
    return importlib.import_module("._torch_read", __package__)


class _Import:
    """One operation of the engine's. `failure` is what it ended with."""

    def __init__(self, save: c.SaveOptions, raw: bool, allow_pickle: bool) -> None:
        self.progress = c.Progress()
        self.rows: list[dict[str, Any]] = []
        self.failure: Error | None = None
        self._allow_pickle = allow_pickle
        self._pieces: Any = None
        self._options = c.ImportOptions(
            flags=c.IMPORT_RAW * bool(raw),
            save=ctypes.pointer(save),
            read_pickles=c.PickleFn(self._read),
        )

    def _read(self, _: Any, files: int, pieces: Any, count: Any) -> int:
        self._pieces = None  # the last folder's
        try:
            rows = read_table(files)
            reader = pickle_reader(rows[0]["root"] + rows[0]["path"])
            state = reader.PickledState(rows, lambda i: rows[i]["local"], self._allow_pickle, True)
            self._pieces = reader.Pieces(state)
        except BaseException as cause:
            return c.report(cause)
        pieces[0], count[0] = ctypes.addressof(self._pieces.array), len(self._pieces.array)
        return 0

    def run(
        self,
        store: Any,
        source: str,
        run: str,
        step: int | None,
        report: Callable[[int, int], None] | None = None,
    ) -> _Import:
        """Without a step, it imports a whole run."""
        names = (store, text(source, "the source"), text(run, "the run's name"))
        if step is None:
            op = create(lib.ckpt_store_import_run, *names, ctypes.byref(self._options))
        else:
            op = create(lib.ckpt_store_import, *names, step, ctypes.byref(self._options))
        try:
            while is_pending(op):
                if report and lib.ckpt_op_progress(ctypes.byref(self.progress), op) == 0:
                    report(self.progress.done_bytes, self.progress.total_bytes)
            status = lib.ckpt_op_wait(op, 0)
            self.failure = c.failure(status) if status else None
            lib.ckpt_op_progress(ctypes.byref(self.progress), op)
            self.rows = read_table(lib.ckpt_op_report(op))
        finally:
            lib.ckpt_op_cancel(op)
            lib.ckpt_op_close(op)
            self._pieces = None
        return self


@contextmanager
def _opened(
    store: Place, compress: bool, deltas: bool, min_free: Any, timeout: Any
) -> Iterator[Any]:
    options = c.StoreOptions(
        flags=(0 if compress else c.STORE_NO_COMPRESSION) | (c.STORE_DELTAS if deltas else 0),
        min_free_bytes=_options.size(min_free, "min_free"),
        timeout_ms=_options.milliseconds(timeout, "timeout"),
    )
    address = text(_options.path(store, "the store"), "the store's address")
    notes: list[str] = []
    with opened_store(address, options, notes.append) as handle:
        yield handle
    for note in notes:
        warnings.warn(note, CheckpointWarning, stacklevel=4)


def import_checkpoint(
    source: Place,
    store: Place,
    run: str,
    step: int,
    *,
    metrics: Mapping[str, Any] | None = None,
    metadata: Any = None,
    tags: str | Iterable[str] | None = None,
    overwrite: bool = False,
    raw: bool = False,
    allow_pickle: bool = False,
    compress: bool = True,
    deltas: bool = False,
    min_free: Size | None = None,
    timeout: Seconds | None = None,
) -> Checkpoint:
    """Saves a file or folder as a checkpoint, as `chunkpoint import` does. Not collective.

    `raw` keeps every file byte for byte. `allow_pickle` lets the source run its code."""
    save = _options.save_options(c.SAVE_OVERWRITE * bool(overwrite), metrics, tags, metadata, None)
    source, step = _options.path(source, "the source"), whole_number(step, "the step")
    with _opened(store, compress, deltas, min_free, timeout) as handle:
        done = _Import(save, raw, allow_pickle).run(handle, source, run, step)
        if done.failure:
            raise done.failure
        address = text(f"{run}@{done.progress.id.decode()}", "the run's name")
        flags = c.LIST_METADATA | c.LIST_REMOVED
        return take_list(create(lib.ckpt_store_resolve, handle, address, flags))[0]


def import_run(
    source: Place,
    store: Place,
    run: str,
    *,
    metadata: Any = None,
    overwrite: bool = False,
    raw: bool = False,
    allow_pickle: bool = False,
    compress: bool = True,
    deltas: bool = False,
    min_free: Size | None = None,
    timeout: Seconds | None = None,
) -> list[ImportedFolder]:
    """Imports the checkpoint-N or global_stepN folders in `source` as a run. Not collective.

    A folder that is half-written or refused is skipped, with a warning."""
    save = _options.save_options(c.SAVE_OVERWRITE * bool(overwrite), None, None, metadata, None)
    source = _options.path(source, "the source")
    with _opened(store, compress, deltas, min_free, timeout) as handle:
        done = _Import(save, raw, allow_pickle).run(handle, source, run, None)
        if done.failure and done.failure.status != c.EINCOMPLETE:
            raise done.failure
    folders = [ImportedFolder(**row) for row in done.rows]
    for each in folders:
        if each.problem:
            warnings.warn(f"skipped {each.folder}: {each.problem}", CheckpointWarning, stacklevel=2)
    return folders


def _serve(request: Request, step: int | None) -> _Import:
    metrics = dict(zip(request.texts("metric"), map(float, request.texts("value"))))
    save = _options.save_options(request.number("flags"), metrics, request.texts("tag"), None, None)
    save.metadata = os.fsencode(request.text("metadata")) or None
    job = _Import(save, False, bool(request.number("allow_pickle")))
    with request.store(request.text("store"), flags=0) as store:
        return job.run(store, request.text("source"), request.text("run"), step, request.progress)


def checkpoint_for_command(request: Request) -> Any:
    done = _serve(request, request.number("step"))
    if done.failure:
        raise done.failure
    counts = ("written_bytes", "reused_bytes")
    return {"id": done.progress.id.decode(), **{n: getattr(done.progress, n) for n in counts}}


def run_for_command(request: Request) -> Any:
    done = _serve(request, None)
    error = done.failure and str(done.failure)
    return {"rows": done.rows, "error": error}
