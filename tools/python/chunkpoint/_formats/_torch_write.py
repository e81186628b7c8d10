"""Writing a checkpoint as a torch.save file or a torch.distributed.checkpoint folder.

PyTorch does the encoding, and is handed each tensor only when it is about to write it."""

from __future__ import annotations

import os
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from .._engine import _library as c
from .._engine._handles import Stored, opened
from .._engine._library import check, create, lib
from .._engine._tensors import torch
from .._errors import ExistsError, InvalidError, MismatchError, as_error, some
from .._state import _checks, _tree
from .._state._selection import Selection
from . import _dcp_write, _lightning_ckpt, _megatron_folder, _torch_values
from ._average import opened_average
from ._dcp_write import Read
from ._request import Request
from ._torch_state import State
from ._weights import opened_weights


class Job(NamedTuple):
    format: str
    destination: str
    only: Sequence[str]
    strip: str
    dtype: int
    with_base: bool
    overwrite: bool
    average: Sequence[Stored] = ()


class _Records(list[tuple[str, Any, int]]):
    """Stands where torch.save expects its archive."""

    def write_record(self, name: str, data: Any, size: int) -> None:
        self.append((name, data, size))


def _write_pt(path: Path, state: Any, origins: Any, read: Read) -> None:
    records = _Records()
    serialization = torch().serialization
    serialization._save(state, records, pickle, serialization.DEFAULT_PROTOCOL, False)
    keys = [getattr(data, "_cdata", 0) for _, data, _ in records]
    tensors = read([key for key in keys if key in origins])
    # Given a path, PyTorch would name the archive's folder after it, and hide why a write failed.
    with path.open("xb") as file, serialization._open_zipfile_writer(file) as archive:
        for key, (name, data, size) in zip(keys, records):
            archive.write_record(
                name, next(tensors).untyped_storage() if key in origins else data, size
            )


WRITERS = {"pt": _write_pt, "dcp": _dcp_write.write}


def _check_way(final: Path, job: Job, own: set[str]) -> None:
    """`own` names what the export writes into a DCP folder, besides DCP's files."""
    if job.format == "dcp" and final.is_dir():
        names = sorted(os.listdir(final))
        if others := [
            n for n in names if n not in {".metadata", *own} and not n.endswith(".distcp")
        ]:
            raise ExistsError(f"{final} is not a DCP folder: it holds {some(others)}")
        if not names:
            return
    elif final.is_dir() or (job.format == "dcp" and final.exists()):
        raise ExistsError(
            f"{final} is in the way: it is a {'folder' if final.is_dir() else 'file'}"
        )
    if final.exists() and not job.overwrite:
        raise ExistsError(f"{final} exists already: overwrite it, or choose another place")


@contextmanager
def _drafting(job: Job, own: set[str]) -> Iterator[Path]:
    """A path to write to, which takes the destination's place once it is whole and durable."""
    if "://" in job.destination:
        raise InvalidError(
            f"the format {job.format} is written to a path, not to {job.destination}"
        )
    final = Path(os.path.realpath(job.destination))
    draft = create(lib.ckpt_draft_open, os.fsencode(final))
    try:
        _check_way(final, job, own)
        yield Path(os.fsdecode(lib.ckpt_draft_path(draft)))
        _check_way(final, job, own)
        final.parent.mkdir(parents=True, exist_ok=True)
        check(lib.ckpt_draft_commit(draft))
    finally:
        lib.ckpt_draft_close(draft)


def _bases(stack: ExitStack, stored: Stored, store: Any) -> Iterator[Stored]:
    """Nearest first."""
    while base := _checks.base_of(stored):
        if base.path:
            if _checks.digest(base.path) != base.sha256:
                raise MismatchError(f"the base {base.path} has changed since {stored.label}")
            yield stack.enter_context(opened_weights(base.path, c.WEIGHTS_PICKLES))
            return
        handle = create(lib.ckpt_checkpoint_open, store, str(base.address).encode())
        stored = stack.enter_context(opened(handle))
        yield stored


class _Bases:
    """Opens each base when it is first needed."""

    def __init__(self, chain: Iterator[Stored]) -> None:
        self._chain, self._opened = chain, list[Stored]()

    def __iter__(self) -> Iterator[Stored]:
        yield from list(self._opened)
        for base in self._chain:
            self._opened.append(base)
            yield base


def _is_for_lightning(stored: Stored, job: Job) -> bool:
    whole = job.format == "pt" and not job.only and not job.strip
    own = stored.info.metadata
    from_plug_in = isinstance(own, dict) and {"sharded", "accumulating"} <= own.keys()
    return whole and from_plug_in and job.destination.lower().endswith(".ckpt")


def write(
    stored: Stored,
    store: Any,
    job: Job,
    warn: Callable[[str], Any],
    progress: Callable[[int, int], Any] = lambda *_: None,
) -> None:
    done = total = 0

    def read(keys: Sequence[int]) -> Iterator[Any]:
        nonlocal done
        for key, tensor in zip(keys, state.read(keys)):
            done += state.origins[key][1].size
            progress(done, total)
            yield tensor

    try:
        root = _tree.read_root(stored)
        keeps_keys = job.format == "dcp" and root.get("dcp") and not job.strip
        saved = _dcp_write.Saved(root, not job.only) if keeps_keys else None
        is_megatron = job.format == "dcp" and not job.strip and _megatron_folder.is_one(root)
        own = saved.names if saved else set(_megatron_folder.FILES if is_megatron else ())
        writer = _megatron_folder.write if is_megatron else WRITERS[job.format]
        averaging = opened_average(stored, job.average, job.only, bool(job.with_base))
        with averaging as average, ExitStack() as stack, _drafting(job, own) as draft:
            casts = create(lib.ckpt_casts_open, stored.handle, job.dtype) if job.dtype else None
            stack.callback(lib.ckpt_casts_close, casts)
            bases = _Bases(_bases(stack, stored, store)) if job.with_base else None
            state = State(Selection(job.only or None), casts, average, job.format == "dcp", bases)
            is_exact = saved is not None or is_megatron or _is_for_lightning(stored, job)
            tree = state.make(saved.root if saved else root, job.strip, is_exact)
            if _is_for_lightning(stored, job):
                tree = _lightning_ckpt.as_file(tree)
            total = sum(origin.size for _, origin in state.origins.values())
            (saved.write if saved else writer)(draft, tree, state.origins, read)
    except Exception as cause:
        error = as_error(cause)
        raise error from error.__cause__
    if job.format == "pt" and (names := list(_torch_values.untrusted(tree))):
        warn(f"torch.load needs weights_only=False for the pickled {some(names)}")
    files = [entry.name for entry in stored.entries.values() if entry.kind == c.FILE]
    if files and root.get("flat") and state.origins and not (saved and saved.files):
        warn(f"left out the files {some(files)}: export to a folder for those")
    if job.strip and not state.was_stripped:
        warn(f"nothing was stripped: no exported name starts with {job.strip!r}")


def run_for_command(request: Request) -> dict[str, Any]:
    started = time.perf_counter()
    job = Job(
        request.text("format"),
        request.text("destination"),
        request.texts("only"),
        request.text("strip"),
        request.number("dtype"),
        bool(request.number("with_base")),
        bool(request.number("overwrite")),
    )
    with request.store(request.text("store")) as store, ExitStack() as stack:
        stored, *others = (
            stack.enter_context(opened(create(lib.ckpt_checkpoint_open, store, os.fsencode(each))))
            for each in (request.text("address"), *request.texts("average"))
        )
        job = job._replace(average=others)
        write(stored, store, job, lambda text: request.reply(warning=text), request.progress)
    root = Path(job.destination)
    paths = sorted(filter(Path.is_file, root.rglob("*"))) if root.is_dir() else [root]
    files = [{"path": str(path), "bytes": path.stat().st_size} for path in paths]
    return {"files": files, "seconds": time.perf_counter() - started}
