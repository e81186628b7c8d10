"""Tensors outside host memory.

The engine copies those of one CUDA device itself. The rest go through PyTorch's copies, and so does
everything if the engine has no GPU module. CUDA is used only once a tensor shows that it is up."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

from .._errors import CheckpointWarning
from . import _library as c
from . import _streamed, _tensors
from ._geometry import Geometry
from ._pieces import PACKED, Batch
from ._tensors import torch

COMPACT_BYTES = 256 << 20  # of device memory, for one save's contiguous copies of strided tensors
_LONG_RUN_BYTES = 4096  # below this, the engine spends its time starting copies
Defers = Callable[[str, Any], bool]  # whether the copy of a named tensor may wait


class Device:
    """A CUDA device, and the stream that is current on it."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.stream = torch().cuda.current_stream(index)

    def current(self) -> Any:
        """A block in which it is the thread's current device, as the engine needs."""
        return torch().cuda.device(self.index)


@cache
def engine_has_cuda() -> bool:
    """Gives a notice if not, once."""
    status = c.lib.ckpt_device_check()
    if status != 0:
        notice = (
            f"GPU tensors go through PyTorch's own copies, which is slower: {c.failure(status)}"
        )
        warnings.warn(notice, CheckpointWarning, stacklevel=2)
    return bool(status == 0)


def is_cuda(local: Any) -> bool:
    """Whether the engine might use its memory. ROCm's tensors also call themselves CUDA."""
    if not getattr(local, "is_cuda", False) or torch().version.hip:
        return False
    if _tensors.dtype_code(local.dtype) == PACKED and not local.is_contiguous():
        return False
    return local.numel() > 0 and not (local.is_neg() or local.is_conj())


def choose(tensors: Iterable[Any], fixed: int | None) -> Device | None:
    """The device that the engine is to use for these CUDA tensors: `fixed`, if the run's
    communicator is tied to one, or else the one that holds most."""
    if fixed is not None:
        return Device(fixed)
    held: Counter[int] = Counter()
    for tensor in tensors:
        held[tensor.get_device()] += tensor.nbytes
    return Device(held.most_common(1)[0][0]) if held and engine_has_cuda() else None


def _unbroken(axes: Iterable[tuple[int, int]]) -> int:
    """How many elements lie side by side, over these strides and sizes from the innermost."""
    run = 1
    for stride, size in axes:
        if size > 1 and stride != run:
            break
        run *= size
    return run


def has_long_runs(local: Any) -> bool:
    if local.is_contiguous():
        return True
    run = _unbroken(zip(reversed(local.stride()), reversed(local.shape)))
    return bool(run * local.element_size() >= _LONG_RUN_BYTES)


class _Waiting(NamedTuple):
    name: str
    local: Any
    geometry: Geometry
    flags: int
    rank: int


class Outbound:
    """Adds a save's tensors to its batch. CUDA tensors wait until all of them are known."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._waiting: list[_Waiting] = []
        self._room = COMPACT_BYTES
        self._streamed: dict[Any, Any] = {}  # a tensor of each device that has such

    def add(self, name: str, local: Any, geometry: Geometry, flags: int, rank: int) -> None:
        """For memory that is not `is_direct`."""
        if is_cuda(local) and _tensors.dtype_code(local.dtype):
            self._waiting.append(_Waiting(name, local, geometry, flags, rank))
        else:
            self._add_by_torch(name, local, geometry, flags, rank)

    def _add_by_torch(
        self, name: str, local: Any, geometry: Geometry, flags: int, rank: int
    ) -> None:
        """Only CUDA and ROCm are known to allow copies from other threads."""
        if getattr(local, "is_cuda", False) and local.numel() > 0:
            self._streamed[local.device] = local
            _streamed.add(self._batch, name, local, geometry, flags, rank)
        else:
            _tensors.add(self._batch, name, _tensors.host_copy(local), geometry, flags, rank)

    def finish(self, fixed: int | None = None, chooser: Callable[[], Defers] | None = None) -> None:
        """`chooser` is for the deferred wait, and is called only if there is a use for it."""
        waiting, self._waiting = self._waiting, []
        batch = self._batch
        batch.device = device = choose((each.local for each in waiting), fixed)
        defers = chooser() if chooser and device else None
        for name, local, geometry, flags, rank in waiting:
            ready = self._compact(local) if device and local.get_device() == device.index else None
            if device is None or ready is None:
                self._add_by_torch(name, local, geometry, flags, rank)
                continue
            # The allocator hands freed memory straight back to the stream that it came from. This
            # holds it back for our stream, which waits for the copy, and so it also covers a
            # storage that is resized to nothing while it is still referenced.
            ready.record_stream(device.stream)
            # A module's buffers have LOWEST_RANK, and a forward pass may change them.
            may_wait = ready is local and not flags & c.PIECE_LOWEST_RANK
            deferred = c.PIECE_DEFERRED if defers and may_wait and defers(name, local) else 0
            _tensors.add(batch, name, ready, geometry, flags | c.PIECE_DEVICE | deferred, rank)
        while self._streamed:
            _streamed.await_stream(self._streamed.popitem()[1])

    def _compact(self, local: Any) -> Any:
        """What the engine is to read, or None if PyTorch's copy is the better way."""
        if has_long_runs(local):
            return local
        if local.nbytes <= self._room:
            try:
                compact = local.detach().contiguous()
            except torch().cuda.OutOfMemoryError:
                self._room = 0
            else:
                self._room -= local.nbytes
                return compact
        # PyTorch copies a permuted tensor as it lies, but needs device memory to close any gaps.
        is_dense = _unbroken(sorted(zip(local.stride(), local.shape))) == local.numel()
        return None if is_dense else local
