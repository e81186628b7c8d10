"""The Shard marker: memory, and where it lies in a tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .._engine import _geometry
from .._engine._library import whole_number
from .._engine._tensors import Part, Parts, flat_part, tensor_sort
from .._errors import InvalidError


@dataclass(eq=False, init=False)
class Shard:
    """`local` as the box at `offset` of a tensor of `shape`, or as its flattened elements from
    `flat_offset` on. A list of them is this rank's several pieces of one tensor.

    `within` is the flat tensor that `local` is a slice of, if an optimizer steps that one."""

    local: Any
    shape: Sequence[int]
    offset: Sequence[int] | None
    flat_offset: int | None
    within: Any

    def __init__(
        self,
        local: Any,
        shape: Sequence[int],
        *,
        offset: Sequence[int] | None = None,
        flat_offset: int | None = None,
        within: Any = None,
    ) -> None:
        if (offset is None) == (flat_offset is None):
            raise InvalidError("a Shard needs either `offset` or `flat_offset`")
        if within is not None and flat_offset is None:
            raise InvalidError("a Shard that is `within` another tensor needs `flat_offset`")
        self.local, self.shape, self.within = local, shape, within
        self.offset, self.flat_offset = offset, flat_offset

    def _part(self) -> Part:
        if tensor_sort(type(self.local)) not in ("numpy", "torch"):
            kind = type(self.local).__name__
            raise InvalidError(f"a Shard needs a plain tensor or NumPy array, not a {kind}")
        shape = tuple(whole_number(each, "a dimension") for each in self.shape)
        extent = tuple(self.local.shape)
        if self.offset is None:
            first, count = whole_number(self.flat_offset, "flat_offset"), math.prod(extent)
            if count and first + count > math.prod(shape):
                raise InvalidError(f"{count} elements from {first} on lie outside {list(shape)}")
            return flat_part(self.local, shape, first if count else 0, count)
        offset = tuple(whole_number(each, "an offset") for each in self.offset)
        ends = [start + size for start, size in zip(offset, extent)]
        if not len(offset) == len(extent) == len(shape) or any(map(int.__gt__, ends, shape)):
            raise InvalidError(
                f"a box of {list(extent)} at {list(offset)} lies outside {list(shape)}"
            )
        if extent == shape:
            return Part(self.local, _geometry.whole(shape))
        if 0 in extent:
            return flat_part(self.local, shape, 0, 0)
        return Part(self.local, _geometry.box(shape, offset, extent))

    def _start(self) -> int:
        """Of `local` in `within`, in elements."""
        local, within = self.local, self.within
        is_slice = (
            tensor_sort(type(within)) == tensor_sort(type(local)) == "torch"
            and local.untyped_storage()._cdata == within.untyped_storage()._cdata
            and local.dtype == within.dtype
            and local.is_contiguous()
            and within.is_contiguous()
        )
        start = int(local.storage_offset() - within.storage_offset()) if is_slice else -1
        if not 0 <= start <= within.numel() - local.numel():
            raise InvalidError("a Shard's tensor is not a slice of the one that it is `within`")
        return start


def is_shard_list(value: Any) -> bool:
    return type(value) is list and bool(value) and type(value[0]) is Shard


def parts_of(shards: list[Any]) -> Parts:
    if not all(type(each) is Shard and each.within is None for each in shards):
        raise InvalidError("a list of Shards holds nothing else, and none that is `within`")
    parts = Parts(each._part() for each in shards)
    if len({(each.geometry.shape, each.local.dtype) for each in parts}) > 1:
        raise InvalidError(
            "a list of Shards is one tensor, and these differ in shape or dtype: "
            "put different tensors in a dict or a tuple"
        )
    return parts
