"""A job for torchrun. On its first attempt rank 1 is killed, with a save in flight."""

import os
import signal
import sys

import chunkpoint
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

STEPS = 6


def train(run_name, dies_at=None):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.2)
    model = fully_shard(layer, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(dist.get_rank())
    state = {"model": model, "optim": optimizer, "rng": chunkpoint.RNG}
    with chunkpoint.open(sys.argv[1], run=run_name, every_steps=2, timeout=30) as run:
        resumed = run.resume(state)
        for step in range(resumed.step + 1 if resumed else 1, STEPS + 1):
            model(torch.randn(4, 2, 16)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if run.due(step):
                run.save(step, state, metadata={"resumed": resumed and resumed.step})
            if step == dies_at and dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    torch.set_num_threads(1)  # remakes the pool after the fork, before threads can race to do so
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    keys, rank, size = next(dist.rendezvous("env://"))
    dist.init_process_group(
        "gloo", store=dist.PrefixStore(str(attempt), keys), rank=rank, world_size=size
    )
    if attempt == 0:
        train("unbroken")
    train("killed", dies_at=4 if attempt == 0 else None)
    dist.destroy_process_group()
