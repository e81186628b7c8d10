"""A DeepSpeed engine on two ranks and a JAX pytree, against save_checkpoint and Orbax"""

import importlib
import logging
import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import chunkpoint
import torch
import torch.distributed as dist

from .. import disk
from ..harness import Bench, Result, Times, ratio
from ..ranks import launch, together
from ..states import FP32, State, change, size_of
from .ranks import on_rank_0, resident_mib

OURS = "chunkpoint"


class Job(NamedTuple):
    state: dict[str, Any]
    share_bytes: int
    change: Callable[[], None]
    save: Callable[[Path], None]  # the peer's, until training may go on
    wait: Callable[[], None]  # until it has written its files


def deepspeed_job(whole: State) -> Job:
    """ZeRO-2 in bf16, with the state's weights as its masters, and its moments."""
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(dist.get_rank()))
    deepspeed = importlib.import_module("deepspeed")
    # Its own all-reduce would have to be compiled, and gloo does the same.
    vars(importlib.import_module("deepspeed.comm.torch"))["build_shm_op"] = lambda: None
    deepspeed.utils.logger.setLevel(logging.ERROR)
    names = [name.removeprefix("model.") for name in whole if name.startswith("model.")]
    module = torch.nn.ParameterList(whole[f"model.{name}"].clone() for name in names)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 50_000_000},
    }
    optimizer = torch.optim.AdamW(module.parameters())
    engine = deepspeed.initialize(model=module, optimizer=optimizer, config=config)[0]
    engine.backward(sum(each.sum() for each in module))
    engine.step()
    for name, parameter in zip(names, module, strict=True):
        deepspeed.utils.safe_set_full_fp32_param(parameter, whole[f"model.{name}"])
        for key in ("exp_avg", "exp_avg_sq"):
            moment = whole[f"optim.{name}.{key}"]
            deepspeed.utils.safe_set_full_optimizer_state(parameter, moment, key)
    ((flat, moments),) = optimizer.state.items()
    share = {"master": flat.detach(), **{k: v for k, v in moments.items() if k != "step"}}
    save = engine.save_checkpoint
    return Job({"model": engine}, size_of(share), partial(change, share), save, lambda: None)


def jax_job(whole: State) -> Job:
    """Four devices, over which every array is cut along its last axis."""
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")
    jax, orbax = map(importlib.import_module, ("jax", "orbax.checkpoint"))
    mesh = jax.sharding.Mesh(jax.devices(), ("devices",))
    state: dict[str, Any] = {}

    def place() -> None:
        change(whole)  # this process's own copy
        for name, tensor in whole.items():
            axes = [*[None] * (tensor.ndim - 1), "devices"] if tensor.ndim else []
            sharding = jax.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes))
            state[name] = jax.device_put(tensor.numpy().copy(), sharding).block_until_ready()

    place()
    saver = orbax.StandardCheckpointer()
    return Job(
        state,
        size_of(whole),
        place,
        lambda folder: saver.save(folder / "state", state),
        saver.wait_until_finished,
    )


def race(bench: Bench, make: Callable[[], Job], peer: str, root: Path) -> dict[str, Any]:
    job, steps = make(), count(1)
    stalls: Times = {OURS: [], peer: []}

    def ours() -> float:
        with chunkpoint.open(root / "new") as run:
            run.save(0, {"first": torch.zeros(1)}).wait()
            seconds = together(partial(run.save, 1, job.state, blocking=True))
        on_rank_0(disk.remove, root / "new")
        job.change()
        stalls[OURS].append(together(partial(running.save, next(steps), job.state)))
        running.wait()
        return seconds

    def theirs() -> float:
        def save() -> None:
            stalls[peer].append(together(partial(job.save, root / peer)))
            job.wait()
            on_rank_0(disk.make_durable, root / peer)

        seconds = together(save)
        on_rank_0(disk.remove, root / peer)
        return seconds

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_mib("VmRSS")
    with chunkpoint.open(root / "running", keep_last=1) as running:
        running.save(0, job.state).wait()
        extra = resident_mib("VmHWM") - before - job.share_bytes / 2**20
        return {"saves": bench.race({OURS: ours, peer: theirs}), "stalls": stalls, "extra": extra}


def measure(bench: Bench) -> Iterator[Result]:
    for peer, size, make in (("DeepSpeed", 2, deepspeed_job), ("Orbax", 1, jax_job)):
        with bench.folder() as root:
            work = partial(race, bench, partial(make, bench.states[FP32]), peer, root)
            ranks = launch(size, root, work)
        saves, stalls = ranks[0]["saves"], ranks[0]["stalls"]
        yield ratio(f"durable save, speed over {peer}", saves, peer, OURS, at_least=1.3)
        yield ratio(f"training held, over {peer}", stalls, OURS, peer, at_most=1)
        name = f"beside {peer}: a rank's extra memory, beyond its own share"
        yield Result(name, max(rank["extra"] for rank in ranks), "MiB", at_most=256)
