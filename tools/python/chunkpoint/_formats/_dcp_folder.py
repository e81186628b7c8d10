"""A folder that torch.distributed.checkpoint wrote, as the state that was saved.

Its .metadata is a pickle that says where each item lies in the .distcp files. An item is a whole
torch.save archive: of one shard of a tensor, or of another value."""

from __future__ import annotations

import io
import math
import re
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from functools import cache, partial
from pkgutil import resolve_name
from typing import IO, Any, NamedTuple, cast

import numpy as np
import torch

from .._engine._geometry import Shape
from .._engine._tensors import dtype_code
from .._errors import InvalidError
from .._load import _mapped
from .._load._mapped import Block, File, Pages
from . import _unpickle
from ._unpickle import Record, reading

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
# An archive starts with its pickle, which starts with the function that makes the tensor.
_NOT_DENSE = re.compile(rb"_rebuild_(wrapper_subclass|sparse|qtensor|nested)")
_START_BYTES = 256
_MOST_OVERHEAD_BYTES = 2048  # of an archive of one dense tensor
_OWN_FIELDS = ("state_dict_metadata", "storage_data", "storage_meta", "version")


class Deferred:
    """A value that is unpickled only if it is wanted."""

    def __init__(self, get: Callable[[], Any]) -> None:
        self.get = cache(get)


class Shards:
    """A tensor whose shards, by their offsets, are not all dense."""

    def __init__(self, shape: Shape, shards: dict[Shape, Any]) -> None:
        self.shape, self.shards = shape, shards


class Item:
    """One of those, or a _mapped.Tensor, with its key and the number of its folder."""

    def __init__(self, key: str, folder: int, value: Any) -> None:
        self.key, self.folder, self.value = key, folder, value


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
        return _unpickle.load(_window(self._bytes(file, place)), label, self._allow_pickle)

    def is_dense(self, file: File, place: Any) -> bool:
        return not _NOT_DENSE.search(self._bytes(file, place)[:_START_BYTES].tobytes())

    def shard(self, name: str, file: File, place: Any, dtype: Any, extent: Any) -> Any:
        """PyTorch maps only whole files, so it is asked for the strides alone."""
        label, memory = f'"{name}" in {file.label}', self._bytes(file, place)
        described = _unpickle.load(_window(memory), label, False, map_location="meta")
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


def _read_metadata(items: dict[str, _Item], folder: _Folder, file: File, allow: bool) -> Any:
    """Returns what it says besides where the items are."""
    with open(file.path, "rb") as opened, reading(file.label):
        metadata = _unpickle.Restricted(opened, file.label, partial(_stand_in, allow)).load().state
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
    return {name: each for name, each in metadata.items() if name not in _OWN_FIELDS}


def _are_dense(item: _Item, folder: _Folder, dtype: Any, is_remote: bool) -> bool:
    """The .metadata describes a subclass as it does any tensor, so the shards must tell. A remote
    file is fetched for that only if a shard's length is not that of a dense one."""
    sizes = {at: math.prod(extent) * dtype.itemsize for at, extent in item.extents.items()}
    held = [(item.places[at], size) for at, size in sizes.items() if size]
    odd = [at for at, size in held if not 0 <= at[1]["length"] - size <= _MOST_OVERHEAD_BYTES]
    first = [] if is_remote else [at for at, _ in held[:1]]
    return bool(dtype_code(dtype)) and all(folder.is_dense(*at) for at in (*first, *odd))


def _leaf(name: str, item: _Item, folder: _Folder, pages: Pages, is_remote: bool) -> Any:
    if item.described is None:
        return Deferred(partial(folder.value, name, *next(iter(item.places.values()))))
    properties = item.described["properties"].state
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    try:
        is_dense = _are_dense(item, folder, dtype, is_remote)
    except InvalidError:  # the damage shows again if the tensor is wanted
        is_dense = bool(dtype_code(dtype))
    if not is_dense:
        held = (at for at, extent in item.extents.items() if 0 not in extent)
        shards = {at: Deferred(partial(folder.value, name, *item.places[at])) for at in held}
        return Shards(item.described["size"], shards)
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


def read(
    metadata: list[File],
    files: dict[str, File],
    pages: Pages,
    allow_pickle: bool,
    number: int,
    is_remote: bool,
) -> tuple[Any, dict[str, Any]]:
    """A tree of Items, and the other attributes of its Metadata. `files` are the .distcp files by
    name."""
    folder = _Folder(files, pages, allow_pickle)
    items: dict[str, _Item] = {}
    facts: dict[str, Any] = {}
    for file in metadata:
        for name, each in _read_metadata(items, folder, file, allow_pickle).items():
            joins = type(each) is dict and type(facts.get(name)) is dict
            facts[name] = {**facts[name], **each} if joins else each
    paths = [item.path for item in items.values()]
    root: dict[Any, Any] = {}
    with reading(metadata[0].label):
        # A planner of one's own may give paths that make no tree.
        parents = {path[:size] for path in paths for size in range(len(path))}
        is_tree = len(set(paths)) == len(paths) and parents.isdisjoint(paths)
        for name, item in items.items():
            node, path = root, item.path if is_tree else (name,)
            for key in path[:-1]:
                node = node.setdefault(key, {})
            node[path[-1]] = Item(name, number, _leaf(name, item, folder, pages, is_remote))
        return _rebuilt(root), facts
