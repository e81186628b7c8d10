"""GPU tensors that the engine cannot read, which PyTorch copies for it a chunk at a time. So they
take no host memory beside the engine's own, and keep within `staging_bytes`."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from typing import Any

from . import _library as c
from . import _tensors
from ._geometry import Geometry
from ._pieces import PACKED, Batch, layout_of
from ._signals import callback


def _stretches(local: Any, first: int, count: int) -> Iterator[Any]:
    """Views that have those of its elements, in row-major order."""
    if local.is_contiguous() or local.ndim == 1:
        yield local.reshape(-1)[first : first + count]
        return
    size = local.numel() // len(local)
    while count > 0:
        row, skipped = divmod(first, size)
        whole_rows = 0 if skipped else count // size
        taken = whole_rows * size or min(count, size - skipped)
        yield from (
            [local[row : row + whole_rows]]
            if whole_rows
            else _stretches(local[row], skipped, taken)
        )
        first, count = first + taken, count - taken


def _reader(local: Any) -> Any:
    @callback
    def read(_: Any, offset: int, address: int, size: int) -> int:
        try:
            first, skipped = divmod(offset, local.element_size())
            for view in _stretches(local, first, -(-(skipped + size) // local.element_size())):
                copy = _tensors.host_copy(view).contiguous()
                taken = min(copy.nbytes - skipped, size)
                ctypes.memmove(address, copy.data_ptr() + skipped, taken)
                address, size, skipped = address + taken, size - taken, 0
        except BaseException as cause:
            return c.report(cause)
        return 0

    return c.StreamFn(read)


def await_stream(local: Any) -> None:
    """The engine's threads have other streams than the caller, whose work must be done first."""
    _tensors.host_copy(local[(slice(1),) * local.ndim])


def add(batch: Batch, name: str, local: Any, geometry: Geometry, flags: int, rank: int) -> None:
    code, local = _tensors.dtype_code(local.dtype), local.detach()
    local = local.view(_tensors.torch().uint8) if code == PACKED else local
    parts = [(local, geometry)]
    if geometry.boxes:
        parts = [
            (
                local[tuple(slice(at, at + size) for at, size in zip(box.start, box.extent))],
                Geometry(geometry.shape, (box,)),
            )
            for box in geometry.boxes
        ]
    for view, place in parts:
        batch.add_streamed(name, layout_of(place, code, None, c.TENSOR), _reader(view), flags, rank)
