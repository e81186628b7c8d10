"""What the `chunkpoint` command asks of Python, and the replies that it reads."""

from __future__ import annotations

import ctypes
import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .._engine import _library as c
from .._engine._handles import opened_store

REPLY_FD = 3


class Request:
    """A job's arguments, and its way back to the command."""

    def __init__(self, words: tuple[str, ...]) -> None:
        self._pairs = [word.partition("=")[::2] for word in words]
        self._lock = threading.Lock()

    def texts(self, name: str) -> list[str]:
        return [value for key, value in self._pairs if key == name]

    def text(self, name: str) -> str:
        """Empty if it was not given."""
        return next(iter(self.texts(name)), "")

    def number(self, name: str) -> int:
        """0 if it was not given."""
        return int(self.text(name) or 0)

    @contextmanager
    def store(self, address: str, flags: int = c.STORE_MUST_EXIST) -> Iterator[ctypes.c_void_p]:
        """A ckpt_store, opened with the command's flags as well as these."""
        fields = ("flags", "threads", "min_free_bytes", "timeout_ms")
        options = c.StoreOptions(**{field: self.number(f"store.{field}") for field in fields})
        options.flags |= flags
        with opened_store(
            os.fsencode(address), options, lambda note: self.reply(warning=note)
        ) as handle:
            yield handle

    def progress(self, done_bytes: int, total_bytes: int) -> None:
        """May be called from any thread."""
        self.reply(done=done_bytes, total=total_bytes)

    def reply(self, **members: Any) -> None:
        line = json.dumps(members, ensure_ascii=False, allow_nan=False) + "\n"
        with self._lock, open(REPLY_FD, "wb", closefd=False) as replies:
            replies.write(line.encode("utf-8", "replace"))
