"""What the deferred wait takes on under FSDP, which frees and replaces memory as it runs. The
choice goes by addresses alone, so real FSDP on CPUs can show it."""

import torch
from chunkpoint._engine import _tensors
from chunkpoint._engine._deferral import Deferral
from chunkpoint._models._modules import Contents
from gloo_ranks import run
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard


def wrapped_models():
    def model():
        return nn.Sequential(nn.Linear(8, 7), nn.BatchNorm1d(7), nn.Linear(7, 3))

    yield fully_shard(model(), mesh=init_device_mesh("cpu", (2,)))
    for originals in (False, True):
        cpu = torch.device("cpu")
        yield FullyShardedDataParallel(model(), device_id=cpu, use_orig_params=originals)


def keeps_its_shards_until_the_step(rank):
    for model in wrapped_models():
        optimizer, notes = torch.optim.AdamW(model.parameters()), []
        model(torch.randn(4, 8)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

        deferral = Deferral(None, notes)
        defers, deferred = deferral.chooser([optimizer], [model]), []
        for name, _, value, owner, _ in Contents(model).members:
            [(local, _)] = _tensors.Locator().parts(value, _tensors.tensor_sort(type(value)))
            if local.numel():
                assert defers(name, local) == (owner is not None), name
                deferred += [(local, local.data_ptr(), local.clone())] * (owner is not None)
        model(torch.randn(4, 8)).sum().backward()
        deferral.close()

        assert deferred and not notes
        for local, address, before in deferred:
            assert local.data_ptr() == address and local.equal(before)
        optimizer.step()
        assert not all(local.equal(before) for local, _, before in deferred)


def test_forward_and_backward_leave_the_deferred_shards_alone():
    run(2, keeps_its_shards_until_the_step)
