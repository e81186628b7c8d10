"""What PyTorch's own files hold, in the form of a checkpoint: tensors, blobs and the tree that
_tree.py describes. A load reads it like any other, and an import saves it."""

from __future__ import annotations

import ctypes
import math
import pickle
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from . import _containers, _dcp_folder, _dcp_values, _mapped, _pickles, _tensors, _tree, _values
from . import _library as c
from ._dcp_folder import Deferred
from ._engine import Entry, Stored
from ._errors import CheckpointWarning, InvalidError, as_errors, label, located
from ._mapped import Block, File, Pages
from ._pieces import Batch
from ._tensors import dtype_code, family
from ._tree import join
from ._values import NotPlain

Rows = list[dict[str, Any]]  # of ckpt_weights_pickles


def _item_size(dtype: int) -> int:
    return _tensors.item_size(dtype)


class _Saved:
    """What one torch.save file gave, so that its tensors know their file."""

    def __init__(self, value: Any, file: File) -> None:
        self.value, self.file = value, file


def _members(value: Any, file: File) -> dict[Any, Any]:
    if isinstance(value, torch.nn.Module):
        value = _weights_of(value, file.label)
    pairs = value.items() if isinstance(value, dict) else [("value", value)]
    return {key: _Saved(member, file) for key, member in pairs}


def _weights_of(module: Any, where: str) -> Any:
    warnings.warn(
        f"{where} is a whole {type(module).__qualname__}: only its state_dict() is taken",
        CheckpointWarning,
        stacklevel=2,
    )
    return module.state_dict()


class PickledState(Stored):
    """`fetch` gives the local path of a row's file. With `saving`, every value is read at once."""

    def __init__(
        self, rows: Rows, fetch: Callable[[int], str], allow_pickle: bool, saving: bool = False
    ) -> None:
        self.label = rows[0]["root"] + (rows[0]["path"] if len(rows) == 1 else "")
        self.entries = {}
        self.tensors: dict[str, _mapped.Tensor] = {}
        self.blobs: dict[str, Callable[[], bytes]] = {}
        self._allow_pickle, self._saving = allow_pickle, saving
        self._pages = Pages()
        self._loaded: list[Any] = []  # the tensors that torch.load made
        files = [File(row["root"] + row["path"], partial(fetch, i)) for i, row in enumerate(rows)]
        root = self._root(rows, files)
        self._pages.discover(self._loaded)
        name, blob = _tree.tree_blob(root)
        self._add_blob(name, lambda: blob)

    def _root(self, rows: Rows, files: list[File]) -> Any:
        sets: dict[str, list[tuple[Any, File]]] = defaultdict(list)
        for row, file in zip(rows, files):
            sets[row["prefix"]].append((row, file))
        merged: dict[Any, Any] = {}
        for prefix, members in sets.items():
            if members[0][0]["format"] != "torch.save":
                parts = [self._read_dcp(members)]
            else:
                loaded = [
                    (_pickles.load_file(file.path, file.label, self._allow_pickle), file)
                    for _, file in members
                ]
                # A checkpoint's entries need names, but a load can give whatever was saved.
                if len(rows) == 1 and not self._saving and not isinstance(loaded[0][0], dict):
                    return self._node("", *loaded[0])
                parts = [_members(*each) for each in loaded]
            for key, value in (pair for part in parts for pair in part.items()):
                name = f"{prefix}{key}" if prefix else key
                if merged.setdefault(name, value) is not value:
                    raise InvalidError(f'{self.label}: two of its files hold "{name}"')
        # As after any import, the checkpoint's files have no place in the tree.
        return {**self._items("", merged, files[0]), "flat": True}

    def _read_dcp(self, members: list[tuple[Any, File]]) -> Any:
        metadata = [file for row, file in members if row["format"] == "dcp.metadata"]
        by_name = {row["path"].rpartition("/")[2]: file for row, file in members}
        return _dcp_folder.read(metadata, by_name, self._pages, self._allow_pickle)

    def _add(self, entry: Entry) -> None:
        if entry.name in self.tensors or entry.name in self.blobs:
            raise InvalidError(f'two parts of {self.label} have the name "{entry.name}"')
        self.entries[entry.kind, entry.name, entry.rank] = entry

    def _add_blob(self, name: str, make: Callable[[], bytes]) -> None:
        self._add(Entry(name, c.BLOB, c.SHARED, 0, (), 0))
        self.blobs[name] = make

    def _add_tensor(self, name: str, tensor: _mapped.Tensor) -> None:
        size = math.prod(tensor.shape) * _item_size(tensor.dtype)
        self._add(Entry(name, c.TENSOR, c.SHARED, tensor.dtype, tensor.shape, size))
        self.tensors[name] = tensor

    def _whole(self, value: Any, file: File) -> _mapped.Tensor:
        code, shape = dtype_code(value.dtype), tuple(value.shape)
        if isinstance(value, np.ndarray):
            locate = partial(value.view, _mapped.element(value.itemsize))
        else:
            value = _tensors.host_copy(value)  # no copy, unless it is negated or conjugated lazily
            self._loaded.append(value)
            memory = (value.data_ptr(), _item_size(code), shape, value.stride(), value)
            locate = partial(_mapped.view, *memory)
        block = Block(file, (0,) * len(shape), shape, locate)
        return _mapped.Tensor(code, shape, [block], self._pages)

    def _node(self, path: str, value: Any, file: File) -> Any:
        with as_errors(path):
            _tree.refuse_reserved(path)
            if isinstance(value, _Saved):
                value, file = value.value, value.file
            if isinstance(value, Deferred):
                return self._deferred(path, value, file)
            if isinstance(value, _mapped.Tensor) or _is_dense(value):
                is_mapped = isinstance(value, _mapped.Tensor)
                self._add_tensor(path, value if is_mapped else self._whole(value, file))
                return "array" if isinstance(value, np.ndarray) else "tensor"
            return self._other(path, value, file)

    def _deferred(self, path: str, value: Deferred, file: File) -> Any:
        if self._saving:
            return self._node(path, value.get(), file)
        if self._allow_pickle:
            self._add_blob(path, lambda: pickle.dumps(value.get(), protocol=5))
            return "pickle"
        self._add_blob(path, lambda: _dcp_values.from_object(path, value.get(), False))
        return "value"

    def _other(self, path: str, value: Any, file: File) -> Any:
        if family(type(value)) in ("dtensor", "sharded"):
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
        """What the weights_only loader takes, such as a sparse tensor, stays safe to load."""
        try:
            return "value", _dcp_values.from_object(path, value, False)
        except InvalidError:
            if not self._allow_pickle:
                raise
        return "pickle", pickle.dumps(value, protocol=5)

    def _items(self, path: str, container: Any, file: File) -> Any:
        members = _containers.members(container)
        labels = _containers.labelled(members)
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
    sort = family(type(value))
    if sort == "torch" and (value.layout != torch.strided or value.is_nested or value.is_meta):
        return False
    return sort in ("torch", "numpy") and bool(dtype_code(value.dtype))


def _fill_piece(piece: c.Piece, tensor: _mapped.Tensor) -> None:
    def numbers(address: int | None, count: int = len(tensor.shape)) -> tuple[int, ...]:
        return tuple((ctypes.c_int64 * count).from_address(address)) if address else ()

    is_flat = piece.flags & c.PIECE_FLAT
    extent = (piece.count,) if is_flat else numbers(piece.extent) or tensor.shape
    if 0 in extent:
        return
    strides = numbers(piece.strides, len(extent))
    target = _mapped.view(piece.data, _item_size(tensor.dtype), extent, strides)
    if is_flat:
        tensor.read_flat(target, piece.first)
    else:
        tensor.read_box(target, numbers(piece.offset) or (0,) * len(extent))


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
            shape = self._keep((ctypes.c_int64 * max(len(tensor.shape), 1))(*tensor.shape))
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
            each = _item_size(tensor.dtype)
            tensor.read_flat(_mapped.view(address, each, (size // each,), None), offset // each)
        except Exception as cause:
            return c.report(located(cause, name))
        return 0
