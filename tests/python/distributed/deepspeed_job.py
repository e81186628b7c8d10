"""Training jobs on DeepSpeed. Every rank has the same batch, so their number changes no loss."""

import os
import warnings

import chunkpoint
import pytest
import torch
import torch.distributed as dist
from trainer_parts import TEXTS, deepspeed_on_cpus, die, llama, zero_config
from transformers import LlamaForCausalLM

os.environ["DS_ACCELERATOR"] = "cpu"
import deepspeed
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

PRECISIONS = {
    "fp32": {},
    "bf16": {"bf16": {"enabled": True}},
    "bf16, fp32 sums": {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}},
    # The scale starts too high, and then grows and overflows again and again.
    "fp16": {"fp16": {"enabled": True, "initial_scale_power": 17, "loss_scale_window": 2}},
}


def engine(stage, seed=0, precision="bf16", zero=(), rate=1e-2, trains=True, **config):
    deepspeed_on_cpus()
    warnings.simplefilter("error", chunkpoint.CheckpointWarning)
    model = llama(seed)
    model.model.layers[0].mlp.up_proj.requires_grad_(False)
    model.register_buffer("tokens", torch.full([], seed))
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "zero_force_ds_cpu_optimizer": False,
        **zero_config(stage, **dict(zero)),
        **PRECISIONS[precision],
        **config,
    }
    if not trains:
        return deepspeed.initialize(model=model, config=config)[0]
    trained = [each for each in model.parameters() if each.requires_grad]
    groups = [
        {"params": [each for each in trained if each.ndim > 1]},
        {"params": [each for each in trained if each.ndim == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, rate)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    given = {} if "scheduler" in config else {"lr_scheduler": scheduler}
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config, **given)[0]


def step(made):
    torch.manual_seed(made.global_steps)
    for micro in range(made.gradient_accumulation_steps()):
        batch = TEXTS[(made.global_steps + micro) % 6 * 4 :][:4]
        made.module.tokens += batch.sum()
        loss = made(batch, labels=batch).loss
        made.backward(loss)
        made.step()
    return loss.item()


def train_to(made, last):
    losses = [step(made) for _ in range(made.global_steps, last)]
    counts = (made.global_steps, made.skipped_steps, made.module.tokens.item())
    return {"losses": losses, "counts": counts, "rate": made.get_lr()}


def until_killed(folder, cases):
    """Each case is trained on after its save, and what followed is left in a file."""
    with chunkpoint.open(folder / "store", "last") as last:
        for name, settings in cases.items():
            made = engine(**settings)
            with chunkpoint.open(folder / "store", name) as run:
                assert run.resume({"model": made}) is None
                train_to(made, 5)
                run.save(5, {"model": made})
                torch.save(train_to(made, 9), folder / f"{name}{dist.get_rank()}.pt")
        die(last)


def resumed(folder, cases):
    results = []
    for name, settings in cases:
        made = engine(**settings, seed=7)
        with chunkpoint.open(folder / "store", name) as run:
            assert run.resume({"model": made}).step == 5
        results.append(train_to(made, 9))
    return results


def logits(model):
    with torch.no_grad():
        model.eval()
        return model(TEXTS[:4]).logits.float()


def exported(folder):
    made = engine(3, precision="fp32")
    train_to(made, 2)
    served = engine(3, seed=1, precision="fp32", trains=False)
    logits(served)
    with chunkpoint.open(folder / "store") as run:
        run.save(2, {"model": made}).wait()
        run.export(2, folder / "out")
        run.load(into={"model": served}, only="model.module.")
    dist.barrier()
    return logits(made), logits(served), logits(LlamaForCausalLM.from_pretrained(folder / "out"))


def own_folders(folder, cases):
    results = {}
    for name, settings in cases.items():
        made = engine(**settings)
        train_to(made, 5)
        made.save_checkpoint(folder / name, client_state={"epoch": 3})
        results[name] = train_to(made, 9)
        if dist.get_rank() == 0 and "fp32-sums" not in name:  # zero_to_fp32 refuses those
            results[name]["weights"] = get_fp32_state_dict_from_zero_checkpoint(folder / name)
    return results


def forked(folder):
    with chunkpoint.open(folder / "store", "parent") as run:
        run.resume(state := {"model": engine(2)})
        train_to(state["model"], 2)
        run.save(2, state)
    with chunkpoint.open(folder / "store", "fork") as run:
        state = {"model": engine(3, rate=1e-3)}
        with pytest.raises(chunkpoint.MismatchError, match=r"lr=0.001 \(saved: 0.01\)"):
            run.resume(state, start_from="parent")
        run.resume(state, start_from="parent", settings="mine")
    return train_to(state["model"], 3)["rate"]


def refusals(folder):
    def refused(message, part, saves=True):
        with pytest.raises(chunkpoint.InvalidError, match=message):
            run.save(2, {"model": part}) if saves else run.resume({"model": part})

    with chunkpoint.open(folder / "store", allow_pickle=True) as run:
        run.save(1, {"model": llama(0)})
        for stage in (2, 3):
            made = engine(stage)
            for part in (chunkpoint.Trainable(made), made.optimizer):
                refused("put the engine itself in the state", part)
            for part in (made.module, made.optimizer):
                refused("put the engine itself in the state", part, saves=False)
            refused("put the engine itself in the state", made.module.state_dict(), saves=False)
        for part in (made.module, made.state_dict(), made.optimizer.optimizer):
            refused("put the engine itself in the state", part)

        # None of these can start here, so each is switched on afterwards.
        nvme = deepspeed.runtime.zero.config.DeepSpeedZeroOffloadOptimizerConfig(device="nvme")
        for mode, owner, name, value in [
            ("offload to NVMe", made._config.zero_config, "offload_optimizer", nvme),
            ("mixture of experts", made, "has_moe_layers", True),
            ("tensor parallelism", made, "mp_world_size", 2),
            ("pipeline parallelism", made, "pipeline_parallelism", True),
        ]:
            with pytest.MonkeyPatch.context() as patch:
                patch.setitem(vars(owner), name, value)
                refused(f"DeepSpeed with {mode} is not covered", made)
        del made.optimizer.sub_group_to_group_id
        refused(r"DeepSpeed \S+ is not covered: \w+ has no sub_group_to_group_id", made)

        made = engine(2, gradient_accumulation_steps=2)
        made.backward(made(TEXTS[:4], labels=TEXTS[:4]).loss)
        made.step()
        refused("gradients that it has yet to apply", made)
        assert [each.step for each in run.checkpoints()] == [1]
