"""Joins a speech encoder to a language model with FSDP1, and exports each part for other tools.

    torchrun --nproc-per-node 2 speech_llm_export.py ckpts exported --steps 100

The whole model is saved, and its frozen weights are stored once. At the end, exported/encoder is a
folder for from_pretrained, and exported/adapter one for PEFT. The task is to name a tone's pitch.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import chunkpoint
import peft
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer, WhisperModel

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("store")
parser.add_argument("exported", type=Path)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--encoder", default="openai/whisper-tiny")
parser.add_argument("--llm", default="distilbert/distilgpt2")
args = parser.parse_args()

device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
if device != "cpu":
    torch.cuda.set_device(device)
dist.init_process_group("gloo" if device == "cpu" else "nccl")
tokenizer = AutoTokenizer.from_pretrained(args.llm)
PITCHES = ["low", "middle", "high"]


class SpeechLLM(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder: Any = WhisperModel.from_pretrained(args.encoder).encoder
        llm = AutoModelForCausalLM.from_pretrained(args.llm)
        self.llm: Any = peft.get_peft_model(llm, peft.LoraConfig(task_type="CAUSAL_LM"))
        self.projector = torch.nn.Linear(self.encoder.config.d_model, llm.config.hidden_size)

    def forward(self, pitch: int) -> Any:
        config = self.encoder.config
        mel = torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions, device=device)
        mel[:, pitch * config.num_mel_bins // len(PITCHES)] += 5
        heard = self.projector(self.encoder(mel).last_hidden_state.mean(1, keepdim=True))
        words = tokenizer(f"a {PITCHES[pitch]} tone", return_tensors="pt").input_ids.to(device)
        inputs = torch.cat([heard, self.llm.get_input_embeddings()(words[:, :-1])], 1)
        logits = self.llm(inputs_embeds=inputs).logits
        return torch.nn.functional.cross_entropy(logits[0], words[0])


torch.manual_seed(0)
model = FullyShardedDataParallel(
    SpeechLLM().train(), device_id=torch.device(device), use_orig_params=True
)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4)
torch.manual_seed(dist.get_rank())
state = {"model": model, "optim": optimizer, "rng": chunkpoint.RNG}


def report(commit: chunkpoint.Commit) -> None:
    saved = commit.saved
    print(f"step {saved.step}: {saved.new_bytes:,} new bytes in {commit.seconds:.2f} s")


with chunkpoint.open(args.store, "speech", every_steps=20, keep_last=3, on_commit=report) as run:
    resumed = run.resume(state)
    for step in range(resumed.step + 1 if resumed else 1, args.steps + 1):
        loss = model(int(torch.randint(len(PITCHES), ())))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if run.due(step) or step == args.steps:
            run.save(step, state, metrics={"loss": loss})

    # Rank 0 writes these from the store, so no rank gathers the model.
    run.export("latest", args.exported / "encoder", only="model.encoder.", overwrite=True)
    run.export("latest", args.exported / "adapter", only="model.llm.", overwrite=True)

dist.destroy_process_group()
