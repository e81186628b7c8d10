"""Space for ten checkpoints of a LoRA fine-tune, frozen base included, over torch.save's"""

from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import chunkpoint
import torch

from .. import disk
from ..harness import Bench, Result

MODEL = "openai-community/gpt2"
CHECKPOINTS = 10
STEPS_BETWEEN = 2
TOKENS = 128


def lora_model(tiny: bool) -> tuple[Any, torch.Tensor]:
    """With PEFT's defaults for GPT-2, which are rank 8 on the attention's input, and its text."""
    import peft  # slow to import, and the other sections do without
    import transformers

    torch.manual_seed(0)
    text = "\n".join(topics.values())[:20_000]
    gpt2: Any = transformers.GPT2LMHeadModel
    if tiny:
        shape = {"vocab_size": 256, "n_positions": TOKENS, "n_embd": 48, "n_layer": 1}
        base = gpt2(gpt2.config_class(**shape, bos_token_id=0, eos_token_id=0))
        tokens = list(text.encode())
    else:
        base = gpt2.from_pretrained(MODEL)
        tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text, verbose=False)["input_ids"]
    config = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
    return peft.get_peft_model(base, config).train(), torch.tensor(tokens)


def measure(bench: Bench) -> Iterator[Result]:
    model, tokens = lora_model(bench.tiny)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-4)
    state = {"model": model, "optim": optimizer}
    batches = iter(torch.split(tokens, TOKENS))
    peer = 0
    with bench.folder() as store, bench.folder() as folder:
        with chunkpoint.open(store) as run:
            for checkpoint in range(1, CHECKPOINTS + 1):
                for _ in range(STEPS_BETWEEN):
                    batch = next(batches)[None]
                    model(batch, labels=batch).loss.backward()
                    optimizer.step()
                    optimizer.zero_grad()
                run.save(checkpoint * STEPS_BETWEEN, state, blocking=True)
                torch.save({k: part.state_dict() for k, part in state.items()}, folder / "state.pt")
                peer += disk.size(folder)
        bench.engine.command("verify", store)
        bench.engine.command("sql", store, "SELECT 1")  # brings the catalog up to date
        stored = disk.size(store)
    yield Result("ten LoRA checkpoints: stored size", stored / peer, at_most=0.1)
    yield Result("ten LoRA checkpoints: the store", stored / 1e6, "MB")
    yield Result("ten LoRA checkpoints: ten torch.save files", peer / 1e6, "MB")
