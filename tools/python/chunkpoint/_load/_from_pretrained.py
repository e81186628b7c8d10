"""Where a transformers model's weights are in files that are not Chunkpoint's own, by the rules
that from_pretrained follows."""

from __future__ import annotations

import copy
import importlib
import re
from collections.abc import Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from .._engine import _library as c
from .._engine._tensors import derives, tensor_sort
from .._errors import InvalidError
from .._models._modules import Member, Weight
from .._models._modules import walk as walk_modules
from .._state._tree import TENSORS, Node, join
from ._conversions import Conversions, Source

if TYPE_CHECKING:
    from ._restore import Restore

_OTHER_SET = re.compile(r"[^.]*/|.*\.(safetensors|json)/", re.IGNORECASE)  # an import's prefixes


def _is_model(module: Any) -> bool:
    return derives(type(module), "transformers.modeling_utils", "PreTrainedModel")


def _models(root: Any) -> Iterator[tuple[str, Any]]:
    """The outermost ones, by their clean prefixes. The rules go by classes and by modules' names,
    which wrappers change, so each is a twin of the model that has none."""
    modules = {clean: module for module, _, clean in walk_modules(root)}  # the innermost of each
    twins: dict[str, Any] = {}
    found = []
    for clean, module in modules.items():
        parent, dot, name = clean[:-1].rpartition(".")
        holder = twins.get(parent + dot) if clean else None
        if holder is None and not _is_model(module):
            continue
        kind = next(each for each in type(module).__mro__ if not each.__name__.startswith("FSDP"))
        twin: Any = object.__new__(kind)
        twins[clean] = twin
        vars(twin).update(vars(module), _modules={})
        if holder is None:
            found.append((clean, twin))
        else:
            holder._modules[name] = twin
    return iter(found)


class _Rules:
    def __init__(self, model: Any, names: dict[str, Any]) -> None:
        self._model, self._names = model, names
        self._renamings: list[Any] = []
        self._converters: list[Any] = []
        self._loading: Any = None
        if hasattr(
            importlib.import_module("transformers.modeling_utils"), "revert_weight_conversion"
        ):
            self._loading = loading = importlib.import_module("transformers.core_model_loading")
            mapping = importlib.import_module("transformers.conversion_mapping")
            rules = mapping.get_model_conversion_mapping(model)
            self._renamings = [each for each in rules if isinstance(each, loading.WeightRenaming)]
            self._converters = [each for each in rules if isinstance(each, loading.WeightConverter)]
        self._by_pattern = {p: each for each in self._converters for p in each.source_patterns}

    def in_order(self, keys: Any) -> list[str]:
        """Experts are stacked in this order, and some rules remember the keys before."""
        return sorted(keys, key=self._loading.dot_natural_key if self._loading else None)

    def _prefixed(self, name: str) -> str:
        prefix = f"{self._model.base_model_prefix}."
        if name.startswith(prefix) and name[len(prefix) :] in self._names:
            return name[len(prefix) :]
        return prefix + name if prefix + name in self._names else name

    def target(self, key: str) -> tuple[str, str | None]:
        """The name in the model, and the pattern of the conversion that leads there, if any."""
        name, pattern = key, None
        if self._loading:
            name, pattern = self._loading.rename_source_key(key, self._renamings, self._converters)
        name = self._prefixed(name)
        if name not in self._names and key in self._names:
            return self._prefixed(key), None
        return name, pattern

    def converter(self, pattern: str) -> Any:
        return copy.deepcopy(self._by_pattern[pattern])

    def reported(self, missing: set[str], unexpected: set[str]) -> tuple[set[str], set[str]]:
        """Without those that the class says to ignore."""
        info = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unexpected))
        if self._loading:
            self._model._adjust_missing_and_unexpected_keys(info)
        return info.missing_keys, info.unexpected_keys


class Match:
    """`found` has the models' tensors by name. `spent` has the stored names that need no other
    place, and `excused` the members that need not be there."""

    def __init__(self, restore: Restore, path: str, module: Any, members: list[Member]) -> None:
        self.found: dict[str, Node | None] = {}
        self.spent: set[str] = set()
        self.excused: set[str] = set()
        self._restore = restore
        for prefix, model in _models(module):
            own = {
                each[0][len(prefix) :]: each
                for each in members
                if each[0].startswith(prefix) and tensor_sort(type(each[2]))
            }
            start = join(path, prefix)
            saved = {
                name[len(start) :]: node
                for name, node in restore.index.items()
                if name.startswith(start) and node.type in (*TENSORS, "composite")
            }
            if self._may_differ(own, saved):
                self._match(prefix, model, own, saved)

    def _may_differ(self, own: dict[str, Member], saved: dict[str, Node]) -> bool:
        """A state dict that was saved as it was in memory must not be converted again."""
        stored = self._restore.root.stored
        if getattr(stored, "is_model", (c.FILE, "config.json", c.SHARED) in stored.entries):
            return True
        return own.keys() != saved.keys() or any(
            Weight.of(own[name]).shape != node.shape for name, node in saved.items()
        )

    def _match(
        self, prefix: str, model: Any, own: dict[str, Member], saved: dict[str, Node]
    ) -> None:
        rules = _Rules(model, own)
        found: dict[str, Node] = {}
        groups: dict[str, list[Source]] = {}
        left: dict[str, str] = {}  # by key, the name that has no place
        for key in rules.in_order(saved):
            name, pattern = rules.target(key)
            if _OTHER_SET.match(key):
                self.spent.add(saved[key].name)
            elif name in own and pattern is None:
                found.setdefault(name, saved[key])
            elif name in own and pattern and saved[key].type in TENSORS:
                groups.setdefault(name, []).append(Source(key, pattern, saved[key]))
            else:
                left[key] = name
        conversions = Conversions(self._restore.root.stored, model)
        for name, sources in groups.items():
            try:
                made = conversions.add(
                    name, rules.converter(sources[0].pattern), sources, Weight.of(own[name]).dtype
                )
            except InvalidError as cause:
                self._restore.problems.append(str(cause))
                continue
            found.update(made)
            self.spent.update(each.node.name for each in sources)
        # Ties hold under either name, even where a move off the meta device has undone them.
        for pair in 2 * list((getattr(model, "all_tied_weights_keys", None) or {}).items()):
            for one, other in (pair, pair[::-1]):
                if one in own and one not in found and other in found:
                    found[one] = found[other]
        self.found.update((prefix + name, found.get(name)) for name in own)

        absent = own.keys() - found.keys()
        missing, unexpected = rules.reported(absent, set(left.values()))
        self.spent.update(saved[key].name for key, name in left.items() if name not in unexpected)
        has_values = (name for name in absent if own[name][2] not in self._restore.materialized)
        self.excused.update(prefix + name for name in has_values if name not in missing)
        # A base model asks for one part of the file, as a state does that leaves out the others.
        trunk = f"{model.base_model_prefix}."
        is_base = model.base_model is model and any(key.startswith(trunk) for key in saved)
        if is_base and self._restore.options.strict:
            self.spent.update(saved[key].name for key in left if not key.startswith(trunk))
