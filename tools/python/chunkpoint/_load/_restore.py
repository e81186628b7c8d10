"""Restores a state in place.

The walk only plans: it matches the state with the checkpoint by name and collects what does not
fit. Each method returns a function that, once the data is read, hands over what was loaded and
gives the object that belongs at that place."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .._engine import _files, _tensors
from .._engine import _library as c
from .._engine._handles import Entry, Stored
from .._engine._tensors import tensor_sort
from .._errors import InvalidError, as_errors, label
from .._models import _elsewhere, _schedules, _settings
from .._models._meta import Materialized
from .._models._modules import Names, Span, stepped
from .._models._schedules import Schedule
from .._ranks._group import Ranks
from .._state import _containers, _labels, _rng, _shards, _tree, _values, _versions
from .._state._containers import base_of
from .._state._markers import Files, FlatShard, PerRank, Trainable, Weights, role
from .._state._registry import adapter_of
from .._state._selection import Selection
from .._state._shards import Shard
from .._state._tree import Node, join
from . import _adapted, _casts, _tensor_plan
from ._assignment import assign, assign_members, is_fillable
from ._build import Build, Pending
from ._module_plan import ModulePlan
from ._optimizer_plan import OptimizerPlan
from ._ties import Target, Ties

if TYPE_CHECKING:
    from ._left_out import LeftOut

_WEIGHTS = ("module", "trainable", "weights", "tensor", "flat_shard", "piece")
# What an object's own state_dict() holds is made anew if it is one of these, and else filled.
_REPLACEABLE = ("tensor", "container", "value")


@dataclass(frozen=True)
class LoadOptions:
    """What a load accepts, and what it may draw on."""

    selection: Selection
    allow_pickle: bool = False
    strict: bool = True
    optional: bool | frozenset[str] = False  # paths that may be absent, or True for all but weights
    any_optimizer: bool = False
    bases: Sequence[Stored] = ()  # the checkpoints under a partial one, nearest first
    any_base: bool = False  # whether frozen weights may differ from those of the saving job
    preference: _settings.Preference = field(default_factory=_settings.Preference)
    prefetches: bool = False  # whether all is fetched and checked before any tensor changes


class Restore(Build):
    def __init__(self, root: Node, ranks: Ranks, options: LoadOptions) -> None:
        super().__init__(options.selection, options.allow_pickle)
        self.root, self.options = root, options
        self.index = options.selection.index(root)
        self.names = Names()
        self.ties = Ties(root)
        self.note_ties(root)
        self.materialized = Materialized()
        self.missing: list[str] = []
        self.refused: list[str] = []  # what modules' hooks were given and did not take
        self.migrated: set[str] = set()  # what they were given under a name that no member has
        self.skipped: list[str] = []
        self.held: set[str] = set()  # the members of modules that the checkpoint has
        self.unfilled: dict[str, Any] = {}  # and the tensors of those that it lacks, by path
        self.in_place: set[str] = set()  # the paths of the tensors that are overwritten
        self.left_out: list[LeftOut] = []
        self.hints: set[str] = set()
        self.optimizers: list[Any] = []
        self.schedules: dict[str, Schedule] = {}  # by path
        # In the order in which they run:
        self.trials: list[Callable[[], None]] = []  # loads that `undo` takes back
        self.undo: list[Callable[[], None]] = [self.materialized.give_back]
        self.deferred: list[tuple[str, dict[str, Node], Callable[[], None]]] = []  # plans
        self.checks: list[Callable[[], None]] = []
        self.last_trials: list[Callable[[], None]] = []  # if all else fits
        self.copies: list[Callable[[], None]] = []  # of what is not read in place
        self.finishing: list[Callable[[], None]] = []  # once all objects have their state
        self.random_states: list[Callable[[], Any]] = []
        self._ranks = ranks
        self._filled: dict[int, Any] = {}
        self._marked = _labels.marked(root, options.selection)
        self._metadata: dict[int, tuple[Any, dict[str, Any]]] = {}

    def plan(self, state: Any) -> Pending:
        kind = role(type(state))
        if kind == "value" and not is_fillable(state):
            raise InvalidError(_cannot_fill("", state))
        if _is_replaced(state):
            raise InvalidError(
                f"a {type(state).__qualname__} cannot be changed, so a new one takes its place: "
                'put it in a dict, as in {"state": ...}'
            )
        if kind != "container":
            return self.plan_at("", state)
        with self.at(""):
            _check_can_hold(state)
            return self._items("", state)

    def later(self, path: str, step: Callable[[], None]) -> None:
        """For planning that needs the whole state to have been seen, and modules to have grown."""
        self.deferred.append((path, self.index, step))

    def plan_deferred(self) -> None:
        while self.deferred:  # emptied, or its cycles would keep the tensors from being freed
            path, index, step = self.deferred.pop(0)
            with self.at(path, index):
                step()

    def metadata(self) -> dict[str, Any] | None:
        """What the saved state dicts say of their modules, by the names that those have here. None
        for a checkpoint from before that was kept, or of DCP: the modules' own counts then."""
        if self.root.get("version") == 1 or self.root.get("dcp"):
            return None
        if id(self.index) not in self._metadata:
            found = _versions.stored([*self.root.walk(), *self.index.values()])
            names = [(node.name, name) for name, node in self.index.items() if node.is_leaf]
            if any(old != new for old, new in names):
                found = _versions.renamed(found, names)
            self._metadata[id(self.index)] = (self.index, found)
        return self._metadata[id(self.index)][1]

    def entries(self, path: str) -> Iterator[tuple[str, Node]]:
        """What is saved below a path as the entries of a state dict, by their keys in it."""
        prefix, own = f"{path}." if path else "", self.index.get(path)
        if own and not self.selection.renames and _is_state_dict(own):
            keys = {node.name: key for key, node in own.children().items()}
            yield from (
                (keys[node.name] if name == node.name else name[len(prefix) :], node)
                for name, node in self.index.items()
                if node.name in keys
            )
            return
        dicts = filter(_is_state_dict, self.root.walk())
        whole = {each.name for node in dicts for each in node.children().values()}
        inside = "\0"
        for name, node in self.index.items():
            is_entry = node.is_leaf or node.name in whole or name.endswith("_extra_state")
            if is_entry and name.startswith(prefix) and not node.name.startswith(inside):
                inside = f"{node.name}."
                yield name[len(prefix) :], node

    @contextmanager
    def at(self, path: str, index: dict[str, Node] | None = None) -> Iterator[None]:
        """Names `path` in errors, and looks names up in `index` meanwhile."""
        outer = self.index
        self.index = outer if index is None else index
        try:
            with as_errors(path):
                yield
        finally:
            self.index = outer

    def _then(self, path: str, finish: Callable[[], Any], result: Any) -> Pending:
        def pending() -> Any:
            with self.at(path):
                finish()
            return result

        return pending

    def plan_at(self, path: str, target: Any) -> Pending:
        kind = role(type(target))
        with self.at(path):
            if kind == "adapted":
                return _adapted.plan(self, path, target)
            _elsewhere.check_classes([type(target)])
            if _shards.is_shard_list(target):
                kind = "piece"
            if kind in ("container", "tensor") and _values.is_plain(target):
                kind = "value"
            node = self.index.get(path)
            if kind == "tokenizer":  # it is saved for export, and the job has made its own
                if node:
                    self.mark_used(node)
                return lambda: target
            if node is None and not self._has_parts(path, kind):
                self.absent(path, kind)
                if kind == "object" and _schedules.kinds(target):
                    self.schedules[path] = Schedule(target, None, None)
                return lambda: target
            if node and node.type == "per_rank" and kind not in ("per_rank", "loader"):
                return self._each_rank(path, PerRank(target), node)
            pending: Pending = getattr(self, "_plan_" + kind)(path, target, node)
            return pending

    def _is_named_optional(self, path: str) -> bool:
        names = self.options.optional
        return not isinstance(names, bool) and any(f"{path}.".startswith(f"{n}.") for n in names)

    def _has_parts(self, path: str, kind: str) -> bool:
        """Whether to look for the parts of something that has no node of its own."""
        if kind not in ("container", "module", "trainable", "weights", "files"):
            return False
        prefix = f"{path}."
        return not self._is_named_optional(path) or any(n.startswith(prefix) for n in self.index)

    def absent(self, path: str, kind: str) -> None:
        if not self.selection.renames and not self.selection.takes(path):
            return
        everything = self.options.optional is True
        optional = kind not in _WEIGHTS if everything else self._is_named_optional(path)
        (self.skipped if optional else self.missing).append(path)

    def _expect(self, path: str, node: Node, kind: str) -> bool:
        if node.type != kind:
            self.problems.append(f"{label(path)} was saved as {node.type}, not as {kind}")
        return node.type == kind

    def build(self, path: str, node: Node, like: Any = None, device: Any = None) -> Pending:
        kind = role(type(like))
        if kind not in _REPLACEABLE or _shards.is_shard_list(like):
            return self.plan_at(path, like)
        if kind == "tensor" and node.type in (*_tree.TENSORS, "composite"):
            sharded = tensor_sort(type(like)) in ("dtensor", "sharded")
            if sharded or getattr(like, "requires_grad", False):
                return self._plan_tensor(path, like, node)
        if node.type == "per_rank":
            return self._each_rank(path, PerRank(like), node)
        return super().build(path, node, like, device)

    def load_into(self, path: str, tensor: Any, node: Node) -> None:
        self.in_place.add(path)
        _tensor_plan.plan(self, path, tensor, node)

    def _read_part(self, part: Target) -> None:
        if not self.ties.is_first(part):
            return
        super()._read_part(part)
        if _casts.needs_check(part.entry, part.local):
            self.checks.append(lambda: self.problems.extend(_casts.stored_problems(*part)))

    def _plan_value(self, path: str, old: Any, node: Node) -> Pending:
        # What was None at the save may be something to pickle by now.
        replaces = node.type == "pickle" or (node.type == "value" and self._allow_pickle)
        if not replaces and not _values.is_plain(old):
            self.problems.append(_cannot_fill(path, old))
        is_own = node.get("also") and role(type(old)) == "container" and _containers.members(old)
        new = self.value(node) if is_own else self.build(path, node)
        return lambda: assign(old, new(), self._filled)

    def _plan_tensor(self, path: str, tensor: Any, node: Node) -> Pending:
        self.names.note(tensor, path)
        if _tensors.derives(type(tensor), "torch.nn", "Parameter"):  # any other may be a copy
            self.materialized.add(tensor)
        self.load_into(path, tensor, node)
        return lambda: tensor

    def _plan_flat_shard(self, path: str, marker: FlatShard, node: Node) -> Pending:
        part = marker._part(self._ranks)
        span = Span.within(part, marker.tensor)
        self.names.note(marker.tensor, path, span)
        self.load_into(path, part, node)
        padding = span._replace(size=span.length - span.size, start=span.size).of(marker.tensor)
        return self._then(path, lambda: _tensors.copy_into(padding.local, 0), marker)

    def _plan_piece(self, path: str, marker: Shard | list[Shard], node: Node) -> Pending:
        if isinstance(marker, list):
            parts = _shards.parts_of(marker)
            if node.type == "value" and all(each.geometry.shape == () for each in parts):
                for each in parts:
                    self._number_into(path, each.local, node)
            else:
                self.load_into(path, parts, node)
            return lambda: marker
        part, owner, span = stepped(marker)
        if marker.offset is None:
            self.names.note(owner, path, span)
        self.load_into(path, part, node)
        return lambda: marker

    def _number_into(self, path: str, local: Any, node: Node) -> None:
        """A counter may be a plain number in one job and an array in the next."""
        number = self.value(node)
        self.in_place.add(path)
        self.checks.append(
            lambda: self.problems.extend(_casts.number_problems(path, number(), local))
        )
        self.copies.append(lambda: _tensors.copy_into(local, np.array(number())))

    def _plan_container(self, path: str, container: Any, node: Node | None) -> Pending:
        if node and node.type == "pickle":
            return self._plan_value(path, container, node)
        return self._items(path, container)

    def _items(self, path: str, container: Any) -> Pending:
        _elsewhere.check_state_dict(container, loading=True)
        members = _containers.members(container)
        labels = _labels.to_load(members, self._marked.get(path)).items()
        items = [(key, self.plan_at(join(path, name), members[key])) for name, key in labels]
        versions = None
        if _values.METADATA in _containers.attributes(container):  # it is for load_state_dict
            versions = _versions.below(self.metadata(), path)
        node = self.index.get(path)
        takes_them = (
            node and base_of(type(container)) is not object and hasattr(container, "__dict__")
        )
        saved = node.get("attributes", {}) if node and takes_them else {}
        attributes = [(name, _values.decode(own)) for name, own in saved.items()]

        def pending() -> Any:
            _containers.set_fields(container, attributes)
            if versions is not None:
                setattr(container, _values.METADATA, _values.decode_metadata(versions))
            return assign_members(container, {key: item() for key, item in items}, self._filled)

        return pending

    def _plan_object(self, path: str, stateful: Any, node: Node) -> Pending:
        # Asking a loader for its state would start its workers.
        asks = role(type(stateful)) != "loader" and node.unwrapped().type != "value"
        state = self.build(path, node.unwrapped(), stateful.state_dict() if asks else None)
        if _schedules.kinds(stateful):
            self.schedules[path] = schedule = Schedule(stateful, node.get("kinds"), state)
            if schedule.is_another and self.options.preference.settings == "mine":
                return lambda: stateful
        return self._then(path, lambda: stateful.load_state_dict(state()), stateful)

    def _plan_loader(self, path: str, loader: Any, node: Node) -> Pending:
        if node.type == "per_rank":
            return self._each_rank(path, PerRank(loader), node)
        return self._plan_object(path, loader, node)

    def _plan_optimizer(self, path: str, optimizer: Any, node: Node) -> Pending:
        _elsewhere.check_optimizer(optimizer)
        self.optimizers.append(optimizer)
        if node.type != "optimizer":
            return self._plan_object(path, optimizer, node)
        plans: list[OptimizerPlan] = []

        def plan() -> None:
            plans.append(OptimizerPlan(self, path, optimizer, node))

        def apply() -> None:
            plans[0].apply()

        self.later(path, plan)
        return self._then(path, apply, optimizer)

    def _plan_trainable(self, path: str, marker: Trainable, node: Node | None) -> Pending:
        if role(type(marker.model)) != "module":
            _elsewhere.check_classes([type(marker.model)])
            raise InvalidError("Trainable needs a torch.nn.Module")
        return self._then(path, self._plan_module(path, marker.model, node, marker), marker)

    def _plan_weights(self, path: str, marker: Weights, node: Node | None) -> Pending:
        plan = ModulePlan(self, path, marker.module, node, None, marker.held)
        return self._then(path, plan.finish, marker)

    def _plan_module(
        self, path: str, module: Any, node: Node | None, marker: Trainable | None = None
    ) -> Pending:
        return self._then(path, ModulePlan(self, path, module, node, marker).finish, module)

    def _plan_files(self, path: str, marker: Files, node: Node | None) -> Pending:
        root, stored = Path(marker.path).expanduser(), self.root.stored

        def write(entry: Entry, file: Path) -> None:
            if marker.restore == "all" or _files.is_missing(file):
                self.transfer.file(stored, entry, file)

        if self.root.get("flat"):  # an imported folder
            prefix = _files.entry_name(path, "")
            for entry in stored.entries.values():
                if (
                    entry.kind == c.FILE
                    and entry.rank == c.SHARED
                    and entry.name.startswith(prefix)
                ):
                    write(entry, root / entry.name[len(prefix) :])
                    node = self.root
            if node is not self.root:
                self.absent(path, "files")
        elif node is None:
            self.absent(path, "files")
        elif self._expect(path, node, "files"):
            self.mark_used(node)
            # The engine has checked that an entry's name is a relative path without "..".
            for name in node.get("names"):
                entry = stored.entry(c.FILE, _files.entry_name(node.name, name), node.rank)
                write(entry, root / name if node.get("folder") else root)
            if node.get("folder"):
                return self._then(path, lambda: root.mkdir(parents=True, exist_ok=True), marker)
        return lambda: marker

    def _plan_generator(
        self, path: str, generator: Any, node: Node, new_rank: int | None = None
    ) -> Pending:
        if self._expect(path, node, "generator"):
            saved = self.value(node)
            self.checks.append(lambda: _rng.check_fits(generator, saved(), label(path)))
            self.random_states.append(
                lambda: _rng.set_state(
                    generator, saved() if new_rank is None else _rng.derive(saved(), new_rank)
                )
            )
        return lambda: generator

    def _plan_rng(self, path: str, marker: Any, node: Node) -> Pending:
        if self._expect(path, node, "rng"):
            rank, world = self._ranks.rank, range(node.stored.info.world_size)
            holders = [each for each in world if (c.BLOB, node.name, each) in node.stored.entries]
            saved = self.value(node, rank if rank in holders else holders[rank % len(holders)])

            devices = self.transfer.devices

            def restore() -> None:
                states = _rng.usable(saved(), devices)
                if rank not in holders:
                    states = {name: _rng.derive(state, rank) for name, state in states.items()}
                _rng.set_process_state(states)

            self.random_states.append(restore)
        return lambda: marker

    def _plan_per_rank(self, path: str, marker: PerRank, node: Node) -> Pending:
        if node.type == "per_rank":
            value = self._each_rank(path, marker, node)
        else:
            value = self.plan_at(path, marker.obj)
        return self._then(path, lambda: setattr(marker, "obj", value()), marker)

    def _each_rank(self, path: str, marker: PerRank, node: Node) -> Pending:
        """Restores `marker.obj` from a per_rank node."""
        self.mark_used(node)
        own, target = self._ranks.rank, marker.obj
        rank, size = self._ranks.within(marker.group)
        groups = list(node.get("groups", {}).values()) or [list(range(node.stored.info.world_size))]
        if marker.group is None and node.stored.info.world_size == size:
            groups = [list(range(size))]
        members = next((each for each in groups if each[rank : rank + 1] == [own]), groups[0])
        holders = set(_tree.holders(node))
        old = [member for member in members if member in holders]
        if len(members) == size:
            if members[rank] not in holders:
                self.absent(path, "per_rank")
                return lambda: target
            (root,) = _tree.read_rank_roots(node, [members[rank]])
            index = {path + each.name[len(node.name) :]: each for each in root.walk()}
            with self.at(path, index):
                return self.plan_at(path, target)
        if marker.reshard is not None:
            reshard = marker.reshard
            values = [self.build(path, root) for root in _tree.read_rank_roots(node, old)]
            return lambda: _put(path, target, reshard([value() for value in values], rank, size))
        if role(type(target)) == "generator":
            (root,) = _tree.read_rank_roots(node, [old[rank % len(old)]])
            return self._plan_generator(path, target, root, None if rank < len(old) else rank)
        self.problems.append(
            f"{label(path)} was saved for each of {len(members)} ranks, and now there are {size}: "
            "wrap it in PerRank(..., reshard=function), or leave it out"
        )
        return lambda: target


def _cannot_fill(path: str, target: Any) -> str:
    kind = type(target)
    return (
        f"{label(path)} is a {kind.__module__}.{kind.__qualname__}, which cannot be filled: "
        "use a plain dict, or give it state_dict() and load_state_dict()"
    )


def _is_state_dict(node: Node) -> bool:
    return node.type == "module" or node.unwrapped().get("metadata") is not None


def _is_replaced(value: Any) -> bool:
    adapter = adapter_of(type(value))
    return adapter is not None and adapter.rebuild is not None


def _check_can_hold(state: Any) -> None:
    """A state that cannot be changed has nowhere to put a number, which is replaced."""
    if _containers.is_mutable(type(state)):
        return
    for key, member in _containers.members(state).items():
        kind = role(type(member))
        if kind == "container" and not _shards.is_shard_list(member):
            _check_can_hold(member)
        elif (kind == "value" and not is_fillable(member)) or _is_replaced(member):
            raise InvalidError(
                f'a {type(state).__qualname__} cannot be changed, so its "{key}" cannot be '
                "restored: put it in a dict"
            )


def _put(path: str, target: Any, value: Any) -> Any:
    """Gives a resharded value to the object that it is for."""
    kind = role(type(target))
    if kind in ("object", "loader", "module", "optimizer"):
        target.load_state_dict(value)
    elif kind == "generator":
        _rng.set_state(target, _rng.get_state(value))
    elif kind == "tensor" and tuple(getattr(value, "shape", ())) == tuple(target.shape):
        if _casts.copy_problems(path, value, target):  # too late for a MismatchError's promise
            raise InvalidError(
                f"the `reshard` of {label(path)} gave values that {target.dtype} cannot hold"
            )
        _tensors.copy_into(target, value)
    elif kind == "container" and isinstance(target, dict) and not _values.is_plain(target):
        for key, item in value.items():
            target[key] = _put(path, target.get(key), item)
    else:
        return assign(target, value, {})
    return target
