"""Trains an image generator on machines that may vanish, disk and all.

    torchrun --nproc-per-node 2 survive_preemption.py /scratch/job s3://team/ckpts --steps 1000

It saves to the local disk every few minutes, and at once on SIGTERM or SIGUSR1. Each checkpoint is
copied to the mirror in the background, with the job's log. A new machine continues from there.
"""

import argparse
import os
import signal
from pathlib import Path
from typing import Any

import chunkpoint
import torch
import torch.distributed as dist
import transformers
from torch.nn.parallel import DistributedDataParallel

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="a local folder that all ranks see")
parser.add_argument("mirror", help="a path or an s3:// address")
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--minutes", type=float, default=5, help="between saves")
parser.add_argument("--width", type=int, default=64, help="of a new model")
args = parser.parse_args()

device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
if device != "cpu":
    torch.cuda.set_device(device)
dist.init_process_group("gloo" if device == "cpu" else "nccl")
logs = args.folder / "logs"
logs.mkdir(parents=True, exist_ok=True)


def pictures(count: int) -> Any:
    """Random ramps of 8 by 8 pixels in 16 greys."""
    across, down = torch.randint(3, (2, count, 1, 1))
    return ((across * torch.arange(8) + down * torch.arange(8)[:, None]) % 16).flatten(1)


with chunkpoint.open(
    args.folder / "ckpts",
    "images",
    mirror=args.mirror,
    every_seconds=args.minutes * 60,
    keep_last=2,
) as run:
    for notice in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(notice, lambda *_: run.request_save())

    # A run's settings travel with it, and are read before there is a model to load into.
    earlier = run.checkpoints()
    settings = earlier[-1].metadata if earlier else {"n_embd": args.width, "n_layer": 2}

    torch.manual_seed(dist.get_rank())
    image_gpt: Any = transformers.ImageGPTForCausalImageModeling
    config = image_gpt.config_class(vocab_size=17, n_positions=64, n_head=4, **settings)
    model = DistributedDataParallel(image_gpt(config).to(device))
    optimizer = torch.optim.AdamW(model.parameters())
    state: dict[str, Any] = {"model": model, "optim": optimizer, "rng": chunkpoint.RNG}
    if run.rank == 0:
        state["logs"] = chunkpoint.Files(logs, restore="missing")

    resumed = run.resume(state)  # the newest whole checkpoint, on the disk or in the mirror
    for step in range(resumed.step + 1 if resumed else 1, args.steps + 1):
        pixels = pictures(4).to(device)
        logits = model(pixels[:, :-1]).logits
        loss: Any = torch.nn.functional.cross_entropy(logits.mT, pixels[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if run.rank == 0:
            with (logs / "loss.txt").open("a") as log:
                print(step, loss.item(), file=log)
        if run.due(step) or step == args.steps:
            tags = ["final"] if step == args.steps else []
            run.save(step, state, {"loss": loss}, metadata=settings, tags=tags)

dist.destroy_process_group()
