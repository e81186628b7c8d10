"""Files in the state. The engine's threads read and write them a chunk at a time."""

from __future__ import annotations

import ctypes
import fcntl
import itertools
import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from .._errors import InvalidError, StorageError
from . import _library as c
from ._signals import callback


def listing(root: Path) -> dict[str, Path]:
    """The files at or under `root`, by relative name. Links are followed."""

    def refuse(cause: OSError) -> None:
        raise cause

    if root.is_dir():
        walk = os.walk(root, onerror=refuse, followlinks=True)
        paths = sorted(Path(folder, name) for folder, _, names in walk for name in names)
        found = {str(path.relative_to(root)): path for path in paths}
    else:
        found = {root.name: root}
    for path in found.values():
        if not path.is_file():
            reason = "is not a regular file" if path.exists() else "does not exist"
            raise InvalidError(f"{path} {reason}")
    return found


def entry_name(path: str, relative: str) -> str:
    """What the checkpoint calls a file of the marker at `path`."""
    return f"{path}/{relative}" if path else relative


def stream(path: Path, writing: bool) -> Any:
    """A StreamFn. It opens the file each time, so any number of files needs few descriptors."""

    @callback
    def transfer(_: Any, offset: int, address: int, size: int) -> int:
        try:
            memory = (ctypes.c_char * size).from_address(address)
            with path.open("r+b") if writing else path.open("rb") as file:
                file.seek(offset)
                if (file.write(memory) if writing else file.readinto(memory)) != size:
                    raise StorageError(f"{path} shrank while it was being saved")
        except BaseException as cause:
            return c.report(cause)
        return 0

    return c.StreamFn(transfer)


def draft_of(path: Path) -> Path:
    """A new, empty file beside `path`, to be renamed once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".chunkpoint-{secrets.token_hex(8)}")
    draft.touch(exist_ok=False)
    return draft


def is_missing(path: Path) -> bool:
    """A job that opens its log before it resumes has made an empty file."""
    return not path.exists() or (path.is_file() and path.stat().st_size == 0)


def _is_start_of(file: BinaryIO, other: Path) -> bool:
    file.seek(0)
    with other.open("rb") as longer:
        return all(
            longer.read(len(block)) == block for block in iter(lambda: file.read(1 << 20), b"")
        )


def _sync_folder(path: Path) -> None:
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _set_aside(file: BinaryIO, path: Path) -> Path:
    """Where a durable copy of the file is now."""
    asides = (path.with_name(f"{path.name}.set-aside-{number}") for number in itertools.count(1))
    aside = next(each for each in asides if not each.exists() or _is_start_of(file, each))
    if not aside.exists():
        draft = draft_of(path)
        try:
            shutil.copymode(path, draft)
            os.chmod(draft, draft.stat().st_mode | 0o200)
            with draft.open("wb") as copy:
                file.seek(0)
                shutil.copyfileobj(file, copy)
                copy.flush()
                os.fsync(copy.fileno())
            draft.replace(aside)
        finally:
            draft.unlink(missing_ok=True)
        _sync_folder(path.parent)
    return aside


def put_back(draft: Path, path: Path) -> Path | None:
    """Gives `path` the draft's contents. Returns where its own went, unless the draft has them too.

    It stays the same file, so that whoever has it open goes on writing to it."""
    if not path.exists():
        draft.replace(path)
        return None
    is_writable = os.access(path, os.W_OK)
    with path.open("r+b" if is_writable else "rb") as file:
        with suppress(OSError):  # ranks on one disk take turns, where it has locks
            fcntl.flock(file, fcntl.LOCK_EX)
        aside = None if _is_start_of(file, draft) else _set_aside(file, path)
        kept = 0 if aside else file.seek(0, os.SEEK_END)
        if aside is None and kept == draft.stat().st_size:
            return None
        if not is_writable or path.stat().st_nlink > 1:  # its other names are not to change
            shutil.copymode(path, draft)
            draft.replace(path)
            return aside
        with draft.open("rb") as saved:
            saved.seek(file.seek(kept))
            shutil.copyfileobj(saved, file)
        file.truncate()
    return aside
