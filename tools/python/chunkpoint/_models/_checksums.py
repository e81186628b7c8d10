"""Checksums of tensors that come out the same however the ranks share them.

The engine sums each rank's part, and the parts' sums add up to the tensor's."""

from __future__ import annotations

import ctypes
import hashlib
import struct
from collections import defaultdict
from typing import Any

from .._engine import _library as c
from .._engine import _tensors
from .._engine._geometry import Geometry, whole
from .._engine._library import check, lib
from .._engine._pieces import Batch
from .._engine._tensors import tensor_sort, torch
from .._ranks._group import Ranks
from .._state import _composites

Sums = tuple[tuple[int, int], ...]  # of each of a rank's parts: which part it is, and its sum
_MASK = (1 << 64) - 1
_ROW = struct.Struct("<3Q")
_WIDTH = 4093  # odd, so that no change of all signs cancels out


def _hash(*key: Any) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest(), "little")


def _parts(tensor: Any) -> list[tuple[Any, str, Any, Geometry]]:
    """What tells each of this rank's parts from the others', its name in a composite tensor, its
    memory and its place."""
    locator, sort = _tensors.Locator(), tensor_sort(type(tensor))
    if not _composites.is_composite(tensor):
        return [((g.boxes, g.flat), "", local, g) for local, g in locator.parts(tensor, sort)]
    shard = locator.dtensor_part(tensor)[1].boxes if sort == "dtensor" else ()
    return [((shard, n), n, part, whole(part.shape)) for n, part in _composites.dense_parts(tensor)]


def _sum(local: Any, geometry: Geometry) -> int:
    if 0 in local.shape:
        return 0
    if not _tensors.is_direct(local) or not local.is_contiguous():
        local = _tensors.host_copy(local).contiguous()
    batch, total = Batch(), ctypes.c_uint64()
    _tensors.add(batch, "", local, geometry, 0, c.SHARED)
    pieces = batch.pieces()
    check(lib.ckpt_pieces_sum(ctypes.byref(total), pieces.ctypes.data, len(pieces)))
    return total.value


def fingerprint(local: Any) -> Any:
    """The sums of its words by rows and by columns, which its own device works out."""
    data = _composites.as_bytes(local)
    start = -data.storage_offset() % 4
    end = start + max(len(data) - start, 0) // (4 * _WIDTH) * 4 * _WIDTH
    words = torch().int32
    grid = (data[start:end] if end > start else data.new_empty(0)).view(words).view(-1, _WIDTH)
    sums = [grid.sum(axis, dtype=words).view(torch().uint8) for axis in (0, 1)]
    return torch().cat([data[:start], data[end:], *sums])


class SumCache:
    """Sums this rank's parts. A device's come to the host only when their fingerprint is new."""

    def __init__(self) -> None:
        self._known: dict[Any, tuple[Any, int]] = {}

    def of(self, name: str, tensor: Any) -> Sums:
        sums = []
        for place, inner, local, geometry in _parts(tensor):
            key = (name, place, local.dtype, geometry.shape, local.device)
            if local.is_meta:
                continue
            mark = None if local.is_cpu else fingerprint(local)
            if (
                mark is None
                or key not in self._known
                or not torch().equal(self._known[key][0], mark)
            ):
                form = _hash(inner, str(local.dtype), geometry.shape) | 1
                self._known[key] = (mark, _sum(local, geometry) * form & _MASK)
            sums.append((_hash(place), self._known[key][1]))
        return tuple(sums)


def _totals(posts: list[bytes]) -> bytes:
    parts: dict[int, dict[int, int]] = defaultdict(dict)
    disputed = set()
    for name, part, own in (row for post in posts for row in _ROW.iter_unpack(post)):
        if parts[name].setdefault(part, own) != own:
            disputed.add(name)
    rows = ((name, name in disputed, sum(own.values()) & _MASK) for name, own in parts.items())
    return b"".join(_ROW.pack(*row) for row in rows)


def totals(ranks: Ranks, sums: dict[Any, Sums]) -> dict[Any, str | None]:
    """Collective. The checksum for each key; None if it has no memory, or its copies differ."""
    ids = {key: _hash(key) for key in sums}
    own = b"".join(_ROW.pack(ids[key], *part) for key, parts in sums.items() for part in parts)
    rows = _ROW.iter_unpack(ranks.reduce(own, _totals))
    found = {name: f"{total:016x}" for name, disputed, total in rows if not disputed}
    return {key: found.get(ids[key]) for key in sums}


def unite(ranks: Ranks, flags: dict[Any, int]) -> dict[Any, int]:
    """Collective. For each key, the bits that any rank has set."""

    def combine(posts: list[bytes]) -> bytes:
        found: dict[int, int] = defaultdict(int)
        for name, _, bits in (row for post in posts for row in _ROW.iter_unpack(post)):
            found[name] |= bits
        return b"".join(_ROW.pack(name, 0, bits) for name, bits in found.items())

    own = b"".join(_ROW.pack(_hash(key), 0, bits) for key, bits in flags.items() if bits)
    found = {name: bits for name, _, bits in _ROW.iter_unpack(ranks.reduce(own, combine))}
    return {key: found.get(_hash(key), 0) for key in flags}
