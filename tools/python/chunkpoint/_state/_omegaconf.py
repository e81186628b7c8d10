"""OmegaConf's configs, as plain data with their interpolations unresolved."""

from __future__ import annotations

import enum
import importlib
import operator
import pathlib
import typing
from collections.abc import Iterator
from functools import partial
from typing import Any

from .._engine._tensors import derives
from .._errors import InvalidError
from . import _classes, _containers
from ._classes import Call

# What a structured config's fields may be declared as, beside enums and records.
_HINTS: dict[str, Any] = {
    **{kind.__name__: kind for kind in (bool, bytes, float, int, str, pathlib.Path)},
    **{
        name: getattr(typing, name) for name in ("Any", "Dict", "List", "Literal", "Tuple", "Union")
    },
    **{kind.__name__: kind for kind in (dict, list, tuple, type(None))},
    "...": ...,
}
_DECLARED = ("ref_type", "key_type", "element_type")


def is_config(kind: type) -> bool:
    return derives(kind, "omegaconf", "Container")


def _nodes(config: Any, path: list[Any]) -> Iterator[tuple[list[Any], Any]]:
    yield path, config
    for key, child in _children(config).items():
        if is_config(type(child)):
            yield from _nodes(child, [*path, key])


def _is_declarable(kind: type) -> bool:
    return issubclass(kind, enum.Enum) or _containers.base_of(kind) is object


def _encode_hint(hint: Any) -> list[Any]:
    """A name, and then any arguments."""
    if origin := typing.get_origin(hint):
        arguments = typing.get_args(hint)
        if origin is typing.Literal:
            return ["Literal", *arguments]
        is_alias = origin in (dict, list, tuple) and repr(hint).startswith("typing.")
        name = (
            hint._name
            if is_alias
            else origin.__name__
            if origin in (dict, list, tuple)
            else "Union"
        )
        return [name, *map(_encode_hint, arguments)]
    if isinstance(hint, type) and _is_declarable(hint):
        return [_classes.name_of(hint)]
    return [next((name for name, known in _HINTS.items() if known is hint), "Any")]


def _decode_hint(name: str, *given: Any) -> Any:
    hint = _HINTS[name] if name in _HINTS else _classes.find(name, _is_declarable)
    arguments = given if name == "Literal" else tuple(_decode_hint(*each) for each in given)
    return _called(operator.getitem, hint, arguments) if given else hint


def _is_deferred(value: Any) -> bool:
    return any(map(_is_deferred, value)) if type(value) is tuple else isinstance(value, Call)


def _called(function: Any, *arguments: Any) -> Any:
    return Call(function, arguments) if _is_deferred(arguments) else function(*arguments)


def _declarations(nodes: list[tuple[list[Any], Any]]) -> Iterator[list[Any]]:
    """The types by which a structured config checks and converts what is assigned to it."""
    leaves = [
        ([*path, key], child)
        for path, node in nodes
        for key, child in _children(node).items()
        if not is_config(type(child))
    ]
    for path, node in (*nodes, *leaves):
        own = node._metadata
        hints = {name: _encode_hint(getattr(own, name, Any)) for name in _DECLARED}
        hints = {name: hint for name, hint in hints.items() if hint != ["Any"]}
        if hints or not own.optional:
            yield [path, own.optional, hints]


def _declare(root: Any, path: list[Any], optional: bool, given: dict[str, Any]) -> None:
    node, hints = _at(root, path), {name: _decode_hint(*each) for name, each in given.items()}
    if is_config(type(node)):
        vars(node._metadata).update(
            {n: hints[n] for n in _DECLARED if n in hints}, optional=optional
        )
        return
    wrap, parent = importlib.import_module("omegaconf.omegaconf")._node_wrap, node._get_parent()
    hint, value = hints.get("ref_type", Any), node._value()
    make = partial(
        wrap, ref_type=hint, parent=None, is_optional=optional, value=value, key=path[-1]
    )
    if _is_deferred((hint, value)):
        typed: Any = Call(make, (), {"_parent": parent})
    else:
        typed = make()
        typed._set_parent(parent)
    items = {**_children(parent), path[-1]: typed}
    vars(parent)["_content"] = _containers.with_members(parent._content, items)


def resolved(config: Any) -> Any:
    """Plain data. Missing values stay "???", and interpolations stay if any cannot be resolved."""
    omegaconf = importlib.import_module("omegaconf")
    try:
        return omegaconf.OmegaConf.to_container(config, resolve=True)
    except omegaconf.errors.OmegaConfBaseException:
        return omegaconf.OmegaConf.to_container(config, resolve=False)


def split(config: Any) -> dict[str, Any]:
    """A part of a config is kept with the whole, into which its interpolations may reach."""
    root = config._get_root()
    nodes = list(_nodes(root, []))
    settings = []
    for path, node in nodes:
        schema = node._metadata.object_type
        is_typed = isinstance(schema, type) and _containers.base_of(schema) is object
        if is_typed or node._metadata.flags:
            name = _classes.name_of(schema) if is_typed else None
            settings.append([path, dict(node._metadata.flags), name])
    data = importlib.import_module("omegaconf").OmegaConf.to_container(root, resolve=False)
    place = next((path for path, node in nodes if node is config), None)
    if place is None:  # a copy knows its original's parent, which does not hold it
        data, settings, nodes = resolved(config), [], []
    types = list(_declarations(nodes))
    return {"data": data, "place": place or [], "settings": settings, "types": types}


def _at(root: Any, path: list[Any]) -> Any:
    for key in path:
        root = root._get_node(key)
    return root


def join(parts: dict[str, Any]) -> Any:
    omegaconf = importlib.import_module("omegaconf")
    try:
        return _join(omegaconf, parts)
    except omegaconf.errors.OmegaConfBaseException as cause:  # which is no damage to the store
        raise InvalidError(f"OmegaConf does not take it: {cause}") from cause


def _join(omegaconf: Any, parts: dict[str, Any]) -> Any:
    root = omegaconf.OmegaConf.create(parts["data"], flags={"allow_objects": True})
    root._set_flag("allow_objects", None)
    for path, flags, schema in parts["settings"]:
        node = _at(root, path)
        node._set_flag(list(flags), list(flags.values()))
        if schema is not None:
            node._metadata.object_type = _classes.find(schema, _containers.base_of)
    for declaration in parts["types"]:
        _declare(root, *declaration)
    return _at(root, parts["place"])


def assign(old: Any, new: Any) -> Any:
    """Gives a whole config the contents of another. A part is replaced, and its whole left
    alone."""
    if old._get_parent() is not None or new._get_parent() is not None:
        return new
    _refill(old, new)._invalidate_flags_cache()
    return old


def _children(config: Any) -> dict[Any, Any]:
    """None, "???" and an interpolation have none."""
    has_any = isinstance(config._content, (dict, list, tuple))
    return _containers.members(config._content) if has_any else {}


def _refill(old: Any, new: Any) -> Any:
    """The parts stay the objects that they were, since others may hold them."""
    if type(old) is not type(new) or not is_config(type(new)):
        return new
    own, content = _children(old), new._content
    if children := {key: _refill(own.get(key), each) for key, each in _children(new).items()}:
        content = _containers.with_members(content, children)
    vars(old).update(_content=content, _metadata=new._metadata)
    for child in children.values():
        child._set_parent(old)
    return old
