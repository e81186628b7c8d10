"""Trainable over sharded frozen weights: the ranks agree on what to save, at any world size."""

import chunkpoint
import pytest
import torch
import torch.distributed as dist
from chunkpoint import MismatchError, Trainable
from gloo_ranks import run
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard


def whole(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 7).requires_grad_(False), nn.Linear(7, 6))


def sharded(seed=0, by_columns=False):
    model = whole(seed)
    if dist.is_initialized():
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        place = (lambda p: Shard(1) if p.shape == (7, 6) else None) if by_columns else None
        fully_shard(model, mesh=mesh, shard_placement_fn=place)
    return model


def weight_of(model):
    weight = model[0].weight
    return weight.full_tensor() if dist.is_initialized() else weight


def saves(rank, folder):
    for name, base in (("alone", None), ("based", folder / "base.safetensors")):
        model = sharded()
        with chunkpoint.open(folder / "store", name) as checkpoints:
            checkpoints.save(1, {"model": Trainable(model)}, base=base)
            if rank == 1:
                model[0].weight._local_tensor.data[-1] = 5
            checkpoints.save(2, {"model": Trainable(model)})
            names = [sorted(checkpoints.load(step)["model"]) for step in (1, 2)]
        assert names == [["1.bias", "1.weight"], ["0.weight", "1.bias", "1.weight"]]

    # As in a pipeline, where only some stages have anything frozen.
    with chunkpoint.open(folder / "store", "stages") as checkpoints:
        state = {"first": Trainable(whole())} if rank == 0 else {"last": whole()}
        checkpoints.resume(state)
        checkpoints.save(1, state)
        checkpoints.resume(state)
        assert [len(checkpoints.load()[part]) for part in ("first", "last")] == [2, 4]


def resumes(rank, folder):
    with chunkpoint.open(folder / "store", "alone") as checkpoints:
        for by_columns in (False, True):
            checkpoints.resume({"model": Trainable(sharded(0, by_columns))}, 1)
        with pytest.raises(MismatchError, match=r"frozen model\.0\.weight, model\.0\.bias"):
            checkpoints.resume({"model": Trainable(sharded(1))}, 1)
        checkpoints.resume({"model": Trainable(model := sharded())}, 2)
        assert weight_of(model)[-1].tolist() == [5] * 6
    with chunkpoint.open(folder / "store", "based") as checkpoints:
        checkpoints.resume({"model": Trainable(model := sharded(1, by_columns=True))}, 1)
        assert torch.equal(weight_of(model), whole()[0].weight)


def test_a_change_on_one_rank_is_saved_by_all_and_checksums_outlast_the_sharding(tmp_path):
    save_file(whole().state_dict(), tmp_path / "base.safetensors")
    run(2, saves, tmp_path)
    for size in (0, 3):
        run(size, resumes, tmp_path)
