"""Tensors in memory-mapped files, copied out a slab at a time.

Pages that have been read count as this process's memory until they are given back."""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .._engine._geometry import Shape
from .._errors import ConflictError, InvalidError

SLAB_BYTES = 32 << 20
RESIDENT_BYTES = 128 << 20  # read between two releases

_libc = ctypes.CDLL(None)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def _version(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


class File:
    """A file whose bytes must stay as they are. `fetch` gives its local path."""

    def __init__(self, label: str, fetch: Callable[[], str]) -> None:
        self.label = label
        self._fetch = fetch
        self._found: tuple[str, tuple[int, int]] | None = None

    @property
    def path(self) -> str:
        if self._found is None:
            path = self._fetch()
            self._found = (path, _version(path))
        return self._found[0]

    def check(self) -> None:
        if self._found and _version(self._found[0]) != self._found[1]:
            raise ConflictError(
                f"{self.label} changed while it was being read: try again once it is whole"
            )


class Pages:
    """The mappings of one load or import."""

    def __init__(self) -> None:
        self._ranges: list[tuple[int, int]] = []
        self._owners: list[Any] = []
        self._read = 0
        self._lock = threading.Lock()

    def add(self, start: int, size: int, owner: Any) -> None:
        """`owner` keeps the range mapped. Anything else that came to lie there would be wiped."""
        self._owners.append(owner)
        self._ranges.append((start, size))

    def discover(self, tensors: Sequence[Any]) -> None:
        """Adds the mappings that torch.load made for these. It leaves out one that has been written
        to, as by a swap of bytes, since giving its pages back would undo that."""
        storages = sorted((each.untyped_storage() for each in tensors), key=lambda s: s.data_ptr())
        addresses = np.array([each.data_ptr() for each in storages], np.uint64)
        found = None
        with open("/proc/self/smaps", "rb") as regions:
            for fields in map(bytes.split, regions):
                if not fields[0].endswith(b":"):
                    start, end = (int(digits, 16) for digits in fields[0].split(b"-"))
                    first, last = addresses.searchsorted(np.array([start, end], np.uint64))
                    is_file = fields[4] != b"0"
                    found = (start, end - start, storages[first:last]) if is_file else None
                elif found and found[2] and fields[:2] == [b"Anonymous:", b"0"]:
                    self.add(*found)

    def count(self, size: int) -> None:
        """Notes that so many bytes were read."""
        with self._lock:
            self._read += size
            if self._read >= RESIDENT_BYTES:
                self._read = 0
                for start, length in self._ranges:
                    _libc.madvise(start, length, mmap.MADV_DONTNEED)


def element(size: int) -> Any:
    """A dtype that copies elements of this size bit for bit."""
    return np.dtype(f"u{size}" if size <= 8 else f"V{size}")


class _Memory:
    def __init__(self, interface: dict[str, Any], owner: Any) -> None:
        self.__array_interface__ = interface
        self._owner = owner


def view(address: int, size: int, shape: Shape, strides: Shape | None, owner: Any = None) -> Any:
    """An array over memory that is somebody else's. `strides` count elements of `size` bytes."""
    interface = {
        "version": 3,
        "data": (address, False),
        "typestr": element(size).str,
        "shape": tuple(shape),
        "strides": tuple(stride * size for stride in strides) if strides else None,
    }
    return np.asarray(_Memory(interface, owner))


def flat_boxes(shape: Shape, first: int, count: int) -> Iterator[tuple[Shape, Shape]]:
    """The offsets and extents of the few boxes that make up a range of a flattened tensor."""
    end = first + count
    sizes = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if not shape and count:
        yield (), ()
    while shape and first < end:
        offset = tuple(first // size % length for size, length in zip(sizes, shape))
        axis = next(a for a, size in enumerate(sizes) if first % size == 0 and first + size <= end)
        rows = min((end - first) // sizes[axis], shape[axis] - offset[axis])
        yield offset, (*(1,) * axis, rows, *shape[axis + 1 :])
        first += rows * sizes[axis]


class Block:
    """A box of a tensor. `locate` gives its elements as an array, when they are first needed."""

    def __init__(self, file: File, offset: Shape, extent: Shape, locate: Callable[[], Any]) -> None:
        self.file, self.offset, self.extent = file, offset, extent
        self._locate = locate
        self._array: Any = None

    @property
    def array(self) -> Any:
        if self._array is None:
            self._array = self._locate()
        return self._array


class Tensor:
    """A tensor whose blocks may lie in several files. `dtype` is the engine's code."""

    def __init__(self, dtype: int, shape: Shape, blocks: list[Block], pages: Pages) -> None:
        self.dtype, self.shape, self.blocks = dtype, shape, blocks
        self._pages = pages
        rows = (len(blocks), len(shape))
        self._starts = np.array([each.offset for each in blocks], np.int64).reshape(rows)
        self._ends = self._starts + np.array([b.extent for b in blocks], np.int64).reshape(rows)

    def read_box(self, target: Any, offset: Shape) -> None:
        """Fills an array with the box of its own shape at `offset`."""
        origin = np.array(offset, np.int64)
        lows = np.maximum(self._starts, origin)
        highs = np.minimum(self._ends, origin + np.array(target.shape, np.int64))
        filled = 0
        for index in np.flatnonzero((lows < highs).all(axis=1)):
            block, low, high = self.blocks[index], lows[index], highs[index]
            start = self._starts[index]
            source = block.array[(*map(slice, low - start, high - start), ...)]
            self._copy(target[(*map(slice, low - origin, high - origin), ...)], source, block.file)
            filled += source.size
        if filled != target.size:
            raise InvalidError("its saved shards leave gaps, or overlap")

    def read_flat(self, target: Any, first: int) -> None:
        """Fills an array of one dimension from the flattened tensor."""
        at = 0
        for offset, extent in flat_boxes(self.shape, first, len(target)):
            size = math.prod(extent)
            self.read_box(target[at : at + size].reshape(extent), offset)
            at += size

    def _copy(self, target: Any, source: Any, file: File) -> None:
        if source.nbytes > SLAB_BYTES:
            axis = int(np.argmax(np.array(source.strides) * (np.array(source.shape) - 1)))
            axis = axis if source.shape[axis] > 1 else int(np.argmax(source.shape))
            for halves in zip(np.array_split(target, 2, axis), np.array_split(source, 2, axis)):
                self._copy(halves[0], halves[1], file)
            return
        file.check()  # reading past the end of a file that has shrunk would be fatal
        np.copyto(target, source)
        file.check()
        # A narrow column touches all the pages between its rows.
        span = sum((length - 1) * step for length, step in zip(source.shape, source.strides))
        self._pages.count(max(source.nbytes, span))
