"""What a save says about its modules, so that the engine can export them without Python: configs,
the names that weights have on disk, and what Trainable leaves out. See docs/format.md.

This is on the stall path, so a module is described once, and again only when it has changed."""

from __future__ import annotations

import hashlib
import json
import weakref
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from .._engine import _library as c
from .._engine._handles import Stored
from .._engine._pieces import Batch, engine_shape
from .._engine._tensors import CODES, by_class, derives, dtype_code, tensor_sort
from .._state._checks import read_note
from .._state._tree import RESERVED, Node
from .._state._values import to_blob
from . import _bases, _peft, _precision, _pretrained
from ._modules import Contents, Member, Weight, walk

VERSION = 1
NOTES = RESERVED + "models/"


class Described(NamedTuple):
    fingerprint: Any
    blob: tuple[str, bytes]
    prefixes: list[str]  # of its models


_described: weakref.WeakKeyDictionary[Any, dict[str, Described]] = weakref.WeakKeyDictionary()


@by_class
def _is_model(kind: type) -> bool:
    return derives(kind, "transformers.modeling_utils", "PreTrainedModel") or derives(
        kind, "peft.peft_model", "PeftModel"
    )


@by_class
def _is_quantized(kind: type) -> bool:
    return kind.__module__.startswith("torch.ao.nn.quantized.")


def quantized_blob(names: list[str]) -> tuple[str, bytes]:
    """The note that keeps an export from casting the parts of these tensors."""
    return _blob({"quantized": {f"{name}.": True for name in names}})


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


def _weights(members: list[Member], prefix: str) -> dict[str, Weight]:
    return {
        member[0][len(prefix) :]: Weight.of(member)
        for member in members
        if member[0].startswith(prefix) and tensor_sort(type(member[2]))
    }


def _frozen(weights: dict[str, Weight], left_out: dict[str, Any]) -> dict[str, Any]:
    """Adds to each note what the tensor is."""
    names = defaultdict(list)
    for name, weight in weights.items():
        names[weight.identity].append(name)
    found: dict[str, Any] = {}
    for name, note in left_out.items():
        weight = weights[name]
        code = dtype_code(weight.dtype) or CODES["uint8"]  # a quantized one is in no base
        dtype, shape = c.lib.ckpt_dtype_name(code).decode(), engine_shape(code, weight.shape)
        found[name] = {"dtype": dtype, "shape": shape, **note}
        if tied := [other for other in names[weight.identity] if other != name]:
            found[name]["tied"] = tied
    return found


def _describe_model(model: Any, weights: dict[str, Weight], saved: set[str] | None) -> Any:
    """A model that cannot be described is still saved, and its export gives the reason."""
    library = _peft if _peft.has_adapters(model) else _pretrained
    try:
        node = {"format": library.FORMAT, **library.describe(model, weights, saved)}
    except Exception as cause:
        node = {"format": library.FORMAT, "error": str(cause) or repr(cause)}
    if library is _peft:
        try:
            node["base"] = _peft.describe_base(model, weights)
        except Exception as cause:
            node["base"] = {"error": str(cause) or repr(cause)}
    return node


def _describe(
    prefix: str, module: Any, members: list[Member], left_out: dict[str, Any] | None
) -> dict[str, Any]:
    models: dict[str, Any] = {}
    adapted: tuple[str, ...] = ()
    for model, _, inner in walk(module):
        # What is inside a PEFT model has the adapters' layers in it, and is no model of its own.
        if not _is_model(type(model)) or inner.startswith(adapted):
            continue
        weights = _weights(members, inner)
        saved = None if left_out is None else {n for n in weights if inner + n not in left_out}
        models[prefix + inner] = node = _describe_model(model, weights, saved)
        node.update(_precision.describe(model, weights))
        if node["format"] == _peft.FORMAT:
            adapted += (inner,)
    note: dict[str, Any] = {"models": models}
    if left_out is not None:
        note["frozen"] = {prefix: _frozen(_weights(members, ""), left_out)}
    return note


def in_adapter_files(module: Any, contents: Contents) -> set[str]:
    """The members that an export of a module's adapters needs; and the layers that adapters have
    their own copies of, which are often new heads that no job could make again."""
    replaced = {each[0] for each in contents.members if _peft.REPLACED in each[0]}
    return replaced | {
        inner + name
        for model, _, inner in walk(module)
        if _is_model(type(model)) and _peft.has_adapters(model)
        for name in _peft.file_members(model, _weights(contents.members, inner))
    }


def find_in_bases(
    bases: Sequence[Stored], module: Any, contents: Contents, sought: dict[str, Any], path: str
) -> dict[str, _bases.Origin]:
    """`sought` has the notes on the members to find, as far as there are any."""
    if not bases or not sought:
        return {}
    prefix = f"{path}." if path else ""
    is_noted = all("base" in note for note in sought.values())
    models = {} if is_noted else _describe(prefix, module, contents.members, None)["models"]
    frozen = _frozen(_weights(contents.members, ""), sought)
    return dict(_bases.find(bases, models, prefix, frozen))


class Notes:
    """One save's notes."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._modules: list[str] = []
        self._models: list[str] = []
        self.companions: list[str] = []  # the folders of tokenizers and the like
        self.quantized: list[str] = []  # the prefixes of tensors that no export may cast

    def add(
        self, path: str, module: Any, contents: Contents, left_out: dict[str, Any] | None
    ) -> None:
        """`left_out` has the notes on the members that a Trainable does not hold."""
        prefix = f"{path}." if path else ""
        self._modules.append(prefix)
        if any(map(_is_quantized, contents.kinds)):
            layers = (inner for each, _, inner in walk(module) if _is_quantized(type(each)))
            self.quantized += [prefix + inner for inner in layers]
        kinds = set(filter(_is_model, contents.kinds))
        if not kinds and left_out is None:
            return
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
        adapters = (
            _peft.layer_states(contents.modules) if any(map(_peft.has_adapters, models)) else ()
        )
        fingerprint = (settings, left_out, states, adapters)
        known = _described.setdefault(module, {}) if isinstance(module, Hashable) else {}
        if path not in known or known[path].fingerprint != fingerprint:
            note = _describe(prefix, module, members, left_out)
            known[path] = Described(fingerprint, _blob(note), list(note["models"]))
        self._batch.add_bytes(*known[path].blob)
        self._models += known[path].prefixes

    def finish(self, has_base: bool, is_partial: bool) -> None:
        """With a base, even an empty note tells an export that the save knew what it left out."""
        note: dict[str, Any] = {}
        if len(self._modules) == 1 and self._modules[0] in self._models:
            note["sole"] = self._modules[0]
        if self.companions and self._models:
            note["models"] = {each: {"companions": self._nearest(each)} for each in self._models}
        if self.quantized:
            note["quantized"] = dict.fromkeys(self.quantized, True)
        if note or (has_base and (self._modules or is_partial)):
            self._batch.add_bytes(*_blob(note))

    def _nearest(self, model: str) -> list[str]:
        """The companions that share the longest path with a model."""
        depths = {
            folder: len(list(takewhile(bool, map(str.__eq__, model.split("."), folder.split(".")))))
            for folder in self.companions
        }
        return [folder for folder, depth in depths.items() if depth == max(depths.values())]


def _merge(one: dict[str, Any], other: dict[str, Any]) -> None:
    for key, value in other.items():
        if isinstance(value, dict) and isinstance(one.get(key), dict):
            _merge(one[key], value)
        else:
            one[key] = value


def read(stored: Stored) -> dict[str, Any]:
    """The notes of all the ranks that saved a checkpoint."""
    found: dict[str, Any] = {}
    for kind, blob, _ in stored.entries:
        if kind == c.BLOB and blob.startswith(NOTES):
            _merge(found, read_note(stored, blob))
    return found


def left_out(node: Node) -> dict[str, Any]:
    """The notes on what a partial module lacks, by member."""
    notes = node.get("frozen")  # a rank's own module has them in its tree
    if notes is None:
        notes = read(node.stored).get("frozen", {}).get(f"{node.name}." if node.name else "", {})
    return {name: note for name, note in notes.items() if name not in node.get("items")}


def frozen_notes(contents: Contents, left_out: dict[str, Any]) -> dict[str, Any]:
    return _frozen(_weights(contents.members, ""), left_out)
