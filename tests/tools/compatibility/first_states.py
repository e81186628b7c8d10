"""Training states that the first release saves, run as a script, and what today's makes of them."""

import argparse
import dataclasses
import importlib
import sys
from pathlib import Path

import chunkpoint
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn


@dataclasses.dataclass
class Progress:
    tokens: int


class Gain(nn.Module):
    """Its first version stored half the gain."""

    _version = 2

    def __init__(self, value):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor([value]))

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[prefix + "gain"] = state[prefix + "gain"] * 2
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def plain(value, lr=0.1):
    model = nn.Sequential(Gain(float(value)))
    optimizer = torch.optim.SGD(model.parameters(), lr)
    return {
        "model": model,
        "optim": optimizer,
        "schedule": torch.optim.lr_scheduler.StepLR(optimizer, 1),
        "args": argparse.Namespace(seed=value),
        "progress": importlib.import_module("first_states").Progress(value),
    }


def llama(seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 8}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config)


def adapted(seed):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    return peft.get_peft_model(llama(seed), config)


def probe(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.BatchNorm1d(2).requires_grad_(False), nn.Linear(2, 2))


def save(folder):
    llama(0).save_pretrained(folder / "base")
    state = plain(3)
    state["optim"].step()
    state["schedule"].step()
    for name, saved, base in [
        ("plain", state, None),
        ("lora", {"model": chunkpoint.Trainable(adapted(0))}, folder / "base"),
        ("twins", {"ema": probe(1), "net": probe(0)}, None),
        ("probe", {"model": chunkpoint.Trainable(probe(0))}, None),
        ("tie", {"model": chunkpoint.Trainable(probe(0))}, "twins@1"),
    ]:
        with chunkpoint.open(folder / "store", name, allow_pickle=True) as run:
            run.save(1, saved, base=base)


def check(folder):
    with chunkpoint.open(folder / "store", "fork", allow_pickle=True) as run:
        run.resume(state := plain(0), "plain")
        assert state["model"][0].gain.item() == state["args"].seed == state["progress"].tokens == 3
        assert state["optim"].param_groups[0]["lr"] == pytest.approx(0.01)
        with pytest.raises(chunkpoint.MismatchError, match=r"lr=0\.5 \(saved: 0\.1\)"):
            run.resume(plain(0, lr=0.5), "plain")

        run.resume({"model": chunkpoint.Trainable(model := adapted(1))}, "lora")
        run.export("lora", folder / "whole.safetensors", strip="model.", with_base=True)
        for found in (model.state_dict(), load_file(folder / "whole.safetensors")):
            torch.testing.assert_close(found, adapted(0).state_dict(), rtol=0, atol=0)

        run.resume({"model": chunkpoint.Trainable(model := probe(1))}, "probe")
        assert torch.equal(model[1].weight, probe(0)[1].weight)
        with pytest.raises(chunkpoint.MismatchError, match="could hold"):
            run.resume({"model": chunkpoint.Trainable(probe(0))}, "tie")
        for name in ("tie.pt", "tie.safetensors"):
            with pytest.raises(chunkpoint.InvalidError, match="could hold"):
                run.export("tie", folder / name, with_base=True)


if __name__ == "__main__":
    save(Path(sys.argv[1]))
