"""A small store with some of everything, and the values that went into it.

    python sample.py COMMAND stores/format-N.tar.gz

writes the sample of a new format version. Those of released versions never change, so the values
here may only be added to. They come from arithmetic, which no library's release can alter."""

import argparse
import math
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

ROOT = Path(__file__).resolve().parents[3]
CONFIG = b'{"hidden_size": 16}\r\n'


def values(shape, seed, dtype=np.float32):
    numbers = (np.arange(math.prod(shape), dtype=np.uint64) + seed) ** 2 * 2654435761 % 65521
    return (numbers / 4096 - 8).astype(dtype).reshape(shape)


def base_tensors():
    return {"embed": values((40, 16), 1), "half": values((64, 33), 2, np.float16)}


def state_at(step):
    return {
        "frozen": np.tile(np.arange(7, dtype=np.float32), 100_000),  # of several chunks
        "weight": values((30, 100), step),
        "mask": np.tri(9, dtype=np.bool_),
        "empty": np.zeros((3, 0), np.int64),
        "plain": {"step": step, 7: (None, "é", b"\0", 2**100, -math.inf), "seen": Counter("aab")},
    }


def sharded_tensors():
    return {"rows": values((31, 40), 3), "columns": values((20, 51), 4), "flat": values((7, 9), 5)}


def drifting_weights(step):
    """bfloat16 of few exponents, as trained weights are, of which a step changes one in 97."""
    import torch

    weights = torch.from_numpy(values((300, 256), 6) * values((300, 256), 7)).bfloat16()
    for each in range(step):
        weights.view(torch.int16).view(-1)[each::97] += 1
    return {"w": weights}


def trained_layer(torch):
    layer = torch.nn.Linear(4, 3)
    return {"model": layer, "optim": torch.optim.SGD(layer.parameters(), lr=0.5, momentum=0.5)}


def save_shards(rank, store):
    import chunkpoint
    import torch
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    whole = {name: torch.from_numpy(each) for name, each in sharded_tensors().items()}
    mesh = init_device_mesh("cpu", (2,))
    state = {
        "rows": distribute_tensor(whole["rows"], mesh, [Shard(0)]),
        "columns": distribute_tensor(whole["columns"], mesh, [Shard(1)]),
        "flat": chunkpoint.FlatShard(
            torch.cat([whole["flat"].flatten(), torch.zeros(1)]).chunk(2)[rank], (7, 9)
        ),
        "cursor": chunkpoint.PerRank(10 + rank),
    }
    with chunkpoint.open(store, "sharded") as run:
        run.save(1, state)
    with chunkpoint.open(
        store if rank == 0 else store.with_name("unseen"), "gathered", gather=True
    ) as run:
        run.save(1, state)
    with chunkpoint.open(store.with_name(f"node-{rank}"), "spread", node_local=True) as run:
        run.save(1, state)


def write_since_format_2(store):
    import chunkpoint

    with chunkpoint.open(store, "deltas", deltas=True, keep_last=2) as run:
        for step in range(1, 5):
            run.save(step, drifting_weights(step))
    with chunkpoint.open(store, "diverged", keep_last=1, mirror=store.with_name("mirror")) as run:
        for step, value in enumerate([1, 2, math.nan, math.nan], 1):
            run.save(step, {"w": np.array([value, step], np.float32)}).wait()
    for step in (7, 1):
        with chunkpoint.open(store, "reused") as run, chunkpoint.Store(store) as opened:
            run.save(step, {"step": step}, metadata={"step": step}).wait()
            if step == 7:
                opened.remove_run("reused")


def write(command, store):
    import chunkpoint
    import gloo_ranks
    import torch

    gloo_ranks.start_server()  # it forks, so it goes before any thread
    folder = store.with_name("model")
    folder.mkdir()
    save_file(base_tensors(), folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_bytes(CONFIG)
    subprocess.run([command, "import", folder, store, "base@0"], check=True)

    with chunkpoint.open(store, "sweep/é", keep_last=1, keep_best=("loss", "min", 1)) as run:
        for step, loss in enumerate([math.nan, 0.25, 0.5, 0.75], 1):
            tags = ["first"] if step == 1 else []
            run.save(
                step, state_at(step), {"loss": loss}, metadata={"lr": 0.1}, tags=tags, base="base@0"
            )
            run.wait()
            if step == 3:
                run.attach(3, folder / "config.json")
    write_since_format_2(store)
    with chunkpoint.open(store, "uncompressed", compress=False) as run:
        run.save(1, {"weight": values((30, 100), 9)}).wait()
        while not list(store.glob("snapshots/*")):
            run.log_metrics(1, {"records": len(list(store.glob("log/*/*/*")))})

    state = trained_layer(torch)
    for parameter in state["model"].parameters():
        parameter.data.fill_(2)
        parameter.grad = torch.ones_like(parameter)
    state["optim"].step()
    with chunkpoint.open(store, "trained") as run:
        run.save(1, state, contract={"batch": 8})
    gloo_ranks.run(2, save_shards, store)


def without_owner(member):
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("command", type=Path)
    parser.add_argument("archive", type=Path)
    given = parser.parse_args()
    sys.path[:0] = [str(ROOT / "tools/python"), str(ROOT / "tests/python/distributed")]
    with tempfile.TemporaryDirectory() as scratch:
        write(given.command, Path(scratch, "store"))
        with tarfile.open(given.archive, "x:gz") as archive:
            for name in ("store", "mirror", "node-0", "node-1"):
                archive.add(Path(scratch, name), name, filter=without_owner)
