"""Closing a run that the job left open. Python prints an exception from there and exits with 0,
so a scheduler would take a job whose last save was lost for a success."""

from __future__ import annotations

import ctypes
import multiprocessing
import multiprocessing.util
import os
import sys
from collections.abc import Callable
from contextlib import suppress

_FAILED = 1


def close_unattended(close: Callable[[], None]) -> None:
    try:
        close()
    except BaseException:
        _fail_at_exit()
        raise


def _fail_at_exit() -> None:
    """As late as can be, so that other runs, exit handlers and open files have their turn."""
    if multiprocessing.parent_process() and multiprocessing.get_start_method() != "spawn":
        # A forked child leaves by os._exit, which runs none of the C library's handlers.
        multiprocessing.util.Finalize(None, _leave, exitpriority=-sys.maxsize)
    else:
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(_FAILED), None)


def _leave() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
    os._exit(_FAILED)
