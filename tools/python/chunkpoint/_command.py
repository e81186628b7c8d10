"""The work that the `chunkpoint` command hands to Python. tools/cli/python.c is the other end: it
passes NAME=VALUE arguments, reads replies of one JSON object to a line, and does the printing."""

from __future__ import annotations

import ctypes
import importlib
import json
import os
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from . import _library as c
from ._engine import take_warnings
from ._errors import CheckpointWarning, as_error
from ._library import create, lib

# The module and function of each job. The function takes a Request, and returns what JSON can hold.
JOBS: dict[str, tuple[str, str]] = {
    "import": ("._importing", "checkpoint_for_command"),
    "import_run": ("._importing", "run_for_command"),
    "export": ("._torch_export", "run_for_command"),
}

_REPLY_FD = 3
_INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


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
        handle = create(lib.ckpt_store_open, os.fsencode(address), ctypes.byref(options))
        try:
            yield handle
        finally:
            for message in take_warnings(handle):
                self.reply(warning=message)
            lib.ckpt_store_close(handle)

    def progress(self, done_bytes: int, total_bytes: int) -> None:
        """May be called from any thread."""
        self.reply(done=done_bytes, total=total_bytes)

    def reply(self, **members: Any) -> None:
        line = json.dumps(members, ensure_ascii=False, allow_nan=False) + "\n"
        with self._lock, open(_REPLY_FD, "wb", closefd=False) as replies:
            replies.write(line.encode("utf-8", "replace"))


def _on_interrupt(handler: Any) -> None:
    for number in _INTERRUPTS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handler)


def _interrupt(*_: Any) -> None:
    # Ctrl-C comes twice, from the terminal and from the command, and must not stop the cleanup.
    _on_interrupt(lambda *_: None)
    raise KeyboardInterrupt


def _run(version: str, job: str, request: Request) -> dict[str, Any]:
    if version != (own := lib.ckpt_version().decode()):
        return {"missing": f"the package is version {own}, and the command {version}"}
    module, function = JOBS[job]
    try:
        importlib.import_module("torch")
    except ImportError as cause:
        return {"missing": str(cause)}
    return {"result": getattr(importlib.import_module(module, __package__), function)(request)}


def main(version: str, job: str, *words: str) -> None:
    request = Request(words)
    os.set_inheritable(_REPLY_FD, False)

    def show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        if issubclass(category, CheckpointWarning):
            request.reply(warning=str(message))

    warnings.showwarning = show_warning
    try:
        _on_interrupt(_interrupt)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _INTERRUPTS)
        outcome = _run(version, job, request)
    except KeyboardInterrupt:
        outcome = {"interrupted": True}
    except Exception as cause:
        outcome = {"error": str(as_error(cause))}
    _on_interrupt(lambda *_: None)
    request.reply(**outcome)
