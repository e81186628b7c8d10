"""The engine's handles and records as Python objects: operations, listings, open checkpoints."""

from __future__ import annotations

import ctypes
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any, NamedTuple

import numpy as np

from .._errors import CorruptError
from . import _library as c
from ._geometry import Geometry
from ._library import create, lib
from ._pieces import PACKED, Batch, layout_of
from ._progress import ProgressLine
from ._tensors import item_size

# Python runs signal handlers only between calls, so a long wait is many short ones.
POLL_MS = 50


@dataclass(frozen=True)
class Checkpoint:
    """What is known of a checkpoint without reading its tensors."""

    run: str
    step: int
    id: str
    metrics: dict[str, float]
    tags: list[str]
    metadata: Any
    state: str  # "live", "damaged" or "removed"
    world_size: int
    created_at: datetime
    logical_bytes: int
    new_bytes: int
    parent: str | None  # the id of the checkpoint that it continued from
    base: str | None  # the address of the stored checkpoint that it needs
    attachments: list[str]
    nan_count: int | None  # how many tensors hold NaN; None if its save did not look
    nan_tensors: list[str]  # the first few of them

    @property
    def address(self) -> str:
        return f"{self.run}@{self.id}"


def describe(info: c.Info) -> Checkpoint:
    return Checkpoint(
        run=info.run.decode(),
        step=info.step,
        id=info.id.decode(),
        metrics={each.name.decode(): each.value for each in info.metrics[: info.metric_count]},
        tags=[tag.decode() for tag in info.tags[: info.tag_count]],
        metadata=json.loads(info.metadata) if info.metadata else None,
        state=("live", "damaged", "removed")[info.state],
        world_size=info.world_size,
        created_at=datetime.fromtimestamp(info.created_ms / 1000, timezone.utc),
        logical_bytes=info.logical_bytes,
        new_bytes=info.new_bytes,
        parent=info.parent.decode() if info.parent else None,
        base=info.base.decode() if info.base else None,
        attachments=[name.decode() for name in info.attachments[: info.attachment_count]],
        nan_count=None if info.nan_count < 0 else info.nan_count,
        nan_tensors=[name.decode() for name in info.nan_tensors[: info.nan_tensor_count]],
    )


def take_list(handle: ctypes.c_void_p) -> list[Checkpoint]:
    """Converts a ckpt_list and frees it."""
    try:
        count = lib.ckpt_list_count(handle)
        return [describe(lib.ckpt_list_get(handle, index).contents) for index in range(count)]
    finally:
        lib.ckpt_list_free(handle)


def read_table(handle: Any) -> list[dict[str, Any]]:
    """Converts a ckpt_table."""

    def cell(row: int, column: int) -> Any:
        value = lib.ckpt_table_get(handle, row, column).contents
        text = (value.text or b"").decode("utf-8", "surrogateescape")
        return (None, value.integer, value.real, text)[value.type]

    columns = range(lib.ckpt_table_columns(handle))
    names = [lib.ckpt_table_column_key(handle, column).decode() for column in columns]
    rows = range(lib.ckpt_table_rows(handle))
    return [{names[column]: cell(row, column) for column in columns} for row in rows]


def take_table(handle: ctypes.c_void_p) -> list[dict[str, Any]]:
    """Converts a ckpt_table and frees it."""
    try:
        return read_table(handle)
    finally:
        lib.ckpt_table_free(handle)


def take_warnings(store: Any) -> Iterator[str]:
    """Those that a ckpt_store has collected."""
    message = ctypes.create_string_buffer(1024)
    while lib.ckpt_store_next_warning(store, message, len(message)):
        yield message.value.decode("utf-8", "backslashreplace")


@contextmanager
def opened_store(
    address: bytes, options: c.StoreOptions, warn: Callable[[str], Any]
) -> Iterator[ctypes.c_void_p]:
    """A ckpt_store. On leaving, `warn` gets each of its warnings."""
    handle = create(lib.ckpt_store_open, address, ctypes.byref(options))
    try:
        yield handle
    finally:
        notes = list(take_warnings(handle))
        lib.ckpt_store_close(handle)
        for note in notes:
            warn(note)


def is_pending(op: ctypes.c_void_p) -> bool:
    """Waits a moment for an operation."""
    return bool(lib.ckpt_op_wait(op, POLL_MS) == c.EPENDING)


def finish(
    op: ctypes.c_void_p, report: bool = False, doing: str | None = None
) -> list[dict[str, Any]]:
    """Waits for an operation, closes it, and if asked returns its report. Ctrl-C cancels it. With
    `doing`, a terminal shows its progress."""
    line = ProgressLine(doing)
    try:
        while is_pending(op):
            line.draw(op)
        status = lib.ckpt_op_wait(op, 0)
        failure = c.failure(status) if status else None
        rows = read_table(lib.ckpt_op_report(op)) if report else []
        if failure:
            failure.report = rows
            raise failure
        return rows
    finally:
        lib.ckpt_op_cancel(op)
        lib.ckpt_op_close(op)
        line.erase()


class Entry(NamedTuple):
    name: str
    kind: int
    rank: int
    dtype: int
    shape: tuple[int, ...]
    size: int


def read_entries(handle: Any, count: Any, get: Any) -> dict[tuple[int, str, int], Entry]:
    """By kind, name and rank. `count` and `get` are the engine's functions for the handle."""
    entries = {}
    for index in range(count(handle)):
        raw = get(handle, index).contents
        name, shape = raw.name.decode("utf-8", "surrogateescape"), tuple(raw.shape[: raw.ndim])
        if raw.dtype == PACKED and shape[-1] % 2 == 0:
            shape = (*shape[:-1], shape[-1] // 2)
        entries[raw.kind, name, raw.rank] = Entry(
            name, raw.kind, raw.rank, raw.dtype, shape, raw.size
        )
    return entries


class Stored:
    """An open ckpt_checkpoint, which stays its opener's to close."""

    device: int | None = None  # the one CUDA device that it can fill, if it is tied to one
    is_host_only = False  # whether it fills no device's memory

    def __init__(self, handle: Any) -> None:
        self.handle = handle
        self.info = describe(lib.ckpt_checkpoint_info(handle).contents)
        self.label = f"{self.info.run}@{self.info.step}"
        self.entries = read_entries(handle, lib.ckpt_checkpoint_count, lib.ckpt_checkpoint_entry)

    def entry(self, kind: int, name: str, rank: int = c.SHARED) -> Entry:
        """One that the checkpoint's own tree speaks of."""
        found = self.entries.get((kind, name, rank))
        if found is None:
            raise CorruptError(f'{self.label} describes "{name}", but does not hold it')
        return found

    @property
    def read_bytes(self) -> int:
        return int(lib.ckpt_checkpoint_read_bytes(self.handle))

    def fill(self, batch: Batch) -> None:
        self._load(batch, lib.ckpt_load_submit)

    def prefetch(self, batch: Batch) -> None:
        self._load(batch, lib.ckpt_load_prefetch)

    def _load(self, batch: Batch, submit: Any) -> None:
        if not batch.names:
            return
        pieces = batch.pieces()
        load = create(lib.ckpt_load_begin, self.handle)
        with batch.on_device():
            lib.ckpt_load_add(load, pieces.ctypes.data, len(pieces))  # submitting has its failure
            finish(create(submit, load))

    def read(self, entries: Iterable[Entry]) -> list[bytearray]:
        batch, buffers = Batch(), []
        for entry in entries:
            buffers.append(bytearray(entry.size))
            batch.add_bytes(entry.name, buffers[-1], entry.rank, entry.kind)
        self.fill(batch)
        return buffers

    def read_raw(self, entry: Entry, geometry: Geometry, elements: int) -> Any:
        """The stored bytes of a part of a tensor, to compare."""
        memory = np.zeros(elements * item_size(entry.dtype), np.uint8)
        batch, layout = Batch(), layout_of(geometry, entry.dtype, None, c.TENSOR)
        batch.add(entry.name, layout, memory.ctypes.data, memory, 0, entry.rank)
        self.fill(batch)
        return memory


@contextmanager
def opened(handle: ctypes.c_void_p) -> Iterator[Stored]:
    """Takes a ckpt_checkpoint, and closes it on leaving."""
    try:
        yield Stored(handle)
    finally:
        lib.ckpt_checkpoint_close(handle)
