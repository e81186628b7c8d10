"""Exceptions from signal handlers, such as Ctrl-C, while the engine may call back into Python.

A signal that arrives during a C call is handled on entry to the next Python function, before any
`try` in it. If that is a callback, ctypes drops the exception and gives the engine an arbitrary
status, which may be success. So for the length of a call the job's handlers are wrapped: they run
as always, but what they raise at a callback's door is kept until the engine has returned."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, TypeVar

_SIGNALS = [signal.Signals[f"SIG{name}"] for name in ("INT", "TERM", "HUP", "USR1", "USR2", "ALRM")]
_callbacks: set[CodeType] = set()
F = TypeVar("F", bound=Callable[..., Any])


def callback(function: F) -> F:
    """Marks a function that the engine calls."""
    _callbacks.add(function.__code__)
    return function


def _wrap(handler: Any, raised: list[BaseException]) -> Any:
    def wrapper(number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except BaseException as cause:
            raised.append(cause)
            if frame is None or frame.f_code not in _callbacks:
                raise

    return wrapper


@contextmanager
def guarded() -> Iterator[None]:
    """Whatever a handler raises during the block, the block raises too."""
    raised: list[BaseException] = []
    wrapped = []
    try:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if callable(handler := signal.getsignal(number)):
                    wrapped.append((number, handler, _wrap(handler, raised)))
                    signal.signal(number, wrapped[-1][2])
        yield
    finally:
        for number, handler, wrapper in wrapped:
            if signal.getsignal(number) is wrapper:
                signal.signal(number, handler)
        if raised:
            raise raised[0] from None
