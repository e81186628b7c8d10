"""An operation's progress on one line of standard error, if that is a terminal."""

from __future__ import annotations

import ctypes
import shutil
import sys

from . import _library as c
from ._library import lib


class ProgressLine:
    """Without `doing`, it shows nothing."""

    def __init__(self, doing: str | None) -> None:
        self._doing = doing if doing and sys.stderr and sys.stderr.isatty() else None
        self._drawn = 0

    def draw(self, op: ctypes.c_void_p) -> None:
        if self._doing:
            progress, line = c.Progress(), ctypes.create_string_buffer(256)
            lib.ckpt_op_progress(ctypes.byref(progress), op)
            lib.ckpt_progress_show(line, len(line), ctypes.byref(progress), self._doing.encode())
            # A line that wrapped could not be drawn over.
            self._cover(line.value.decode()[: shutil.get_terminal_size().columns - 1])

    def erase(self) -> None:
        if self._drawn:
            self._cover("")

    def _cover(self, line: str) -> None:
        print(f"\r{line:{self._drawn or 1}}\r", end="", file=sys.stderr, flush=True)
        self._drawn = len(line)
