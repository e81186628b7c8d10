"""The reading that a load has planned: values first, so that they can be checked, then tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from . import _devices, _files, _tensors
from . import _library as c
from ._geometry import Geometry
from ._handles import Entry, Stored
from ._pieces import Batch

DETOUR_BYTES = 128 << 20  # how much is held on its way to a cast, a device or a strided tensor
Decode = Callable[[bytearray], Any]


class Transfer:
    def __init__(self) -> None:
        self._values: dict[Stored, list[tuple[Entry, Decode, list[Any]]]] = defaultdict(list)
        self._direct: dict[Stored, Batch] = defaultdict(Batch)
        self._detours: dict[Stored, list[tuple[Entry, _tensors.Detour]]] = defaultdict(list)
        self._cuda: dict[Stored, list[tuple[Entry, Any, Geometry, _tensors.Detour]]]
        self._cuda = defaultdict(list)
        self._files: list[tuple[Stored, Entry, Path]] = []
        self._early: Transfer | None = None
        self._is_early = False
        self._steps: list[Callable[[], Any]] = []
        self.devices: set[Any] = set()  # of the tensors that it fills
        self.set_aside: list[Path] = []

    @contextmanager
    def early(self) -> Iterator[None]:
        """For new tensors that the checks need, which are then read with the values."""
        self._early = self._early or Transfer()
        outer, self._is_early = self._is_early, True
        try:
            yield
        finally:
            self._is_early = outer

    def once_read(self, make: Callable[[], Any]) -> Callable[[], Any]:
        """Calls `make` at the end of read_values. Returns a function that gives its result."""
        result: list[Any] = []
        self._steps.append(lambda: result.append(make()))
        return lambda: result[0]

    def value(self, stored: Stored, entry: Entry, decode: Decode) -> Callable[[], Any]:
        """Returns a function that gives the value, once read_values has run."""
        result: list[Any] = []
        self._values[stored].append((entry, decode, result))
        return lambda: result[0]

    def tensor(self, stored: Stored, entry: Entry, local: Any, geometry: Geometry) -> None:
        if self._is_early and self._early:
            self._early.tensor(stored, entry, local, geometry)
            return
        direct = _tensors.is_direct(local)
        _tensors.check_writable(local)
        if not direct and hasattr(local, "is_cpu"):
            self.devices.add(local.device)
        if direct and _tensors.dtype_code(local.dtype) == entry.dtype:
            _tensors.add(self._direct[stored], entry.name, local, geometry, 0, entry.rank)
            return
        detour = _tensors.Detour(local, geometry, entry.dtype)
        if _devices.is_cuda(local):
            self._cuda[stored].append((entry, local, geometry, detour))
        else:
            self._detours[stored].append((entry, detour))

    def _place_cuda(self, stored: Stored) -> None:
        """Now that all are known: straight to the device, by way of it, or by way of the host."""
        wanted, batch = self._cuda.pop(stored), self._direct[stored]
        tensors = () if stored.is_host_only else (each[1] for each in wanted)
        batch.device = device = _devices.choose(tensors, stored.device)
        for entry, local, geometry, detour in wanted:
            near = device is not None and local.get_device() == device.index
            same = _tensors.dtype_code(local.dtype) == entry.dtype
            if near and same and _devices.has_long_runs(local):
                _tensors.add(batch, entry.name, local, geometry, c.PIECE_DEVICE, entry.rank)
            else:
                detour.on_device = near and detour.size <= DETOUR_BYTES
                self._detours[stored].append((entry, detour))

    def file(self, stored: Stored, entry: Entry, path: Path) -> None:
        self._files.append((stored, entry, path))

    def read_values(self) -> None:
        """Those that have been planned since it was last called."""
        values, self._values = self._values, defaultdict(list)
        for stored, wanted in values.items():
            blobs = stored.read(entry for entry, _, _ in wanted)
            for (_, decode, result), blob in zip(wanted, blobs):
                result.append(decode(blob))
        early, self._early = self._early, None
        if early:
            early.read_data()
            self.devices |= early.devices
        while self._steps:
            self._steps.pop(0)()

    def prefetch(self) -> None:
        """Fetches and checks all that read_data will need, and changes nothing."""
        for stored in list(self._cuda):
            self._place_cuda(stored)
        for stored, batch in self._direct.items():
            stored.prefetch(batch)
        for stored, detours in self._detours.items():
            for _, detour in detours:
                detour.starts_blank = True
            _read_in_waves(stored, detours, self._direct[stored].device, prefetches=True)
        files: dict[Stored, Batch] = defaultdict(Batch)
        for stored, entry, path in self._files:  # nothing passes through the streams
            stream = _files.stream(path, writing=False)
            files[stored].add_stream(entry.name, entry.size, stream, entry.rank)
        for stored, batch in files.items():
            stored.prefetch(batch)

    def read_data(self) -> None:
        drafts: list[tuple[Path, Path]] = []
        for stored in list(self._cuda):
            self._place_cuda(stored)
        try:
            for stored, entry, path in self._files:
                drafts.append((_files.draft_of(path), path))
                stream = _files.stream(drafts[-1][0], writing=True)
                self._direct[stored].add_stream(entry.name, entry.size, stream, entry.rank)
            for stored, batch in self._direct.items():
                stored.fill(batch)
            for stored, detours in self._detours.items():
                _read_in_waves(stored, detours, self._direct[stored].device)
            self.set_aside += filter(None, [_files.put_back(*each) for each in drafts])
        finally:
            for draft, _ in drafts:
                draft.unlink(missing_ok=True)


def _read_in_waves(
    stored: Stored,
    detours: list[tuple[Entry, _tensors.Detour]],
    device: _devices.Device | None,
    prefetches: bool = False,
) -> None:
    batch, begun, size = Batch(), [], 0
    for index, (entry, detour) in enumerate(detours, 1):
        detour.begin(batch, entry.name, entry.rank)
        begun.append(detour)
        size += detour.size
        if size >= DETOUR_BYTES or index == len(detours):
            batch.device = device
            (stored.prefetch if prefetches else stored.fill)(batch)
            for each in begun:
                each.end(is_filled=not prefetches)
            batch, begun, size = Batch(), [], 0
