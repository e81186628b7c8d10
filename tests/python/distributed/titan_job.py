"""Training jobs on torchtitan's optimizers, schedulers and checkpoint manager, with FSDP2.

torchtitan changes PyTorch as it is imported, so only the ranks import it."""

import importlib
import types
import warnings

import chunkpoint
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from trainer_parts import TEXTS, die, llama


class Progress:
    step = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


class Cursor:
    """It has a key for each rank, as torchtitan's loader has."""

    place = 0

    def state_dict(self):
        return {"version": 1, f"dp_rank_{dist.get_rank()}": {"place": self.place}}

    def load_state_dict(self, state):
        self.place = state[f"dp_rank_{dist.get_rank()}"]["place"]


def build(folder, run, seed=0, stages=1, **settings):
    from torchtitan.components.checkpointer import CheckpointManager
    from torchtitan.components.optim import LRSchedulersContainer, OptimizersContainer
    from torchtitan.components.optim.optimizer import AdamW

    model, mesh = llama(seed), init_device_mesh("cpu", (dist.get_world_size(),))
    parts = [model]
    if stages > 1:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
        parts = [torch.nn.ModuleDict({name: part}) for name, part in model.named_children()]
    fully_shard(model, mesh=mesh)
    adamw = AdamW.Config(pattern=".*", fused=False, lr=0.01)
    optimizers = OptimizersContainer.Config(optimizers=[adamw]).build(model_parts=parts)
    schedule = LRSchedulersContainer.Config(warmup_steps=2)
    schedulers = schedule.build(optimizers=optimizers, training_steps=12)
    config = types.SimpleNamespace(checkpointer=CheckpointManager.Config(interval=2, **settings))
    if run:
        assert chunkpoint.torchtitan.enable(config, folder / "store", run) is config
    states = {"train_state": Progress(), "dataloader": Cursor()}
    manager = config.checkpointer.build(
        model_parts=parts,
        optimizers=optimizers,
        lr_schedulers=schedulers,
        ema=None,
        extra_states=states,
        sd_adapter=None,
        base_folder=str(folder),
    )
    return model, optimizers, schedulers, *states.values(), manager


def train(folder, run, dies_at=None, last=9, warns="error", **settings):
    """Without `run`, torchtitan saves in its own way. Every rank has the same batch."""
    warnings.simplefilter(warns, chunkpoint.CheckpointWarning)
    model, optimizers, schedulers, progress, cursor, manager = build(folder, run, **settings)
    manager.load(step=settings.get("load_step", -1))
    losses = {}
    while progress.step < last:
        progress.step, cursor.place = progress.step + 1, (cursor.place + 4) % 24
        torch.manual_seed(progress.step)
        batch = TEXTS[cursor.place :][:4]
        optimizers.zero_grad()
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizers.step(), schedulers.step()
        losses[progress.step] = loss.item()
        manager.save(progress.step, last_step=progress.step == last)
        if progress.step == dies_at:
            die(manager.run)
    manager.close()
    return losses


def refusals(folder):
    from torchtitan.components.checkpointer import CheckpointManager

    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(CheckpointManager, "_save_last_step")
        with pytest.raises(chunkpoint.InvalidError, match=r"torchtitan .* has no _save_last_step"):
            importlib.import_module("chunkpoint.torchtitan")
    enable = chunkpoint.torchtitan.enable
    with pytest.raises(chunkpoint.InvalidError, match="takes the config of a trainer"):
        enable("config")
    with pytest.raises(chunkpoint.InvalidError, match="already"):
        enable(enable(CheckpointManager.Config(), folder))
