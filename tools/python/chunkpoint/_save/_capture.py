"""Turns a state into pieces for the engine, and into the tree that _tree.py describes."""

from __future__ import annotations

import gc
from collections import Counter, deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .._engine import _files, _tensors
from .._engine import _library as c
from .._engine._deferral import Deferral
from .._engine._devices import Outbound
from .._engine._pieces import Batch
from .._engine._tensors import NotDense, tensor_sort
from .._errors import InvalidError, as_errors, located
from .._models import _elsewhere, _schedules
from .._models._modules import Contents, Names, Span, optimized, stepped, trained
from .._models._notes import Notes, frozen_notes
from .._ranks._group import Ranks
from .._state import _composites, _containers, _labels, _rng, _shards, _tokenizers, _tree, _values
from .._state._markers import Files, FlatShard, PerRank, Trainable, Weights, role
from .._state._registry import adapter_of
from .._state._shards import Shard
from .._state._values import NotPlain
from . import _optimizer_capture
from ._frozen import Frozen


class Capture:
    """One save's walk. Each role has a method, which returns a node. Its `rank` says whose entries
    are being added: SHARED, or this rank's inside PerRank."""

    def __init__(
        self,
        ranks: Ranks,
        allow_pickle: bool,
        deferral: Deferral | None,
        frozen: Frozen,
        by_shard: set[str],
    ) -> None:
        """`by_shard` names the DTensors of which some rank's shard is composite, and is added
        to."""
        self.batch = Batch()
        self.names = Names()
        self.is_partial = False
        self.schedulers: list[Any] = []
        self._frozen, self._by_shard = frozen, by_shard
        self._devices: set[Any] = set()
        self._notes = Notes(self.batch)
        self._ranks = ranks
        self._allow_pickle = allow_pickle
        self._deferral = deferral
        self._outbound = Outbound(self.batch)
        self._locator = _tensors.Locator()
        self._leaves: list[str] = []
        self._first: dict[int, tuple[str, Any]] = {}  # by id, with its tensor to keep that unique
        self._ties: dict[str, str] = {}
        self._models: list[Any] = []
        self._optimizers: list[Any] = []
        # These wait for the rest: optimizers for their parameters' names, Trainable for the
        # optimizers, and random states for any state_dict() that draws a number.
        self._later: deque[tuple[str, Callable[[], Any]]] = deque()
        self._last: deque[tuple[str, Callable[[], Any]]] = deque()
        self._rank_trees: list[tuple[str, Any]] = []

    def run(self, state: Any) -> Batch:
        # The walk makes many short-lived objects. They would set off a collection of the whole
        # heap every few saves, which with PyTorch loaded takes longer than the save's stall.
        collecting = gc.isenabled()
        gc.disable()
        try:
            return self._walk(state)
        finally:
            if collecting:
                gc.enable()

    def _walk(self, state: Any) -> Batch:
        if role(type(state)) == "container":
            with as_errors(""):
                root = self.items("", state, c.SHARED)
        else:
            root = self.node("", state, c.SHARED)
        while queue := self._later or self._last:  # emptied, or cycles would keep the tensors
            path, step = queue.popleft()
            with as_errors(path):
                step()
        self._notes.finish(self._frozen.base is not None, self.is_partial)
        for path, node in self._rank_trees:
            self.batch.add_bytes(_tree.RANK_TREE + path, _tree.tree_blob(node)[1], self._ranks.rank)
        if self._ties and isinstance(root, dict):
            root["ties"] = self._ties
        self.batch.add_bytes(*_tree.tree_blob(root))
        if len(set(self._leaves)) != len(self._leaves):
            twice = Counter(self._leaves).most_common(1)[0][0]
            raise InvalidError(f'two parts of the state have the name "{twice}"')
        deferral = self._deferral
        chooser = partial(deferral.chooser, self._optimizers, self._models) if deferral else None
        self._outbound.finish(self._ranks.device, chooser)
        return self.batch

    def node(self, path: str, value: Any, rank: int, flags: int = 0, weight: Any = None) -> Any:
        """`weight` is the parameter that a tensor stands for."""
        try:  # as_errors would add to the stall, once for each tensor
            sort = tensor_sort(type(value))
            if sort:
                if rank == c.SHARED:
                    self._note_tie(path, value if weight is None else weight)
                return self._tensor(path, value, sort, rank, flags)
            return getattr(self, "_" + role(type(value)))(path, value, rank)
        except Exception as cause:
            error = located(cause, path)
            raise error from error.__cause__

    def _note_tie(self, path: str, tensor: Any) -> None:
        first = self._first.setdefault(id(tensor), (path, tensor))[0]
        if first is not path:
            self._ties[path] = first

    def _tensor(self, path: str, tensor: Any, sort: str | None, rank: int, flags: int) -> Any:
        if sort == "numpy" and not _tensors.dtype_code(tensor.dtype):
            return self._value(path, tensor, rank)
        try:
            if self._by_shard and sort == "dtensor" and path in self._by_shard:
                raise NotDense
            for local, geometry in self._locator.parts(tensor, sort):
                if _tensors.is_direct(local):
                    _tensors.add(self.batch, path, local, geometry, flags, rank)
                else:
                    self._outbound.add(path, local, geometry, flags, rank)
                    self._devices.add(getattr(local, "device", "cpu"))
        except NotDense:
            if sort not in ("torch", "composite", "dtensor"):
                raise
            save = self._shard if sort == "dtensor" else self._composite
            return save(path, tensor, rank, flags)
        self._leaves.append(path)
        return "array" if isinstance(local, np.ndarray) else "tensor"

    def _part(self, path: str, tensor: Any, rank: int, flags: int) -> Any:
        if not (sort := tensor_sort(type(tensor))):
            raise InvalidError(
                f'its part "{path}" is a {type(tensor).__name__}, which has no parts'
            )
        return self._tensor(path, tensor, sort, rank, flags)

    def _composite(self, path: str, tensor: Any, rank: int, flags: int) -> Any:
        try:
            form, parts = _composites.split(tensor)
        except InvalidError:
            if self._allow_pickle:
                return self._value(path, tensor, rank)
            raise
        if _composites.is_quantized(form):
            self._notes.quantized.append(f"{path}.")
        self._leaves.append(path)
        nodes = {n: self._part(_tree.join(path, n), each, rank, flags) for n, each in parts.items()}
        return {"type": "composite", "form": form, "parts": nodes}

    def _shard(self, path: str, tensor: Any, rank: int, flags: int) -> Any:
        """Only a subclass knows how its parts follow its elements, so each shard is a tensor of
        its own."""
        self._by_shard.add(path)
        local, geometry = self._locator.dtensor_part(tensor)
        form = {"sort": "shards", "shape": list(tensor.shape), "dtype": str(tensor.dtype)[6:]}
        shards = {}
        if box := geometry.as_box():
            name = _tree.shard_label(box[0])
            shards[name] = self._part(_tree.join(path, name), local, rank, flags)
        self._leaves.append(path)
        return {"type": "composite", "form": form, "shards": shards}

    def _blob(self, path: str, data: bytes, rank: int) -> None:
        _tree.refuse_reserved(path)
        self._leaves.append(path)
        self.batch.add_bytes(path, data, rank)

    def _plain(self, path: str, value: Any, rank: int) -> str:
        self._blob(path, _values.to_blob(_values.encode(value)), rank)
        return "value"

    def _value(self, path: str, value: Any, rank: int) -> Any:
        try:
            return self._plain(path, value, rank)
        except NotPlain:
            return self._pickle(path, value, rank)

    def _pickle(self, path: str, value: Any, rank: int) -> Any:
        _elsewhere.check_classes([type(value)])
        if not self._allow_pickle:
            kind = type(value)
            raise InvalidError(
                f"this {kind.__module__}.{kind.__qualname__} cannot be saved: use plain values, "
                "give it state_dict() and load_state_dict(), register() its class, "
                "or open the run with allow_pickle=True"
            )
        self._blob(path, _values.pickled(value), rank)
        return "pickle"

    def _container(self, path: str, container: Any, rank: int) -> Any:
        if _shards.is_shard_list(container):
            return self.node(path, _shards.parts_of(container), rank)
        try:
            return self._plain(path, container, rank)
        except RecursionError:
            if self._allow_pickle and type(container) not in _containers.BASES:
                return self._pickle(path, container, rank)  # a record that holds itself
            raise
        except NotPlain:
            pass
        try:
            return self.items(path, container, rank)
        except NotPlain:  # in its keys, its attributes or its default factory
            return self._pickle(path, container, rank)

    def items(self, path: str, container: Any, rank: int) -> Any:
        """A container whose members are stored one by one."""
        _elsewhere.check_state_dict(container, loading=False)
        members = _containers.members(container)
        labels = _labels.to_save(members)
        node = _values.container_node(container, labels)
        node["items"] = items = {}
        prefix = f"{path}." if path else ""
        for name, key in labels.items():
            value = members[key]
            self.names.note(value, prefix + name)
            items[name] = self.node(prefix + name, value, rank)
        return node

    def _object(self, path: str, stateful: Any, rank: int) -> Any:
        _elsewhere.check_classes([type(stateful)])
        self.schedulers += _schedules.schedulers_in(stateful)
        node = {"type": "object", "state": self.node(path, stateful.state_dict(), rank)}
        return {**node, "kinds": kinds} if (kinds := _schedules.kinds(stateful)) else node

    def _adapted(self, path: str, value: Any, rank: int) -> Any:
        adapter = adapter_of(type(value))
        assert adapter is not None
        return self.node(path, adapter.to_state(value), rank)

    def _loader(self, path: str, loader: Any, rank: int) -> Any:
        if rank == c.SHARED:
            return self._per_rank(path, PerRank(loader), rank)
        return self._object(path, loader, rank)

    def _contents(self, path: str, module: Any, held: Any = None) -> Contents:
        contents = Contents(module, held=held)
        self._models.append(module)
        contents.name_parameters(self.names, path)
        return contents

    def _members(self, path: str, members: list[Any], rank: int) -> dict[str, Any]:
        items = {}
        prefix = f"{path}." if path else ""
        for name, _, value, owner, span in members:
            frozen = owner is not None and not owner.requires_grad
            flags = c.PIECE_LOWEST_RANK if owner is None else c.PIECE_FROZEN if frozen else 0
            items[name] = self.node(prefix + name, value, rank, flags, None if span else owner)
        return items

    def _weights(self, path: str, marker: Weights, rank: int) -> Any:
        return self._module(path, marker.module, rank, marker.held)

    def _module(self, path: str, module: Any, rank: int, held: Any = None) -> Any:
        contents = self._contents(path, module, held)
        items = self._members(path, contents.members, rank)
        self._frozen.note_whole(path)
        if rank == c.SHARED:
            self._notes.add(path, module, contents, None)
        metadata = _values.encode_metadata(contents.metadata or {})
        return {"type": "module", "items": items, "metadata": metadata}

    def _trainable(self, path: str, marker: Trainable, rank: int) -> Any:
        if role(type(marker.model)) != "module":
            _elsewhere.check_classes([type(marker.model)])
            raise InvalidError("Trainable needs a torch.nn.Module")
        contents = self._contents(path, marker.model)
        members = contents.members
        metadata = _values.encode_metadata(contents.metadata or {})
        node: dict[str, Any] = {"type": "module", "partial": True, "metadata": metadata}
        self.is_partial = True

        def choose() -> None:
            names, node["optimized"] = trained(members, optimized(self._optimizers))
            if not names:
                raise InvalidError("Trainable selects nothing: no parameter is being trained")
            left_out = self._frozen.choose(path, marker, contents, names, rank != c.SHARED)
            self._devices.update(each.device for each in marker.model.parameters())
            if rank == c.SHARED:
                self._notes.add(path, marker.model, contents, left_out)
            else:
                node["frozen"] = frozen_notes(contents, left_out)
            chosen = [member for member in members if member[0] not in left_out]
            node["items"] = self._members(path, chosen, rank)

        self._later.append((path, choose))
        return node

    def _optimizer(self, path: str, optimizer: Any, rank: int) -> Any:
        node: dict[str, Any] = {}
        _elsewhere.check_classes([type(optimizer)])
        _elsewhere.check_optimizer(optimizer)
        self._optimizers.append(optimizer)
        self._later.append(
            (path, lambda: node.update(_optimizer_capture.node_of(self, path, optimizer, rank)))
        )
        return node

    def _flat_shard(self, path: str, marker: FlatShard, rank: int) -> Any:
        part = marker._part(self._ranks)
        self.names.note(marker.tensor, path, Span.within(part, marker.tensor))
        return self.node(path, part, rank)

    def _piece(self, path: str, marker: Shard, rank: int) -> Any:
        part, owner, span = stepped(marker)
        if marker.offset is None:
            self.names.note(owner, path, span)
        return self.node(path, part, rank)

    def _generator(self, path: str, generator: Any, rank: int) -> Any:
        self._last.append((path, lambda: self._plain(path, _rng.get_state(generator), rank)))
        return "generator"

    def _rng(self, path: str, _: Any, rank: int) -> Any:
        def save() -> None:
            self._plain(path, _rng.get_process_state(self._devices - {"cpu"}), self._ranks.rank)

        self._last.append((path, save))
        return "rng"

    def _per_rank(self, path: str, marker: PerRank, rank: int) -> Any:
        if rank != c.SHARED:
            raise InvalidError("PerRank cannot be inside another PerRank")
        node: dict[str, Any] = {"type": "per_rank"}
        if marker.group is not None:
            members = self._ranks.members(marker.group)
            node["groups"] = {str(members[0]): members}
        self.names.note(marker.obj, path)
        self._rank_trees.append((path, self.node(path, marker.obj, self._ranks.rank)))
        return node

    def _tokenizer(self, path: str, tokenizer: Any, rank: int) -> Any:
        """Rank 0's counts: the ranks' copies differ by the options of their latest calls."""
        if rank != c.SHARED or self._ranks.rank == 0:
            for name, data in _tokenizers.files_of(tokenizer).items():
                self.batch.add_bytes(_files.entry_name(path, name), data, rank, c.FILE)
        if rank == c.SHARED:
            self._notes.companions.append(_files.entry_name(path, ""))
        self._leaves.append(path)
        return "tokenizer"

    def _files(self, path: str, marker: Files, rank: int) -> Any:
        root = Path(marker.path).expanduser()
        found = _files.listing(root)
        for relative, file in found.items():
            name = _files.entry_name(path, relative)
            self.batch.add_stream(name, file.stat().st_size, _files.stream(file, False), rank)
        self._leaves.append(path)
        return {"type": "files", "folder": root.is_dir(), "names": dict.fromkeys(found, 1)}
