"""Training jobs on megatron-core's GPTModel, with tensor parallelism over all ranks.

Megatron asks for a GPU in many places, so each rank first points those at the CPU."""

import argparse
import contextlib
import multiprocessing
import random
import warnings
from unittest import mock

import chunkpoint
import numpy as np
import pytest
import torch
import torch.distributed as dist
from trainer_parts import TEXTS, die


def on_cpus():
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", chunkpoint.CheckpointWarning)
    torch.jit.script = lambda function, *_, **__: function  # this PyTorch has none
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    torch._dynamo.config.disable = True
    from megatron.core import parallel_state, tensor_parallel

    tracker = tensor_parallel.get_cuda_rng_tracker()
    tracker.fork = lambda *_: contextlib.nullcontext()
    parallel_state.initialize_model_parallel(
        dist.get_world_size(), create_gloo_process_groups=False
    )


def build(seed):
    """The vocabulary is padded to suit the number of ranks, as Megatron-LM pads it."""
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    torch.manual_seed(seed)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=16,
        num_attention_heads=2,
        tensor_model_parallel_size=dist.get_world_size(),
        use_cpu_initialization=True,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        hidden_dropout=0.0,
        attention_dropout=0.0,
    )
    shares = {"share_embeddings_and_output_weights": True, "parallel_output": False}
    model = GPTModel(
        config, get_gpt_layer_local_spec(), 61 + dist.get_world_size() - 1, 8, **shares
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for each in model.parameters():
        moments = {name: torch.zeros_like(each) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[each] = {"step": torch.zeros(()), **moments}
    return model, optimizer


def sharded_state(model, optimizer, step):
    from megatron.core.dist_checkpointing import ShardedObject
    from megatron.core.dist_checkpointing import optimizer as sharding

    weights = model.sharded_state_dict(metadata={"dp_cp_group": model.pg_collection.dp_cp})
    moments = optimizer.state_dict()
    moments["state"] = {index: dict(each) for index, each in moments["state"].items()}
    by_id = sharding.get_param_id_to_sharded_param_map(weights, model.parameters())
    sharding.optim_state_to_sharding_state(moments, by_id, exclude_keys=("step",))
    generators = [random.getstate(), np.random.get_state(), torch.get_rng_state()]
    return {
        "model": weights,
        "optimizer": moments,
        "rng_state": ShardedObject("rng_state", generators, (1,), (0,), dist.get_rank()),
        "iteration": step,
        "args": argparse.Namespace(lr=1e-2, params_dtype=torch.float32),
    }


def restore(model, optimizer, loaded):
    model.load_state_dict(loaded["model"])
    for state in loaded["optimizer"]["state"].values():
        state["step"] = torch.tensor(float(loaded["iteration"]))
    optimizer.load_state_dict(loaded["optimizer"])
    torch.set_rng_state(loaded["rng_state"][2])
    assert loaded["args"].params_dtype is torch.float32
    return loaded["iteration"]


def train(folder, run, first=None, dies_at=None, seed=0, is_async=False, **options):
    """Through dist_checkpointing's own functions, and without `run` into its own folders."""
    on_cpus()
    from megatron.core import dist_checkpointing

    checkpointer = run and chunkpoint.megatron.enable(folder, folder / "store", run, **options)
    model, optimizer = build(seed)
    step, losses = 0, {}
    if first:
        source = str(folder / f"iter_{first:07}")
        with torch.serialization.safe_globals([argparse.Namespace]):
            assert dist_checkpointing.check_is_distributed_checkpoint(source)
            assert dist_checkpointing.load_common_state_dict(source)["iteration"] == first
            assert dist_checkpointing.load_content_metadata(source) == {"kind": "plain"}
            loaded = dist_checkpointing.load(sharded_state(model, optimizer, 0), source)
        step = restore(model, optimizer, loaded)
    while step < 7:
        step += 1
        batch = TEXTS[torch.randperm(24)[:4]]
        mask = torch.ones(1, 1, 8, 8, dtype=torch.bool).triu(1)
        logits = model(batch, torch.arange(8).expand(4, 8), mask)[..., :61]
        loss = torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), batch[:, 1:])
        optimizer.zero_grad(), loss.backward(), optimizer.step()
        losses[step] = loss.item()
        if step == 4:
            target = folder / f"iter_{step:07}"
            run or target.mkdir(exist_ok=True)
            request = dist_checkpointing.save(
                sharded_state(model, optimizer, step),
                str(target),
                async_sharded_save=is_async,
                content_metadata={"kind": "plain"},
            )
            is_async and request.execute_sync()
        if step == dies_at:
            die(checkpointer.run)
    for manager in multiprocessing.active_children():  # which Megatron's own save leaves running
        manager.kill()
    return losses


def directly(folder):
    on_cpus()
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing import ShardedTensor

    def state(*values, **more):
        return {"w": ShardedTensor.from_rank_offsets("w", torch.tensor(values), **more)}

    with mock.patch.object(dist_checkpointing, "load_content_metadata"):
        del dist_checkpointing.load_content_metadata
        with pytest.raises(chunkpoint.InvalidError, match="has no load_content_metadata"):
            chunkpoint.megatron.enable(folder)
        dist_checkpointing.load_content_metadata = None
    own, checkpointer = dist_checkpointing.save, chunkpoint.megatron.enable(folder)
    assert checkpointer.load(state(0.0)) is None
    checkpointer.save(3, {**state(1.0, 2.0), "epoch": 1}, {"loss": 0.5})
    with pytest.raises(chunkpoint.MismatchError, match=r"saved with the shape \[2\], not \[3\]"):
        checkpointer.load(state(9.0, 9.0, 9.0))
    loaded = checkpointer.load(state(9.0, 9.0, 9.0, allow_shape_mismatch=True))
    assert (loaded["w"].tolist(), loaded["epoch"]) == ([1, 2, 0], 1)
    with pytest.raises(chunkpoint.InvalidError, match='strict="log_all" is not covered'):
        dist_checkpointing.load(state(0.0, 0.0), folder / "iter_0000003", strict="log_all")
    checkpointer.close()
    assert dist_checkpointing.save is own
