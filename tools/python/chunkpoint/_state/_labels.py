"""The text that stands for each of a container's keys in names.

It is the key itself, unless two things would then have one name: as with the keys 1 and "1", or
with "loss.avg" beside a "loss" that holds "avg". The key that is not text, or the one with the dot,
then gets a "~" after it, and the container's node has the key in its "keys"."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from . import _containers, _values
from ._selection import Selection
from ._tree import Node, join

See = Callable[[Any], Any]


def _free(label: str, taken: Any) -> str:
    while label in taken:
        label += "~"
    return label


def _distinct(members: dict[Any, Any], given: dict[Any, str]) -> dict[str, Any]:
    labels = {key if type(key) is str else str(key): key for key in members}
    if len(labels) == len(members) and not given:
        return labels
    chosen = {key: given[key] for key in members if key in given}
    taken = set(given.values())
    for key in sorted(members, key=lambda each: (type(each) is not str, repr(each))):
        if key not in chosen:
            chosen[key] = _free(str(key), taken)
            taken.add(chosen[key])
    return {chosen[key]: key for key in members}


def _itself(value: Any) -> Any:
    return value


def _leaves(name: str, value: Any, see: See) -> Iterator[str]:
    kind = type(value := see(value))
    if not _containers.base_of(kind) or _values.is_stateful(kind) or _values.is_plain(value):
        yield name
        return
    members = _containers.members(value)
    for label, key in to_save(members, see).items():
        yield from _leaves(f"{name}.{label}", members[key], see)


def _overlapping(labels: dict[str, Any], holders: set[str]) -> set[str]:
    """The labels that start with that of a container beside them, and those of such containers."""
    found = set()
    for name in labels if holders else ():
        start = name
        while "." in start:
            start = start.rpartition(".")[0]
            if start in holders:
                found |= {start, name}
    return found


def to_save(members: dict[Any, Any], see: See = _itself) -> dict[str, Any]:
    """The keys by their labels. `see` gives what is saved for a value."""
    labels = _distinct(members, {})
    holders = {name for name, key in labels.items() if _containers.base_of(type(see(members[key])))}
    taken: set[str] = set()
    moved: dict[str, str] = {}
    for name in sorted(_overlapping(labels, holders)):  # each before those that start with it
        endings = list(_leaves("", members[labels[name]], see))
        new = name
        while any(new + each in taken for each in endings) or (new != name and new in labels):
            new += "~"
        taken.update(new + each for each in endings)
        moved[name] = new
    return {moved.get(name, name): key for name, key in labels.items()} if moved else labels


def _marks(node: Node) -> dict[str, Any]:
    keys = node.unwrapped().get("keys", {})
    return {label: key for label, key in keys.items() if label.endswith("~")}


def marked(root: Node, selection: Selection) -> dict[str, Node]:
    """The saved containers that have such labels, by their names in a load."""
    found = {}
    for node in root.walk():
        for label in _marks(node):
            name = selection.renamed(join(node.name, label)) or ""
            if name.endswith(label):
                found[name.removesuffix(label).removesuffix(".")] = node
    return found


def to_load(members: dict[Any, Any], saved: Node | None) -> dict[str, Any]:
    """The keys by their labels, for a container that is to be filled from `saved`."""
    marks = _marks(saved) if saved else {}
    return _distinct(members, {_values.decode(key): label for label, key in marks.items()})
