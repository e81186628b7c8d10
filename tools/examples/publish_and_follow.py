"""Publishes every step of a small model's training, while another process follows and generates.

    python publish_and_follow.py train  s3://BUCKET/weights --steps 100 &
    python publish_and_follow.py follow s3://BUCKET/weights --steps 100

The store may be a folder too. For MinIO, set AWS_ENDPOINT_URL and its keys. The trainer keeps fp32
masters and publishes them as bf16, with a digest by which the follower shows that it has the same
bits. The text is Python's manual.
"""

import argparse
import hashlib
from pydoc_data.topics import topics
from typing import Any

import chunkpoint
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL, TOKENS = "distilbert/distilgpt2", 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("role", choices=["train", "follow"])
parser.add_argument("store")
parser.add_argument("--steps", type=int, default=100)
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(MODEL)
policy: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
size = sum(weight.nbytes for weight in policy.parameters())


def digest() -> str:
    found = hashlib.sha256()
    for weight in policy.parameters():
        found.update(weight.detach().view(torch.uint8).numpy().data)
    return found.hexdigest()


def train() -> None:
    masters: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(masters.parameters(), lr=1e-6, fused=True)
    text = torch.tensor(tokenizer("\n".join(topics.values())[:100_000], verbose=False)["input_ids"])
    batches = torch.split(text, TOKENS)
    with chunkpoint.open(args.store, "policy", keep_last=2, deltas=True) as run:
        for step in range(1, args.steps + 1):
            batch = batches[step % len(batches)][None]
            optimizer.zero_grad()
            masters(batch, labels=batch).loss.backward()
            optimizer.step()
            policy.load_state_dict(masters.state_dict())
            saved = run.save(step, {"model": policy}, metadata={"digest": digest()}).wait()
            print(f"published step {step} in {saved.written_bytes / size:.2%} of its bytes")


def follow() -> None:
    prompt = tokenizer("A function definition", return_tensors="pt")
    with chunkpoint.open(args.store, "policy") as run:
        for update in run.watch(into={"model": policy}, newest=True, until=args.steps, poll=0.1):
            if digest() != update.metadata["digest"]:
                raise SystemExit(f"the weights differ from those of step {update.step}")
            words = policy.generate(**prompt, max_new_tokens=8, pad_token_id=tokenizer.eos_token_id)
            print(
                f"followed to step {update.step}, bit for bit, for {update.read_bytes / size:.2%}: "
                f"{tokenizer.decode(words[0])!r}",
                flush=True,
            )


train() if args.role == "train" else follow()
