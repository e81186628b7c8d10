"""Sharded saves and resharding loads by several processes, against torch.distributed.checkpoint"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import chunkpoint
import chunkpoint.dcp
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver

from .. import disk
from ..harness import Bench, Result, Times, ratio
from ..ranks import launch, local, own_rows, sharded, together
from ..states import FP32, State, size_of
from .python import cost_of_each, small_count, small_tensors

OURS, ADAPTER, DCP = "chunkpoint", "chunkpoint.dcp", "torch DCP"
BUDGET_MIB = 256


def on_rank_0(work: Callable[[Path], None], folder: Path) -> None:
    dist.barrier()
    if dist.get_rank() == 0 and folder.exists():
        work(folder)
    dist.barrier()


def resident_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def extra_mib(state: State, store: Path, **options: Any) -> float:
    """The peak over a save of new values, another save and a load."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_mib("VmRSS")
    with chunkpoint.open(store, **options) as run:
        run.save(1, state)
        run.save(2, state)
        run.load(into=state)
    extra = resident_mib("VmHWM") - before
    on_rank_0(disk.remove, store)
    return extra


def race_saves(bench: Bench, state: State, root: Path) -> Times:
    """Each contender's last save stays, for the loads."""
    first = {"first": torch.zeros(1)}

    def ours() -> float:
        with chunkpoint.open(root / OURS) as run:
            run.save(0, first).wait()
            return together(partial(run.save, 1, state, blocking=True))

    def adapter() -> float:
        def save(step: int, what: State) -> None:
            writer = chunkpoint.dcp.Writer(root / ADAPTER, step=step)
            state_dict_saver.save(what, storage_writer=writer)

        save(0, first)
        seconds = together(partial(save, 1, state))
        chunkpoint.dcp.close()
        return seconds

    def theirs() -> float:
        return together(partial(state_dict_saver.save, state, checkpoint_id=root / DCP))

    def afresh(name: str, save: Callable[[], float]) -> float:
        on_rank_0(disk.remove, root / name)
        return save()

    saves = {OURS: ours, ADAPTER: adapter, DCP: theirs}
    return bench.race({name: partial(afresh, name, save) for name, save in saves.items()})


def race_loads(bench: Bench, whole: State, root: Path) -> Times:
    expected = {name: own_rows(tensor) for name, tensor in whole.items()}
    into = sharded(whole)

    def ours() -> None:
        with chunkpoint.open(root / OURS, read_only=True) as run:
            run.load(into=into)

    def adapter() -> None:
        state_dict_loader.load(into, storage_reader=chunkpoint.dcp.Reader(root / ADAPTER))

    def cold(name: str, load: Callable[[], None]) -> float:
        for tensor in local(into).values():
            tensor.fill_(-1)
        on_rank_0(disk.evict, root / name)
        seconds = together(load)
        if not all(torch.equal(tensor, expected[key]) for key, tensor in local(into).items()):
            raise RuntimeError(f"{name} did not load what it saved")
        return seconds

    def theirs() -> None:
        state_dict_loader.load(into, checkpoint_id=root / DCP)

    loads = {OURS: ours, ADAPTER: adapter, DCP: theirs}
    return bench.race({name: partial(cold, name, load) for name, load in loads.items()})


def on_two_ranks(bench: Bench, whole: State, root: Path) -> dict[str, Any]:
    state = sharded(whole)
    few, many = sharded(small_tensors(1)), sharded(small_tensors(small_count(bench)))
    return {
        "memory": extra_mib(state, root / "memory") - size_of(local(state)) / 2**20,
        "budget": extra_mib(state, root / "budget", staging_bytes=BUDGET_MIB << 20),
        "each": cost_of_each(bench, root / "small", few, many),
        "saves": race_saves(bench, state, root),
    }


def measure(bench: Bench) -> Iterator[Result]:
    whole = bench.states[FP32]
    with bench.folder() as root:
        two = launch(2, root, partial(on_two_ranks, bench, whole, root))
        loads = launch(3, root, partial(race_loads, bench, whole, root))[0]
    saves, load = two[0]["saves"], "saved on 2 ranks, cold load on 3"
    yield ratio("save on 2 ranks, speed over DCP", saves, DCP, OURS, at_least=1.3)
    yield ratio("save on 2 ranks through dcp.Writer, speed over DCP", saves, DCP, ADAPTER)
    yield ratio(f"{load}, speed over DCP", loads, DCP, OURS, at_least=2.5)
    yield ratio(f"{load} through dcp.Reader, likewise", loads, DCP, ADAPTER)
    each, memory, budget = (max(rank[key] for rank in two) for key in ("each", "memory", "budget"))
    yield Result(f"stall for each of {small_count(bench):,} small DTensors", each, "us", at_most=20)
    yield Result("a rank's extra memory, beyond its own share", memory, "MiB", at_most=256)
    name = f"a rank's extra memory, with a budget of {BUDGET_MIB} MiB"
    yield Result(name, budget, "MiB", at_most=BUDGET_MIB)
