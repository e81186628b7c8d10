"""What a save says about its modules, so that the engine can export them without Python: configs,
the names that weights have on disk, and what Trainable leaves out. See docs/format.md.

This is on the stall path, so a module is described once, and again only when it has changed."""

from __future__ import annotations

import hashlib
import json
import weakref
from collections import defaultdict
from collections.abc import Hashable
from itertools import takewhile
from typing import Any, NamedTuple

from . import _library as c
from . import _peft, _precision, _pretrained
from ._engine import Stored
from ._guards import read_note
from ._modules import Contents, Member, Weight, walk
from ._pieces import Batch
from ._tensors import by_class, derives, dtype_code, family
from ._tree import RESERVED
from ._values import to_blob

VERSION = 1
NOTES = RESERVED + "models/"


class Described(NamedTuple):
    fingerprint: Any
    blob: tuple[str, bytes]
    prefixes: list[str]  # of its models
    added: set[str]  # members that must be saved although they are not being trained


_described: weakref.WeakKeyDictionary[Any, dict[str, Described]] = weakref.WeakKeyDictionary()


@by_class
def _is_model(kind: type) -> bool:
    return derives(kind, "transformers.modeling_utils", "PreTrainedModel") or derives(
        kind, "peft.peft_model", "PeftModel"
    )


def _blob(note: dict[str, Any]) -> tuple[str, bytes]:
    """Named by its digest, as a tree is: the ranks may hold different parts of a model."""
    blob = to_blob({"version": VERSION, **note})
    return NOTES + hashlib.sha256(blob).hexdigest()[:16], blob


def _settings(models: list[Any]) -> str:
    """Many times quicker than the libraries' own to_dict()."""
    names = ("config", "generation_config", "peft_config")
    return json.dumps(
        [[vars(model).get(name) for name in (*names, "_peft_config")] for model in models],
        default=lambda value: vars(value) if hasattr(value, "to_dict") else repr(value),
        skipkeys=True,
    )


def _is_tensor(value: Any) -> bool:
    """A quantized subclass cannot be saved, but may be frozen and come from the base."""
    return bool(family(type(value))) or hasattr(value, "__tensor_flatten__")


def _weights(members: list[Member], prefix: str) -> dict[str, Weight]:
    return {
        member[0][len(prefix) :]: Weight.of(member)
        for member in members
        if member[0].startswith(prefix) and _is_tensor(member[2])
    }


def _frozen(weights: dict[str, Weight], saved: set[str]) -> dict[str, Any]:
    names = defaultdict(list)
    for name, weight in weights.items():
        names[weight.identity].append(name)
    found: dict[str, Any] = {}
    for name, weight in weights.items():
        if name not in saved and (code := dtype_code(weight.dtype)):
            found[name] = {"dtype": c.lib.ckpt_dtype_name(code).decode(), "shape": weight.shape}
            if tied := [other for other in names[weight.identity] if other != name]:
                found[name]["tied"] = tied
    return found


def _describe_model(model: Any, weights: dict[str, Weight], saved: set[str] | None) -> Any:
    """A model that cannot be described is still saved, and its export gives the reason."""
    library = _peft if _peft.has_adapters(model) else _pretrained
    try:
        return {"format": library.FORMAT, **library.describe(model, weights, saved)}
    except Exception as cause:
        return {"format": library.FORMAT, "error": str(cause) or repr(cause)}


def _describe(
    prefix: str, module: Any, members: list[Member], saved: set[str] | None
) -> tuple[dict[str, Any], set[str]]:
    models: dict[str, Any] = {}
    added: set[str] = set()
    adapted: tuple[str, ...] = ()
    for model, _, inner in walk(module):
        # What is inside a PEFT model has the adapters' layers in it, and is no model of its own.
        if not _is_model(type(model)) or inner.startswith(adapted):
            continue
        own = saved and {name[len(inner) :] for name in saved if name.startswith(inner)}
        models[prefix + inner] = node = _describe_model(model, _weights(members, inner), own)
        node.update(_precision.describe(model, _weights(members, inner)))
        if node["format"] == _peft.FORMAT:
            adapted += (inner,)
            tensors = node.get("weights", {}).values()
            added.update(inner + name for each in tensors for name in each.values())
    note: dict[str, Any] = {"models": models}
    if saved is not None:
        note["frozen"] = {prefix: _frozen(_weights(members, ""), saved | added)}
    return note, added


class Notes:
    """One save's notes."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._modules: list[str] = []
        self._models: list[str] = []
        self.companions: list[str] = []  # the folders of tokenizers and the like

    def add(self, path: str, module: Any, contents: Contents, saved: set[str] | None) -> set[str]:
        """`saved` names the members that a Trainable holds. Returns those that it must hold as
        well, to be a whole adapter."""
        prefix = f"{path}." if path else ""
        self._modules.append(prefix)
        kinds = set(filter(_is_model, contents.kinds))
        if not kinds and saved is None:
            return set()
        models = [each for each in contents.modules if type(each) in kinds]
        members = contents.members
        try:
            settings: Any = _settings(models)
        except (ValueError, RecursionError):  # a config that holds itself
            settings = None
        states = [
            (name, id(owner), owner.dtype, owner.requires_grad) if owner is not None else name
            for name, _, _, owner, _ in members
        ]
        fingerprint = (settings, saved, states)
        known = _described.setdefault(module, {}) if isinstance(module, Hashable) else {}
        if path not in known or known[path].fingerprint != fingerprint:
            note, added = _describe(prefix, module, members, saved)
            known[path] = Described(fingerprint, _blob(note), list(note["models"]), added)
        self._batch.add_bytes(*known[path].blob)
        self._models += known[path].prefixes
        return known[path].added

    def finish(self) -> None:
        note: dict[str, Any] = {}
        if len(self._modules) == 1 and self._modules[0] in self._models:
            note["sole"] = self._modules[0]
        if self.companions and self._models:
            note["models"] = {each: {"companions": self._nearest(each)} for each in self._models}
        if note:
            self._batch.add_bytes(*_blob(note))

    def _nearest(self, model: str) -> list[str]:
        """The companions that share the longest path with a model."""
        depths = {
            folder: len(list(takewhile(bool, map(str.__eq__, model.split("."), folder.split(".")))))
            for folder in self.companions
        }
        return [folder for folder, depth in depths.items() if depth == max(depths.values())]


def frozen_of(stored: Stored) -> dict[str, dict[str, Any]]:
    """What the checkpoint's partial modules lack, by their prefixes."""
    found: dict[str, dict[str, Any]] = {}
    for kind, blob, _ in stored.entries:
        if kind == c.BLOB and blob.startswith(NOTES):
            for module, notes in read_note(stored, blob).get("frozen", {}).items():
                found.setdefault(module, {}).update(
                    (name, note)
                    for name, note in notes.items()
                    if (c.TENSOR, module + name, c.SHARED) not in stored.entries
                )
    return found
