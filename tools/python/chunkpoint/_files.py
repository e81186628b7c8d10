"""Files in the state. The engine's threads read and write them a chunk at a time."""

from __future__ import annotations

import ctypes
import os
import secrets
from pathlib import Path
from typing import Any

from . import _library as c
from ._errors import InvalidError, StorageError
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
