"""Putting a loaded value in the place of an old one, within the old one's own containers."""

from __future__ import annotations

import copy
from collections import OrderedDict
from typing import Any

import numpy as np

from .._state import _containers, _omegaconf
from .._state._values import METADATA, encode, is_plain, is_stateful


def is_fillable(value: Any) -> bool:
    """Whether `assign` can change it, and need not replace it."""
    kind = type(value)
    return (
        kind in (set, bytearray, np.ndarray)
        or (_containers.is_mutable(kind) and not is_stateful(kind))
        or _omegaconf.is_config(kind)
    )


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (is_plain(old) and is_plain(new) and encode(old) == encode(new))


def assign_members(container: Any, items: dict[Any, Any], filled: dict[int, Any]) -> Any:
    """As `assign`, for a container that was loaded member by member."""
    if id(container) not in filled:
        filled[id(container)] = container
    elif all(_is_same(_containers.members(container)[key], new) for key, new in items.items()):
        return container
    else:
        container = copy.copy(container)
    return _containers.with_members(container, items)


def _each(old: dict[Any, Any], new: dict[Any, Any], filled: dict[int, Any]) -> dict[Any, Any]:
    return {key: assign(old.get(key), value, filled) for key, value in new.items()}


def assign(old: Any, new: Any, filled: dict[int, Any]) -> Any:
    """Returns `new`, in the containers of `old` where it can, since others may refer to them.

    `filled` has the containers that this load has used, by id. One that stands in two places, as
    after `best = last = {}`, serves the second only if both were saved with the same value."""
    kind = type(old)
    if kind is dict and type(new) is OrderedDict and hasattr(new, METADATA):
        # Whoever holds the dict gets a module's weights, and the state its versions as well.
        old.clear()
        old.update(new)
    if kind is not type(new):
        return new
    members = _containers.members
    if _containers.base_of(kind) is tuple and len(old) == len(new):
        return _containers.with_members(new, _each(members(old), members(new), filled))
    if _containers.base_of(kind) is object and not _containers.is_mutable(kind):
        # As a mutable record does, it keeps a field that its class has gained since.
        return _containers.with_members(new, {**members(old), **members(new)})
    if not is_fillable(old):
        return new
    if id(old) in filled:
        return old if _is_same(old, new) else new
    filled[id(old)] = old
    if kind is set:
        old.clear()
        old.update(new)
    elif kind is bytearray:
        old[:] = new
    elif kind is np.ndarray:
        fits = old.shape == new.shape and np.can_cast(new.dtype, old.dtype, "equiv")
        if not fits or not old.flags.writeable:
            return new
        old[...] = new
    elif _omegaconf.is_config(kind):
        return _omegaconf.assign(old, new)
    else:
        _containers.with_members(new, _each(members(old), members(new), filled))
        _containers.refill(old, members(new))
        _containers.set_fields(old, _containers.attributes(new).items())
    return old
