"""What `on_commit` is told."""

from __future__ import annotations

from dataclasses import dataclass

from .._engine import _library as c
from .._engine._handles import Checkpoint, describe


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
