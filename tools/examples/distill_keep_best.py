"""Distills a pretrained encoder into a small one with DDP, and keeps the last and the best.

    torchrun --nproc-per-node 2 distill_keep_best.py ckpts --steps 100

The student, its critic, both optimizers, the average of its weights, the loader and the noise are
all saved. Run it again and it continues exactly; with `--resume best` it goes back to the best.
"""

import argparse
import os
from pydoc_data.topics import topics
from typing import Any

import chunkpoint
import torch
import torch.distributed as dist
from torch.nn.functional import softplus
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel
from torchdata.stateful_dataloader import StatefulDataLoader  # type: ignore[import-untyped]
from transformers import AutoConfig, AutoModel, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("store")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--every", type=int, default=20, help="steps between regular saves")
parser.add_argument("--validate-every", type=int, default=5)
parser.add_argument("--resume", default="latest", help='"latest", "best" or a step')
parser.add_argument("--teacher", default="sentence-transformers/all-MiniLM-L6-v2")
args = parser.parse_args()

device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
if device != "cpu":
    torch.cuda.set_device(device)
dist.init_process_group("gloo" if device == "cpu" else "nccl")
rank = dist.get_rank()

tokenizer = AutoTokenizer.from_pretrained(args.teacher)
lines = [line for text in topics.values() for line in text.splitlines() if len(line) > 40]
held_out, own_lines = lines[:8], lines[8 + rank :: dist.get_world_size()]
loader = StatefulDataLoader(own_lines, batch_size=4, collate_fn=list)

torch.manual_seed(0)
auto: Any = AutoModel
teacher = auto.from_pretrained(args.teacher).requires_grad_(False).to(device)
width = 24
small = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 2}
network = auto.from_config(AutoConfig.from_pretrained(args.teacher, **small)).to(device)
student = DistributedDataParallel(network)
critic = DistributedDataParallel(torch.nn.Linear(width, 1).to(device))
average = AveragedModel(network)
optimizers = {
    "student": torch.optim.AdamW(student.parameters()),
    "critic": torch.optim.SGD(critic.parameters(), momentum=0.9),
}
noise = torch.Generator().manual_seed(rank)


def embed(model: Any, texts: list[str]) -> Any:
    tokens = tokenizer(texts, padding=True, return_tensors="pt").to(device)
    return model(**tokens).pooler_output[:, :width]


def train(texts: list[str]) -> None:
    made, wanted = embed(student, texts), embed(teacher, texts)
    ((made - wanted).square().mean() + 0.1 * softplus(-critic.module(made)).mean()).backward()
    both = torch.stack([made.detach(), wanted])
    optimizers["critic"].zero_grad()
    fake, real = critic(both + 0.1 * torch.randn(both.shape, generator=noise).to(device))
    torch.autograd.backward((softplus(fake) + softplus(-real)).mean())
    for optimizer in optimizers.values():
        optimizer.step()
        optimizer.zero_grad()
    average.update_parameters(network)


@torch.no_grad()
def validate() -> Any:
    return (embed(average.eval(), held_out) - embed(teacher, held_out)).square().mean()


state = {
    "student": student,
    "critic": critic,
    "average": average,
    "optim": optimizers,
    "loader": loader,
    "noise": chunkpoint.PerRank(noise),
    "rng": chunkpoint.RNG,
}

with chunkpoint.open(
    args.store,
    "distill",
    every_steps=args.every,
    keep_last=2,
    keep_best=("error", "min", 2),
    on_commit=lambda commit: print(f"step {commit.saved.step}:", commit.scalars("")),
) as run:
    resumed = run.resume(state, args.resume)
    batches = iter(loader)
    if resumed:
        resumed.restore_rng()  # starting the loader has drawn a number
    for step in range(resumed.step + 1 if resumed else 1, args.steps + 1):
        train(next(batches, []) or next(batches := iter(loader)))
        error = validate() if step % args.validate_every == 0 else None
        regular = run.due(step) or step == args.steps
        if regular or run.would_be_best(error):
            run.save(step, state, {"error": error}, metadata=args, best_only=not regular)

dist.destroy_process_group()
