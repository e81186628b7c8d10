"""Opening a run: its options, its stores and its ranks."""

from __future__ import annotations

import ctypes
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._engine import _library as c
from .._engine._deferral import Deferral
from .._engine._library import create, lib, text, whole_number
from .._errors import InvalidError, some
from .._ranks._communicator import ranks_of
from .._state import _options
from .._state._options import Best, Hold, Seconds, Size
from .._state._registry import load_own_adapters
from ._commits import Callbacks, Commit
from ._run import Run
from ._session import Session

_DEFAULT_TIMEOUT_S = 600
OnCommit = Callable[[Commit], Any]


def open(
    store: str | os.PathLike[str],
    run: str = "default",
    *,
    keep_last: int | None = None,
    keep_best: Best | Sequence[Best] | None = None,
    keep_every: int | None = None,
    keep_younger: Seconds | None = None,
    hold: Hold | Sequence[Hold] | None = None,
    mirror: str | os.PathLike[str] | None = None,
    mirror_policy: Mapping[str, Any] | None = None,
    node_local: bool = False,
    every_steps: int | None = None,
    every_seconds: Seconds | None = None,
    group: Any = None,
    gather: bool = False,
    writers: int | None = None,
    window_bytes: Size | None = None,
    deferred_wait: bool = False,
    timeout: Seconds | None = None,
    staging_bytes: Size | None = None,
    min_free: Size | None = None,
    compress: bool = True,
    deltas: bool = False,
    threads: int | None = None,
    read_only: bool = False,
    on_commit: OnCommit | Sequence[OnCommit] | None = None,
    allow_pickle: bool = False,
) -> Run:
    """Opens a run, and creates its store if need be. Collective.

    `group` is a process group or a Communicator: by default torch.distributed's own or JAX's, if
    that is initialized, and with False none.

    Without any keep rule the run's stored policy stays. `mirror` is a second store
    that gets each checkpoint in the background; `mirror_policy` holds its own keep rules. With a
    mirror or `node_local`, the store may be a folder on each node's own disk. With `deltas`,
    weights that have changed little are stored as differences from the last save.

    With `gather`, saves bring the shards to a few `writers`, and only those need the store. With
    `deferred_wait`, a GPU waits for a save's copy only at the next step of its optimizers."""
    timeout_ms = _options.milliseconds(timeout, "timeout")
    store = _options.path(store, "the store")
    load_own_adapters()
    session = Session(ranks_of(group, timeout_ms / 1000 or _DEFAULT_TIMEOUT_S))
    opening = Run(session, store, run, allow_pickle)
    failure = None
    try:
        name = text(run, "the run's name")
        mirror = None if mirror is None else _options.path(mirror, "the mirror")
        if on_commit is not None:
            session.callbacks = Callbacks(on_commit, store, session.notes)
        rules = _options.rules(keep_last, keep_best, keep_every, keep_younger, hold)
        run_options = c.RunOptions(
            rules=_options.array(c.Rule, rules),
            rule_count=len(rules),
            every_steps=whole_number(every_steps or 0, "every_steps"),
            every_ms=_options.milliseconds(every_seconds, "every_seconds"),
        )
        if (gather or node_local) and session.ranks.peer:
            asked = "gather" if gather else "node_local"
            raise InvalidError(f"{asked}=True needs a process group, which DCP keeps to itself")
        if not gather and (writers is not None or window_bytes is not None):
            raise InvalidError("`writers` and `window_bytes` need gather=True")
        run_options.flags |= c.RUN_GATHER * bool(gather) | c.RUN_NODE_LOCAL * bool(node_local)
        run_options.writers = whole_number(writers or 0, "writers")
        run_options.window_bytes = _options.size(window_bytes, "window_bytes")
        # Of a store and its mirror either may be yet to come, a node may be new, and a gathering
        # rank may be blind.
        may_be_absent = not read_only or mirror is not None
        may_be_absent |= (node_local and opening.world_size > 1) or (gather and opening.rank != 0)
        store_options = c.StoreOptions(
            flags=(c.STORE_READ_ONLY if read_only else 0)
            | (0 if may_be_absent else c.STORE_MUST_EXIST)
            | (0 if compress else c.STORE_NO_COMPRESSION)
            | (c.STORE_DELTAS if deltas else 0),
            threads=min(whole_number(threads or 0, "threads"), 1 << 16),
            staging_bytes=_options.size(staging_bytes, "staging_bytes"),
            min_free_bytes=_options.size(min_free, "min_free"),
            timeout_ms=timeout_ms,
        )
        address = text(opening.store, "the store's address")
        session.store = create(lib.ckpt_store_open, address, ctypes.byref(store_options))
        if mirror_policy is not None:
            own = _options.policy(mirror_policy)
            run_options.flags |= c.RUN_SET_MIRROR_POLICY
            run_options.mirror_rules = _options.array(c.Rule, own)
            run_options.mirror_rule_count = len(own)
        if mirror is not None:
            address = text(mirror, "the mirror's address")
            session.mirror = create(lib.ckpt_store_open, address, ctypes.byref(store_options))
            run_options.mirror = session.mirror
    except Exception as cause:
        failure = cause
    try:
        with session.ranks.within_call("open(gather=True)" if gather else "open()"):
            session.ranks.share(failure)
        with session.calling("open"):
            session.open_run(name, run_options, session.callbacks)
    except BaseException:
        session.close()
        session.ranks.close()
        raise
    opening.is_blind = bool(session.role.is_blind)
    opening.node, opening.nodes = session.role.node, session.role.nodes
    if deferred_wait and not gather:  # a gather has made its copy when save() returns
        session.deferral = Deferral(session.run, session.notes)
    return opening


def check_options(options: Mapping[str, Any], *withheld: str) -> None:
    """Finds a misspelt option now, for a plug-in that opens its run later."""
    known = inspect.signature(open).parameters.keys() - {"store", "run", *withheld}
    if unknown := [name for name in options if name not in known]:
        raise InvalidError(f"there is no option {some(unknown)} to pass on to chunkpoint.open()")
