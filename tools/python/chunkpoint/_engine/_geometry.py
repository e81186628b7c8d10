"""Where a rank's memory lies in a whole tensor. Results are cached by value: a model has few
distinct shapes, and working them out again would cost more than copying the data."""

from __future__ import annotations

import itertools
from functools import lru_cache
from typing import Any, NamedTuple

from .._errors import InvalidError

CACHED = 4096
Shape = tuple[int, ...]
Runs = list[tuple[int, int]]  # the start and length of stretches of one dimension


class Box(NamedTuple):
    offset: Shape  # in the whole tensor
    extent: Shape
    start: Shape  # in the local memory


class Geometry:
    """The whole tensor, some boxes of it, or a range of its flattened elements."""

    def __init__(
        self, shape: Shape, boxes: tuple[Box, ...] = (), flat: tuple[int, int] | None = None
    ) -> None:
        self.shape = tuple(shape)
        self.boxes = boxes
        self.flat = flat

    def as_box(self) -> tuple[Shape, Shape] | None:
        """The offset and extent of a shard, or None if it is empty."""
        if self.flat == (0, 0):
            return None
        if self.flat or len(self.boxes) > 1:
            raise InvalidError("each rank's shard of a tensor subclass must be one box")
        return self.boxes[0][:2] if self.boxes else ((0,) * len(self.shape), self.shape)


@lru_cache(CACHED)
def whole(shape: Shape) -> Geometry:
    return Geometry(shape)


@lru_cache(CACHED)
def flat_range(shape: Shape, first: int, count: int) -> Geometry:
    return Geometry(shape, flat=(first, count))


@lru_cache(CACHED)
def box(shape: Shape, offset: Shape, extent: Shape) -> Geometry:
    return Geometry(shape, (Box(offset, extent, (0,) * len(shape)),))


def _chunk(start: int, length: int, parts: int, index: int) -> tuple[int, int]:
    """Part `index` as torch.chunk cuts it: all are equal but the last, and some may be empty."""
    size = -(-length // parts)
    first = min(size * index, length)
    return start + first, min(size, length - first)


def _select(runs: Runs, wanted: Runs) -> Runs:
    """The stretches at the `wanted` positions of `runs` laid end to end."""
    chosen: Runs = []
    for first, count in wanted:
        at = 0
        for start, length in runs:
            low, high = max(first, at), min(first + count, at + length)
            if low < high:
                chosen.append((start + low - at, high - low))
            at += length
    return chosen


def _shard(runs: Runs, placement: Any, parts: int, index: int) -> Runs:
    # A strided shard takes its part of each of `split_factor` blocks; a plain one has one block.
    blocks = int(getattr(placement, "split_factor", 1))
    total = sum(length for _, length in runs)
    wanted = [_chunk(*_chunk(0, total, blocks, block), parts, index) for block in range(blocks)]
    return _select(runs, wanted)


@lru_cache(CACHED)
def placed(
    shape: Shape, local_shape: Shape, placements: tuple[Any, ...], mesh: Shape, place: Shape | None
) -> Geometry:
    """The share of a DTensor that is held at coordinate `place` of its mesh."""
    if place is None:
        return flat_range(shape, 0, 0)
    dimensions = [[(0, size)] for size in shape]
    for placement, parts, index in zip(placements, mesh, place):
        if placement.is_replicate():
            continue
        if placement.is_partial() or not hasattr(placement, "dim"):
            raise InvalidError(
                f"a DTensor placed as {placement!r} does not hold its values: redistribute it first"
            )
        dimensions[placement.dim] = _shard(dimensions[placement.dim], placement, parts, index)
    held = tuple(sum(length for _, length in runs) for runs in dimensions)
    if 0 in held and 0 in local_shape:
        return flat_range(shape, 0, 0)
    if held != tuple(local_shape):
        raise InvalidError(
            f"its local tensor has the shape {list(local_shape)}, "
            f"but the placements {placements} of {list(shape)} give {list(held)}"
        )
    if held == tuple(shape):
        return whole(shape)
    spans = [
        [(*run, at) for run, at in zip(runs, itertools.accumulate((n for _, n in runs), initial=0))]
        for runs in dimensions
    ]
    return Geometry(shape, tuple(Box(*zip(*corner)) for corner in itertools.product(*spans)))
