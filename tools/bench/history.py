"""The bf16 weights of a real model over many steps of training with fp32 masters."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from . import states
from .states import State

MODEL, TOKENS = "distilbert/distilgpt2", 128


def flatten(model: Any) -> torch.Tensor:
    return torch.cat([weight.detach().bfloat16().view(-1) for weight in model.parameters()])


def record(tiny: bool, rate: float, saves: int, apart: int) -> State:
    """The first weights, and the places and values of what each later save changes."""
    model, tokens = states.model_and_tokens(MODEL, tiny)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=rate, fused=True)
    batches = iter(torch.split(tokens, min(TOKENS, model.config.n_positions)))
    found = {f"first.{name}": w.detach().bfloat16() for name, w in model.named_parameters()}
    before = flatten(model).view(torch.int16)
    for save in range(1, saves):
        for _ in range(apart):
            states.take_step(model, optimizer, next(batches))
        after = flatten(model).view(torch.int16)
        places = (after != before).nonzero().view(-1)
        found |= {f"places.{save}": places.int(), f"values.{save}": after[places]}
        before = after
    found["order"] = torch.tensor(list(" ".join(dict(model.named_parameters())).encode()))
    return found


class History:
    def __init__(self, cache: Path, tiny: bool, rate: float, saves: int, apart: int = 1) -> None:
        self.saves = saves
        self.path = cache / f"distilgpt2-{rate:g}-{saves}x{apart}.safetensors"
        if not self.path.exists():
            cache.mkdir(parents=True, exist_ok=True)
            save_file(record(tiny, rate, saves, apart), draft := self.path.with_suffix(".partial"))
            draft.rename(self.path)

    def __iter__(self) -> Iterator[State]:
        """Gives one state again and again, changed in place as training would."""
        with safe_open(self.path, "pt") as file:
            names = bytes(file.get_tensor("order").tolist()).decode().split()
            first = [file.get_tensor(f"first.{name}") for name in names]
            flat = torch.cat([tensor.view(-1) for tensor in first])
            views = torch.split(flat, [tensor.numel() for tensor in first])
            state = {n: v.view(t.shape) for n, v, t in zip(names, views, first, strict=True)}
            yield state
            for save in range(1, self.saves):
                places, values = (file.get_tensor(f"{k}.{save}") for k in ("places", "values"))
                flat.view(torch.int16)[places] = values
                yield state
