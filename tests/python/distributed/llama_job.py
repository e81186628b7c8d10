"""A small Llama with dropout, tied weights and AdamW, under each kind of parallelism."""

import chunkpoint
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

VOCABULARY = 67  # no number of ranks divides it


def _shard(model, mesh):
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def _square(*names):
    return init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=names)


def _fsdp1(model, **options):
    policy = ModuleWrapPolicy([type(model.model.layers[0])])
    cpu = torch.device("cpu")
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=cpu, **options)


def _fsdp2_over_tensor_parallel(model):
    mesh = _square("data", "tensor")
    for layer in model.model.layers:
        plan = {name: ColwiseParallel() for name in ("gate_proj", "up_proj")}
        parallelize_module(layer.mlp, mesh["tensor"], {**plan, "down_proj": RowwiseParallel()})
    return _shard(model, mesh["data"])


STRATEGIES = {
    "plain": lambda model: model,
    "ddp": torch.nn.parallel.DistributedDataParallel,
    "fsdp1": _fsdp1,
    "fsdp1-original-parameters": lambda model: _fsdp1(model, use_orig_params=True),
    "fsdp2": lambda model: _shard(model, init_device_mesh("cpu", (dist.get_world_size(),))),
    "hsdp": lambda model: _shard(model, _square("replicate", "shard")),
    "fsdp2-tensor-parallel": _fsdp2_over_tensor_parallel,
}


class Job:
    def __init__(self, strategy, seed=0):
        torch.manual_seed(seed)
        config = LlamaConfig(
            vocab_size=VOCABULARY,
            hidden_size=32,
            intermediate_size=44,
            num_hidden_layers=2,
            num_attention_heads=2,
            attention_dropout=0.2,
            tie_word_embeddings=True,
            use_cache=False,
        )
        self.model = STRATEGIES[strategy](LlamaForCausalLM(config)).train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-2, foreach=False)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, gamma=0.9)
        self.state = {
            "model": self.model,
            "optim": self.optimizer,
            "sched": self.scheduler,
            "rng": chunkpoint.RNG,
        }
        # Ranks that split a layer between them must draw the same batches and dropout.
        rank = dist.get_rank() if dist.is_initialized() else 0
        torch.manual_seed(seed * 100 + (rank // 2 if "tensor-parallel" in strategy else rank))

    def train(self, steps=1):
        for _ in range(steps):
            tokens = torch.randint(VOCABULARY, (2, 8))
            self.model(tokens, labels=tokens).loss.backward()
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
        return self

    def whole(self):
        """Weights and optimizer state as PyTorch itself gathers them."""
        options = StateDictOptions(full_state_dict=True)
        weights, optimizer = get_state_dict(self.model, self.optimizer, options=options)
        rate = torch.tensor(self.optimizer.param_groups[0]["lr"], dtype=torch.float64)
        moments = {
            f"{name}:{key}": value
            for name, state in optimizer["state"].items()
            for key, value in state.items()
        }
        return {name: each.clone() for name, each in {**weights, **moments, "lr": rate}.items()}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
