"""What `on_commit` is told, and the calling of it."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from .._engine import _library as c
from .._engine._handles import Checkpoint, describe
from .._errors import InvalidError


@dataclass(frozen=True)
class Commit:
    """What `on_commit` is given. The fields named for the best are by the first keep_best rule."""

    saved: Checkpoint
    seconds: float  # from the call to save() until the checkpoint was durable
    stall_seconds: float  # how much of that save() held rank 0
    best: Checkpoint | None
    best_metric: str | None
    best_value: float | None
    best_count: int
    removed_count: int
    store: str = ""  # an absolute path, or a URL

    def scalars(self, prefix: str = "checkpoint/") -> dict[str, float]:
        """The numbers by name, as trackers take them. Bytes are those of all ranks."""
        values: dict[str, float] = {
            "seconds": self.seconds,
            "stall_seconds": self.stall_seconds,
            "logical_bytes": self.saved.logical_bytes,
            "new_bytes": self.saved.new_bytes,
            "removed_count": self.removed_count,
        }
        if self.best is not None and self.best_value is not None:
            values["best_value"] = self.best_value
            values["best_step"] = self.best.step
            values["best_count"] = self.best_count
        return {prefix + name: value for name, value in values.items()}


def commit_of(event: c.CommitEvent, lead_seconds: float) -> Commit:
    """`lead_seconds` passed between the call to save() and the submit."""
    return Commit(
        saved=describe(event.saved.contents),
        seconds=lead_seconds + event.elapsed_us / 1e6,
        stall_seconds=lead_seconds + event.stall_us / 1e6,
        best=describe(event.best.contents) if event.best else None,
        best_metric=event.best_metric.decode() if event.best else None,
        best_value=event.best_value if event.best else None,
        best_count=event.best_count,
        removed_count=event.removed_count,
    )


class Reporter:
    """A callback whose destination is known only on the thread that saves, and may have changed by
    the time of the commit."""

    def __call__(self, commit: Commit) -> None:
        self._report(self._destination(), commit)

    def _destination(self) -> Any:
        """Where a report would go now, or None."""
        raise NotImplementedError

    def _saving(self, destination: Any, settle: Callable[[], None]) -> None:
        """`settle` waits for the save that is beginning, and for its report."""

    def _report(self, destination: Any, commit: Commit) -> None:
        raise NotImplementedError


class Callbacks:
    """Those of one open run. `notes` takes the warnings."""

    def __init__(self, on_commit: Any, store: str, notes: list[str]) -> None:
        self._functions = list(on_commit) if isinstance(on_commit, (list, tuple)) else [on_commit]
        if not all(map(callable, self._functions)):
            raise InvalidError(f"on_commit must be a function or a list of them, not {on_commit!r}")
        for each in self._functions:
            if isinstance(each, type) and issubclass(each, Reporter):
                name = each.__name__
                raise InvalidError(f"on_commit got the class {name}: call it, as in {name}(...)")
        self._store = store if "://" in store else os.path.abspath(store)
        self._notes = notes
        self._reporters = {i: f for i, f in enumerate(self._functions) if isinstance(f, Reporter)}
        self._destinations = {i: each._destination() for i, each in self._reporters.items()}

    def saving(self, settle: Callable[[], None]) -> None:
        """On the thread that saves, once the save before has ended."""
        for index, reporter in self._reporters.items():
            try:
                self._destinations[index] = reporter._destination() or self._destinations[index]
                reporter._saving(self._destinations[index], settle)
            except Exception as cause:
                self._notes.append(f"on_commit failed, though the save goes on: {cause!r}")

    def __call__(self, commit: Commit) -> None:
        commit = replace(commit, store=self._store)
        for index, function in enumerate(self._functions):
            try:
                if index in self._reporters:
                    function._report(self._destinations[index], commit)
                else:
                    function(commit)
            except BaseException as cause:
                self._notes.append(f"on_commit failed, though the checkpoint is saved: {cause!r}")
