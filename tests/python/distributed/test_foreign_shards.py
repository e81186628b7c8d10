"""Sharded models and optimizers, loaded from other formats and through DCP."""

import chunkpoint
import chunkpoint.dcp
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from chunkpoint._load import _conversions
from chunkpoint.dcp import Reader, Writer
from gloo_ranks import run
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torchao.optim.subclass_8bit import OptimState8bit

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def experts():
    sizes = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "num_local_experts": 3}
    heads = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **heads))


def load_experts(rank, folder):
    right = transformers.MixtralForCausalLM.from_pretrained(folder / "model").state_dict()
    del _conversions._Computed.fill  # experts are read in place
    for dim in (0, 1):
        with torch.device("meta"):
            model = experts()
        for part in (model.model.layers[0], model):
            fully_shard(part, shard_placement_fn=lambda each, dim=dim: Shard(dim % each.ndim))
        if dim == 0:
            chunkpoint.load(folder / "model", into=model)
        else:
            with chunkpoint.open(folder / "store", gather=True) as store:
                store.load(0, into={"model": model}, rename={"": "model."})
        whole = {name: each.full_tensor() for name, each in model.state_dict().items()}
        torch.testing.assert_close(whole, dict(right), rtol=0, atol=0)

    flat = FullyShardedDataParallel(experts(), device_id=torch.device("cpu"))
    chunkpoint.load(folder / "model", into=flat)
    with FullyShardedDataParallel.summon_full_params(flat):
        torch.testing.assert_close(dict(flat.named_parameters()), dict(right), rtol=0, atol=0)
    replica = torch.nn.parallel.DistributedDataParallel(experts())
    chunkpoint.load(folder / "model", into=replica)
    torch.testing.assert_close(replica.module.state_dict(), right, rtol=0, atol=0)


def test_each_rank_reads_its_part_of_fused_experts(tmp_path):
    experts().save_pretrained(tmp_path / "model")
    chunkpoint.import_checkpoint(tmp_path / "model", tmp_path / "store", "default", 0)
    run(2, load_experts, tmp_path)


def moments(seed, rows=slice(None)):
    values = torch.randn(8, 256, generator=torch.Generator().manual_seed(seed))[rows]
    return OptimState8bit.zeros(values.shape).copy_(values)


def sharded_moments(rank, seed):
    mesh = init_device_mesh("cpu", (2,))
    local = moments(seed, slice(4 * rank, 4 * rank + 4))
    return {"m": DTensor.from_local(local, mesh, [Shard(0)]), "whole": moments(seed)}


def assert_same(one, other):
    assert torch.equal(one.codes, other.codes)
    assert torch.equal(one.scale, other.scale)


def save_and_load_moments(rank, folder):
    store, state = folder / "store", sharded_moments(rank, 1)
    dcp.save(state, checkpoint_id=folder / "native")
    dcp.save(state, storage_writer=Writer(store, "sync", step=0))
    group = dist.new_group(backend="gloo")
    dcp.async_save(
        state, storage_writer=Writer(store, "async", step=0), process_group=group
    ).result()
    with chunkpoint.open(store, "own") as own:
        own.save(0, state)
    for name in ("sync", "async", "own"):
        dcp.load(through_dcp := sharded_moments(rank, 2), storage_reader=Reader(store, name))
        with chunkpoint.open(store, name) as saved:
            saved.resume(resumed := sharded_moments(rank, 2))
        chunkpoint.load(folder / "native", into=(native := sharded_moments(rank, 2)))
        for found in (through_dcp, resumed, native):
            assert_same(found["m"].to_local(), state["m"].to_local())
            assert_same(found["whole"], state["whole"])
    chunkpoint.dcp.close()


def test_quantized_shards_go_through_dcp_and_are_resharded(tmp_path):
    run(2, save_and_load_moments, tmp_path)
    chunkpoint.import_checkpoint(tmp_path / "native", tmp_path / "store", "imported", 0)
    with chunkpoint.open(tmp_path / "store", "imported") as imported:
        imported.export(0, tmp_path / "back", format="dcp")
    readers = [Reader(tmp_path / "store", name) for name in ("sync", "async", "own", "imported")]
    for reader in (*readers, *(dcp.FileSystemReader(tmp_path / n) for n in ("native", "back"))):
        dcp.load(state := {"m": moments(2)}, storage_reader=reader)
        assert_same(state["m"], moments(1))
