"""A folder that torch.distributed.checkpoint wrote, as the state that was saved.

Its .metadata is a pickle that says where each item lies in the .distcp files. An item is a whole
torch.save archive: of one shard of a tensor, or of another value."""

from __future__ import annotations

import io
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from typing import IO, Any, NamedTuple, cast

import numpy as np
import torch

from . import _mapped, _pickles
from ._errors import InvalidError
from ._mapped import Block, File, Pages
from ._pickles import Record, reading
from ._tensors import dtype_code

_DCP = "torch.distributed.checkpoint."
_RECORDS = {
    *(
        f"{_DCP}metadata.{name}"
        for name in (
            *("Metadata", "MetadataIndex", "StorageMeta", "BytesStorageMetadata"),
            *("TensorStorageMetadata", "ChunkStorageMetadata", "TensorProperties"),
            "_MEM_FORMAT_ENCODING",
        )
    ),
    f"{_DCP}filesystem._StorageInfo",
    "torch.distributed._shard.sharded_tensor.metadata.TensorProperties",  # before PyTorch 2.3
    "torch.distributed._shard.sharded_tensor.metadata.MEM_FORMAT_ENCODING",
    "torch.serialization._get_layout",
    "builtins.getattr",  # how early releases of Python 3.11 pickle an enum's member
    *(f"pathlib{inner}.{kind}Path" for inner in ("", "._local") for kind in ("Posix", "Windows")),
}
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip member: the sizes of its name and its padding
_TOUCHED_BYTES = 1 << 20  # what looking into an archive may bring in, with the kernel's read-ahead


class Deferred(NamedTuple):
    """A value that is unpickled only if it is wanted."""

    get: Callable[[], Any]


def _stand_in(allow_pickle: bool, module: str, name: str) -> Any:
    path = f"{module}.{name}"
    if path in _RECORDS:
        return Record
    if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
        return vars(torch)[name]
    known = {"torch.Size": tuple, "collections.OrderedDict": OrderedDict}.get(path)
    return known or (resolve_name(f"{module}:{name}") if allow_pickle else None)


class _Window(io.RawIOBase):
    """An array of bytes as a file, without a copy."""

    def __init__(self, memory: Any) -> None:
        self._memory, self._at = memory, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, len(self._memory))[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        part = self._memory[self._at : self._at + len(target)]
        target[: len(part)] = part.data
        self._at += len(part)
        return len(part)


def _window(memory: Any) -> IO[bytes]:
    return cast("IO[bytes]", _Window(memory))


class _Folder:
    def __init__(self, files: dict[str, File], pages: Pages, allow_pickle: bool) -> None:
        self._files, self._pages, self._allow_pickle = files, pages, allow_pickle
        self._mapped: dict[str, Any] = {}

    def file_of(self, place: Any, metadata: File) -> File:
        name = place["relative_path"]
        if name not in self._files:
            raise InvalidError(f"{metadata.label} names {name}, which is missing")
        if extensions := place.get("transform_descriptors"):
            raise InvalidError(
                f"{metadata.label} needs the extension {extensions[0]}, which is not supported"
            )
        return self._files[name]

    def _bytes(self, file: File, place: Any) -> Any:
        if file.label not in self._mapped:
            with reading(file.label), open(file.path, "rb") as opened:
                size = opened.seek(0, io.SEEK_END)
                # Python's own mmap would hold a descriptor for each of a thousand ranks' files.
                path = f"/proc/self/fd/{opened.fileno()}"
                memory = torch.from_file(path, False, size, dtype=torch.uint8).numpy()
            self._pages.add(memory.ctypes.data, size, memory)
            self._mapped[file.label] = memory
        file.check()
        memory = self._mapped[file.label][place["offset"] :][: place["length"]]
        if len(memory) != place["length"]:
            raise InvalidError(f"{file.label} is truncated")
        self._pages.count(min(len(memory), _TOUCHED_BYTES))
        return memory

    def value(self, name: str, file: File, place: Any) -> Any:
        label = f'"{name}" in {file.label}'
        return _pickles.load(_window(self._bytes(file, place)), label, self._allow_pickle)

    def shard(self, name: str, file: File, place: Any, dtype: Any, extent: Any) -> Any:
        """PyTorch maps only whole files, so it is asked for the strides alone."""
        label, memory = f'"{name}" in {file.label}', self._bytes(file, place)
        described = _pickles.load(_window(memory), label, False, map_location="meta")
        with reading(label):
            archive = zipfile.ZipFile(_window(memory))
            (member,) = [each for each in archive.infolist() if "/data/" in each.filename]
            orders = [archive.read(n) for n in archive.namelist() if n.endswith("/byteorder")]
            if member.compress_type != zipfile.ZIP_STORED or b"big" in orders:
                raise InvalidError(f"{label} is compressed or big-endian, which is not supported")
            if (described.dtype, tuple(described.shape)) != (dtype, extent):
                raise InvalidError(f"{label} is not the shard that .metadata describes")
            start = member.header_offset + _LOCAL_HEADER.size
            start += sum(_LOCAL_HEADER.unpack_from(memory, member.header_offset))
            size = dtype.itemsize
            return np.ndarray(
                extent,
                _mapped.element(size),
                memory[start : start + member.file_size],
                described.storage_offset() * size,
                [stride * size for stride in described.stride()],
            )


class _Item(NamedTuple):
    path: tuple[Any, ...]
    described: Any  # None for a value
    places: dict[Any, tuple[File, Any]]  # by a shard's offset
    extents: dict[Any, Any]


def _read_metadata(items: dict[str, _Item], folder: _Folder, file: File, allow: bool) -> None:
    with open(file.path, "rb") as opened, reading(file.label):
        metadata = _pickles.Restricted(opened, file.label, partial(_stand_in, allow)).load().state
        paths = metadata.get("planner_data")
        paths = paths if isinstance(paths, dict) else {}
        for name, record in metadata["state_dict_metadata"].items():
            path = tuple(paths.get(name, (name,)))
            item = items.setdefault(name, _Item(path, record.state or None, {}, {}))
            for chunk in record.state["chunks"] if record.state else ():
                item.extents[chunk.state["offsets"]] = chunk.state["sizes"]
        for index, place in metadata["storage_data"].items():
            found = (folder.file_of(place.state, file), place.state)
            items[index.state["fqn"]].places.setdefault(index.state.get("offset"), found)


def _leaf(name: str, item: _Item, folder: _Folder, pages: Pages) -> Any:
    if item.described is None:
        return Deferred(partial(folder.value, name, *next(iter(item.places.values()))))
    properties = item.described["properties"].state
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    if not dtype_code(dtype):
        raise InvalidError(f'"{name}": the dtype {dtype} is not supported')
    blocks = []
    for offset, extent in item.extents.items():
        if 0 not in extent:
            file, place = item.places[offset]
            locate = partial(folder.shard, name, file, place, dtype, extent)
            blocks.append(Block(file, offset, extent, locate))
    return _mapped.Tensor(dtype_code(dtype), item.described["size"], blocks, pages)


def _rebuilt(node: Any) -> Any:
    """DCP writes a list's positions as numbers, and every key of a dict as text."""
    if type(node) is not dict:
        return node
    node = {key: _rebuilt(value) for key, value in node.items()}
    if node and node.keys() == set(range(len(node))):
        return [node[index] for index in range(len(node))]
    if "param_groups" in node:
        # An optimizer would silently drop the state of a parameter "0", and needs an empty one.
        state = node.setdefault("state", {})
        if type(state) is dict and all(str(key).isdecimal() for key in state):
            node["state"] = {int(key): value for key, value in state.items()}
    return node


def read(metadata: list[File], files: dict[str, File], pages: Pages, allow_pickle: bool) -> Any:
    """A tree over _mapped.Tensor and Deferred. `files` are the .distcp files by name."""
    folder = _Folder(files, pages, allow_pickle)
    items: dict[str, _Item] = {}
    for file in metadata:
        _read_metadata(items, folder, file, allow_pickle)
    root: dict[Any, Any] = {}
    with reading(metadata[0].label):
        for name, item in items.items():
            node = root
            for key in item.path[:-1]:
                node = node.setdefault(key, {})
            node[item.path[-1]] = _leaf(name, item, folder, pages)
        return _rebuilt(root)
