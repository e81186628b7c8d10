"""A load or a resume on all ranks: every check comes before any tensor changes, and after each
stage the ranks agree on whether to go on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .._engine._handles import Checkpoint, Stored
from .._errors import MismatchError, some
from .._ranks._group import Ranks, Together
from .._state import _tree
from .._state._selection import Selection
from . import _left_out
from ._build import Build
from ._restore import LoadOptions, Restore


class Unmatched(NamedTuple):
    missing: list[str]
    unexpected: list[str]


class Loaded(Unmatched):
    """The names that only the destination has, and those that only the checkpoint has. It unpacks
    to those two."""

    # These two are None after a load from files.
    checkpoint: Checkpoint | None = None
    read_bytes: int | None = None  # that this rank fetched, without what the destination held


class Restored(NamedTuple):
    loaded: Loaded
    skipped: list[str]
    random_states: list[Callable[[], Any]]
    warnings: list[str]
    held: set[str]  # the members of modules that the checkpoint has
    left_out: dict[str, Any]  # and its notes on those that it leaves out


@dataclass
class Overwritten:
    """What failed loads may have changed in a state, and the next must therefore fill."""

    by: str | None = None  # the first checkpoint that was read in part
    paths: set[str] = field(default_factory=set)

    def note(self, restore: Restore) -> None:
        self.by = self.by or restore.root.stored.label
        self.paths |= restore.in_place

    def problems(self, restore: Restore) -> list[str]:
        lacked = tuple(f"{path}." for path in (*restore.skipped, *restore.unfilled))
        stale = sorted(p for p in self.paths - set(restore.missing) if f"{p}.".startswith(lacked))
        return [f"it lacks {some(stale)}"] if stale else []


def read_whole(stored: Stored, selection: Selection, allow_pickle: bool, as_numpy: bool) -> Any:
    build = Build(selection, allow_pickle, as_numpy)
    tree = build.whole(_tree.read_root(stored))
    build.transfer.read_values()
    build.transfer.read_data()
    return tree()


def _unexpected(restore: Restore, ranks: Ranks) -> list[str]:
    """Collective. What no rank took, apart from top-level parts that the state leaves out."""
    leaves = [node.name for node in restore.root.walk() if node.is_leaf]
    own = np.array([name in restore.used for name in leaves], np.bool_)
    marks = [np.frombuffer(each, np.uint8) for each in ranks.gather(np.packbits(own).tobytes())]
    taken = np.unpackbits(np.bitwise_or.reduce(marks))
    unused = {name for name, flag in zip(leaves, taken) if not flag}
    if not unused:
        return []
    for part in restore.root.children().values():
        names = {node.name for node in part.walk() if node.is_leaf}
        if part.type not in _tree.TENSORS and names <= unused and restore.selection.only is None:
            unused -= names
    return [name for name, node in restore.index.items() if node.is_leaf and node.name in unused]


def _check(restore: Restore, ranks: Ranks, unexpected: list[str]) -> None:
    """Collective. Every rank raises MismatchError, so that they all take the same except clause."""
    problems, strict = list(restore.problems), restore.options.strict
    if strict and restore.missing:
        problems.append(f"it lacks {some(restore.missing)}")
        if not restore.used:
            parts = restore.root.children()
            meant = parts.get(restore.missing[0].partition(".")[0])
            names = [node.name for node in meant.walk() if node.is_leaf] if meant else list(parts)
            problems.append(f"it has {some(names)}")
    if strict and unexpected:
        problems.append(f"the state has no place for {some(unexpected)}")
    if strict and (restore.missing or unexpected):
        problems += restore.hints
    own = some(problems, "; ").encode("utf-8", "backslashreplace")
    found = [
        f"rank {rank}: ".encode() + each for rank, each in enumerate(ranks.gather(own)) if each
    ]
    if found:
        raise MismatchError(
            f"{restore.root.stored.label} does not fit: {(own or found[0]).decode()}"
        )


def _run_all(steps: list[Callable[[], Any]]) -> None:
    while steps:  # emptied, or its cycles would keep the tensors from being freed
        steps.pop(0)()


def fill(
    state: Any,
    stored: Stored,
    ranks: Ranks,
    together: Together,
    options: LoadOptions,
    overwritten: Overwritten | None = None,
) -> Restored:
    """Collective. A resume passes one `overwritten` with each checkpoint that it tries."""
    overwritten = overwritten or Overwritten()
    undo: list[Callable[[], None]] = []
    try:
        with together() as vote:
            restore = Restore(_tree.read_root(stored), ranks, options)
            undo = restore.undo
            hand_over = restore.plan(state)
            vote.is_set = bool(restore.left_out)
        checksums = _left_out.checksums(restore, ranks, together) if vote.is_set else {}
        with together() as vote:
            vote.is_set = bool(restore.last_trials)
            restore.transfer.read_values()
            _run_all(restore.trials)
            left_out = _left_out.settle(restore, checksums)
            restore.plan_deferred()
            restore.transfer.read_values()
            _run_all(restore.checks)
            restore.problems += restore.ties.problems() + overwritten.problems(restore)
        unexpected = _unexpected(restore, ranks)
        _check(restore, ranks, unexpected + restore.refused)
        if vote.is_set:
            with together():
                _run_all(restore.last_trials)
            _check(restore, ranks, unexpected + restore.refused)
        if options.prefetches:
            with together():
                restore.transfer.prefetch()
        overwritten.note(restore)
        with together():
            restore.transfer.read_data()
    except BaseException:
        while undo:
            undo.pop()()
        raise
    undo.clear()
    with together():
        _run_all(restore.copies)
        hand_over()
        restore.materialized.give_back(list(restore.unfilled.values()))
        _run_all(restore.finishing)
        for set_state in restore.random_states:
            set_state()
    warnings = (
        [f"{stored.label} lacks {some(restore.skipped)}: not restored"] if restore.skipped else []
    )
    if asides := [str(each) for each in restore.transfer.set_aside]:
        warnings.append(f"files had other contents than the saved ones, now in {some(asides)}")
    loaded = Loaded(restore.missing, unexpected + restore.refused)
    return Restored(
        loaded, restore.skipped, restore.random_states, warnings, restore.held, left_out
    )
