"""A load or a resume on all ranks: every check comes before any tensor changes, and after each
stage the ranks agree on whether to go on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._engine._handles import Stored
from .._errors import MismatchError, some
from .._ranks._group import Ranks, Together
from .._state import _tree
from .._state._selection import Selection
from . import _left_out
from ._build import Build
from ._restore import Restore, Terms


class Loaded(NamedTuple):
    """The names that only the destination has, and those that only the checkpoint has."""

    missing: list[str]
    unexpected: list[str]


class Restored(NamedTuple):
    loaded: Loaded
    skipped: list[str]
    random_states: list[Callable[[], Any]]
    warnings: list[str]
    held: set[str]  # the members of modules that the checkpoint has
    left_out: dict[str, Any]  # and its notes on those that it leaves out


def read_whole(stored: Stored, selection: Selection, allow_pickle: bool, as_numpy: bool) -> Any:
    build = Build(selection, allow_pickle, as_numpy)
    tree = build.whole(_tree.read_root(stored))
    build.transfer.read_values()
    build.transfer.read_data()
    return tree()


def _unexpected(walk: Restore, ranks: Ranks) -> list[str]:
    """Collective. What no rank took, apart from top-level parts that the state leaves out."""
    leaves = [ref.name for ref in walk.root.walk() if ref.is_leaf]
    own = np.array([name in walk.used for name in leaves], np.bool_)
    marks = [np.frombuffer(each, np.uint8) for each in ranks.gather(np.packbits(own).tobytes())]
    taken = np.unpackbits(np.bitwise_or.reduce(marks))
    unused = {name for name, flag in zip(leaves, taken) if not flag}
    if not unused:
        return []
    for part in walk.root.children().values():
        names = {ref.name for ref in part.walk() if ref.is_leaf}
        if part.type not in _tree.TENSORS and names <= unused and walk.selection.only is None:
            unused -= names
    return [name for name, ref in walk.index.items() if ref.is_leaf and ref.name in unused]


def _check(walk: Restore, ranks: Ranks, unexpected: list[str]) -> None:
    """Collective. Every rank raises MismatchError, so that they all take the same except clause."""
    problems, strict = list(walk.problems), walk.terms.strict
    if strict and walk.missing:
        problems.append(f"it lacks {some(walk.missing)}")
        if not walk.used:
            problems.append(f"it has {some(list(walk.root.children()))}")
    if strict and unexpected:
        problems.append(f"the state has no place for {some(unexpected)}")
    if strict and (walk.missing or unexpected):
        problems += walk.hints
    own = some(problems, "; ").encode("utf-8", "backslashreplace")
    found = [
        f"rank {rank}: ".encode() + each for rank, each in enumerate(ranks.gather(own)) if each
    ]
    if found:
        raise MismatchError(f"{walk.root.stored.label} does not fit: {(own or found[0]).decode()}")


def _run_all(steps: list[Callable[[], Any]]) -> None:
    while steps:  # emptied, or its cycles would keep the tensors from being freed
        steps.pop(0)()


def restore(state: Any, stored: Stored, ranks: Ranks, together: Together, terms: Terms) -> Restored:
    """Collective."""
    undo: list[Callable[[], None]] = []
    try:
        with together() as vote:
            walk = Restore(_tree.read_root(stored), ranks, terms)
            undo = walk.undo
            hand_over = walk.plan(state)
            vote.wanted = bool(walk.left_out)
        checksums = _left_out.checksums(walk, ranks, together) if vote.wanted else {}
        with together() as vote:
            vote.wanted = bool(walk.last_trials)
            walk.transfer.read_values()
            _run_all(walk.trials)
            left_out = _left_out.settle(walk, checksums)
            walk.plan_deferred()
            walk.transfer.read_values()
            _run_all(walk.checks)
            walk.problems += walk.ties.problems()
        unexpected = _unexpected(walk, ranks)
        _check(walk, ranks, unexpected + walk.refused)
        if vote.wanted:
            with together():
                _run_all(walk.last_trials)
            _check(walk, ranks, unexpected + walk.refused)
        with together():
            walk.transfer.read_data()
    except BaseException:
        while undo:
            undo.pop()()
        raise
    undo.clear()
    with together():
        _run_all(walk.copies)
        hand_over()
        walk.materialized.give_back(walk.unfilled)
        _run_all(walk.finishing)
        for set_state in walk.random_states:
            set_state()
    warnings = [f"{stored.label} lacks {some(walk.skipped)}: not restored"] if walk.skipped else []
    if asides := [str(each) for each in walk.transfer.set_aside]:
        warnings.append(f"files had other contents than the saved ones, now in {some(asides)}")
    loaded = Loaded(walk.missing, unexpected + walk.refused)
    return Restored(loaded, walk.skipped, walk.random_states, warnings, walk.held, left_out)
