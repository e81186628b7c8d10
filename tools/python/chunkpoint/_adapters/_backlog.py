"""Calls to another program that may hang, made in order on a thread of their own."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any


class Backlog:
    """Its thread lasts only while there is work, and never keeps the process from ending."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self._owner = timeout, os.getpid()
        self._calls: deque[Callable[[], Any]] = deque()  # the first is being made
        self._changed = threading.Condition()
        self._failure: Exception | None = None
        self._is_late = False

    def __reduce__(self) -> Any:
        return Backlog, (self._timeout,)

    def add(self, call: Callable[[], Any]) -> None:
        if self._owner != os.getpid():  # a fork has no copy of the thread
            Backlog.__init__(self, self._timeout)
        with self._changed:
            self._calls.append(call)
            if len(self._calls) > 1:
                return
        try:
            threading.Thread(target=self._work, name="chunkpoint-tracker", daemon=True).start()
        except RuntimeError:  # the interpreter is exiting
            self._work()

    def wait(self) -> None:
        """Raises the first failure since the last wait. Once a wait has timed out, the next ones
        take no time until the calls have caught up."""
        with self._changed:
            self._changed.wait_for(lambda: not self._calls, 0 if self._is_late else self._timeout)
            failure, self._failure = self._failure, None
            self._is_late = bool(self._calls)
            if failure:
                raise failure
            if self._is_late:
                raise TimeoutError("the tracker is not answering, and gets its reports if it does")

    def _work(self) -> None:
        while True:
            failure = None
            try:
                self._calls[0]()
            except Exception as cause:
                failure = cause
            with self._changed:
                self._calls.popleft()
                self._failure = self._failure or failure
                if not self._calls:
                    self._is_late = False
                    self._changed.notify_all()
                    return
