"""The storage reader for torch.distributed.checkpoint (DCP)."""

from __future__ import annotations

import dataclasses
import io
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.distributed._shard._utils import narrow_tensor_by_index
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import (
    LoadItemType,
    LoadPlan,
    LoadPlanner,
    ReadItem,
)
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from .._engine import _library as c
from .._engine import _tensors
from .._engine._geometry import Shape
from .._engine._handles import Checkpoint, Stored, opened
from .._engine._library import create, lib
from .._engine._transfer import Transfer
from .._errors import InvalidError, MismatchError, NotFoundError, as_errors, label
from .._formats import _dcp_items, _dcp_values
from .._formats._dcp_items import Path
from .._load import _casts
from .._load._build import Build
from .._ranks._group import Peer
from .._run import _open
from .._run._refs import Reference
from .._state import _options, _tree, _values
from .._state._composites import is_composite
from .._state._selection import Selection
from .._state._tree import Node
from . import _dcp_jobs
from ._dcp_plans import done, geometry_of, inherits


class Reader(StorageReader):
    """Loads `ref` of a run, whoever saved it. `options` are those of chunkpoint.open.

    Afterwards `loaded` is the checkpoint, with its step, metrics and metadata."""

    loaded: Checkpoint | None

    def __init__(
        self,
        store: str | os.PathLike[str],
        run: str = "default",
        ref: Reference = "latest",
        *,
        allow_pickle: bool = False,
        **options: Any,
    ) -> None:
        _open.check_options(options, "group")
        self._store, self._run, self._ref = _options.path(store, "the store"), run, ref
        self.loaded = None
        self._allow_pickle = allow_pickle
        self._options = options
        self._address = ""
        self._parts: dict[str, Any] = {}  # of values that DCP knows only piece by piece
        self._items: dict[str, tuple[Any, str]] = {}  # the node and the name of each other key

    @contextmanager
    def _open(self, ref: Reference) -> Iterator[Stored]:
        turn = _dcp_jobs.job_of(self._store, self._run).turn
        if turn:
            turn.wait()
        # A load records the damage that it finds, if it can. It must not start copying to a mirror.
        options = {"read_only": "mirror" in self._options, **self._options}
        with _open.open(self._store, self._run, group=Peer(), **options) as run:
            # Only a resume finds a save that lacks its commit, or tells a half-copied store from a
            # new one. A read-only store forgets what it found when it is closed.
            if self._ref == "latest" and (ref == "latest" or options["read_only"]):
                lib.ckpt_checkpoint_close(create(lib.ckpt_run_resume, run._session.run, None))
            handle = create(lib.ckpt_run_checkpoint, run._session.run, run._sources.find(ref))
            with opened(handle) as stored:
                yield stored

    def find(self) -> Checkpoint | None:
        """What a load would read, or None if `ref` is "latest" and the run is new."""
        try:
            with self._open(self._ref) as stored:
                return stored.info
        except NotFoundError:
            if self._ref == "latest":
                return None
            raise

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        """The store, run and ref say what is read, so `checkpoint_id` is ignored."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False

    def read_metadata(self) -> Metadata:
        metadata = Metadata({})
        self._parts, self._items = {}, {}
        with self._open(self._ref) as stored:
            self._address = stored.info.address
            root = _tree.read_root(stored)
            items, facts = _dcp_items.flattened(root)
            vars(metadata).update(facts)
            values = []
            for key, item in items.items():
                node = item.node
                if item.is_tensor and node.shape is not None:
                    metadata.state_dict_metadata[key] = _describe_tensor(node)
                elif node.type == "value" and not root.get("dcp"):
                    values.append((item.path, stored.entry(c.BLOB, node.name)))
                elif (
                    node.type in ("value", "pickle", *_tree.TENSORS, "composite")
                    or not node.is_leaf
                ):
                    metadata.state_dict_metadata[key] = BytesStorageMetadata()
                if key in metadata.state_dict_metadata:
                    self._items[key] = (node.json, node.name)
                elif not root.get("dcp"):
                    del metadata.planner_data[key]
            for (path, entry), blob in zip(values, stored.read(entry for _, entry in values)):
                self._add_parts(metadata, path, entry.name, _values.from_blob(blob, entry.name))
        return metadata

    def _add_parts(self, metadata: Metadata, path: Path, name: str, value: Any) -> None:
        """run.save keeps a dict of plain values whole, where DCP asks for each member."""
        parts, paths = flatten_state_dict({name: value})
        for path_within, config in _configs(value, (name,)):
            key = ".".join(map(str, path_within))
            parts[key], paths[key] = config, path_within
        self._parts |= parts
        for part in parts:
            metadata.state_dict_metadata[part] = BytesStorageMetadata()
            metadata.planner_data[part] = (*path, *paths[part][1:])

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        """The coordinator's choice counts, in case "latest" moved while the ranks were looking."""
        return [dataclasses.replace(plan, storage_data=self._address) for plan in plans]

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        values = [item for item in plan.items if item.type == LoadItemType.BYTE_IO]
        tensors = [item for item in plan.items if item.type != LoadItemType.BYTE_IO]
        with self._open(plan.storage_data or self._address) as stored:
            pickles = self._read_values(stored, values)
            # A planner's own resolve_tensor may hand out one buffer again and again.
            batched = getattr(planner, "supports_batched_resolve", False) or inherits(
                planner, DefaultLoadPlanner, "resolve_tensor", "commit_tensor"
            )
            for items in [tensors] if batched else [[item] for item in tensors]:
                _read_tensors([(self._node_of(stored, each), each) for each in items], planner)
            for item, pickle in zip(values, pickles):
                planner.load_bytes(item, io.BytesIO(pickle))
        self.loaded = stored.info
        _dcp_jobs.job_of(self._store, self._run).loaded = stored.info.address
        return done(None)

    def _node_of(self, stored: Stored, item: ReadItem) -> Node:
        return Node(*self._items[item.storage_index.fqn], stored)

    def _read_values(self, stored: Stored, items: list[ReadItem]) -> list[bytes]:
        build = Build(Selection(), self._allow_pickle)

        def plan(item: ReadItem) -> Callable[[], bytes]:
            if (key := item.storage_index.fqn) in self._parts:
                return partial(_dcp_values.pickled, self._parts[key])
            node = self._node_of(stored, item)
            if node.type == "value":
                decode = partial(_dcp_values.to_pickle, node.name, allow_pickle=self._allow_pickle)
                return build.transfer.value(stored, stored.entry(c.BLOB, node.name), decode)
            if not self._allow_pickle and any(each.type == "pickle" for each in node.walk()):
                raise InvalidError(f"{label(key)}: {_values.NEEDS_PICKLE}")
            value = build.build(node.name, node)
            return lambda: _dcp_values.pickled(value())

        pickles = list(map(plan, items))
        build.transfer.read_values()
        build.transfer.read_data()
        return [each() for each in pickles]


def _configs(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    """DCP saves a mapping that is no dict member by member, and asks for it whole."""
    if isinstance(value, (dict, list)):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _configs(each, (*path, str(key) if isinstance(value, dict) else key))
    elif isinstance(value, Mapping):
        yield path, value


def _shards(node: Node) -> dict[Shape, Node]:
    """A dense tensor shows as one, since the engine reads any box of it."""
    if node.get("shards"):
        return {_tree.shard_offset(name): each for name, each in node.parts().items()}
    return {(0,) * len(node.shape or ()): node}


def _describe_tensor(node: Node) -> TensorStorageMetadata:
    if node.type == "composite":
        dtype = _values.decode({"torch.dtype": node.json["form"]["dtype"]})
    else:
        dtype = _tensors.torch_dtype(node.dtype)
    chunks = [
        ChunkStorageMetadata(torch.Size(offset), torch.Size(each.shape or ()))
        for offset, each in _shards(node).items()
    ]
    return TensorStorageMetadata(TensorProperties(dtype), torch.Size(node.shape or ()), chunks)


def _copy(node: Node, item: ReadItem, target: Any) -> None:
    """By the tensors' own slicing and copy_, as DCP's own reader does it."""
    build = Build(Selection(), allow_pickle=False)
    if node.type == "composite":
        shard = build.composite(
            node.name, _shards(node)[tuple(item.storage_index.offset or ())], None
        )
        build.transfer.read_values()
        source = narrow_tensor_by_index(shard(), item.storage_offsets, item.lengths)
    else:
        entry = node.stored.entry(c.TENSOR, node.name)
        source = torch.empty(item.lengths, dtype=_tensors.torch_dtype(entry.dtype), device="cpu")
        geometry = geometry_of(entry.shape, item.storage_offsets, item.lengths)
        build.transfer.tensor(node.stored, entry, source, geometry)
        build.transfer.read_data()
    _refuse(node, _casts.copy_problems(node.name, source, target))
    with torch.no_grad():
        target.copy_(source)


def _refuse(node: Node, problems: list[str]) -> None:
    if problems:
        raise MismatchError(f"{node.stored.label} does not fit: {problems[0]}")


def _read_tensors(items: list[tuple[Node, ReadItem]], planner: LoadPlanner) -> None:
    transfer, targets = Transfer(), []
    for node, item in items:
        targets.append(target := planner.resolve_tensor(item))
        with as_errors(node.name):
            if not isinstance(target, torch.Tensor) or target.shape != item.lengths:
                raise MismatchError(
                    f"{label(node.name)} needs a plain tensor of {list(item.lengths)}, "
                    f"not a {type(target).__name__} of {list(target.shape)}"
                )
            is_dense = _tensors.tensor_sort(type(target)) == "torch" and not is_composite(target)
            if node.type == "composite" or not is_dense:
                _copy(node, item, target)
                continue
            entry = node.stored.entry(c.TENSOR, node.name)
            geometry = geometry_of(entry.shape, item.storage_offsets, item.lengths)
            if _casts.needs_check(entry, target):
                part = node.stored, entry, target, geometry
                _refuse(node, _casts.stored_problems(node.name, *part))
            transfer.tensor(node.stored, entry, target.detach(), geometry)
    transfer.read_data()
    for (_, item), target in zip(items, targets):
        planner.commit_tensor(item, target)
