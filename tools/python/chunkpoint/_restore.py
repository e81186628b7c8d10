"""Restores a state in place.

The walk only plans: it matches the state with the checkpoint by name and collects what does not
fit. Each method returns a function that, once the data is read, hands over what was loaded and
gives the object that belongs at that place."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from . import _files, _optimizers, _peft, _rng, _tensors, _tree, _values
from . import _library as c
from ._build import Build, Pending
from ._engine import Stored
from ._errors import InvalidError, as_errors, label
from ._markers import Files, FlatShard, PerRank, Trainable, role
from ._modules import Contents, Member, Names, Span, optimized, trained
from ._ranks import Ranks
from ._selection import Selection
from ._tensors import family
from ._ties import Target, Ties
from ._tree import Ref, join

_WEIGHTS = ("module", "trainable", "tensor", "flat_shard")
# What an object's own state_dict() holds is made anew if it is one of these, and else filled.
_REPLACEABLE = ("tensor", "container", "value")


class Restore(Build):
    """`optional` lists the paths that may be absent, or is True for all but weights. `bases` are
    the checkpoints under a partial one, nearest first."""

    def __init__(
        self,
        root: Ref,
        ranks: Ranks,
        selection: Selection,
        allow_pickle: bool,
        optional: bool | frozenset[str] = False,
        bases: Sequence[Stored] = (),
    ) -> None:
        super().__init__(selection, allow_pickle)
        self.root = root
        self.index = selection.index(root)
        self.names = Names()
        self.ties = Ties(root)
        self.other_optimizers: list[str] = []  # problems that the caller may accept
        self.missing: list[str] = []
        self.skipped: list[str] = []
        self.hints: set[str] = set()
        self.scheduled: dict[int, str] = {}  # schedulers' paths, by the id of their optimizer
        self.checks: list[Callable[[], None]] = []  # run once the values are read
        self.random_states: list[Callable[[], Any]] = []  # set after everything else
        self._ranks = ranks
        self._optional = optional
        self._bases = bases
        self._optimizers: list[Any] = []
        self._filled: dict[int, Any] = {}
        self._later: list[tuple[str, dict[str, Ref], Callable[[], None]]] = []

    def plan(self, state: Any) -> Pending:
        if type(state) in _values.MAPPINGS:
            with self._at(""):
                pending = self._items("", state)
        elif role(type(state)) == "value" and not _values.is_fillable(state):
            raise InvalidError(_cannot_fill("", state))
        else:
            pending = self.fill("", state)
        while self._later:  # emptied, or its cycles would keep the tensors from being freed
            path, index, step = self._later.pop(0)
            with self._at(path, index):
                step()
        return pending

    @contextmanager
    def _at(self, path: str, index: dict[str, Ref] | None = None) -> Iterator[None]:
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
            with self._at(path):
                finish()
            return result

        return pending

    def fill(self, path: str, target: Any) -> Pending:
        kind = role(type(target))
        with self._at(path):
            if kind in ("container", "tensor") and _values.is_plain(target):
                kind = "value"
            ref = self.index.get(path)
            if kind == "tokenizer":  # it is saved for export, and the job has made its own
                if ref:
                    self.mark_used(ref)
                return lambda: target
            if ref is None and not self._has_parts(path, kind):
                self._absent(path, kind)
                return lambda: target
            if ref and ref.type == "per_rank" and kind not in ("per_rank", "loader"):
                return self._each_rank(path, PerRank(target), ref)
            pending: Pending = getattr(self, "_fill_" + kind)(path, target, ref)
            return pending

    def _is_named_optional(self, path: str) -> bool:
        names = self._optional
        return not isinstance(names, bool) and any(f"{path}.".startswith(f"{n}.") for n in names)

    def _has_parts(self, path: str, kind: str) -> bool:
        """Whether to look for the parts of something that has no node of its own."""
        if kind not in ("container", "module", "trainable", "files"):
            return False
        prefix = f"{path}."
        return not self._is_named_optional(path) or any(n.startswith(prefix) for n in self.index)

    def _absent(self, path: str, kind: str) -> None:
        if not self.selection.renames and not self.selection.takes(path):
            return
        optional = kind not in _WEIGHTS if self._optional is True else self._is_named_optional(path)
        (self.skipped if optional else self.missing).append(path)

    def _expect(self, path: str, ref: Ref, kind: str) -> bool:
        if ref.type != kind:
            self.problems.append(f"{label(path)} was saved as {ref.type}, not as {kind}")
        return ref.type == kind

    def build(self, path: str, ref: Ref, like: Any = None, device: Any = None) -> Pending:
        kind = role(type(like))
        if kind not in _REPLACEABLE:
            return self.fill(path, like)
        if kind == "tensor" and ref.type in _tree.TENSORS:
            sharded = family(type(like)) in ("dtensor", "sharded")
            if sharded or getattr(like, "requires_grad", False):
                return self._fill_tensor(path, like, ref)
        if ref.type == "per_rank":
            return self._each_rank(path, PerRank(like), ref)
        return super().build(path, ref, like, device)

    def _read_part(self, part: Target) -> None:
        if self.ties.is_first(part):
            super()._read_part(part)

    def _fill_value(self, path: str, old: Any, ref: Ref) -> Pending:
        # What was None at the save may be something to pickle by now.
        replaces = ref.type == "pickle" or (ref.type == "value" and self._allow_pickle)
        if not replaces and not _values.is_plain(old):
            self.problems.append(_cannot_fill(path, old))
        new = self.value(ref) if ref.get("also") and old else self.build(path, ref)
        return lambda: _values.assign(old, new(), self._filled)

    def _fill_tensor(self, path: str, tensor: Any, ref: Ref) -> Pending:
        self.names.note(tensor, path)
        self.load_into(path, tensor, ref)
        return lambda: tensor

    def _fill_flat_shard(self, path: str, marker: FlatShard, ref: Ref) -> Pending:
        part = self._ranks.flat_shard(marker)
        span = Span.within(part, marker.tensor)
        self.names.note(marker.tensor, path, span)
        self.load_into(path, part, ref)
        padding = span._replace(size=span.length - span.size, start=span.size).of(marker.tensor)
        return self._then(path, lambda: _tensors.copy_into(padding.local, 0), marker)

    def _fill_container(self, path: str, container: Any, ref: Ref | None) -> Pending:
        if ref and ref.type == "pickle":
            return self._fill_value(path, container, ref)
        return self._items(path, container)

    def _items(self, path: str, container: Any) -> Pending:
        labels = _values.labelled(container).items()
        items = [(key, self.fill(join(path, name), container[key])) for name, key in labels]

        def pending() -> Any:
            if type(container) is tuple:
                return tuple(item() for _, item in items)
            for key, item in items:
                container[key] = item()
            return container

        return pending

    def _fill_object(self, path: str, stateful: Any, ref: Ref) -> Pending:
        if _tensors.derives(type(stateful), "torch.optim.lr_scheduler", "LRScheduler"):
            self.scheduled[id(getattr(stateful, "optimizer", None))] = path
        # Asking a loader for its state would start its workers.
        asks = role(type(stateful)) != "loader" and ref.unwrapped().type != "value"
        state = self.build(path, ref.unwrapped(), stateful.state_dict() if asks else None)
        return self._then(path, lambda: stateful.load_state_dict(state()), stateful)

    def _fill_loader(self, path: str, loader: Any, ref: Ref) -> Pending:
        if ref.type == "per_rank":
            return self._each_rank(path, PerRank(loader), ref)
        return self._fill_object(path, loader, ref)

    def _fill_optimizer(self, path: str, optimizer: Any, ref: Ref) -> Pending:
        self._optimizers.append(optimizer)
        if ref.type != "optimizer":
            return self._fill_object(path, optimizer, ref)
        plans: list[_optimizers.Plan] = []

        def plan() -> None:
            plans.append(_optimizers.Plan(self, path, optimizer, ref))

        def apply() -> None:
            plans[0].apply()

        self._later.append((path, self.index, plan))
        return self._then(path, apply, optimizer)

    def _fill_trainable(self, path: str, marker: Trainable, ref: Ref | None) -> Pending:
        if role(type(marker.model)) != "module":
            raise InvalidError("Trainable needs a torch.nn.Module")
        return self._then(path, self._fill_module(path, marker.model, ref, marker), marker)

    def _fill_module(
        self, path: str, module: Any, ref: Ref | None, marker: Trainable | None = None
    ) -> Pending:
        contents = Contents(module, loading=True)
        values: dict[str, Pending] = {}
        filled: set[int] = set()
        for name, _, _, owner, span in contents.members:
            if owner is not None:
                self.names.note(owner, join(path, name), span)

        def take(members: list[Member], find: Callable[[str], Ref | None]) -> list[Member]:
            """Returns those that are still absent. Tied tensors are filled once, by any name."""
            absent = []
            for member in members:
                name, key, value, _, _ = member
                found = find(name)
                if found is None:
                    absent.append(member)
                elif not family(type(value)) or key.endswith("_extra_state"):
                    values[key] = self.build(join(path, name), found, value)
                else:
                    with self._at(join(path, name)):
                        self.load_into(join(path, name), value, found)
                    filled.add(id(value))
            return [member for member in absent if id(member[2]) not in filled]

        absent = take(contents.members, lambda name: self.index.get(join(path, name)))
        if absent and self.root.get("flat") and _peft.has_adapters(module):
            tensors = {each[0]: each[2] for each in contents.members if family(type(each[2]))}
            written = _peft.names_on_disk(module, tensors)
            absent = take(absent, lambda name: self.index.get(join(path, written.get(name, name))))
        lacking = absent
        bases = self._bases if ref and ref.get("partial") and absent else ()
        if ref and bases:
            used, self.used = self.used, set()
            for base in bases:
                names = [member[0] for member in lacking]
                lacking = take(lacking, finder(_tree.read_root(base), ref.name, names))
            self.used = used
            lacking = [member for member in lacking if member[3] is not None]

        def report_missing() -> None:
            needed = {member[0] for member in lacking}
            if marker:
                trainable, by_optimizer = trained(contents.members, optimized(self._optimizers))
                # Without its optimizers, a model cannot tell what was being trained.
                knows = by_optimizer or not (ref and ref.get("optimized"))
                trainable &= {member[0] for member in absent} if knows else set()
                # A base may name its weights otherwise, as it does under a LoRA wrapper.
                self.skipped += [join(path, name) for name in sorted(needed - trainable) if bases]
                needed = trainable
            for name in (join(path, member[0]) for member in absent if member[0] in needed):
                if self.selection.renames or self.selection.takes(name):
                    self.missing.append(name)

        self._later.append((path, self.index, report_missing))
        return self._then(
            path, lambda: contents.finish_loading({k: v() for k, v in values.items()}), module
        )

    def _fill_files(self, path: str, marker: Files, ref: Ref | None) -> Pending:
        root, stored = Path(marker.path).expanduser(), self.root.stored
        if self.root.get("flat"):  # an imported folder
            prefix = _files.entry_name(path, "")
            for entry in stored.entries.values():
                if (
                    entry.kind == c.FILE
                    and entry.rank == c.SHARED
                    and entry.name.startswith(prefix)
                ):
                    self.transfer.file(stored, entry, root / entry.name[len(prefix) :])
                    ref = self.root
            if ref is not self.root:
                self._absent(path, "files")
        elif ref is None:
            self._absent(path, "files")
        elif self._expect(path, ref, "files"):
            self.mark_used(ref)
            # The engine has checked that an entry's name is a relative path without "..".
            for name in ref.get("names"):
                entry = stored.entry(c.FILE, _files.entry_name(ref.name, name), ref.rank)
                self.transfer.file(stored, entry, root / name if ref.get("folder") else root)
            if ref.get("folder"):
                return self._then(path, lambda: root.mkdir(parents=True, exist_ok=True), marker)
        return lambda: marker

    def _fill_generator(
        self, path: str, generator: Any, ref: Ref, new_rank: int | None = None
    ) -> Pending:
        if self._expect(path, ref, "generator"):
            saved = self.value(ref)
            self.checks.append(lambda: _rng.check_fits(generator, saved(), label(path)))
            self.random_states.append(
                lambda: _rng.set_state(
                    generator, saved() if new_rank is None else _rng.derive(saved(), new_rank)
                )
            )
        return lambda: generator

    def _fill_rng(self, path: str, marker: Any, ref: Ref) -> Pending:
        if self._expect(path, ref, "rng"):
            rank, world = self._ranks.rank, range(ref.stored.info.world_size)
            holders = [each for each in world if (c.BLOB, ref.name, each) in ref.stored.entries]
            saved = self.value(ref, rank if rank in holders else holders[rank % len(holders)])

            def restore() -> None:
                states = _rng.usable(saved())
                if rank not in holders:
                    states = {name: _rng.derive(state, rank) for name, state in states.items()}
                _rng.set_process_state(states)

            self.random_states.append(restore)
        return lambda: marker

    def _fill_per_rank(self, path: str, marker: PerRank, ref: Ref) -> Pending:
        if ref.type == "per_rank":
            value = self._each_rank(path, marker, ref)
        else:
            value = self.fill(path, marker.obj)
        return self._then(path, lambda: setattr(marker, "obj", value()), marker)

    def _each_rank(self, path: str, marker: PerRank, ref: Ref) -> Pending:
        """Restores `marker.obj` from a per_rank node."""
        self.mark_used(ref)
        own, target = self._ranks.rank, marker.obj
        rank, size = self._ranks.within(marker.group)
        groups = list(ref.get("groups", {}).values()) or [list(range(ref.stored.info.world_size))]
        if marker.group is None and ref.stored.info.world_size == size:
            groups = [list(range(size))]
        members = next((each for each in groups if each[rank : rank + 1] == [own]), groups[0])
        holders = set(_tree.holders(ref))
        old = [member for member in members if member in holders]
        if len(members) == size:
            if members[rank] not in holders:
                self._absent(path, "per_rank")
                return lambda: target
            (root,) = _tree.read_rank_roots(ref, [members[rank]])
            index = {path + each.name[len(ref.name) :]: each for each in root.walk()}
            with self._at(path, index):
                return self.fill(path, target)
        if marker.reshard is not None:
            reshard = marker.reshard
            values = [self.build(path, root) for root in _tree.read_rank_roots(ref, old)]
            return lambda: _put(target, reshard([value() for value in values], rank, size))
        if role(type(target)) == "generator":
            (root,) = _tree.read_rank_roots(ref, [old[rank % len(old)]])
            return self._fill_generator(path, target, root, None if rank < len(old) else rank)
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


def finder(base: Ref, path: str, names: list[str]) -> Callable[[str], Ref | None]:
    """Looks up a module's names in a base, which may hold it under any path or under none."""
    refs = list(base.walk())
    leaves = {ref.name: ref for ref in refs if ref.is_leaf}
    prefixes = [path, "", *(ref.name for ref in refs if ref.type == "module")]
    prefix = max(prefixes, key=lambda each: sum(join(each, name) in leaves for name in names))
    return lambda name: leaves.get(join(prefix, name))


def _put(target: Any, value: Any) -> Any:
    """Gives a resharded value to the object that it is for."""
    kind = role(type(target))
    if kind in ("object", "loader", "module", "optimizer"):
        target.load_state_dict(value)
    elif kind == "generator":
        _rng.set_state(target, _rng.get_state(value))
    elif kind == "tensor" and tuple(getattr(value, "shape", ())) == tuple(target.shape):
        _tensors.copy_into(target, value)
    elif type(target) in _values.MAPPINGS and not _values.is_plain(target):
        for key, item in value.items():
            target[key] = _put(target.get(key), item)
    else:
        return _values.assign(target, value, {})
    return target
