"""Restoring one module.

A member that the checkpoint has under its name and in its shape is filled in place. Where names,
shapes or versions differ inside a part that has load hooks, the hooks get the saved state dict and
decide. That happens while the load may still be refused, so it is kept ready to be undone.

Code from outside PyTorch may also refuse an entry that fits, or keep the module's own. So it is
tried in the same way, after all other checks, unless its part is too large to hold three times."""

from __future__ import annotations

import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from .._engine._tensors import copy_into, tensor_sort, torch
from .._errors import InvalidError, label, some
from .._models import _hooks, _peft
from .._models._hooks import Part
from .._models._modules import Contents, Member, key_prefix, translator
from .._models._modules import walk as walk_modules
from .._state import _composites, _values
from .._state._markers import Trainable
from .._state._tree import TENSORS, Node, join
from . import _casts, _left_out, _tensor_plan
from ._from_pretrained import Match

if TYPE_CHECKING:
    from ._restore import Restore

Pending = Callable[[], Any]
TRIAL_BYTES = 128 << 20  # the most that one module tries although everything fits


def _is_tensor(member: Member) -> bool:
    return bool(tensor_sort(type(member[2]))) and not member[0].endswith("_extra_state")


def _is_plain(value: Any) -> bool:
    return tensor_sort(type(value)) in ("torch", "dtensor") and not _composites.is_composite(value)


def _version(own: Any) -> Any:
    """Modules have the version 1 unless they say otherwise."""
    return {"version": 1, **(own or {})}


class ModulePlan:
    def __init__(
        self,
        restore: Restore,
        path: str,
        module: Any,
        node: Node | None,
        marker: Trainable | None,
        held: Any = None,
    ) -> None:
        self._restore, self._path, self._module = restore, path, module
        self._contents = contents = Contents(module, restore.materialized.add_module, held)
        contents.name_parameters(restore.names, path)
        with restore.at(path, self._index()):
            self._plan(node, marker)

    def _index(self) -> dict[str, Node] | None:
        """What is saved by clean names, if it is a state dict that has the wrappers' prefixes."""
        index, prefix, contents = self._restore.index, join(self._path, ""), self._contents
        wrapped = [(name, key) for name, key, *_ in contents.members if key and key != name]
        if sum((prefix + key in index) - (prefix + name in index) for name, key in wrapped) <= 0:
            return None
        return {
            prefix + contents.clean(name[len(prefix) :]) if name.startswith(prefix) else name: node
            for name, node in index.items()
        }

    def _plan(self, node: Node | None, marker: Trainable | None) -> None:
        restore, path, module, contents = self._restore, self._path, self._module, self._contents
        self._spent: set[str] = set()  # stored names that need no place of their own
        self._excused: set[str] = set()  # members that need not have been saved
        self._found = self._find()
        restore.held.update(join(path, name) for name in self._found)
        self._values: dict[str, Pending] = {}  # by key, for what is not filled in place
        self._missing: list[Member] = []

        # A tied tensor is filled once, by any of its names.
        filled = {id(each[2]) for each in contents.members if each[0] in self._found}
        absent = [
            each
            for each in contents.members
            if each[0] not in self._found
            and each[0] not in self._excused
            and not (_is_tensor(each) and id(each[2]) in filled)
        ]
        if marker or (node and node.get("partial")):
            absent = _left_out.plan(
                restore, path, module, contents, node, marker is not None, absent
            )
        self._absent = {each[0] for each in absent}

        self._parts: list[Part] = []  # handed their own tensors, once those are filled
        self._tried: list[Part] = []  # handed the saved ones
        self._tried_last: list[Part] = []  # the same, once nothing else stands in the load's way
        self._metadata = self._saved_metadata()
        extra = self._choose_parts(node) if contents.state is not None else {}
        self._plan_members(extra)
        self._lacks(self._missing)

    def _find(self) -> dict[str, Node]:
        restore, members = self._restore, self._contents.members
        found = {each[0]: restore.index.get(join(self._path, each[0])) for each in members}
        if restore.root.get("flat") and not _peft.has_adapters(self._module):
            match = Match(restore, self._path, self._module, members)
            self._spent, self._excused = match.spent, match.excused
            restore.used |= match.spent
            found.update(match.found)
        elif restore.root.get("flat") and not all(found.values()):
            tensors = {each[0]: each[2] for each in members if tensor_sort(type(each[2]))}
            for name, written in _peft.names_on_disk(self._module, tensors).items():
                found[name] = found[name] or restore.index.get(join(self._path, written))
        return {name: node for name, node in found.items() if node is not None}

    def _saved_metadata(self) -> Any:
        """By the modules' keys, as load_state_dict takes it."""
        saved = self._restore.metadata()
        if saved is None:
            return getattr(self._contents.state, _values.METADATA, None)
        names = (
            (raw[:-1], join(self._path, clean[:-1]) if clean else self._path)
            for _, raw, clean in walk_modules(self._module)
        )
        own = {key: saved[name] for key, name in names if name in saved}
        return _values.decode_metadata(own) if own else None

    def _extra(self, node: Node | None) -> dict[str, Node]:
        """The saved entries that no member has the name of."""
        taken = {each.name for each in self._found.values()} | self._spent
        extra = {n: each for n, each in self._restore.entries(self._path) if each.name not in taken}
        if node and node.get("uneven"):  # the rest may be another rank's layers
            homes = {clean[:-1] for _, _, clean in walk_modules(self._module)}
            return {name: each for name, each in extra.items() if name.rpartition(".")[0] in homes}
        return extra

    def _choose_parts(self, node: Node | None) -> dict[str, Node]:
        """Returns the extra entries that go to the hooks."""
        restore = self._restore
        misfits = [
            (each[0], each[2], self._found[each[0]])
            for each in self._contents.members
            if each[0] in self._found
            and _is_tensor(each)
            and not _tensor_plan.fits(restore, each[2], self._found[each[0]])
        ]
        # PyTorch itself takes one element for a scalar, and leaves a subclass to copy what it can.
        lenient = {
            name[: name.rfind(".") + 1]
            for name, value, saved in misfits
            if _composites.is_composite(value)
            or saved.type == "composite"
            or (saved.type in TENSORS and (value.shape, saved.shape) == ((), (1,)))
        }
        parts = _hooks.outermost(self._module, lenient)
        if not parts:
            return {}
        extra = self._extra(node)
        own = getattr(self._contents.state, _values.METADATA, None) or {}
        saved = self._metadata or {}
        outdated = [
            clean
            for _, raw, clean in walk_modules(self._module)
            if raw[:-1] in own and _version(own[raw[:-1]]) != _version(saved.get(raw[:-1]))
        ]
        home = _finder(parts)
        differing = (*self._absent, *extra, *outdated, *(each[0] for each in misfits))
        tried = set(map(home, differing))
        foreign = [p for p in parts if p.clean not in tried and _hooks.is_foreign(p.module)]
        last = set(self._affordable(foreign, home))
        self._tried_last = [part for part in parts if part.clean in last]
        self._tried = [part for part in parts if part.clean in tried]
        self._parts = [part for part in parts if part.clean not in tried | last]
        return {name: each for name, each in extra.items() if home(name) is not None}

    def _affordable(self, parts: list[Part], home: Callable[[str], str | None]) -> list[str]:
        """By the sizes of whole tensors, so that all ranks choose alike."""
        sizes: dict[Any, float] = dict.fromkeys((part.clean for part in parts), 0)
        tensors = [each for each in self._contents.members if parts and _is_tensor(each)]
        ties, origins = self._restore.root.get("ties", {}), defaultdict(set)
        for name, _, value, _, _ in tensors:
            if node := self._found.get(name):
                origins[id(value)].add(ties.get(node.name, node.name))
        for name, _, value, _, _ in tensors:
            if (prefix := home(name)) in sizes:
                # A base's weights come after the trials, and new ties are checked only in place.
                node = self._found.get(name) if len(origins[id(value)]) == 1 else None
                can_try = node is not None and _tensor_plan.is_copyable(value, node)
                sizes[prefix] += value.numel() * value.itemsize if can_try else math.inf
        order = sorted(sizes, key=sizes.__getitem__)
        totals = accumulate(sizes[prefix] for prefix in order)
        return [prefix for prefix, total in zip(order, totals) if total <= TRIAL_BYTES]

    def _plan_members(self, extra: dict[str, Node]) -> None:
        restore, home, last = self._restore, _finder(self._tried), _finder(self._tried_last)
        saved: dict[str, Pending] = {}
        members: list[Member] = []
        last_members: list[Member] = []
        for member in self._contents.members:
            name, key, value, _, _ = member
            path, node = join(self._path, name), self._found.get(name)
            with restore.at(path):
                if home(name) is not None or last(name) is not None:
                    (last_members if home(name) is None else members).append(member)
                    if node is not None:
                        saved[key] = self._as_saved(path, node, value)
                elif name in self._absent:
                    self._missing.append(member)
                elif node is not None and _is_tensor(member):
                    restore.load_into(path, value, node)
                elif node is not None:
                    self._values[key] = restore.build(path, node, value)
        if extra:
            key_of = translator({c: key_prefix(raw) for _, raw, c in walk_modules(self._module)})
            for name, node in extra.items():
                restore.migrated.add(join(self._path, name))
                saved[key_of(name)] = self._as_saved(join(self._path, name), node, None)
        if self._tried:
            late = {key for _, key, *_ in last_members}
            first = {key: each for key, each in saved.items() if key not in late}
            restore.trials.append(lambda: self._try(self._tried, members, first))
        if self._tried_last:
            rest = {key: saved[key] for _, key, *_ in last_members if key in saved}
            restore.last_trials.append(lambda: self._try(self._tried_last, last_members, rest))

    def _as_saved(self, path: str, node: Node, own: Any) -> Pending:
        if node.type in (*TENSORS, "composite") and node.type != "array":
            return _tensor_plan.like(self._restore, path, node, own)
        with self._restore.transfer.early():
            return self._restore.build(path, node)

    def _try(self, parts: list[Part], members: list[Member], saved: dict[str, Pending]) -> None:
        restore = self._restore
        values = {key: pending() for key, pending in saved.items()}
        tied = {id(each[2]): values[each[1]] for each in members if each[1] in values}
        for name, key, value, _, _ in members:
            if key not in values and name not in self._absent:  # tied, or left to the base
                values[key] = tied.get(id(value), value)
        restore.undo.append(_hooks.backup(parts, [each[2] for each in members if _is_tensor(each)]))
        own = {each[1]: each for each in members}
        try:
            missing, refused = _hooks.hand_over(
                parts, values, self._metadata, restore.options.strict
            )
            for key in own.keys() & set(refused):
                if _is_tensor(own[key]) and own[key][2].shape == values[key].shape:
                    copy_into(own[key][2], values[key])
            self._check_kept({key: values[key] for key in refused if key in own and key in values})
        except Exception as cause:
            said = " ".join(str(cause).split()) or repr(cause)
            restore.problems.append(f"{label(self._path)} does not take its state dict: {said}")
            return
        self._check_casts(members, values)
        # A module's own state dict may leave things out, such as a frozen backbone.
        lacking = [own[key] for key in missing if key in own]
        if missing and not lacking:
            lacking = [each for each in members if each[0] in self._absent]
        self._lacks(lacking)
        clean = translator({key_prefix(raw): c for _, raw, c in walk_modules(self._module)})
        restore.refused += [join(self._path, clean(key)) for key in refused if key not in own]

    def _check_casts(self, members: list[Member], saved: dict[str, Any]) -> None:
        """A hook may convert a tensor as it likes, but a plain cast must lose nothing."""
        keys = {
            key: name
            for name, key, own, _, _ in members
            if _is_plain(own)
            and _is_plain(saved.get(key))
            and _casts.may_lose(saved[key].dtype, own.dtype)
        }
        now = Contents(self._module).state if keys else {}
        for key in filter(lambda key: _is_plain(now.get(key)), keys):
            source, target = _composites.local(saved[key]), _composites.local(now[key])
            if torch().equal(source.to(target).reshape(-1), target.reshape(-1)):
                path = join(self._path, keys[key])
                self._restore.problems += _casts.copy_problems(path, source, target)

    def _check_kept(self, refused: dict[str, Any]) -> None:
        """Some modules, as those of bitsandbytes, save entries that they do not load. That is no
        loss if they hold the saved values all the same."""
        now = Contents(self._module).state if refused else {}
        lost = [
            key
            for key, value in refused.items()
            if not tensor_sort(type(value))
            or key not in now
            or not _composites.same(now[key], value)
        ]
        if lost:
            raise InvalidError(f"its load_state_dict() does not take its own {some(lost)}")

    def _lacks(self, members: Iterable[Member]) -> None:
        for name, _, value, owner, _ in members:
            path = join(self._path, name)
            self._restore.absent(path, "tensor")
            self._restore.unfilled[path] = value if owner is None else owner

    def finish(self) -> None:
        """Once the tensors are filled."""
        contents = self._contents
        values = {key: pending() for key, pending in self._values.items()}
        for key in contents.extra.keys() & values.keys():
            contents.extra[key].set_extra_state(values[key])
        if self._parts:
            home = _finder(self._parts)
            state = OrderedDict(
                (key, values.get(key, value))
                for name, key, value, _, _ in contents.members
                if home(name) is not None
            )
            with _hooks.copying_moved(self._parts, state), torch().no_grad():
                _, refused = _hooks.hand_over(self._parts, state, self._metadata, strict=True)
            self._check_kept({key: state.get(key) for key in refused})


def _finder(parts: list[Part]) -> Callable[[str], str | None]:
    """Gives the clean prefix of the part that a name is in."""
    prefixes = {part.clean for part in parts}

    def find(name: str) -> str | None:
        end = len(name)
        while prefixes and end > 0 and name[:end] not in prefixes:
            end = name.rfind(".", 0, end - 1) + 1
        return name[:end] if name[:end] in prefixes else None

    return find
