"""PyTorch's own files into shards that are cut otherwise than those that were saved."""

import chunkpoint
import torch
import torch.distributed.checkpoint as dcp
from gloo_ranks import run
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

WHOLE = {"wide": torch.arange(701 * 499.0).reshape(701, 499), "one": torch.tensor([[2.0]])}


def save_and_load(rank, folder):
    mesh = init_device_mesh("cpu", (2,))
    rows = {name: distribute_tensor(tensor, mesh, [Shard(0)]) for name, tensor in WHOLE.items()}
    dcp.save({"model": rows}, checkpoint_id=folder / "together")
    dcp.save({"model": rows}, checkpoint_id=folder / "apart", use_collectives=False)
    torch.distributed.barrier()
    for name in ("together", "apart", "whole.pt"):
        columns = {n: distribute_tensor(t.double() * 0, mesh, [Shard(1)]) for n, t in WHOLE.items()}
        chunkpoint.load(folder / name, into={"model": columns})
        assert all(torch.equal(columns[n].full_tensor(), WHOLE[n].double()) for n in WHOLE)

        size = (WHOLE["wide"].numel() + 1) // 2
        flat = chunkpoint.FlatShard(torch.zeros(size), WHOLE["wide"].shape)
        chunkpoint.load(folder / name, into={"model": {"wide": flat}}, only="model.wide")
        expected = WHOLE["wide"].flatten()[rank * size :][:size]
        assert torch.equal(flat.tensor[: len(expected)], expected)


def test_rows_load_as_columns_and_flat_shards_and_import_whole(tmp_path, store):
    torch.save({"model": WHOLE}, tmp_path / "whole.pt")
    run(2, save_and_load, tmp_path)
    chunkpoint.import_checkpoint(tmp_path / "together", store, "run", 0)
    with chunkpoint.open(store, "run") as opened:
        loaded = opened.load()["model"]
    assert all(torch.equal(loaded[name], WHOLE[name]) for name in WHOLE)
