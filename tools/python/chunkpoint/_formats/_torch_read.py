"""What PyTorch's own files hold, in the form of a checkpoint: tensors, blobs and the tree that
_tree.py describes. A load reads it like any other, and an import saves it."""

from __future__ import annotations

import ctypes
import math
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, cast

import numpy as np
import torch

from .._engine import _library as c
from .._engine import _tensors
from .._engine._handles import Entry, Stored
from .._engine._pieces import PACKED, Batch, engine_shape
from .._engine._tensors import dtype_code, item_size, tensor_sort
from .._errors import CheckpointWarning, InvalidError, as_errors, label, located
from .._load import _mapped
from .._load._mapped import Block, File, Pages
from .._state import _containers, _labels, _tree, _values
from .._state._composites import is_composite
from .._state._selection import Selection
from .._state._tree import join
from .._state._values import NotPlain
from . import _dcp_folder, _dcp_items, _dcp_values, _unpickle, _zero_folder
from ._composite_nodes import Composites
from ._dcp_folder import Deferred, Item, Shards
from ._zero_folder import Typed

Rows = list[dict[str, Any]]  # of ckpt_weights_pickles


class _Saved:
    """What one torch.save file gave, so that its tensors know their file."""

    def __init__(self, value: Any, file: File) -> None:
        self.value, self.file = value, file


def _as_dict(value: Any, file: File) -> Any:
    if isinstance(value, torch.nn.Module):
        value = _weights_of(value, file.label)
    return value if isinstance(value, dict) else {"value": value}


def _weights_of(module: Any, where: str) -> Any:
    warnings.warn(
        f"{where} is a whole {type(module).__qualname__}: only its state_dict() is taken",
        CheckpointWarning,
        stacklevel=2,
    )
    return module.state_dict()


class PickledState(Stored):
    """`fetch` gives the local path of a row's file. With `saving`, every value is read at once.
    What a `selection` leaves out need not be readable."""

    is_host_only = True

    def __init__(
        self,
        rows: Rows,
        fetch: Callable[[int], str],
        allow_pickle: bool,
        saving: bool = False,
        selection: Selection | None = None,
    ) -> None:
        self.label = rows[0]["root"] + (rows[0]["path"] if len(rows) == 1 else "")
        self.is_model = rows[0]["path"].rpartition("/")[2].startswith("pytorch_model")
        self.entries = {}
        self.tensors: dict[str, _mapped.Tensor] = {}
        self.blobs: dict[str, Callable[[], bytes]] = {}
        self._allow_pickle, self._saving = allow_pickle, saving
        self._selection = selection or Selection()
        self._pages = Pages()
        self._loaded: list[Any] = []  # the tensors that torch.load made
        self._composites = Composites()
        self._first: dict[Any, tuple[str, Any]] = {}  # with its tensor, to keep its memory its own
        self._ties: dict[str, str] = {}
        self._folders: dict[str, Any] = {}  # those of DCP
        files = [File(row["root"] + row["path"], partial(fetch, i)) for i, row in enumerate(rows)]
        root = self._root(rows, files)
        if self._ties:
            root["ties"] = self._ties
        if all(row["format"].startswith("dcp.") for row in rows):
            root.update(dcp=True, dcp_folders=self._folders)
        self._pages.discover(self._loaded)
        for name, blob in (*self._composites.notes(), _tree.tree_blob(root)):
            self._add_blob(name, partial(bytes, blob))

    def _root(self, rows: Rows, files: list[File]) -> Any:
        if rows[0]["format"] == "zero":
            folder = _zero_folder.Folder(files, self._pages, self._allow_pickle)
            self._loaded += folder.loaded
            return self._items("", folder.state, files[0])
        sets: dict[str, list[tuple[Any, File]]] = defaultdict(list)
        for row, file in zip(rows, files):
            sets[row["prefix"]].append((row, file))
        parts: list[tuple[str, Any, File]] = []
        for prefix, members in sets.items():
            if members[0][0]["format"] != "torch.save":
                parts.append((prefix, self._read_dcp(members), members[0][1]))
                continue
            for _, file in members:
                value = _unpickle.load_file(file.path, file.label, self._allow_pickle)
                # A checkpoint's entries need names, but a load can give whatever was saved.
                if len(rows) == 1 and not self._saving and not isinstance(value, dict):
                    return self._node("", value, file)
                parts.append((prefix, _as_dict(value, file), file))
        root = None
        if len(parts) == 1 and _containers.base_of(type(parts[0][1])):
            with suppress(NotPlain), as_errors(""):  # of a dict that only pickle can hold
                root = self._items("", *parts[0][1:])
        # As after any import, the checkpoint's files have no place in the tree.
        return {**(root or self._items("", self._merged(parts), files[0])), "flat": True}

    def _merged(self, parts: list[tuple[str, Any, File]]) -> dict[Any, Any]:
        merged: Any = OrderedDict()
        metadata: Any = OrderedDict()
        for prefix, part, file in parts:
            for key, value in part.items():
                name = f"{prefix}{key}" if prefix else key
                if name in merged:
                    raise InvalidError(f'{self.label}: two of its files hold "{name}"')
                merged[name] = _Saved(value, file)
            versions = getattr(part, "__dict__", {}).get(_values.METADATA)
            if isinstance(versions, dict) and _values.is_plain(versions):
                metadata.update((f"{prefix}{name}", own) for name, own in versions.items())
        if not metadata:
            return dict(merged)
        setattr(merged, _values.METADATA, metadata)
        return cast("dict[Any, Any]", merged)

    def _read_dcp(self, members: list[tuple[Any, File]]) -> Any:
        metadata = [file for row, file in members if row["format"] == "dcp.metadata"]
        by_name = {row["path"].rpartition("/")[2]: file for row, file in members}
        row = members[0][0]
        is_remote = "://" in row["root"] and not self._saving
        state, facts = _dcp_folder.read(
            metadata, by_name, self._pages, self._allow_pickle, len(self._folders), is_remote
        )
        self._folders[row["path"][: row["path"].rfind("/") + 1]] = _dcp_items.encode_facts(facts)
        return state

    def _add(self, entry: Entry) -> None:
        if entry.name in self.tensors or entry.name in self.blobs:
            raise InvalidError(f'two parts of {self.label} have the name "{entry.name}"')
        self.entries[entry.kind, entry.name, entry.rank] = entry

    def _add_blob(self, name: str, make: Callable[[], bytes]) -> None:
        self._add(Entry(name, c.BLOB, c.SHARED, 0, (), 0))
        self.blobs[name] = make

    def _add_tensor(self, name: str, tensor: _mapped.Tensor) -> None:
        size = math.prod(tensor.shape) * item_size(tensor.dtype)
        self._add(Entry(name, c.TENSOR, c.SHARED, tensor.dtype, tensor.shape, size))
        self.tensors[name] = tensor

    def _whole(self, value: Any, file: File) -> _mapped.Tensor:
        code, shape = dtype_code(value.dtype), tuple(value.shape)
        if isinstance(value, np.ndarray):
            locate = partial(value.view, _mapped.element(value.itemsize))
        else:
            value = _tensors.host_copy(value)  # no copy, unless it is negated or conjugated lazily
            self._loaded.append(value)
            memory = (value.data_ptr(), item_size(code), shape, value.stride(), value)
            locate = partial(_mapped.view, *memory)
        block = Block(file, (0,) * len(shape), shape, locate)
        return _mapped.Tensor(code, shape, [block], self._pages)

    def _node(self, path: str, value: Any, file: File) -> Any:
        with as_errors(path):
            _tree.refuse_reserved(path)
            if isinstance(value, _Saved):
                value, file = value.value, value.file
            if isinstance(value, Item):
                return self._item(path, value, file)
            if isinstance(value, Typed):
                return {**self._items(path, value.items, file), **value.fields}
            if isinstance(value, _mapped.Tensor):
                self._note_tie(path, value)
                self._add_tensor(path, value)
                return "tensor"
            if _is_dense(value):
                self._note_tie(path, value)
                self._add_tensor(path, self._whole(value, file))
                return "array" if isinstance(value, np.ndarray) else "tensor"
            if tensor_sort(type(value)) in ("torch", "composite") and not value.is_meta:
                try:
                    parts = self._composites.add(path, None, (), value)
                except InvalidError:  # it is of a sort that only pickle can hold
                    return self._other(path, value, file)
                self._note_tie(path, value)
                return self._composite(path, parts, file)
            return self._other(path, value, file)

    def _note_tie(self, path: str, tensor: Any) -> None:
        """The tied weights of a state dict are two objects over one memory."""
        key: Any = id(tensor)
        if isinstance(tensor, torch.Tensor) and _is_dense(tensor) and tensor.numel():
            lazily = tensor.is_conj(), tensor.is_neg()
            key = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), lazily)
        first = self._first.setdefault(key, (path, tensor))[0]
        if first != path:
            self._ties[path] = first

    def _composite(self, path: str, parts: dict[str, Any], file: File) -> Any:
        for name, part in parts.items():
            self._add_tensor(name, self._whole(part, file))
        return self._composites.nodes[path]

    def _item(self, path: str, item: Item, file: File) -> Any:
        value = item.value
        if isinstance(value, Shards):
            node = self._shards(path, value, file)
        elif isinstance(value, Deferred):
            node = self._deferred(path, value, file)
        else:
            node = self._node(path, value, file)
        node = {**({"type": node} if isinstance(node, str) else node), "item": item.key}
        if isinstance(value, Deferred):
            node["pickled"] = True
        return {**node, "folder": item.folder} if item.folder else node

    def _shards(self, path: str, tensor: Shards, file: File) -> Any:
        if not self._selection.enters(path):
            return "tensor"
        parts: dict[str, Any] = {}
        for offset, shard in tensor.shards.items():
            parts.update(self._composites.add(path, tensor.shape, offset, shard.get()))
        if path not in self._composites.nodes:
            raise InvalidError("its dtype is not supported")
        return self._composite(path, parts, file)

    def _deferred(self, path: str, value: Deferred, file: File) -> Any:
        if self._saving:
            return self._node(path, value.get(), file)
        if self._allow_pickle:
            self._add_blob(path, lambda: _values.pickled(value.get()))
            return "pickle"
        self._add_blob(path, lambda: _dcp_values.from_object(path, value.get(), False))
        return "value"

    def _other(self, path: str, value: Any, file: File) -> Any:
        if tensor_sort(type(value)) in ("dtensor", "sharded"):
            raise InvalidError(f"{file.label} holds only one rank's shard of it")
        if isinstance(value, torch.nn.Module):
            value = _weights_of(value, label(path))
        if (
            isinstance(value, Mapping)
            and not _containers.base_of(type(value))
            and not _values.is_plain(value)
        ):
            value = dict(value)
        try:
            kind, blob = "value", _values.to_blob(_values.encode(value))
        except RecursionError:  # it holds itself
            if not self._allow_pickle:
                raise
            kind, blob = "pickle", _values.pickled(value)
        except NotPlain:
            if _containers.base_of(type(value)):
                try:
                    return self._items(path, value, file)
                except NotPlain:  # in its keys, or its default factory
                    pass
            kind, blob = self._opaque(path, value)
        self._add_blob(path, lambda: blob)
        return kind

    def _opaque(self, path: str, value: Any) -> tuple[str, bytes]:
        """What the weights_only loader takes, such as a meta tensor, stays safe to load."""
        try:
            return "value", _dcp_values.from_object(path, value, False)
        except InvalidError:
            if not self._allow_pickle:
                raise
        return "pickle", _values.pickled(value)

    def _see(self, value: Any) -> Any:
        """What gives names to the parts of a value."""
        if isinstance(value, (_Saved, Item)):
            return self._see(value.value)
        if isinstance(value, Deferred) and self._saving:
            return self._see(value.get())
        return value.state_dict() if isinstance(value, torch.nn.Module) else value

    def _items(self, path: str, container: Any, file: File) -> Any:
        members = _containers.members(container)
        labels = _labels.to_save(members, self._see)
        node = _values.container_node(container, labels)
        node["items"] = {
            name: self._node(join(path, name), members[key], file) for name, key in labels.items()
        }
        return node

    def read(self, entries: Iterable[Entry]) -> list[bytearray]:
        return [bytearray(self.blobs[entry.name]()) for entry in entries]

    def fill(self, batch: Batch) -> None:
        if not batch.names:
            return
        rows = batch.pieces()
        for piece in (c.Piece * len(rows)).from_buffer(rows):
            name = ctypes.string_at(piece.name).decode("utf-8", "surrogateescape")
            with as_errors(name):
                _fill_piece(piece, self.tensors[name])


def _is_dense(value: Any) -> bool:
    sort = tensor_sort(type(value))
    if sort == "torch" and (is_composite(value) or value.is_meta):
        return False
    return sort in ("torch", "numpy") and bool(dtype_code(value.dtype))


def _fill_piece(piece: c.Piece, tensor: _mapped.Tensor) -> None:
    def numbers(address: int | None, count: int = len(tensor.shape)) -> tuple[int, ...]:
        return tuple((ctypes.c_int64 * count).from_address(address)) if address else ()

    def sizes(address: int | None) -> tuple[int, ...]:
        found = numbers(address)
        return (*found[:-1], found[-1] // packed) if found else ()

    packed = 2 if tensor.dtype == PACKED else 1
    is_flat = piece.flags & c.PIECE_FLAT
    extent = (piece.count // packed,) if is_flat else sizes(piece.extent) or tensor.shape
    if 0 in extent:
        return
    strides = numbers(piece.strides, len(extent))
    target = _mapped.view(piece.data, item_size(tensor.dtype), extent, strides)
    if is_flat:
        tensor.read_flat(target, piece.first // packed)
    else:
        tensor.read_box(target, sizes(piece.offset) or (0,) * len(extent))


class Pieces:
    """The ckpt_piece array that saves a state. The engine's threads stream its tensors."""

    def __init__(self, state: PickledState) -> None:
        self._tensors = list(state.tensors.items())
        self._stream = c.StreamFn(self._read)
        self._alive: list[Any] = []
        stream = ctypes.cast(self._stream, ctypes.c_void_p)
        made = []
        for index, (name, tensor) in enumerate(self._tensors):
            for block in tensor.blocks:  # so that damage shows before the store is touched
                _ = 0 in block.extent or block.array
            sizes = engine_shape(tensor.dtype, tensor.shape)
            shape = self._keep((ctypes.c_int64 * max(len(sizes), 1))(*sizes))
            piece = c.Piece(name=self._name(name), stream=stream, stream_arg=index)
            piece.dtype, piece.ndim, piece.shape = tensor.dtype, len(tensor.shape), shape
            made.append(piece)
        for name, make in state.blobs.items():
            blob = make()
            data = self._keep(ctypes.create_string_buffer(blob, len(blob)))
            made.append(c.Piece(name=self._name(name), kind=c.BLOB, data=data, size=len(blob)))
        self.array = (c.Piece * len(made))(*made)

    def _keep(self, memory: Any) -> int:
        self._alive.append(memory)
        return ctypes.addressof(memory)

    def _name(self, name: str) -> int:
        return self._keep(ctypes.create_string_buffer(c.text(name, "a name in the state")))

    def _read(self, index: int | None, offset: int, address: int, size: int) -> int:
        name, tensor = self._tensors[index or 0]
        try:
            each = item_size(tensor.dtype)
            tensor.read_flat(_mapped.view(address, each, (size // each,), None), offset // each)
        except Exception as cause:
            return c.report(located(cause, name))
        return 0
