"""Names that share a tensor. A load fills it once, which is right only if they were saved alike."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from .._engine import _tensors
from .._engine._geometry import Geometry
from .._engine._handles import Entry, Stored
from .._errors import label
from .._state import _tree
from .._state._tree import Node


class Target(NamedTuple):
    path: str
    stored: Stored
    entry: Entry
    local: Any  # held, so that its address stays its own
    geometry: Geometry


def _memory(local: Any) -> tuple[Any, ...]:
    if isinstance(local, np.ndarray):
        return local.ctypes.data, local.shape, local.strides
    _tensors.is_direct(local)  # it explains a tensor that has no address
    return local.data_ptr(), local.shape, local.stride(), local.device


def _read(target: Target) -> Any:
    """The stored bytes of this rank's part."""
    return target.stored.read_raw(target.entry, target.geometry, math.prod(target.local.shape))


class Ties:
    def __init__(self, root: Node) -> None:
        self._first: dict[tuple[Any, ...], Target] = {}
        self._pairs: list[tuple[Target, Target]] = []
        self._saved: dict[Stored, dict[str, str]] = {root.stored: root.get("ties", {})}

    def is_first(self, target: Target) -> bool:
        """Whether its memory has yet to be filled under another name."""
        memory = _memory(target.local)
        # An empty tensor has no address, or shares it with others.
        if not memory[0] or 0 in target.local.shape:
            return True
        first = self._first.setdefault(memory, target)
        if first is not target:
            self._pairs.append((first, target))
        return first is target

    def problems(self) -> list[str]:
        """Only names that were not tied at the save too have to be read."""
        return [
            f"{label(one.path)} and {label(other.path)} share one tensor, but were saved with "
            "different values: untie them, or leave one out"
            for one, other in self._pairs
            if self._origin(one) != self._origin(other)
            and (
                one.entry.dtype != other.entry.dtype or not np.array_equal(_read(one), _read(other))
            )
        ]

    def _origin(self, target: Target) -> tuple[Stored, int, str]:
        stored, name = target.stored, target.entry.name
        if stored not in self._saved:
            self._saved[stored] = _tree.read_root(stored).get("ties", {})
        return stored, target.entry.rank, self._saved[stored].get(name, name)
