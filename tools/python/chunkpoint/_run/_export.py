"""Exporting a checkpoint. The engine writes safetensors, and _torch_write.py PyTorch's formats."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, get_args

from .._engine import _library as c
from .._engine._handles import Stored, finish, opened, take_list
from .._engine._library import check, create, lib, text
from .._errors import InvalidError, NotFoundError
from .._formats import _average, _torch_write
from .._state import _options
from .._state._selection import Only, Selection
from ._session import Session

Format = Literal["safetensors", "transformers", "peft", "pt", "dcp"]
_FORMATS = (None, *get_args(Format))  # in the order of ckpt_export_format


@contextmanager
def opened_alone(session: Session, ref: bytes) -> Iterator[tuple[Stored, Any]]:
    """The checkpoint and the store that has it, without a word to the other ranks."""
    address = take_list(create(lib.ckpt_run_resolve, session.run, ref, 0))[0].address.encode()
    store = session.store
    try:
        handle = create(lib.ckpt_checkpoint_open, store, address)
    except (NotFoundError, InvalidError) as here:  # the second is for a share
        if not (store := session.mirror):
            raise
        try:
            handle = create(lib.ckpt_checkpoint_open, store, address)
        except NotFoundError as there:
            if session.role.nodes == 1:
                raise there if isinstance(here, NotFoundError) else here from None
            raise NotFoundError(
                f"{address.decode()} is on several nodes and not yet in the mirror: "
                "call wait(mirrored=True) on every rank first"
            ) from there
    with opened(handle) as stored:
        yield stored, store


def export(
    session: Session,
    ref: bytes,
    destination: str | os.PathLike[str],
    *,
    format: Format | None,
    only: Only,
    strip: str | None,
    dtype: Any,
    max_shard_size: _options.Size | None,
    with_base: bool,
    average: Sequence[bytes],
    merge_adapter: bool,
    overwrite: bool,
) -> None:
    if format not in _FORMATS:
        raise InvalidError(
            f'format must be "safetensors", "transformers", "peft", "pt" or "dcp", not {format!r}'
        )
    destination = _options.path(destination, "the destination")
    prefixes = Selection(only).only or ()
    names = [text(prefix, "a prefix") for prefix in prefixes]
    options = c.ExportOptions(
        flags=c.EXPORT_OVERWRITE * bool(overwrite)
        | c.EXPORT_WITH_BASE * bool(with_base)
        | c.EXPORT_MERGE_ADAPTER * bool(merge_adapter),
        only=_options.array(ctypes.c_char_p, names),
        only_count=len(names),
        strip=None if strip is None else text(strip, "strip"),
        dtype=_options.cast(dtype),
        max_shard_bytes=_options.size(max_shard_size, "max_shard_size"),
        format=_FORMATS.index(format),
    )
    with opened_alone(session, ref) as (stored, store), ExitStack() as stack:
        others = [stack.enter_context(opened_alone(session, each))[0] for each in average]
        options.average, options.average_count = _average.handles(others), len(others)
        request = stored.handle, text(destination, "the destination"), ctypes.byref(options)
        chosen = ctypes.c_uint()
        check(lib.ckpt_export_choose(ctypes.byref(chosen), *request))
        format = _FORMATS[chosen.value]
        if format is None or format not in _torch_write.WRITERS:
            finish(create(lib.ckpt_checkpoint_export, *request), doing="Exporting")
            return
        if options.max_shard_bytes:
            raise InvalidError(f"the format {format} has no shards: leave out the shard size")
        job = _torch_write.Job(
            format, destination, prefixes, strip or "", options.dtype, with_base, overwrite, others
        )
        _torch_write.write(stored, store, job, session.notes.append)
