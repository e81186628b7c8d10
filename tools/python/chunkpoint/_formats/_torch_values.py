"""Values for PyTorch's own files, which torch.load reads by default only if they are of a few
types.

Loose values, such as a path or a date, become the nearest of those. What code will be handed again
keeps its type: a config object, and the state of an object that loads its own."""

from __future__ import annotations

import io
import random
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from .._engine._tensors import torch
from .._state import _containers, _omegaconf, _rng
from .._state._classes import Call
from .._state._tree import join

_SCALARS = (type(None), bool, int, float, complex, str, bytes, bytearray)
_TRUSTED = (dict, OrderedDict, Counter, list, tuple)


class Exact(NamedTuple):
    """A value that is to keep its types."""

    value: Any


def _is_torch(value: Any) -> bool:
    sorts = ("Tensor", "dtype", "device", "Size", "layout", "qscheme")
    return isinstance(value, tuple(getattr(torch(), sort) for sort in sorts))


def plain(value: Any, is_exact: bool = False) -> Any:
    kind = type(value)
    if kind is Exact:
        return plain(value.value, True)
    if kind is bytes and not value:  # pickled as a call of bytes(), which the loader refuses
        return bytearray()
    if kind in _SCALARS or kind is Call or _is_torch(value):
        return value
    if kind in (np.float64, np.int64, np.bool_):
        return value.item()
    base = _containers.base_of(kind)
    if base and (is_exact or kind in _TRUSTED or kind is not base):
        inner = is_exact or kind is not base
        pairs = _containers.members(value).items()
        return _containers.with_members(value, {plain(k, inner): plain(v, inner) for k, v in pairs})
    if is_exact or isinstance(value, Enum) or _omegaconf.is_config(kind):
        return value
    return _nearest(value)


def _nearest(value: Any) -> Any:
    if isinstance(value, dict):
        return plain(dict(value))
    if isinstance(value, (set, frozenset, deque, range)):
        made: Any = set if type(value) is set else tuple if type(value) is frozenset else list
        return made(map(plain, value))
    if isinstance(value, (np.ndarray, np.generic)):
        return plain(value.tolist())
    if isinstance(value, io.BytesIO):
        return plain(value.getvalue())
    if isinstance(value, (torch().Generator, random.Random)):
        return value.get_state() if isinstance(value, torch().Generator) else value.getstate()
    if _rng.sort_of(type(value)):
        return plain(_rng.get_state(value))
    return str(value)  # paths, dates, decimals and the like


def untrusted(value: Any, path: str = "") -> Iterator[str]:
    """The places in a state for which torch.load needs weights_only=False."""
    if type(value) in _TRUSTED:
        for key, item in _containers.members(value).items():
            yield from untrusted(key, path)
            yield from untrusted(item, join(path, str(key)))
    elif type(value) is set:
        yield from untrusted(list(value), path)
    elif type(value) not in _SCALARS and not _is_torch(value):
        yield path or "state"
