"""Frozen tensors in a base. The engine's rule finds them, and this reads them."""

from __future__ import annotations

import ctypes
import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from .._engine import _geometry, _tensors
from .._engine import _library as c
from .._engine._geometry import Geometry
from .._engine._handles import Entry, Stored, take_table
from .._engine._library import create, lib
from .._engine._pieces import engine_shape
from .._engine._tensors import torch
from .._engine._transfer import Transfer


class Origin(NamedTuple):
    """Where a base holds a tensor: in one entry, or cut into several, in their order."""

    stored: Stored
    depth: int  # 0 for the nearest base
    entries: list[Entry]
    misfit: str | None  # why it cannot be the tensor that is sought

    def read(self, geometry: Geometry, like: Any, via: Any = None) -> Any:
        """One rank's part, on the host, in the shape and dtype of `like`. It is rounded to `via`
        on its way, as it was for a model that was loaded in one dtype and then given another."""
        transfer, dtype = Transfer(), via or like.dtype
        if len(self.entries) == 1:
            values = torch().empty(like.shape, dtype=dtype, device="cpu")
            transfer.tensor(self.stored, self.entries[0], values, geometry)
            transfer.read_data()
            return values.to(like.dtype)
        parts = [torch().empty(each.shape, dtype=dtype, device="cpu") for each in self.entries]
        for entry, part in zip(self.entries, parts):
            transfer.tensor(self.stored, entry, part, _geometry.whole(entry.shape))
        transfer.read_data()
        joined = torch().cat([part.view(-1) for part in parts]).view(geometry.shape)
        return _cut(joined, geometry, like).to(like.dtype)


def _cut(tensor: Any, geometry: Geometry, like: Any) -> Any:
    if geometry.flat:
        return tensor.view(-1)[geometry.flat[0] : sum(geometry.flat)]
    values = tensor.new_empty(like.shape) if geometry.boxes else tensor
    for offset, extent, start in geometry.boxes:
        source, target = (
            tuple(slice(at, at + size) for at, size in zip(corner, extent))
            for corner in (offset, start)
        )
        values[target] = tensor[source]
    return values


def via_dtype(note: dict[str, Any]) -> Any:
    via = (note.get("base") or {}).get("via")
    return via and _tensors.torch_dtype(lib.ckpt_dtype_parse(via.encode()))


def _rows(stored: Stored, notes: Any, depth: int) -> list[dict[str, Any]]:
    entries = [each for each in stored.entries.values() if each.rank == c.SHARED]
    shapes = [engine_shape(each.dtype, each.shape) for each in entries]
    made = [
        c.Entry(
            name=each.name.encode("utf-8", "surrogateescape"),
            kind=each.kind,
            dtype=each.dtype,
            ndim=len(shape),
            shape=(ctypes.c_int64 * len(shape))(*shape),
            rank=c.SHARED,
        )
        for each, shape in zip(entries, shapes)
    ]
    held = (c.Entry * len(made))(*made)
    text = json.dumps(notes).encode()
    return take_table(create(lib.ckpt_base_find, text, held, len(held), depth))


def find(
    bases: Iterable[Stored], models: Any, prefix: str, frozen: dict[str, Any]
) -> Iterator[tuple[str, Origin]]:
    """The members of the module at `prefix` that a base has, nearest first. `models` and `frozen`
    are as in a save's notes. Raises InvalidError if a base could hold them in two places."""
    sought = {name: note for name, note in frozen.items() if note.get("base") is not False}
    for depth, stored in enumerate(bases if sought else ()):
        found: dict[str, Origin] = {}
        for row in _rows(stored, {"models": models, "frozen": {prefix: sought}}, depth):
            new = Origin(stored, depth, [], row["misfit"])
            origin = found.setdefault(row["name"][len(prefix) :], new)
            origin.entries.append(stored.entry(c.TENSOR, row["entry"]))
        yield from found.items()
        sought = {name: note for name, note in sought.items() if name not in found}
        if not sought:
            return
