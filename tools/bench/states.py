"""What is saved: real weights and optimizer moments, since made-up ones compress differently."""

from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from safetensors.torch import load_file, save_file

State = dict[str, torch.Tensor]

FP32, BF16 = "fp32 + AdamW", "bf16"
STEPS = 5


def size_of(state: State) -> int:
    return sum(tensor.nbytes for tensor in state.values())


def clone(state: State) -> State:
    """A copy in ordinary memory, every page of which has been touched."""
    return {name: tensor.clone() for name, tensor in state.items()}


def change(state: State, share: float = 1) -> None:
    """Changes every value in the first `share` of the bytes, in its lowest bits only, so that the
    state compresses as it did. It comes back to an earlier state after 256 calls."""
    left = round(size_of(state) * share)
    for tensor in state.values():
        raw = tensor.view(-1).view(torch.uint8)[:left]
        raw[:: tensor.element_size()] += 1
        left -= len(raw)


def model_and_tokens(name: str, tiny: bool) -> tuple[Any, torch.Tensor]:
    """A model of GPT-2's kind, and the Python language reference to train it on."""
    import transformers  # slow to import, and not needed once the state is cached

    torch.manual_seed(0)
    text = "\n".join(topics.values())[:100_000]
    gpt2: Any = transformers.GPT2LMHeadModel
    if tiny:
        shape = {"vocab_size": 256, "n_positions": 32, "n_embd": 96, "n_layer": 2}
        config = gpt2.config_class(**shape, bos_token_id=0, eos_token_id=0)
        return gpt2(config), torch.tensor(list(text.encode()))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return gpt2.from_pretrained(name), torch.tensor(tokenizer(text, verbose=False)["input_ids"])


def take_step(model: Any, optimizer: torch.optim.Optimizer, batch: torch.Tensor) -> None:
    optimizer.zero_grad()
    logits = model(batch[None]).logits[0]
    torch.autograd.backward(torch.nn.functional.cross_entropy(logits[:-1], batch[1:]))
    optimizer.step()


def state_of(model: Any, optimizer: torch.optim.Optimizer) -> State:
    state = {}
    for name, parameter in model.named_parameters():
        state[f"model.{name}"] = parameter.detach()
        state |= {f"optim.{name}.{key}": value for key, value in optimizer.state[parameter].items()}
    return state


def train_gpt2(tiny: bool) -> State:
    """Takes a few AdamW steps. Each fills the context, or some moments would stay zero."""
    model, tokens = model_and_tokens("openai-community/gpt2", tiny)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=5e-5)
    for batch in torch.split(tokens, model.config.n_positions)[:STEPS]:
        take_step(model, optimizer, batch)
    return state_of(model, optimizer)


def tiny_states() -> dict[str, State]:
    state = train_gpt2(tiny=True)
    weights = {name: t.bfloat16() for name, t in state.items() if name.startswith("model.")}
    return {FP32: state, BF16: weights}


def real_states(cache: Path) -> dict[str, State]:
    from huggingface_hub import hf_hub_download  # the section gpu runs where it is missing

    trained = cache / f"gpt2-adamw-{STEPS}.safetensors"
    if not trained.exists():
        cache.mkdir(parents=True, exist_ok=True)
        save_file(train_gpt2(tiny=False), partial := trained.with_suffix(".partial"))
        partial.rename(trained)
    smol = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    return {FP32: clone(load_file(trained)), BF16: clone(load_file(smol))}
