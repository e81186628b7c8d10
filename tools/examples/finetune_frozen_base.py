"""Fine-tunes the top of a pretrained encoder with FSDP2, and saves only what is being trained.

    torchrun --nproc-per-node 2 finetune_frozen_base.py ckpts --steps 100

Run it again, on any number of ranks, and it continues. It refuses to continue over other base
weights or with another batch size. The task is to tell the topic of a line of Python's manual.
"""

import argparse
import os
import random
from pydoc_data.topics import topics
from typing import Any

import chunkpoint
import torch
import torch.distributed as dist
from huggingface_hub import snapshot_download
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModel, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("store")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--batch", type=int, default=4, help="lines for each rank")
parser.add_argument("--base", help="a model folder (default: all-MiniLM-L6-v2 from the Hub)")
parser.add_argument("--mode", choices=["auto", "must", "fresh"], default="auto")
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
rank, world_size = dist.get_rank(), dist.get_world_size()

base = args.base or snapshot_download(
    "sentence-transformers/all-MiniLM-L6-v2",
    allow_patterns=["model.safetensors", "config.json", "tokenizer*.json"],
)
tokenizer = AutoTokenizer.from_pretrained(base)
lines = [(line, i) for i, text in enumerate(topics.values()) for line in text.splitlines() if line]
random.Random(0).shuffle(lines)

torch.manual_seed(0)
encoder: Any = AutoModel.from_pretrained(base).requires_grad_(False).train()
top = encoder.encoder.layer[-1].requires_grad_(True)
head = torch.nn.Linear(encoder.config.hidden_size, len(topics))
for module in (top, encoder, head):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW([*top.parameters(), *head.parameters()], lr=1e-3)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=10)
torch.manual_seed(rank)

# Rank r reads lines r, r + world_size and so on, so the lowest cursor is where any ranks go on.
cursor = chunkpoint.PerRank(rank, reshard=lambda old, rank, _: min(old) + rank)
state = {
    "encoder": chunkpoint.Trainable(encoder),
    "head": head,
    "optim": optimizer,
    "sched": scheduler,
    "cursor": cursor,
    "rng": chunkpoint.RNG,
}

with chunkpoint.open(args.store, "finetune", every_steps=20, min_free="200MB") as run:
    resumed = run.resume(state, mode=args.mode, base=base, contract={"batch": args.batch})
    for step in range(resumed.step + 1 if resumed else 1, args.steps + 1):
        batch = [lines[(cursor.obj + i * world_size) % len(lines)] for i in range(args.batch)]
        cursor.obj += args.batch * world_size
        tokens = tokenizer([line for line, _ in batch], padding=True, return_tensors="pt")
        logits = head(encoder(**tokens.to(device)).last_hidden_state[:, 0])
        labels = torch.tensor([label for _, label in batch], device=device)
        loss: Any = torch.nn.functional.cross_entropy(logits, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if run.due(step) or step == args.steps:
            run.save(step, state, metrics={"loss": loss})
            print(f"rank {rank}, step {step}: loss {loss.item():.3f}")

dist.destroy_process_group()
