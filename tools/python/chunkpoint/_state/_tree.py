"""The stored description of a state's structure.

A node is a JSON object with a "type", or just the type if there is no more to say. Its name is its
path joined with dots, and what it stands for is stored under that name:

  tensor, array                  a tensor, from PyTorch or from NumPy
  composite                      any other tensor: its "form" and "parts", or its "shards"
  value, generator, pickle       a blob
  rng                            a blob for each rank
  per_rank                       each rank's own tree, in a blob RANK_TREE + name
  files                          the files "name/RELATIVE", for each of "names"
  tokenizer                      the files "name/RELATIVE" that its save_pretrained wrote
  dict, list, module and so on   "items" by label; "keys" has the keys that are not text
  object                         the result of state_dict(), as the node "state"
  optimizer                      "items" has "state", by parameter, and "param_groups";
                                 "groups" lists each group's parameters, and "kinds" its classes

The root's "ties" gives, for a tensor with several names, the first name by each of the others.

Each distinct tree among the ranks is one blob, named by its digest, and a load merges them. So
ranks may hold different parts of a state, and the engine compares whatever they both hold."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from .._engine import _library as c
from .._engine._handles import Stored
from .._errors import InvalidError, label
from ._values import from_blob, to_blob

VERSION = 2  # 1 has no state dict's metadata
RESERVED = "chunkpoint/"  # as for the engine's own blobs, which export passes over in silence
TREE = RESERVED + "tree/"
RANK_TREE = RESERVED + "rank/"
COMPOSITES = RESERVED + "composites/"
TENSORS = ("tensor", "array")
_MERGED = (
    "keys",
    "groups",
    "shapes",
    "names",
    "ties",
    "metadata",
    "shards",
    "built",
    "param_names",
)


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def shard_label(offset: tuple[int, ...]) -> str:
    return "@" + ",".join(map(str, offset))


def shard_offset(name: str) -> tuple[int, ...]:
    return tuple(int(each) for each in name[1:].split(",") if each)


def refuse_reserved(name: str) -> None:
    if name.startswith(RESERVED):
        raise InvalidError(f'names that start with "{RESERVED}" are reserved')


def tree_blob(root: Any) -> tuple[str, bytes]:
    blob = to_blob({"version": VERSION, "root": root})
    return TREE + hashlib.sha256(blob).hexdigest()[:16], blob


class Node(NamedTuple):
    """A node, and where its data is."""

    json: Any  # as the tree has it
    name: str
    stored: Stored
    rank: int = c.SHARED

    @property
    def type(self) -> str:
        return str(self.json if isinstance(self.json, str) else self.json["type"])

    def get(self, field: str, default: Any = None) -> Any:
        return default if isinstance(self.json, str) else self.json.get(field, default)

    def unwrapped(self) -> Node:
        """For an object, its state."""
        return self._replace(json=self.json["state"]).unwrapped() if self.type == "object" else self

    def children(self) -> dict[str, Node]:
        items = self.unwrapped().get("items", {})
        return {
            name: Node(node, join(self.name, name), self.stored, self.rank)
            for name, node in items.items()
        }

    def parts(self) -> dict[str, Node]:
        """Of a composite tensor."""
        items = self.json.get("parts", self.json.get("shards"))
        return {
            name: self._replace(json=node, name=join(self.name, name))
            for name, node in items.items()
        }

    @property
    def shape(self) -> tuple[int, ...] | None:
        """Of a tensor that has one."""
        if self.type in TENSORS:
            return self.stored.entry(c.TENSOR, self.name, self.rank).shape
        shape = self.get("form", {}).get("shape")
        return None if shape is None else tuple(shape)

    @property
    def dtype(self) -> int:
        """Of a dense tensor."""
        return self.stored.entry(c.TENSOR, self.name, self.rank).dtype

    @property
    def is_leaf(self) -> bool:
        return isinstance(self.json, str) or self.unwrapped().get("items") is None

    def walk(self) -> Iterator[Node]:
        yield self
        if not isinstance(self.json, str):
            for child in self.children().values():
                yield from child.walk()


def _merge(one: Any, other: Any, path: str) -> Any:
    if one == other:
        return one
    if isinstance(one, str) or isinstance(other, str) or one["type"] != other["type"]:
        # One rank's part of a container may be empty, or hold plain values only.
        nodes = [node for node in (one, other) if isinstance(node, dict) and "items" in node]
        if len(nodes) == 1 and "value" in (one, other):
            return {**nodes[0], "uneven": True, "also": "value"}
        if one in TENSORS and other in TENSORS:
            return one
        raise InvalidError(f"the ranks saved different kinds of thing as {label(path)}")
    merged = {**other, **one, "uneven": True}
    if "state" in one:
        merged["state"] = _merge(one["state"], other["state"], path)
    if "items" in one:
        merged["items"] = items = dict(one["items"])
        for name, node in other["items"].items():
            items[name] = _merge(items.get(name, node), node, join(path, name))
    for field in _MERGED:
        if field in one and field in other:
            merged[field] = {**other[field], **one[field]}
    for name in one.get("groups", {}).keys() & other.get("groups", {}).keys():
        merged["groups"][name] = list(dict.fromkeys(one["groups"][name] + other["groups"][name]))
    return merged


def _checked(tree: Any) -> Any:
    if tree["version"] > VERSION:
        raise InvalidError("the checkpoint was saved by a newer release of Chunkpoint")
    root = tree["root"]
    return {**root, "version": tree["version"]} if isinstance(root, dict) else root


def _flat_root(stored: Stored) -> Any:
    """For what was imported or saved from C: every entry by its name."""
    items: dict[str, Any] = {}
    has_tensors = any(entry.kind == c.TENSOR for entry in stored.entries.values())
    for entry in stored.entries.values():
        if entry.name.startswith(RESERVED) or (entry.kind == c.FILE and has_tensors):
            continue
        node: Any = "tensor" if entry.kind == c.TENSOR else {"type": "bytes", "kind": entry.kind}
        if entry.rank != c.SHARED:
            node = {"type": "per_rank", "each": node, "kind": entry.kind}
        items.setdefault(entry.name, node)
    return {"type": "dict", "items": items, "flat": True}


def composites_blob(nodes: dict[str, Any]) -> tuple[str, bytes]:
    """By name, one rank's nodes for what the tree has as mere tensors. Under
    torch.distributed.checkpoint, the rank that writes the tree cannot know them."""
    blob = to_blob(nodes)
    return COMPOSITES + hashlib.sha256(blob).hexdigest()[:16], blob


def _put_composites(root: Node) -> Node:
    stored = root.stored
    entries = [e for e in stored.entries.values() if e.name.startswith(COMPOSITES)]
    nodes: dict[str, Any] = {}
    for blob in stored.read(entries):
        for name, json_node in from_blob(blob, COMPOSITES, dict).items():
            nodes[name] = _merge(nodes.get(name, json_node), json_node, name)
    for node in list(root.walk()) if nodes else ():
        for key, child in node.children().items():
            if child.type == "tensor" and child.name in nodes:
                node.json["items"][key] = nodes[child.name]
    return root


def read_root(stored: Stored) -> Node:
    entries = [e for e in stored.entries.values() if e.kind == c.BLOB and e.name.startswith(TREE)]
    if not entries:
        return Node(_flat_root(stored), "", stored)
    root, *others = [from_blob(blob, TREE, _checked) for blob in stored.read(entries)]
    for other in others:
        root = _merge(root, other, "")
    return _put_composites(Node(root, "", stored))


def holders(node: Node) -> list[int]:
    """The ranks that saved a per_rank node."""
    kind, name = (
        (node.get("kind"), node.name) if node.get("each") else (c.BLOB, RANK_TREE + node.name)
    )
    world = range(node.stored.info.world_size)
    return [rank for rank in world if (kind, name, rank) in node.stored.entries]


def read_rank_roots(node: Node, ranks: list[int]) -> list[Node]:
    """Those ranks' own trees under a per_rank node."""
    if node.get("each"):
        return [Node(node.get("each"), node.name, node.stored, rank) for rank in ranks]
    blobs = node.stored.read(
        node.stored.entry(c.BLOB, RANK_TREE + node.name, rank) for rank in ranks
    )
    nodes = [from_blob(blob, node.name, _checked) for blob in blobs]
    return [Node(json_node, node.name, node.stored, rank) for json_node, rank in zip(nodes, ranks)]
