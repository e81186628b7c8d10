"""Loading files that are in no store. They pass for an imported checkpoint, so that choosing,
renaming, checking and casting are those of Run.load."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from . import _library as c
from . import _loading
from ._engine import Entry, Stored, finish, take_table
from ._errors import InvalidError, as_error
from ._importing import pickle_reader
from ._library import create, lib
from ._pieces import Batch
from ._ranks import Ranks, _distributed
from ._tree import Only, Rename, Selection


class _Weights(Stored):
    """An open ckpt_weights."""

    def __init__(self, handle: Any, label: str) -> None:
        self.handle, self.label = handle, label
        self.entries = {}
        self._planned: set[str] = set()
        for index in range(lib.ckpt_weights_count(handle)):
            raw = lib.ckpt_weights_entry(handle, index).contents
            name, shape = raw.name.decode(), tuple(raw.shape[: raw.ndim])
            entry = Entry(name, raw.kind, raw.rank, raw.dtype, shape, raw.size)
            self.entries[entry.kind, name, entry.rank] = entry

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


@contextmanager
def opened_weights(address: str, flags: int = 0, allow_pickle: bool = False) -> Iterator[Stored]:
    options = c.WeightsOptions(flags=flags)
    handle = create(lib.ckpt_weights_open, c.text(address, "the path"), ctypes.byref(options))

    def fetch(row: int) -> str:
        finish(create(lib.ckpt_weights_fetch, handle, row))
        return str(take_table(create(lib.ckpt_weights_pickles, handle))[row]["local"])

    try:
        if rows := take_table(create(lib.ckpt_weights_pickles, handle)):
            yield pickle_reader(address).PickledState(rows, fetch, allow_pickle)
        else:
            yield _Weights(handle, address)
    finally:
        lib.ckpt_weights_close(handle)


class _Alone(Ranks):
    """Talks to no other rank, though its flat shards are still cut over all of them."""

    def within(self, group: Any) -> tuple[int, int]:
        dist = _distributed()
        return super().within(dist.group.WORLD if dist and group is None else group)


@contextmanager
def _as_errors() -> Iterator[None]:
    try:
        yield
    except Exception as cause:
        error = as_error(cause)
        raise error from error.__cause__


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
    if not isinstance(path_or_url, (str, bytes, os.PathLike)):
        raise InvalidError(f"load() needs a path or a URL, not {path_or_url!r}")
    address = os.path.expanduser(os.fsdecode(path_or_url))
    with _as_errors(), opened_weights(address, c.WEIGHTS_PICKLES, allow_pickle) as weights:
        selection = Selection(only, rename)
        if into is None:
            return _loading.read_whole(weights, selection, allow_pickle, as_numpy)
        return _loading.restore(
            into,
            weights,
            _Alone(),
            _as_errors,
            selection=selection,
            strict=strict,
            allow_pickle=allow_pickle,
        ).loaded
