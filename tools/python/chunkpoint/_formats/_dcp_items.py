"""A checkpoint as torch.distributed.checkpoint (DCP) sees it: a flat list of items by key, each a
tensor or one pickled value.

The root of what DCP saved has "dcp". After an import it has "dcp_folders" too, which says where the
files lay and what else their .metadata held, and each item's node has its key as "item".
What a Writer saved has "dcp_facts" if the tree does not show its planner's paths."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from .._errors import CorruptError
from .._state import _values
from .._state._tree import TENSORS, Node

Path = tuple[Any, ...]  # text for a dict's key, and a number for a list's index
_WHOLE = ("tuple", "deque", "record")  # DCP does not look inside these
_TENSORS = (*TENSORS, "composite")


class Item(NamedTuple):
    path: Path
    node: Node

    @property
    def is_tensor(self) -> bool:
        return self.node.type in _TENSORS and not self.node.get("pickled")


def encode_facts(facts: dict[str, Any]) -> dict[str, Any]:
    """Of a Metadata's attributes, those that are plain. The usual planner_data is kept short."""
    paths = facts.get("planner_data")
    if type(paths) is dict and all(
        type(key) is str and type(path) is tuple and {*map(type, path)} <= {str, int}
        for key, path in paths.items()
    ):
        rest = {name: each for name, each in facts.items() if name != "planner_data"}
        return {**encode_facts(rest), "paths": paths}
    return {"facts": {n: _values.encode(v) for n, v in facts.items() if _values.is_plain(v)}}


def _decode_facts(folder: dict[str, Any]) -> dict[str, Any]:
    facts = {name: _values.decode(each) for name, each in folder["facts"].items()}
    if "paths" in folder:
        facts["planner_data"] = {key: tuple(path) for key, path in folder["paths"].items()}
    return facts


def _is_whole(node: Node) -> bool:
    if node.type != "list":
        return node.type in _WHOLE
    return all(each.type in _WHOLE for each in node.children().values())


def _walk(node: Node, path: Path, is_imported: bool) -> Iterator[Item]:
    node = node.unwrapped()
    if node.get("item") is not None or (
        not is_imported and (node.is_leaf or (path and _is_whole(node)))
    ):
        yield Item(path, node)
        return
    for key, child in node.children().items():
        step = int(key) if node.type in ("list", "tuple") else key
        yield from _walk(child, (*path, step), is_imported)


class Folder(NamedTuple):
    """`facts` are attributes for its Metadata."""

    items: dict[str, Item]
    facts: dict[str, Any]


def flattened(root: Node) -> Folder:
    """All of a checkpoint as one folder."""
    known = root.get("dcp_folders")
    if known and len(known) == 1:
        return next(iter(folders(root).values()))
    found = list(_walk(root, (), bool(known)))
    paths = {each.node.name: each.path for each in found}
    facts = (
        _decode_facts(root.json["dcp_facts"]) if root.get("dcp_facts") else {"planner_data": paths}
    )
    return Folder({each.node.name: each for each in found}, facts)


def folders(root: Node) -> dict[str, Folder]:
    """Of what DCP saved, by their paths, which are empty or end in a slash."""
    known = root.get("dcp_folders")
    if not known:
        return {"": flattened(root)}
    if any(path.startswith("/") or ".." in path.split("/") for path in known):
        raise CorruptError(f"{root.stored.label} names a folder outside its own")
    made = {path: Folder({}, _decode_facts(each)) for path, each in known.items()}
    paths = list(made)
    for item in _walk(root, (), True):
        made[paths[item.node.get("folder", 0)]].items[item.node.get("item")] = item
    return made
