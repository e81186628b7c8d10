"""What the jobs for Hugging Face's Trainer and for Lightning share."""

import hashlib
import multiprocessing
import os
import random
import signal
import threading

import numpy as np
import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

VOCABULARY = 61
TEXTS = (torch.arange(24 * 8).reshape(24, 8) ** 2 // 5) % VOCABULARY


def llama(seed):
    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=2,
        attention_dropout=0.3,
        tie_word_embeddings=True,
    )
    return LlamaForCausalLM(config)


def masked(texts):
    """Draws random numbers, as the collator of a masked language model does."""
    batch = torch.stack(list(texts))
    mask = random.randrange(3) + np.random.randint(3)
    return batch.masked_fill(torch.rand(batch.shape) < 0.15, mask)


class Stream(torch.utils.data.IterableDataset):
    """Has no length."""

    def __iter__(self):
        return iter(TEXTS)


def digest(module):
    found = hashlib.sha256()
    for _, value in sorted(module.state_dict().items()):
        whole = value.full_tensor() if hasattr(value, "full_tensor") else value
        found.update(whole.numpy().tobytes())
    return found.hexdigest()


def store_in(folder, options):
    """With a gather or on nodes, each rank gets a path of its own."""
    is_apart = "gather" in options or "node_local" in options
    return folder / f"store{dist.get_rank() or '' if is_apart else ''}"


def die(run):
    """Once the save in flight is durable, so that the test knows where the resume will be."""
    run.wait()
    if dist.is_initialized():
        dist.barrier()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or a loader would raise for its workers
    for worker in multiprocessing.active_children():
        worker.kill()
    os.kill(os.getpid(), signal.SIGKILL)


class Overlap:
    """An on_commit that holds up the first save until training has gone on without it."""

    def __init__(self):
        self.went_on = threading.Event()
        self.seen = []

    def __call__(self, commit):
        self.seen.append(self.went_on.wait(120))
