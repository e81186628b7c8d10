"""What the jobs for Hugging Face's Trainer and for Lightning share."""

import hashlib
import importlib
import logging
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


class Counted(torch.utils.data.IterableDataset):
    """A stream that knows its place."""

    place = 0

    def __iter__(self):
        while self.place < len(TEXTS):
            self.place += 1
            yield TEXTS[self.place - 1]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def digest(module):
    found = hashlib.sha256()
    for _, value in sorted(module.state_dict(keep_vars=True).items()):
        held = getattr(value, "ds_tensor", value).detach()  # under ZeRO-3, this rank's part
        whole = held.full_tensor() if hasattr(held, "full_tensor") else held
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


def as_launched():
    """Gives a rank the variables that a launcher would have."""
    if dist.is_initialized():
        rank, size = str(dist.get_rank()), str(dist.get_world_size())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
        os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")


def deepspeed_on_cpus():
    as_launched()
    os.environ["DS_ACCELERATOR"] = "cpu"
    deepspeed = importlib.import_module("deepspeed")
    # Its own all-reduce would have to be compiled, and gloo does the same.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    accelerator = type(deepspeed.accelerator.get_accelerator())
    accelerator.is_fp16_supported = lambda _: True  # it asks for a CPU that is fast at it
    accelerator.supported_dtypes = lambda _: [torch.float32, torch.bfloat16, torch.float16]
    deepspeed.utils.logger.setLevel(logging.ERROR)
    return deepspeed


def zero_config(stage, **zero):
    """With small buckets, and some parameters that ZeRO-3 keeps gathered."""
    buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    if stage == 3:
        buckets.update(stage3_param_persistence_threshold=20, stage3_prefetch_bucket_size=100)
        buckets.update(sub_group_size=300)
    return {"zero_optimization": {"stage": stage, **buckets, **zero}}


def shard_on_cpus():
    """Accelerate offers FSDP and DeepSpeed to accelerators only, though they run on CPUs."""
    from accelerate.state import AcceleratorState, DistributedType

    initialize = AcceleratorState.__init__

    def with_plugins(self, *arguments, fsdp_plugin=None, deepspeed_plugin=None, **keywords):
        initialize(self, *arguments, deepspeed_plugin=deepspeed_plugin, **keywords)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
        if deepspeed_plugin is not None:
            self.distributed_type = DistributedType.DEEPSPEED
            self.deepspeed_plugins = deepspeed_plugin
            deepspeed_plugin.set_mixed_precision("no")
            deepspeed_plugin.select(_from_accelerator_state=True)

    AcceleratorState.__init__ = with_plugins
