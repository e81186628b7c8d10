"""OmegaConf's configs, as plain data with their interpolations unresolved."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import Any

from . import _classes, _containers
from ._tensors import derives


def is_config(kind: type) -> bool:
    return derives(kind, "omegaconf", "Container")


def _nodes(config: Any, path: list[Any]) -> Iterator[tuple[list[Any], Any]]:
    yield path, config
    content = config._content
    if isinstance(content, (dict, list, tuple)):  # and not None, "???" or an interpolation
        for key, child in _containers.members(content).items():
            if is_config(type(child)):
                yield from _nodes(child, [*path, key])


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
        omegaconf = importlib.import_module("omegaconf")
        data, settings = omegaconf.OmegaConf.to_container(config, resolve=True), []
    return {"data": data, "place": place or [], "settings": settings}


def _at(root: Any, path: list[Any]) -> Any:
    for key in path:
        root = root._get_node(key)
    return root


def join(parts: dict[str, Any]) -> Any:
    omegaconf = importlib.import_module("omegaconf")
    root = omegaconf.OmegaConf.create(parts["data"], flags={"allow_objects": True})
    root._set_flag("allow_objects", None)
    for path, flags, schema in parts["settings"]:
        node = _at(root, path)
        node._set_flag(list(flags), list(flags.values()))
        if schema is not None:
            node._metadata.object_type = _classes.find(schema, _containers.base_of)
    return _at(root, parts["place"])


def assign(old: Any, new: Any) -> Any:
    """Gives a whole config the contents of another. A part is replaced, and its whole left
    alone."""
    if old._get_parent() is not None or new._get_parent() is not None:
        return new
    vars(old).update(_content=new._content, _metadata=new._metadata)
    old._re_parent()
    old._invalidate_flags_cache()
    return old
