"""A storage writer and a storage reader for torch.distributed.checkpoint (DCP).

    dcp.save(state, storage_writer=Writer("ckpts", run="sft", step=step))
    dcp.load(state, storage_reader=Reader("ckpts", run="sft"))

docs/distributed.md is the manual."""

from __future__ import annotations

import dataclasses
import inspect
import io
import os
import secrets
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint._state_dict_stager import StateDictStager
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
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
    SavePlan,
    SavePlanner,
    WriteItem,
)
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter, WriteResult
from torch.futures import Future

from . import _dcp_jobs, _dcp_values, _geometry, _opening, _options, _tensors, _tree, _values
from . import _library as c
from ._capture import located
from ._dcp_jobs import Job, Ticket, Turn
from ._devices import Outbound
from ._engine import Checkpoint, Stored, opened
from ._errors import InvalidError, MismatchError, NotFoundError, label
from ._library import create, lib
from ._pieces import Batch
from ._ranks import Peer
from ._saving import Saved
from ._sources import Reference, ref_text
from ._transfer import Transfer

__all__ = ["Reader", "Writer", "close"]

Path = tuple[Any, ...]  # text for a dict's key, and a number for a list's index
_last_token = ""


def close() -> None:
    """Ends this process's jobs and frees their buffers, as leaving the interpreter does."""
    _dcp_jobs.close_all()


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


def _inherits(planner: object, default: type, *methods: str) -> bool:
    return all(getattr(type(planner), name, None) is getattr(default, name) for name in methods)


def _geometry_of(shape: Any, offsets: Any, sizes: Any) -> _geometry.Geometry:
    if sizes == shape:
        return _geometry.whole(tuple(shape))
    if 0 in sizes:
        return _geometry.flat_range(tuple(shape), 0, 0)
    return _geometry.box(tuple(shape), tuple(offsets), tuple(sizes))


def _nest(members: dict[Any, Any]) -> Any:
    """The node for a dict of nodes and of such dicts."""
    is_list = bool(members) and members.keys() == set(range(len(members)))
    keys = range(len(members)) if is_list else members
    items = {
        str(key): _nest(members[key]) if isinstance(members[key], dict) else members[key]
        for key in keys
    }
    return {"type": "list" if is_list else "dict", "items": items}


def _describe(kinds: dict[str, str], paths: Mapping[str, Path]) -> Any:
    """The tree that DCP flattened, so that run.load gives it back. If a planner has made up names
    of its own, there is only a flat dict."""
    nested = all(".".join(map(str, paths.get(name, ()))) == name for name in kinds)
    root: dict[Any, Any] = {}
    for name, kind in kinds.items():
        *parents, last = paths[name] if nested else (name,)
        container = root
        for key in parents:
            container = container.setdefault(key, {})
            if not isinstance(container, dict):
                raise InvalidError(f"{label(name)} is inside what another rank saves as one value")
        container[last] = kind
    return {**_nest(root), "dcp": True}


def _describe_plans(plans: list[SavePlan]) -> Any:
    kinds: dict[str, str] = {}
    paths: dict[str, Path] = {}
    for plan in plans:
        kinds |= {item.index.fqn: "tensor" if item.tensor_data else "value" for item in plan.items}
        paths |= plan.planner_data if isinstance(plan.planner_data, dict) else {}
    return _describe(kinds, paths)


def _describe_metadata(metadata: Metadata) -> Any:
    kinds = {
        name: "tensor" if isinstance(each, TensorStorageMetadata) else "value"
        for name, each in metadata.state_dict_metadata.items()
    }
    return _describe(
        kinds, metadata.planner_data if isinstance(metadata.planner_data, dict) else {}
    )


class Writer(StorageWriter, AsyncStager):
    """Saves one step. `options` are those of chunkpoint.open, such as keep_last or timeout.

    Afterwards `saved` has the checkpoint's id, and this rank's times and bytes."""

    _synchronize_after_execute = False

    def __init__(
        self,
        store: str | os.PathLike[str],
        run: str = "default",
        *,
        step: int,
        metrics: Mapping[str, Any] | None = None,
        tags: str | Iterable[str] | None = None,
        metadata: Any = None,
        overwrite: bool = False,
        allow_pickle: bool = False,
        **options: Any,
    ) -> None:
        inspect.signature(_opening.open).bind(store, run, group=None, **options)
        self.store, self.run = os.fspath(store), run
        self.step = c.whole_number(step, "the step")
        self.saved: Saved | None = None
        # As plain copies: training goes on while an async_save has yet to read them.
        self._metrics = {each.name.decode(): each.value for each in _options.metrics(metrics)}
        self._tags = [tags] if isinstance(tags, str) else list(tags or ())
        self._metadata = _options.as_json(metadata, "metadata")
        self._flags = c.SAVE_OVERWRITE * bool(overwrite)
        self._allow_pickle = allow_pickle
        self._options = options
        self._turn: Turn | None = None
        self._plans: list[SavePlan] = []  # on the coordinator

    @property
    def _job(self) -> Job:
        return _dcp_jobs.job_of(self.store, self.run)

    def stage(self, state_dict: dict[str, Any]) -> Any:
        """Waits for the async_save before, and copies the state into its buffers.

        The engine's own capture cannot do this, since DCP has yet to say which planner and which
        ranks the save has. Instead the engine writes from this copy, and makes no other."""
        job = self._job
        if job.turn and job.turn.wait() and job.turn.stager:
            stager = job.turn.stager
        else:
            stager = (
                StateDictStager()
            )  # DefaultStager wraps it, and in PyTorch 2.11 works only once
        staged = stager.stage(state_dict)
        job.turn = self._turn = Turn(stager)
        return staged

    def synchronize_staging(self) -> None:
        """The copy is complete when stage() returns."""

    def close(self) -> None:
        """The buffers stay for the next Writer."""

    def __getstate__(self) -> dict[str, Any]:
        """For a save in another process, which keeps the staged copy."""
        if self._turn:
            self._turn.stager = None
            self._turn.started.set()
        return {**vars(self), "_turn": None}

    def storage_meta(self) -> None:
        """DCP's first call in a save."""
        turn = self._job.turn
        if self._turn:
            self._turn.thread = threading.current_thread()
            self._turn.started.set()
        elif turn:
            turn.wait()

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        """The store, run and step say where it goes, so `checkpoint_id` is ignored."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        dist = torch.distributed
        alone = not dist.is_initialized() or dist.get_world_size() == 1
        if not kwargs.get("use_collectives", True) and not alone:
            raise InvalidError("use_collectives=False is not supported: ranks need DCP's one plan")
        self._plans = []

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return dataclasses.replace(plan, storage_data=self._job.progress())

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        global _last_token  # noqa: PLW0603
        self._plans = plans
        # A rank whose plan is cached will go by the ticket that it got last.
        if all(plan.usable for plan in plans):
            progress = self._job.progress()
            in_step = all(plan.storage_data == progress for plan in plans)
            _last_token = progress[0] if progress and in_step else secrets.token_hex(16)
        return [
            dataclasses.replace(plan, storage_data=Ticket(_last_token, rank, len(plans)))
            for rank, plan in enumerate(plans)
        ]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        sizes: list[int] = []

        def collect() -> tuple[Batch, c.SaveOptions]:
            batch = Batch()
            outbound = Outbound(batch)
            sizes.extend(self._add(batch, outbound, item, planner) for item in plan.items)
            outbound.finish()
            if self._plans:
                whole = all(each.usable for each in self._plans)
                cached: Any = getattr(planner, "metadata", None)
                tree = _describe_plans(self._plans) if whole else _describe_metadata(cached)
                batch.add_bytes(*_tree.tree_blob(tree))
            details = self._metrics, self._tags, self._metadata
            return batch, _options.save_options(self._flags, *details, None)

        try:
            if not isinstance(plan.storage_data, Ticket):
                raise InvalidError("the planner gave a plan that was made for another writer")
            self.saved = self._job.save(plan.storage_data, self._options, self.step, collect)
        finally:
            turn, self._turn, self._plans = self._turn, None, []
            if turn:
                turn.ended.set()
        return _done([WriteResult(each.index, size, None) for each, size in zip(plan.items, sizes)])

    def _add(self, batch: Batch, outbound: Outbound, item: WriteItem, planner: Any) -> int:
        name, data = item.index.fqn, item.tensor_data
        if data is None:
            blob = self._blob(item, planner)
            batch.add_bytes(name, blob)
            return len(blob)
        try:
            tensor = planner.resolve_data(item)
            if _tensors.family(type(tensor)) != "torch" or tensor.shape != data.chunk.sizes:
                raise InvalidError(
                    f"a plain tensor of {list(data.chunk.sizes)} was planned, "
                    f"and this is a {type(tensor).__name__} of {list(tensor.shape)}"
                )
            geometry = _geometry_of(data.size, data.chunk.offsets, data.chunk.sizes)
            if _tensors.is_direct(tensor):
                _tensors.add(batch, name, tensor, geometry, 0, c.SHARED)
            elif _inherits(planner, DefaultSavePlanner, "resolve_data", "transform_object"):
                outbound.add(name, tensor, geometry, 0, c.SHARED)
            else:  # it may be making a new tensor each time, and they would fill the device
                _tensors.add(batch, name, _tensors.host_copy(tensor), geometry, 0, c.SHARED)
        except Exception as cause:
            error = located(cause, name)
            raise error from error.__cause__
        return int(tensor.nbytes)

    def _blob(self, item: WriteItem, planner: Any) -> bytes:
        name = item.index.fqn
        if name.startswith(_tree.RESERVED):
            raise InvalidError(f'names that start with "{_tree.RESERVED}" are reserved')
        if _inherits(planner, DefaultSavePlanner, "resolve_data", "transform_object"):
            value = planner.lookup_object(item.index)
            return _dcp_values.from_object(name, value, self._allow_pickle)
        data = planner.resolve_data(item).getvalue()
        return _dcp_values.from_planner(name, data, self._allow_pickle)

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """The ranks have committed through the store by now."""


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

    def __init__(
        self,
        store: str | os.PathLike[str],
        run: str = "default",
        ref: Reference = "latest",
        *,
        allow_pickle: bool = False,
        **options: Any,
    ) -> None:
        inspect.signature(_opening.open).bind(store, run, group=None, **options)
        self.store, self.run, self.ref = os.fspath(store), run, ref
        self.loaded: Checkpoint | None = None
        self._allow_pickle = allow_pickle
        self._options = options
        self._address = ""
        self._parts: dict[str, Any] = {}  # of values that DCP knows only piece by piece

    @contextmanager
    def _open(self, ref: Reference) -> Iterator[Stored]:
        turn = _dcp_jobs.job_of(self.store, self.run).turn
        if turn:
            turn.wait()
        # A load records the damage that it finds, if it can. It must not start copying to a mirror.
        options = {"read_only": "mirror" in self._options, **self._options}
        with _opening.open(self.store, self.run, group=Peer(), **options) as run:
            handle = create(lib.ckpt_run_checkpoint, run._session.run, ref_text(ref))
            with opened(handle) as stored:
                yield stored

    def find(self) -> Checkpoint | None:
        """What a load would read, or None if `ref` is "latest" and the run is new."""
        try:
            with self._open(self.ref) as stored:
                return stored.info
        except NotFoundError:
            if self.ref == "latest":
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
        with self._open(self.ref) as stored:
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
            batched = getattr(planner, "supports_batched_resolve", False) or _inherits(
                planner, DefaultLoadPlanner, "resolve_tensor", "commit_tensor"
            )
            for items in [tensors] if batched else [[item] for item in tensors]:
                _read_tensors(stored, items, planner)
            for item, pickle in zip(values, pickles):
                planner.load_bytes(item, io.BytesIO(pickle))
        self.loaded = stored.info
        _dcp_jobs.job_of(self.store, self.run).loaded = stored.info.address
        return _done(None)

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
        try:
            if _tensors.family(type(target)) != "torch" or target.shape != item.lengths:
                raise MismatchError(
                    f"{label(entry.name)} needs a plain tensor of {list(item.lengths)}, "
                    f"not a {type(target).__name__} of {list(target.shape)}"
                )
            geometry = _geometry_of(entry.shape, item.storage_offsets, item.lengths)
            transfer.tensor(stored, entry, target.detach(), geometry)
        except Exception as cause:
            error = located(cause, entry.name)
            raise error from error.__cause__
    transfer.read_data()
    for item, target in zip(items, targets):
        planner.commit_tensor(item, target)
