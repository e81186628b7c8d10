"""Shards, flat shards and per-rank state, at world sizes other than the one that saved them."""

import itertools
import random

import chunkpoint
import numpy as np
import pytest
import torch
import torch.distributed as dist
from chunkpoint import FlatShard, PerRank
from gloo_ranks import run
from safetensors.torch import save_file
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.metadata import ShardMetadata
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard


def arrays():
    """The last few are larger than a chunk."""
    draw = np.random.default_rng(0)
    shapes = [draw.integers(1, 9, draw.integers(1, 5)) for _ in range(60)]
    shapes += [(700, 900), (3, 500, 401), (1_000_003,)]
    dtypes = itertools.cycle([np.float32, np.int64, np.uint8, np.float16])
    return {
        f"t{index}": draw.integers(1, 250, shape).astype(next(dtypes))
        for index, shape in enumerate(shapes)
    }


def cut(draw, box, depth):
    """Splits a list of slices along random axes."""
    axes = [axis for axis, span in enumerate(box) if span.stop - span.start > 1]
    if not axes or depth == 0 or draw.random() < 0.15:
        return [tuple(box)]
    axis = draw.choice(axes)
    at = draw.randrange(box[axis].start + 1, box[axis].stop)
    halves = slice(box[axis].start, at), slice(at, box[axis].stop)
    return [
        b for half in halves for b in cut(draw, [*box[:axis], half, *box[axis + 1 :]], depth - 1)
    ]


def as_boxes(draw, array, rank, size):
    """The tensor, and pairs of its local memory and the values that NumPy says belong there."""
    layout, shards, pairs = [], [], []
    for box in cut(draw, [slice(0, length) for length in array.shape], 4):
        owner = draw.randrange(size)
        offsets, sizes = [span.start for span in box], list(array[box].shape)
        layout.append(ShardMetadata(offsets, sizes, f"rank:{owner}/cpu"))
        if owner == rank:
            shards.append(sharded_tensor.Shard(torch.tensor(array[box]), layout[-1]))
            pairs.append((shards[-1].tensor, array[box]))
    properties = sharded_tensor.TensorProperties(dtype=torch.tensor(array).dtype)
    described = sharded_tensor.ShardedTensorMetadata(layout, torch.Size(array.shape), properties)
    make = sharded_tensor.ShardedTensor._init_from_local_shards_and_global_metadata
    return make(shards, described), pairs


def as_dtensor(draw, array, mesh):
    choices = [Replicate(), *map(Shard, range(array.ndim))]
    placements = [draw.choice(choices) for _ in range(mesh.ndim)]
    tensor = distribute_tensor(torch.tensor(array), mesh, placements, src_data_rank=None)
    return tensor, [(tensor.to_local(), tensor.to_local().numpy().copy())]


def as_flat_shard(draw, array, rank, size):
    length = -(-array.size // size) + draw.randrange(3)
    values = np.pad(array.ravel(), (0, length * size - array.size)).reshape(size, length)[rank]
    tensor = torch.tensor(values)
    return FlatShard(tensor, array.shape), [(tensor, values)]


def tiled(seed, rank):
    draw, size = random.Random(seed), dist.get_world_size()
    mesh = init_device_mesh("cpu", (2, 2) if size == 4 else (size,))
    state, pairs = {}, []
    for name, array in arrays().items():
        ways = [(as_boxes, rank, size), (as_dtensor, mesh), (as_flat_shard, rank, size)]
        make, *where = draw.choice(ways)
        state[name], own = make(draw, array, *where)
        pairs += [(name, *pair) for pair in own]
    return state, pairs


def save_tilings(rank, store):
    with chunkpoint.open(store) as checkpoints:
        for step in range(3):
            checkpoints.save(step, tiled(step, rank)[0])


def load_tilings(rank, store):
    with chunkpoint.open(store) as checkpoints:
        for step in range(3):
            state, pairs = tiled(100 + step, rank)
            for _, local, _ in pairs:
                local.fill_(251)
            checkpoints.load(step, into=state)
            for name, local, expected in pairs:
                np.testing.assert_array_equal(local.numpy(), expected, f"{name} of step {step}")


@pytest.mark.parametrize(("before", "after"), [(4, 3), (3, 4)])
def test_random_tilings_reload_under_other_tilings(tmp_path, before, after):
    run(before, save_tilings, tmp_path)
    run(after, load_tilings, tmp_path)
    with chunkpoint.open(tmp_path) as checkpoints:
        for step in range(3):
            np.testing.assert_equal(checkpoints.load(step, as_numpy=True), arrays())


def odd_shards(rank, store, saves):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    whole = {
        "one row": (torch.arange(5.0)[None], Shard(0)),
        "two columns": (torch.arange(6.0).view(3, 2), Shard(1)),
        "nothing": (torch.zeros(0, 3), Shard(0)),
        "scalar": (torch.tensor(7), Replicate()),
        "strided": (torch.arange(48.0).view(24, 2), _StridedShard(0, split_factor=2)),
    }
    expected = {name: distribute_tensor(each, mesh, [how]) for name, (each, how) in whole.items()}
    state = {name: torch.zeros_like(each) for name, each in expected.items()}
    with chunkpoint.open(store) as checkpoints:
        if saves:
            checkpoints.save(1, expected)
        checkpoints.load(into=state)
        tree = checkpoints.load()
    for name, (tensor, _) in whole.items():
        assert torch.equal(state[name].to_local(), expected[name].to_local()), name
        assert torch.equal(tree[name], tensor), name


def test_more_ranks_than_rows_and_strided_shards(tmp_path):
    run(4, odd_shards, tmp_path, True)
    run(3, odd_shards, tmp_path, False)


def zero_style(rank, store, saves):
    """An average that is split over all ranks, and experts' masters that are split over pairs."""
    size = dist.get_world_size()
    pair = dist.new_subgroups(2)[0] if size % 2 == 0 else None
    average, master = torch.arange(1.0, 36).view(5, 7), -torch.arange(1.0, 10).view(3, 3)

    def share(tensor, group):
        parts = dist.get_world_size(group)
        padded = torch.nn.functional.pad(tensor.flatten(), (0, -tensor.numel() % parts))
        return padded.view(parts, -1)[dist.get_rank(group)].clone()

    expected = {"average": share(average, None), "master": share(master, pair)}
    held = {name: each if saves else torch.full_like(each, 99) for name, each in expected.items()}
    state = {
        "average": FlatShard(held["average"], (5, 7)),
        "master": FlatShard(held["master"], (3, 3), group=pair),
        "buffer": torch.full((2,), 3.0 if saves else 0.0),
    }
    with chunkpoint.open(store) as checkpoints:
        if saves:
            checkpoints.save(1, state)
        checkpoints.resume(state)
        tree = checkpoints.load()
    torch.testing.assert_close(held, expected, rtol=0, atol=0)
    assert torch.equal(tree["average"], average) and torch.equal(tree["master"], master)
    assert state["buffer"].tolist() == [3, 3]


def test_flat_shards_lose_their_padding_and_split_again(tmp_path):
    run(4, zero_style, tmp_path, True)
    for size in (2, 3):
        run(size, zero_style, tmp_path, False)


def draws(generator):
    own = torch.rand(1, generator=generator).item()
    return torch.rand(1).item(), np.random.rand(), random.random(), own


def random_streams(rank, store, saves):
    generator = torch.Generator()
    for seed in (torch.manual_seed, np.random.seed, random.seed, generator.manual_seed):
        seed(rank + 1 if saves else 0)
    torch.rand(3)
    state = {"rng": chunkpoint.RNG, "noise": PerRank(generator)}
    with chunkpoint.open(store) as checkpoints:
        if saves:
            checkpoints.save(1, state)
        else:
            checkpoints.resume(state, mode="must")
    return draws(generator)


def test_old_ranks_keep_their_random_streams_and_new_ranks_get_distinct_ones(tmp_path):
    saved = run(2, random_streams, tmp_path, True)
    assert run(0, random_streams, tmp_path, False) == saved[:1]
    grown = run(4, random_streams, tmp_path, False)
    assert grown[:2] == saved
    assert len({value for rank in grown for value in rank}) == 16
    assert run(3, random_streams, tmp_path, False) == grown[:3]


def deal(cursors, rank, size):
    return {"files": sorted(name for each in cursors for name in each["files"])[rank::size]}


def save_cursors(rank, store):
    pair = dist.new_subgroups(2)[0]
    cursor, place = {"files": [f"{rank}a", f"{rank}b"]}, {"seat": rank % 2}
    with chunkpoint.open(store) as checkpoints:
        checkpoints.save(1, {"cursor": PerRank(cursor), "place": PerRank(place, group=pair)})
        state = {"cursor": PerRank({"files": []}), "place": PerRank({"seat": None}, group=pair)}
        checkpoints.resume(state)
    assert (state["cursor"].obj, state["place"].obj) == (cursor, place)


def load_cursors(rank, store):
    cursor, place = {"files": []}, {"seat": None}
    with chunkpoint.open(store) as checkpoints:
        with pytest.raises(chunkpoint.MismatchError, match=r'"cursor".* 4 ranks.* 2.*reshard='):
            checkpoints.resume({"cursor": PerRank(cursor)})
        assert cursor == {"files": []}
        state = {
            "cursor": PerRank(cursor, reshard=deal),
            "place": PerRank(place, group=dist.group.WORLD),
        }
        checkpoints.resume(state)
    return cursor["files"], place["seat"]


def test_cursors_at_another_world_size_are_refused_unless_resharded(tmp_path):
    run(4, save_cursors, tmp_path)
    assert run(2, load_cursors, tmp_path) == [
        (["0a", "1a", "2a", "3a"], 0),
        (["0b", "1b", "2b", "3b"], 1),
    ]


def load_foreign_shards(rank, path):
    whole = torch.arange(35.0).reshape(5, 7)
    mesh = init_device_mesh("cpu", (2,))
    columns = distribute_tensor(torch.zeros(5, 7, dtype=torch.float64), mesh, [Shard(1)])
    chunkpoint.load(path, {"w": columns})
    assert torch.equal(columns.full_tensor(), whole.double())
    if rank == 1:  # alone, since the call is not collective
        flat = torch.ones(18)
        chunkpoint.load(path, {"w": FlatShard(flat, (5, 7))})
        assert flat.tolist() == [*range(18, 35), 0]


def test_safetensors_load_straight_into_shards(tmp_path):
    save_file({"w": torch.arange(35.0).reshape(5, 7)}, tmp_path / "model.safetensors")
    run(2, load_foreign_shards, tmp_path)
