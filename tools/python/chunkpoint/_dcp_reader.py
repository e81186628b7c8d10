"""The storage reader for torch.distributed.checkpoint (DCP)."""

from __future__ import annotations

import dataclasses
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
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

from . import _dcp_jobs, _dcp_values, _opening, _options, _tensors, _tree, _values
from . import _library as c
from ._dcp_plans import Path, done, geometry_of, inherits
from ._engine import Checkpoint, Stored, opened
from ._errors import InvalidError, MismatchError, NotFoundError, as_errors, label
from ._library import create, lib
from ._ranks import Peer
from ._sources import Reference
from ._transfer import Transfer


def _leaves(ref: _tree.Ref, path: Path = ()) -> Iterator[tuple[Path, _tree.Ref]]:
    ref = ref.unwrapped()
    if ref.is_leaf:
        yield path, ref
        return
    for key, child in ref.children().items():
        yield from _leaves(child, (*path, int(key) if ref.type in ("list", "tuple") else key))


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
        _opening.check_options(options, "group")
        self._store, self._run, self._ref = _options.path(store, "the store"), run, ref
        self.loaded = None
        self._allow_pickle = allow_pickle
        self._options = options
        self._address = ""
        self._parts: dict[str, Any] = {}  # of values that DCP knows only piece by piece

    @contextmanager
    def _open(self, ref: Reference) -> Iterator[Stored]:
        turn = _dcp_jobs.job_of(self._store, self._run).turn
        if turn:
            turn.wait()
        # A load records the damage that it finds, if it can. It must not start copying to a mirror.
        options = {"read_only": "mirror" in self._options, **self._options}
        with _opening.open(self._store, self._run, group=Peer(), **options) as run:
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
        """Each tensor shows as one chunk, since the engine reads any box of it."""
        metadata = Metadata({}, planner_data={})
        self._parts = {}
        with self._open(self._ref) as stored:
            self._address = stored.info.address
            root = _tree.read_root(stored)
            values = []
            for path, ref in _leaves(root):
                if ref.type in _tree.TENSORS:
                    entry = stored.entry(c.TENSOR, ref.name)
                    size, origin = torch.Size(entry.shape), torch.Size([0] * len(entry.shape))
                    properties = TensorProperties(_tensors.torch_dtype(entry.dtype))
                    tensor = TensorStorageMetadata(
                        properties, size, [ChunkStorageMetadata(origin, size)]
                    )
                    metadata.state_dict_metadata[ref.name] = tensor
                    metadata.planner_data[ref.name] = path
                elif ref.type == "value" and not root.get("dcp"):
                    values.append((path, stored.entry(c.BLOB, ref.name)))
                elif ref.type in ("value", "pickle"):
                    metadata.state_dict_metadata[ref.name] = BytesStorageMetadata()
                    metadata.planner_data[ref.name] = path
                    if ref.type == "pickle":
                        self._parts[ref.name] = _Pickled
            for (path, entry), blob in zip(values, stored.read(entry for _, entry in values)):
                self._add_parts(metadata, path, entry.name, _values.from_blob(blob, entry.name))
        return metadata

    def _add_parts(self, metadata: Metadata, path: Path, name: str, value: Any) -> None:
        """run.save keeps a dict of plain values whole, where DCP asks for each member."""
        parts, paths = flatten_state_dict({name: value})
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
                _read_tensors(stored, items, planner)
            for item, pickle in zip(values, pickles):
                planner.load_bytes(item, io.BytesIO(pickle))
        self.loaded = stored.info
        _dcp_jobs.job_of(self._store, self._run).loaded = stored.info.address
        return done(None)

    def _read_values(self, stored: Stored, items: list[ReadItem]) -> list[bytes]:
        names = [item.storage_index.fqn for item in items]
        unread = [name for name in names if self._parts.get(name, _Pickled) is _Pickled]
        blobs = dict(zip(unread, stored.read(stored.entry(c.BLOB, name) for name in unread)))

        def pickle_of(name: str) -> bytes:
            if name not in blobs:
                return _dcp_values.pickled(self._parts[name])
            if name not in self._parts:
                return _dcp_values.to_pickle(name, blobs[name], self._allow_pickle)
            if not self._allow_pickle:
                raise InvalidError(f"{label(name)}: {_values.NEEDS_PICKLE}")
            return _dcp_values.pickled(_values.unpickle(blobs[name], name))

        return list(map(pickle_of, names))


class _Pickled:
    """Stands for what run.save pickled."""


def _read_tensors(stored: Stored, items: list[ReadItem], planner: LoadPlanner) -> None:
    transfer, targets = Transfer(), []
    for item in items:
        entry = stored.entry(c.TENSOR, item.storage_index.fqn)
        targets.append(target := planner.resolve_tensor(item))
        with as_errors(entry.name):
            if _tensors.family(type(target)) != "torch" or target.shape != item.lengths:
                raise MismatchError(
                    f"{label(entry.name)} needs a plain tensor of {list(item.lengths)}, "
                    f"not a {type(target).__name__} of {list(target.shape)}"
                )
            geometry = geometry_of(entry.shape, item.storage_offsets, item.lengths)
            transfer.tensor(stored, entry, target.detach(), geometry)
    transfer.read_data()
    for item, target in zip(items, targets):
        planner.commit_tensor(item, target)
