"""The work that the `chunkpoint` command hands to Python. tools/cli/python.c is the other end: it
passes NAME=VALUE arguments, reads replies of one JSON object to a line, and does the printing."""

from __future__ import annotations

import importlib
import os
import signal
import warnings
from typing import Any

from ._engine._library import lib
from ._errors import CheckpointWarning, as_error
from ._formats._request import REPLY_FD, Request

# The module and function of each job. The function takes a Request, and returns what JSON can hold.
JOBS: dict[str, tuple[str, str]] = {
    "import": ("._formats._imports", "checkpoint_for_command"),
    "import_run": ("._formats._imports", "run_for_command"),
    "export": ("._formats._torch_write", "run_for_command"),
}

_INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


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
    os.set_inheritable(REPLY_FD, False)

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
