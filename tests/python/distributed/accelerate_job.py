"""A plain training loop on Accelerate."""

import contextlib
import warnings

import chunkpoint
import pytest
import torch
from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin
from accelerate.utils import DataLoaderConfiguration, ProjectConfiguration
from chunkpoint.accelerate import enable
from torch.utils.data import DataLoader
from trainer_parts import (
    TEXTS,
    Counted,
    Stream,
    as_launched,
    deepspeed_on_cpus,
    die,
    llama,
    masked,
    shard_on_cpus,
    zero_config,
)


class Tally:
    total = 0

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def prepared(folder, seed=0, data=None, loading=(), plugin=None, accumulation=1, **project):
    warnings.simplefilter("error", chunkpoint.CheckpointWarning)
    as_launched()
    plugins = {}
    if plugin:
        shard_on_cpus()
    if plugin == "fsdp":
        plugins["fsdp_plugin"] = FullyShardedDataParallelPlugin(fsdp_version=2)
    if plugin == "deepspeed":
        deepspeed_on_cpus()
        config = {"train_micro_batch_size_per_gpu": 2, **zero_config(2)}
        plugins["deepspeed_plugin"] = DeepSpeedPlugin(config)
    accelerator = Accelerator(
        cpu=True,
        gradient_accumulation_steps=accumulation,
        dataloader_config=DataLoaderConfiguration(**dict(loading)),
        project_config=ProjectConfiguration(folder, **project),
        **plugins,
    )
    model = llama(seed)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    if data == "stream":
        loader = DataLoader(Stream(), 2, collate_fn=masked)
    elif data == "counted":
        loader = DataLoader(Counted(), 2)
    elif data == "numbers":
        loader = DataLoader(TEXTS, 2, shuffle=True)
    else:
        workers = {"num_workers": 1, "multiprocessing_context": "fork"} if data == "workers" else {}
        loader = DataLoader(TEXTS, 2, shuffle=True, collate_fn=masked, **workers)
    held_out = DataLoader(TEXTS[:12], 2)
    return accelerator, *accelerator.prepare(model, optimizer, scheduler, loader, held_out)


def train(folder, run, dies_at=None, options=(), ref=None, **settings):
    """Saves at every step. The first batch of the held-out data is scored after each epoch."""
    accelerator, model, optimizer, scheduler, loader, held_out = prepared(folder, **settings)
    accelerator.register_for_checkpointing(steps := Tally())
    first, losses, batches, scores = 0, {}, {}, {}
    if run:
        checkpointer = enable(accelerator, folder / "store", run, **dict(options))
        accelerator.load_state(ref)
        first = checkpointer.epoch(loader)
    elif loader.use_stateful_dataloader:  # as enable() does, for the same random numbers
        for each in [held_out] if settings["data"] == "counted" else [loader, held_out]:
            iter(each.base_dataloader)
    for epoch in range(first, 3):
        for batch in loader:
            with accelerator.accumulate(model):
                loss = model(batch, labels=batch).loss
                accelerator.backward(loss)
                optimizer.step(), scheduler.step(), optimizer.zero_grad()
            if accelerator.sync_gradients:
                steps.total += 1
                losses[steps.total] = loss.item()
                batches[steps.total] = accelerator.gather(batch).tolist()
                if run:
                    accelerator.save_state(step=steps.total)
                if steps.total == dies_at:
                    die(checkpointer.run)
        for batch in held_out:
            with torch.no_grad():
                scores[epoch] = model(batch, labels=batch).loss.item()
            break
    if run:  # it destroys the process group, which the next job needs
        accelerator.end_training()
    return {"losses": losses, "scores": scores, "batches": batches}


def named_and_numbered(folder):
    """Returns the steps that are kept."""
    made = prepared(folder, automatic_checkpoint_naming=True, total_limit=2)
    accelerator, model = made[:2]
    own = accelerator.save_state()
    checkpointer = enable(accelerator)
    weight = next(model.parameters()).data
    first = weight.clone()
    for value in (1, 2, 3):
        weight.fill_(value)
        accelerator.save_state(folder / f"epoch_{value}")
    assert accelerator.load_state(folder / "epoch_2").step == 2 and weight.eq(2).all()
    assert accelerator.load_state("3").step == 3 and weight.eq(3).all()
    assert accelerator.load_state(own) is None and torch.equal(weight, first)
    assert sorted(each.name for each in folder.iterdir()) == ["checkpoints", "chunkpoint"]
    return [each.step for each in checkpointer.run.checkpoints()]


def refusals(folder):
    def refused(message, call, *arguments, kind=chunkpoint.InvalidError):
        with pytest.raises(kind, match=message):
            call(*arguments)

    accelerator, model, _, _, loader, _ = prepared(folder, accumulation=2)
    refused("takes an Accelerator", enable, model)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(accelerator, "_schedulers")
        refused(
            r"Accelerate \S+ is not covered: Accelerator has no _schedulers", enable, accelerator
        )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(accelerator.state, "distributed_type", type(accelerator.distributed_type).XLA)
        refused("with XLA is not covered", enable, accelerator)
    with chunkpoint.open(folder / "chunkpoint") as run:
        run.save(1, {"a": 1})
    enable(accelerator)
    refused("already", enable, accelerator)
    refused("drop skip_first_batches", accelerator.skip_first_batches, loader, 1)
    refused(r"call load_state\(\)", accelerator.save_state, kind=chunkpoint.ExistsError)
    accelerator.register_load_state_pre_hook(print)
    refused("need a folder", accelerator.load_state)
    with accelerator.accumulate(model):
        refused("gradients are being accumulated", accelerator.save_state)


def out_of_order(folder):
    def begun():
        accelerator = Accelerator(cpu=True)
        enable(accelerator, folder / "store")
        model = torch.nn.Linear(1, 1)
        return accelerator, model, torch.optim.Adam(model.parameters())

    accelerator, *parts = begun()
    accelerator.prepare(*parts)
    with contextlib.chdir(folder):
        accelerator.save_state("out/first").wait()
        assert accelerator.load_state(f"{folder}/out/first/").step == 0

    accelerator, model, optimizer = begun()
    with pytest.raises(chunkpoint.InvalidError, match=r"no model to restore.*after prepare"):
        accelerator.load_state()
    model = accelerator.prepare(model)
    accelerator.load_state()  # as for an evaluation
    accelerator.prepare(optimizer)
    for call in (accelerator.save_state, lambda: accelerator.backward(model.bias.sum())):
        with pytest.raises(chunkpoint.InvalidError, match="optim came after load_state"):
            call()
