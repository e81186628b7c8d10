"""Loading files that are in no store. They pass for an imported checkpoint, so that choosing,
renaming, checking and casting are those of Run.load."""

from __future__ import annotations

import ctypes
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from .._engine import _library as c
from .._engine._handles import Entry, Stored, finish, read_entries, take_table
from .._engine._library import create, lib
from .._engine._pieces import Batch
from .._errors import as_errors
from .._load import _loading
from .._load._restore import LoadOptions
from .._ranks._group import Ranks, Vote, distributed
from .._state import _options
from .._state._selection import Only, Rename, Selection
from ._imports import pickle_reader


class _Weights(Stored):
    """An open ckpt_weights."""

    def __init__(self, handle: Any, label: str) -> None:
        self.handle, self.label = handle, label
        self.entries = read_entries(handle, lib.ckpt_weights_count, lib.ckpt_weights_entry)
        self.is_model = not label.lower().endswith(".safetensors")
        self._planned: set[str] = set()

    def entry(self, kind: int, name: str, rank: int = c.SHARED) -> Entry:
        self._planned.add(name)
        return super().entry(kind, name, rank)

    def fill(self, batch: Batch) -> None:
        if not batch.names:
            return
        # Casts and copies to a device come in waves, none of which shows how much is wanted.
        if planned := [name.encode() for name in self._planned]:
            names = (ctypes.c_char_p * len(planned))(*planned)
            finish(create(lib.ckpt_weights_prefetch, self.handle, names, len(planned)))
            self._planned.clear()
        pieces = batch.pieces()
        with batch.on_device():
            finish(create(lib.ckpt_weights_load, self.handle, pieces.ctypes.data, len(pieces)))


def _rows_to_read(rows: list[dict[str, Any]], address: str, selection: Selection) -> list[int]:
    """Leaves out the shards in which, by their index, nothing is selected."""
    listed = [[row["prefix"] + name for name in json.loads(row["names"] or "[]")] for row in rows]
    wanted = [i for i, names in enumerate(listed) if not names or any(map(selection.enters, names))]
    if not wanted:
        raise selection.finds_nothing(address, [name for names in listed for name in names])
    return wanted


@contextmanager
def opened_weights(
    address: str, flags: int = 0, allow_pickle: bool = False, only: Only = None
) -> Iterator[Stored]:
    options = c.WeightsOptions(flags=flags)
    handle = create(lib.ckpt_weights_open, c.text(address, "the path"), ctypes.byref(options))

    def fetch(row: int) -> str:
        finish(create(lib.ckpt_weights_fetch, handle, row))
        return str(take_table(create(lib.ckpt_weights_pickles, handle))[row]["local"])

    try:
        if rows := take_table(create(lib.ckpt_weights_pickles, handle)):
            wanted = _rows_to_read(rows, address, Selection(only))
            yield pickle_reader(address).PickledState(
                [rows[i] for i in wanted],
                lambda i: fetch(wanted[i]),
                allow_pickle,
                selection=Selection(only),
            )
        else:
            yield _Weights(handle, address)
    finally:
        lib.ckpt_weights_close(handle)


class _Alone(Ranks):
    """Talks to no other rank, though its flat shards are still cut over all of them."""

    def within(self, group: Any) -> tuple[int, int]:
        dist = distributed()
        return super().within(dist.group.WORLD if dist and group is None else group)


@contextmanager
def _alone() -> Iterator[Vote]:
    with as_errors():
        yield Vote()


def load(
    path_or_url: str | os.PathLike[str],
    into: Any = None,
    *,
    only: Only = None,
    rename: Rename = None,
    strict: bool = True,
    as_numpy: bool = False,
    allow_pickle: bool = False,
) -> Any:
    """Reads safetensors, a torch.save file, or a model or DCP folder: a path, s3://…, hf://… or
    ORG/REPO[/FILE]. `allow_pickle` lets a file that you trust run its code.

    Returns what was saved; or fills `into`, and returns the names that were missing and
    unexpected. Not collective: each rank reads what its own shards need."""
    address = _options.path(path_or_url, "what load() reads")
    with as_errors(), ExitStack() as stack:
        selection = Selection(only, rename)
        opening = opened_weights(address, c.WEIGHTS_PICKLES, allow_pickle, selection.only)
        weights = stack.enter_context(opening)
        if into is None:
            return _loading.read_whole(weights, selection, allow_pickle, as_numpy)
        options = LoadOptions(selection, allow_pickle, strict)
        return _loading.fill(into, weights, _Alone(), _alone, options).loaded
