"""The storage writer for torch.distributed.checkpoint (DCP)."""

from __future__ import annotations

import dataclasses
import os
import secrets
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import (
    Metadata,
)
from torch.distributed.checkpoint.planner import (
    SavePlan,
    SavePlanner,
    WriteItem,
)
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from .._engine import _library as c
from .._engine import _tensors
from .._engine._devices import Outbound
from .._engine._geometry import whole
from .._engine._pieces import Batch
from .._errors import InvalidError, as_errors
from .._formats import _dcp_values
from .._formats._composite_nodes import Composites
from .._run import _open
from .._run._save import Saved
from .._state import _composites, _options, _tree
from . import _dcp_jobs
from ._dcp_jobs import Job, Ticket, Turn
from ._dcp_plans import describe_metadata, describe_plans, done, geometry_of, inherits
from ._dcp_stager import Stager

_last_token = ""


class Writer(StorageWriter, AsyncStager):
    """Saves one step. `options` are those of chunkpoint.open, such as keep_last or timeout.

    Afterwards `saved` has the checkpoint's id, and this rank's times and bytes."""

    saved: Saved | None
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
        _open.check_options(options, "group")
        self._store, self._run = _options.path(store, "the store"), run
        self._step = c.whole_number(step, "the step")
        self.saved = None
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
        return _dcp_jobs.job_of(self._store, self._run)

    def stage(self, state_dict: dict[str, Any]) -> Any:
        """Waits for the async_save before, and copies the state into its buffers.

        The engine's own capture cannot do this, since DCP has yet to say which planner and which
        ranks the save has. Instead the engine writes from this copy, and makes no other."""
        job = self._job
        stager = (job.turn and job.turn.wait() and job.turn.stager) or Stager()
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
            composites = Composites()
            for item in plan.items:
                sizes.append(self._add(batch, outbound, composites, item, planner))
            for name, blob in composites.blobs():
                batch.add_bytes(name, blob)
            outbound.finish()
            if self._plans:
                is_fresh = all(each.usable for each in self._plans)
                cached: Any = getattr(planner, "metadata", None)
                tree = describe_plans(self._plans) if is_fresh else describe_metadata(cached)
                batch.add_bytes(*_tree.tree_blob(tree))
            details = self._metrics, self._tags, self._metadata
            return batch, _options.save_options(self._flags, *details, None)

        try:
            if not isinstance(plan.storage_data, Ticket):
                raise InvalidError("the planner gave a plan that was made for another writer")
            self.saved = self._job.save(plan.storage_data, self._options, self._step, collect)
        finally:
            turn, self._turn, self._plans = self._turn, None, []
            if turn:
                turn.ended.set()
        return done([WriteResult(each.index, size, None) for each, size in zip(plan.items, sizes)])

    def _add(
        self,
        batch: Batch,
        outbound: Outbound,
        composites: Composites,
        item: WriteItem,
        planner: Any,
    ) -> int:
        name, data = item.index.fqn, item.tensor_data
        if data is None:
            blob = self._blob(item, planner)
            batch.add_bytes(name, blob)
            return len(blob)
        with as_errors(name):
            tensor = planner.resolve_data(item)
            sort = _tensors.tensor_sort(type(tensor))
            if sort not in ("torch", "composite") or tensor.shape != data.chunk.sizes:
                raise InvalidError(
                    f"a plain tensor of {list(data.chunk.sizes)} was planned, "
                    f"and this is a {type(tensor).__name__} of {list(tensor.shape)}"
                )
            if _composites.is_composite(tensor):
                dense = composites.add(name, tuple(data.size), tuple(data.chunk.offsets), tensor)
                parts = [(n, part, whole(tuple(part.shape))) for n, part in dense.items()]
            else:
                parts = [(name, tensor, geometry_of(data.size, data.chunk.offsets, tensor.shape))]
            for name, part, geometry in parts:
                if _tensors.is_direct(part):
                    _tensors.add(batch, name, part, geometry, 0, c.SHARED)
                elif inherits(planner, DefaultSavePlanner, "resolve_data", "transform_object"):
                    outbound.add(name, part, geometry, 0, c.SHARED)
                else:  # it may be making a new tensor each time, and they would fill the device
                    _tensors.add(batch, name, _tensors.host_copy(part), geometry, 0, c.SHARED)
        return sum(int(part.nbytes) for _, part, _ in parts)

    def _blob(self, item: WriteItem, planner: Any) -> bytes:
        name = item.index.fqn
        _tree.refuse_reserved(name)
        if inherits(planner, DefaultSavePlanner, "resolve_data", "transform_object"):
            value = planner.lookup_object(item.index)
            return _dcp_values.from_object(name, value, self._allow_pickle)
        data = planner.resolve_data(item).getvalue()
        return _dcp_values.from_planner(name, data, self._allow_pickle)

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """The ranks have committed through the store by now."""
