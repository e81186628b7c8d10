"""A state dict's _metadata, which tells each module by which of its versions it was saved."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ._tree import Node, join


def stored(nodes: Iterable[Node]) -> dict[str, Any]:
    """What these nodes hold, still encoded, by each module's whole name."""
    found = {}
    for node in nodes:
        for name, own in node.unwrapped().get("metadata", {}).items():
            found[join(node.name, name) if name else node.name] = own
    return found


def _split(name: str) -> tuple[str, str]:
    """A name's module and its last part. An import calls a folder's model by that folder."""
    at = max(name.rfind("."), name.rfind("/", 0, -1))
    return name[: at + 1].removesuffix("."), name[at + 1 :]


def renamed(metadata: dict[str, Any], names: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """The same after tensors have gone from old to new `names`. A module moves with its tensors,
    and takes along those inside it that have none."""
    moves: dict[str, str] = {}
    for pair in names if metadata else ():
        old, new = (_split(each)[0] for each in pair)
        while old not in moves:
            moves[old] = new
            (old, last), (new, new_last) = _split(old), _split(new)
            if last != new_last:
                break
    found: dict[str, Any] = {}
    for name, own in metadata.items():
        parent, last = _split(name)
        if name not in moves and name and parent in moves:
            home = moves[parent]
            found.setdefault(home + last if home.endswith("/") else join(home, last), own)
        elif name in moves:
            found[moves[name]] = own
    return found


def below(metadata: dict[str, Any] | None, path: str) -> dict[str, Any] | None:
    """That of the state dict at `path`."""
    if metadata is None or not path:
        return metadata
    inside = (name for name in metadata if f"{name}.".startswith(f"{path}."))
    return {name[len(path) + 1 :]: metadata[name] for name in inside}
