"""Writing a torch.distributed.checkpoint (DCP) folder. What DCP itself saved gets back its keys,
and after an import its other files."""

from __future__ import annotations

import copy
import importlib
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from .._engine import _library as c
from .._engine._handles import Entry
from .._engine._tensors import tensor_sort, torch
from .._engine._transfer import Transfer
from .._errors import InvalidError
from .._state._composites import is_composite
from .._state._containers import members, with_members
from .._state._tree import Node
from . import _dcp_items
from ._torch_state import storage_key

Read = Callable[[Sequence[int]], Iterator[Any]]


def _is_stand_in(value: Any, origins: Any) -> bool:
    is_dense = tensor_sort(type(value)) == "torch" and not is_composite(value)
    return is_dense and storage_key(value) in origins


def filled(value: Any, origins: Any, read: Read) -> Any:
    """DCP pickles a tuple whole, with any tensors in it."""
    if _is_stand_in(value, origins):
        return next(read([storage_key(value)]))
    if type(value) not in (tuple, list, dict, OrderedDict, Counter):
        return value
    items = {key: filled(item, origins, read) for key, item in members(value).items()}
    return with_members(copy.copy(value), items)


def write(
    path: Path, state: Any, origins: Any, read: Read, facts: dict[str, Any] | None = None
) -> None:
    """With `facts`, which are for its Metadata, the state is flat already."""
    if not isinstance(state, dict):
        raise InvalidError("a DCP folder holds a dict, and the saved state is not one")
    dcp = importlib.import_module("torch.distributed.checkpoint")
    lent: list[Any] = []

    def transform_object(_: Any, item: Any, value: Any) -> Any:
        # The writer keeps every tensor until its file ends, so the last one is emptied here.
        while lent:
            lent.pop().untyped_storage().resize_(0)
        if item.tensor_data is None:
            whole = filled(value.value if type(value) is _Pickled else value, origins, read)
            return dcp.DefaultSavePlanner.transform_object(planner, item, whole)
        if value.layout != torch().strided:
            raise InvalidError(f'"{item.index.fqn}" is sparse, which a DCP folder cannot hold')
        if _is_stand_in(value, origins):
            lent.extend(read([storage_key(value)]))
            return lent[0]
        return value

    def create_global_plan(_: Any, plans: Any) -> Any:
        plans, metadata = dcp.DefaultSavePlanner.create_global_plan(planner, plans)
        vars(metadata).update(facts or {})
        return plans, metadata

    methods = {"transform_object": transform_object, "create_global_plan": create_global_plan}
    is_nested = facts is None
    planner = type("Planner", (dcp.DefaultSavePlanner,), methods)(is_nested, is_nested)
    writer = dcp.FileSystemWriter(path, thread_count=1, per_thread_copy_ahead=0)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")
            dcp.save(state, storage_writer=writer, planner=planner, no_dist=True)
    except dcp.CheckpointException as wrapped:
        raise next(iter(wrapped.failures.values()))[0] from None


class _Pickled:
    """Keeps DCP from taking for a tensor what it was given as bytes."""

    def __init__(self, value: Any) -> None:
        self.value = value


class _Items(Node):
    """A root whose members lie anywhere in the checkpoint."""

    __slots__ = ()

    def children(self) -> dict[str, Node]:
        return dict(self.json["items"])


class Saved:
    """What DCP saved. The state that is made of `root` has its items, by their numbers."""

    def __init__(self, root: Node, is_whole: bool) -> None:
        self._stored, self._folders = root.stored, _dcp_items.folders(root)
        items = [item for folder in self._folders.values() for item in folder.items.values()]
        self._labels = {id(item): str(index) for index, item in enumerate(items)}
        nodes = {self._labels[id(item)]: item.node for item in items}
        node = {"type": "dict", "items": nodes, "ties": root.get("ties", {})}
        self.root: Node = _Items(node, "", root.stored)
        entries = root.stored.entries.values() if is_whole else ()
        self.files: list[Entry] = [e for e in entries if (e.kind, e.rank) == (c.FILE, c.SHARED)]

    @property
    def names(self) -> set[str]:
        """Of what it writes at the folder's top, besides DCP's own files."""
        paths = [*self._folders, *(entry.name for entry in self.files)]
        return {path.partition("/")[0] for path in paths}

    def write(self, path: Path, state: dict[str, Any], origins: Any, read: Read) -> None:
        for relative, (items, facts) in self._folders.items():
            own = {}
            for key, item in items.items():
                if (name := self._labels[id(item)]) in state:
                    own[key] = state[name] if item.is_tensor else _Pickled(state[name])
            paths = facts.get("planner_data")
            if len(own) < len(items) and isinstance(paths, dict):
                facts["planner_data"] = {k: v for k, v in paths.items() if k in own}
            if own:
                write(path / relative, own, origins, read, facts)
        transfer = Transfer()
        for entry in self.files:  # the engine has checked that the name stays within a folder
            transfer.file(self._stored, entry, path / entry.name)
        transfer.read_data()
