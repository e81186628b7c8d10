"""Cutting a tensor subclass anew, for a job with other shards than the one that saved it.

Only the subclass knows how its parts follow its elements. So its own slicing does the cutting, and
also proves each joining of shards: cut apart again, the result must give them back bit for bit."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Optional

from .._engine._geometry import Shape
from .._engine._tensors import torch
from .._errors import InvalidError
from .._state import _composites

Shard = tuple[Shape, Any]  # an offset, and the tensor that lies there
Axes = Sequence[Optional[int]]
_MOST_WAYS = 32


def _with_shape(context: Any, old: Shape, new: Shape) -> Any:
    if isinstance(context, (list, tuple)) and tuple(context) == old:
        return type(context)(new)
    if type(context) in (list, tuple):
        return type(context)(_with_shape(each, old, new) for each in context)
    if type(context) is dict:
        return {key: _with_shape(each, old, new) for key, each in context.items()}
    return context


def _ways(first: Any, dim: int) -> Iterable[Axes]:
    """The axis of each part that may go along with `dim`. An empty slice shows it, if the subclass
    can make one."""
    names = first.__tensor_flatten__()[0]
    try:
        empty = first.narrow(dim, 0, 0)
    except Exception:
        return itertools.islice(itertools.product((dim, None), repeat=len(names)), _MOST_WAYS)
    pairs = (zip(getattr(first, name).shape, getattr(empty, name).shape) for name in names)
    return [[next((i for i, (a, b) in enumerate(sizes) if a != b), None) for sizes in pairs]]


def _by_parts(axes: Axes, tensors: list[Any], dim: int) -> Any:
    """For a subclass without torch.cat."""
    first, parts = tensors[0], {}
    names, context = first.__tensor_flatten__()
    for name, axis in zip(names, axes):
        inner = [getattr(each, name) for each in tensors]
        parts[name] = inner[0] if axis is None else torch().cat(inner, axis)
    shape = list(first.shape)
    shape[dim] = sum(each.shape[dim] for each in tensors)
    whole = torch().empty(shape, device="meta")
    context = _with_shape(context, tuple(first.shape), tuple(shape))
    return type(first).__tensor_unflatten__(parts, context, whole.shape, whole.stride())


def _holds(whole: Any, tensors: list[Any], dim: int) -> bool:
    at = 0
    for each in tensors:
        pairs = zip(
            _composites.dense_parts(whole.narrow(dim, at, each.shape[dim])),
            _composites.dense_parts(each),
        )
        if not all(_composites.same(cut, own) for (_, cut), (_, own) in pairs):
            return False
        at += each.shape[dim]
    return True


def _concatenated(tensors: list[Any], dim: int) -> Any:
    if len(tensors) == 1:
        return tensors[0]
    if len(set(map(type, tensors))) > 1:  # torchao quantizes only the shards of some sizes
        plain = [each.dequantize() if _composites.is_composite(each) else each for each in tensors]
        return torch().cat([each.to(tensors[0].dtype) for each in plain], dim)
    ways = _ways(tensors[0], dim) if hasattr(tensors[0], "__tensor_flatten__") else ()
    for join in (*(partial(_by_parts, axes) for axes in ways), torch().cat):
        try:
            whole = join(tensors, dim)
            if _holds(whole, tensors, dim):
                return whole
        except Exception:  # a subclass may lack either way
            continue
    raise InvalidError(
        f"it was saved as shards of {type(tensors[0]).__qualname__}, which cannot be joined: "
        "load it with the sharding that it was saved with"
    )


def _joined(shards: list[Shard], dim: int) -> Any:
    if len(shards) == 1:
        return shards[0][1]
    starts = sorted({offset[dim] for offset, _ in shards})
    rows = [[each for each in shards if each[0][dim] == start] for start in starts]
    return _concatenated([_joined(row, dim + 1) for row in rows], dim)


def cut(shards: list[Shard], offset: Shape, extent: Shape) -> Any:
    """A box of a tensor, from the shards that overlap it."""
    tensor, corner = _joined(shards, 0), min(at for at, _ in shards)
    whole = tensor
    try:
        for dim, size in enumerate(extent):
            if size != tensor.shape[dim]:
                tensor = tensor.narrow(dim, offset[dim] - corner[dim], size)
        # A slice would keep all of its tensor's memory.
        return tensor if tensor is whole else _composites.clone(tensor)
    except Exception as cause:
        # torchao does not quantize a shard that would split its blocks.
        with suppress(Exception):
            if _composites.is_composite(whole):
                return cut([(corner, whole.dequantize().to(whole.dtype))], offset, extent)
        raise InvalidError(
            f"it is a {type(whole).__qualname__}, which cannot be cut into these shards ({cause}): "
            "load it with the sharding that it was saved with"
        ) from cause
