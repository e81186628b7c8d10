"""One of two ranks that train with FSDP2, and save and resume in each way."""

import sys
import warnings
from datetime import timedelta
from pathlib import Path

import card
import chunkpoint
import torch
import torch.distributed as dist
from card import DEVICE, IS_CUDA, assert_same
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

WIDTH = 1001  # shards are uneven, and end inside chunks
EMA = torch.arange(3_000_001, dtype=torch.float32)
TIMEOUT = timedelta(seconds=60)


class Job:
    def __init__(self, mesh, seed):
        torch.manual_seed(seed)
        layers = [nn.Linear(WIDTH, WIDTH), nn.Dropout(), nn.Linear(WIDTH, WIDTH)]
        self.model = nn.Sequential(*layers).to(DEVICE)
        for module in (layers[0], layers[2], self.model):
            fully_shard(module, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.ema = nn.functional.pad(EMA, (0, 1)).chunk(2)[dist.get_rank()].to(DEVICE) + seed
        ema = chunkpoint.FlatShard(self.ema, EMA.shape)
        self.state = {
            "model": self.model,
            "optim": self.optimizer,
            "ema": ema,
            "rng": chunkpoint.RNG,
        }

    def step(self):
        self.optimizer.zero_grad()
        self.model(torch.randn(8, WIDTH, device=DEVICE)).square().mean().backward()
        self.optimizer.step()

    def shards(self):
        return [each.detach().to_local().clone() for each in self.model.parameters()] + [self.ema]

    def whole(self):
        named = dict(self.model.named_parameters())
        moments = {f"model.{n}": self.optimizer.state[p]["exp_avg"] for n, p in named.items()}
        parts = {"model": named, "moments": moments}
        return {
            part: {name: each.detach().full_tensor().cpu().clone() for name, each in own.items()}
            for part, own in parts.items()
        }


def save_and_resume(folder, mesh, name, store, **options):
    job, resumed = Job(mesh, 0), Job(mesh, 1)
    torch.manual_seed(dist.get_rank())
    job.step()
    whole = job.whole()
    if dist.get_rank() == 0 and name == "direct":
        torch.save({**whole, "ema": EMA}, folder / "expected.pt")
    with chunkpoint.open(store, name, timeout=TIMEOUT, **options) as run:
        over_nccl = IS_CUDA and "gather" in options and "group" not in options
        assert (run._session.ranks.device is not None) == over_nccl
        assert run.is_blind == (store.name == "unseen")
        card.busy()
        save = run.save(1, job.state)
        job.step()
        assert save.wait().step == 1
        run.resume(resumed.state)
    resumed.step()
    assert_same(resumed.shards(), job.shards())


def gather_columns(folder, mesh):
    torch.manual_seed(0)
    whole = {"rows": torch.randn(1501, 700), "columns": torch.randn(700, 3001)}
    state = {
        name: distribute_tensor(each.to(DEVICE), mesh, [Shard(axis)])
        for axis, (name, each) in enumerate(whole.items())
    }
    options = {"gather": True, "window_bytes": "4MiB", "timeout": TIMEOUT}
    with chunkpoint.open(folder / "gathered only", **options) as run:
        run.save(1, state)
        into = {name: torch.zeros_like(each, device=DEVICE) for name, each in whole.items()}
        run.load(into=into)
    assert_same(into, whole)


def main(folder, rank):
    warnings.simplefilter("error", chunkpoint.CheckpointWarning)
    if IS_CUDA:
        torch.cuda.set_device(0)
    backend, meeting = "nccl" if IS_CUDA else "gloo", (folder / "meeting").as_uri()
    dist.init_process_group(backend, meeting, TIMEOUT, world_size=2, rank=rank)
    mesh, store = init_device_mesh(DEVICE, (2,)), folder / "store"
    save_and_resume(folder, mesh, "direct", store)
    save_and_resume(folder, mesh, "deferred", store, deferred_wait=True)
    save_and_resume(folder, mesh, "gathered", store, gather=True, window_bytes="4MiB")
    save_and_resume(folder, mesh, "blind", folder / "unseen" if rank else store, gather=True)
    save_and_resume(folder, mesh, "gloo", store, gather=True, group=dist.new_group(backend="gloo"))
    gather_columns(folder, mesh)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
