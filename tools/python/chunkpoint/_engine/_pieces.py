"""Arrays of ckpt_piece, put together from cached rows with a few NumPy operations.

Only what follows from shapes is cached. Names and data pointers are filled in for every batch."""

from __future__ import annotations

import ctypes
from contextlib import nullcontext
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from .._errors import InvalidError
from . import _library as c
from ._geometry import CACHED, Box, Geometry, Shape, whole

if TYPE_CHECKING:
    from ._devices import Device

_ROW = np.dtype(c.Piece)
_U8 = c.lib.ckpt_dtype_parse(b"U8")
# The engine counts FP4 values, as safetensors does. This package counts pairs, as PyTorch does.
PACKED = c.lib.ckpt_dtype_parse(b"F4")


def engine_shape(dtype: int, sizes: Shape) -> Shape:
    return (*sizes[:-1], 2 * sizes[-1]) if dtype == PACKED and sizes else tuple(sizes)


def _unpacked(geometry: Geometry) -> Geometry:
    doubled = partial(engine_shape, PACKED)
    if len(geometry.boxes) > 1:
        raise InvalidError("a strided shard of FP4 is not supported")
    boxes = [Box(doubled(box.offset), doubled(box.extent), box.start) for box in geometry.boxes]
    flat = geometry.flat and (2 * geometry.flat[0], 2 * geometry.flat[1])
    return Geometry(doubled(geometry.shape), tuple(boxes), flat)


class Layout:
    """The rows for one block of memory. Each row's `data` is an offset into the block."""

    def __init__(self, geometry: Geometry, dtype: int, strides: Shape | None, kind: int) -> None:
        self._numbers: list[Any] = []
        if dtype == PACKED:
            geometry, strides = _unpacked(geometry), None
        row = c.Piece(kind=kind, dtype=dtype, ndim=len(geometry.shape))
        row.shape = self._address(geometry.shape)
        row.strides = self._address(strides) if strides else None
        if geometry.flat:
            row.flags = c.PIECE_FLAT
            row.first, row.count = geometry.flat
        rows = []
        for box in geometry.boxes:
            row.offset, row.extent = self._address(box.offset), self._address(box.extent)
            elements = sum(start * stride for start, stride in zip(box.start, strides or ()))
            row.data = elements * c.lib.ckpt_dtype_bits(dtype) // 8
            rows.append(bytes(row))
        self.rows = b"".join(rows) or bytes(row)
        self.count = len(rows) or 1

    def _address(self, numbers: Shape) -> int:
        self._numbers.append((ctypes.c_int64 * max(len(numbers), 1))(*numbers))
        return ctypes.addressof(self._numbers[-1])


layout_of = lru_cache(CACHED)(Layout)


class Batch:
    """Pieces for one save or load. It keeps their memory alive."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.device: Device | None = None  # that of the pieces with PIECE_DEVICE
        self._layouts: list[Layout] = []
        self._numbers: list[int] = []  # for each name: address, flags and rank
        self._streams: dict[int, int] = {}
        self._alive: list[Any] = []

    def add(
        self, name: str, layout: Layout, address: int, owner: Any, flags: int, rank: int
    ) -> None:
        """`rank` is whose entry it is, or SHARED."""
        self.names.append(name)
        self._layouts.append(layout)
        self._numbers += (address, flags, rank)
        self._alive.append(owner)

    def add_bytes(
        self, name: str, data: bytes | bytearray, rank: int = c.SHARED, kind: int = c.BLOB
    ) -> None:
        memory = np.frombuffer(data, np.uint8)
        layout = layout_of(whole((len(data),)), _U8, None, kind)
        self.add(name, layout, memory.ctypes.data, memory, 0, rank)

    def add_stream(self, name: str, size: int, stream: Any, rank: int) -> None:
        """A file whose bytes pass through a StreamFn."""
        self.add_streamed(name, layout_of(whole((size,)), _U8, None, c.FILE), stream, 0, rank)

    def add_streamed(self, name: str, layout: Layout, stream: Any, flags: int, rank: int) -> None:
        """The layout has one row, and no strides."""
        self._streams[len(self.names)] = ctypes.cast(stream, ctypes.c_void_p).value or 0
        self.add(name, layout, 0, stream, flags, rank)

    def on_device(self) -> Any:
        """A block for the engine's calls that take the pieces."""
        return self.device.current() if self.device else nullcontext()

    def _name_addresses(self) -> Any:
        try:
            joined = "\0".join([*self.names, ""]).encode("utf-8", "surrogateescape")
        except UnicodeEncodeError:
            joined = b""
        text = np.frombuffer(joined, np.uint8)
        ends = np.flatnonzero(text == 0)
        if len(ends) != len(self.names):
            for name in self.names:
                c.text(name, "a name in the state")
            raise InvalidError("a name in the state is not text")
        self._alive.append(text)
        return np.concatenate(([0], ends[:-1] + 1))[: len(ends)] + text.ctypes.data

    def pieces(self) -> Any:
        """The ckpt_piece array, which is valid for as long as the batch."""
        rows = np.frombuffer(bytearray().join([each.rows for each in self._layouts]), _ROW)
        counts = np.array([each.count for each in self._layouts], np.intp)
        numbers = np.array(self._numbers, np.int64).reshape(-1, 3)
        address, flags, rank = np.repeat(numbers, counts, axis=0).T
        rows["name"] = np.repeat(self._name_addresses(), counts)
        rows["data"] += address.astype(np.uintp)
        rows["flags"] |= (flags | (rank != c.SHARED) * c.PIECE_PER_RANK).astype(np.uint32)
        rows["rank"] = np.maximum(rank, 0)
        if self.device:
            rows["device_stream"][flags & c.PIECE_DEVICE != 0] = self.device.stream.cuda_stream
        last_rows = np.cumsum(counts) - 1
        for index, stream in self._streams.items():
            rows["stream"][last_rows[index]] = stream
        return rows
