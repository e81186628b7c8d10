"""The boxes that a DTensor's placements give each rank, against PyTorch's own splitting."""

import itertools

import chunkpoint
import pytest
import torch
from chunkpoint._engine._geometry import placed
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

PLACEMENTS = [
    Replicate(),
    Shard(0),
    Shard(1),
    _StridedShard(0, split_factor=2),
    _StridedShard(1, split_factor=3),
]


def spans(starts, sizes):
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))


@pytest.mark.parametrize("shape", [(12, 12), (7, 5), (1, 2)])
def test_boxes_hold_what_pytorch_puts_on_each_rank(shape):
    whole, mesh = torch.arange(shape[0] * shape[1]).reshape(shape), (3, 2)
    for placements in itertools.product(PLACEMENTS, repeat=2):
        for place in itertools.product(*map(range, mesh)):
            local = whole
            for each, parts, index in zip(placements, mesh, place, strict=True):
                if not each.is_replicate():
                    local = each._split_tensor(local, parts, with_padding=False)[0][index]
            geometry = placed(shape, local.shape, placements, mesh, place)
            rebuilt = torch.full_like(local, -1) if geometry.boxes or geometry.flat else whole
            for box in geometry.boxes:
                rebuilt[spans(box.start, box.extent)] = whole[spans(box.offset, box.extent)]
            assert torch.equal(rebuilt, local), (placements, place)


def test_partial_sums_and_irregular_shards_are_refused():
    with pytest.raises(chunkpoint.InvalidError, match="redistribute it first"):
        placed((4,), (4,), (Partial(),), (2,), (0,))
    with pytest.raises(chunkpoint.InvalidError, match=r"has the shape \[3\].* give \[2\]"):
        placed((4,), (3,), (Shard(0),), (2,), (0,))
