"""Trains a video denoiser in ZeRO's way: each rank holds a flat, padded share of the master
weights, their optimizer state and their moving average.

    torchrun --nproc-per-node 2 zero_flat_shards.py ckpts exported --steps 100

Run it again on any number of ranks, and the shares are cut anew. Each checkpoint gets a folder of
results, which stays when its weights go. At the end the average is exported as safetensors shards.
"""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

import chunkpoint
import torch
import torch.distributed as dist
import transformers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("store")
parser.add_argument("exported")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--every", type=int, default=20, help="steps between saves")
parser.add_argument("--init", help="weights to start from: a .pt, safetensors, or a Hub address")
args = parser.parse_args()

device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
if device != "cpu":
    torch.cuda.set_device(device)
dist.init_process_group("gloo" if device == "cpu" else "nccl")
rank, world_size = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
video_mae: Any = transformers.VideoMAEModel
clip = {"num_frames": 2, "num_channels": 1, "image_size": 8, "patch_size": 4}
shape = {"hidden_size": 32, "intermediate_size": 67, "num_hidden_layers": 2}
model = video_mae(video_mae.config_class(**clip, **shape, num_attention_heads=2)).to(device)
if args.init:
    print(chunkpoint.load(args.init, into=model, rename={"module.": ""}, strict=False))


def share(tensor: torch.Tensor) -> torch.Tensor:
    padded = torch.nn.functional.pad(tensor.detach().flatten(), (0, -tensor.numel() % world_size))
    return padded.chunk(world_size)[rank].float().clone()


weights = dict(model.named_parameters())
master = {name: share(weight) for name, weight in weights.items()}
average = {name: share(weight) for name, weight in weights.items()}
optimizer = torch.optim.AdamW(master.values())
model.bfloat16()
torch.manual_seed(rank)


def train() -> Any:
    """Each of the model's 4 tokens predicts the noise on its own 2 by 4 by 4 pixels."""
    noise = torch.randn(8, 4, 32, device=device)
    on_pixels = noise.view(8, 2, 2, 2, 4, 4).permute(0, 3, 1, 4, 2, 5).reshape(8, 2, 1, 8, 8)
    clips = torch.rand(8, 1, 1, 1, 1, device=device) + on_pixels
    loss = (model(clips.bfloat16()).last_hidden_state - noise).square().mean()
    loss.backward()
    for name, weight in weights.items():
        dist.all_reduce(weight.grad)
        master[name].grad, weight.grad = share(weight.grad) / world_size, None
    optimizer.step()
    for name, weight in weights.items():
        average[name].lerp_(master[name], 0.01)
        shares = [torch.empty_like(master[name]) for _ in range(world_size)]
        dist.all_gather(shares, master[name])
        weight.data.copy_(torch.cat(shares)[: weight.numel()].view_as(weight))
    return loss.item()


state = {
    "model": model,
    "master": {name: chunkpoint.FlatShard(master[name], w.shape) for name, w in weights.items()},
    "average": {name: chunkpoint.FlatShard(average[name], w.shape) for name, w in weights.items()},
    "optim": optimizer,
    "rng": chunkpoint.RNG,
}

# The shares are gathered to one rank on each node, which writes whole tensors.
with chunkpoint.open(args.store, "video", every_steps=args.every, keep_last=2, gather=True) as run:
    resumed = run.resume(state)
    for step in range(resumed.step + 1 if resumed else 1, args.steps + 1):
        loss = train()
        if run.due(step) or step == args.steps:
            run.save(step, state)
            if rank == 0:
                with tempfile.TemporaryDirectory() as results:
                    Path(results, "loss.txt").write_text(f"{loss}\n")
                    run.attach(step, results, name="results")
    run.export(
        "latest",
        args.exported,
        only="average.",
        strip="average.",
        max_shard_size="40KB",
        overwrite=True,
    )

dist.destroy_process_group()
