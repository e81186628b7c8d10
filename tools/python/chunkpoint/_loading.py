"""A load or a resume on all ranks: every check comes before any tensor changes, and after each
stage the ranks agree on whether to go on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from . import _tree
from ._build import Build
from ._engine import Stored
from ._errors import MismatchError, some
from ._ranks import Ranks
from ._restore import Restore
from ._selection import Selection

# A block whose failure on any rank is raised on all of them.
Together = Callable[[], AbstractContextManager[None]]


class Loaded(NamedTuple):
    """The names that only the destination has, and those that only the checkpoint has."""

    missing: list[str]
    unexpected: list[str]


class Restored(NamedTuple):
    loaded: Loaded
    skipped: list[str]
    random_states: list[Callable[[], Any]]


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


def _check(walk: Restore, ranks: Ranks, unexpected: list[str], strict: bool) -> None:
    """Collective. Every rank raises MismatchError, so that they all take the same except clause."""
    problems = list(walk.problems)
    if strict and walk.missing:
        problems.append(f"it lacks {some(walk.missing)}")
        if not walk.used:
            problems.append(f"it has {some(list(walk.root.children()))}")
        problems += walk.hints
    if strict and unexpected:
        problems.append(f"the state has no place for {some(unexpected)}")
    own = some(problems, "; ").encode("utf-8", "backslashreplace")
    found = [
        f"rank {rank}: ".encode() + each for rank, each in enumerate(ranks.gather(own)) if each
    ]
    if found:
        raise MismatchError(f"{walk.root.stored.label} does not fit: {(own or found[0]).decode()}")


def restore(
    state: Any,
    stored: Stored,
    ranks: Ranks,
    together: Together,
    *,
    selection: Selection,
    strict: bool = True,
    allow_pickle: bool = False,
    optional: bool | frozenset[str] = False,
    bases: Sequence[Stored] = (),
    any_optimizer: bool = False,
) -> Restored:
    """Collective."""
    with together():
        walk = Restore(_tree.read_root(stored), ranks, selection, allow_pickle, optional, bases)
        hand_over = walk.plan(state)
        walk.transfer.read_values()
        while walk.checks:
            walk.checks.pop()()
        walk.problems += walk.ties.problems() + ([] if any_optimizer else walk.other_optimizers)
    unexpected = _unexpected(walk, ranks)
    _check(walk, ranks, unexpected, strict)
    with together():
        walk.transfer.read_data()
    with together():
        hand_over()
        for set_state in walk.random_states:
            set_state()
    return Restored(Loaded(walk.missing, unexpected), walk.skipped, walk.random_states)
