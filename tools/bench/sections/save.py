"""Durable saves, the time that the caller is held, and saves of a state that has hardly changed"""

import ctypes
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from statistics import median

import chunkpoint
import torch

from .. import disk, peers
from ..engine import Run, Tensors
from ..harness import Bench, Result, Times, cpu_times, fastest, ratio, timed
from ..states import BF16, FP32, State, change, clone, size_of

OURS, PLAIN, BACKGROUND = "chunkpoint", "chunkpoint, uncompressed", "chunkpoint, asynchronous"
PYTHON = "chunkpoint, from Python"
CPU_TARGETS = {FP32: 0.9, BF16: 1.1}
HELD, UNCHANGED = "chunkpoint, held", "chunkpoint, 1% changed"
UNREAD = "chunkpoint, 1% changed, with nothing to read back"


def save_with(bench: Bench, save: Callable[[Path], None], in_memory: bool = False) -> float:
    with bench.folder(in_memory) as folder:
        return timed(save, folder)


def save_new(bench: Bench, state: State, in_memory: bool = False, compress: bool = True) -> float:
    """Into a store that exists, as it does for all but a job's first save, but holds one number."""
    with bench.folder(in_memory) as store, bench.engine.open(store, compress=compress) as run:
        run.save(Tensors({"first": torch.zeros(1)}))
        return timed(run.save, Tensors(state))


def save_from_python(bench: Bench, state: State, in_memory: bool = False) -> float:
    with bench.folder(in_memory) as store, chunkpoint.open(store) as run:
        run.save(0, {"first": torch.zeros(1)}).wait()
        return timed(partial(run.save, 1, state, blocking=True))


def new_saves(
    bench: Bench, state: State, writers: Mapping[str, peers.Format], in_memory: bool
) -> dict[str, Callable[[], float]]:
    return {
        OURS: partial(save_new, bench, state, in_memory),
        PYTHON: partial(save_from_python, bench, state, in_memory),
        **{
            name: partial(save_with, bench, partial(peer.save, state), in_memory)
            for name, peer in writers.items()
        },
    }


def compare_speeds(
    title: str, times: Times, writers: Mapping[str, object], target: float
) -> Iterator[Result]:
    peer = fastest(times, writers)
    yield ratio(f"{title}, speed over the fastest peer", times, peer, OURS, at_least=target)
    yield ratio(
        f"{title}, from Python, speed over the fastest peer", times, peer, PYTHON, at_least=target
    )
    for other in writers:
        yield ratio(f"{title}, speed over {other}", times, other, OURS)


def compare_cpu(label: str, times: Times, writers: Mapping[str, object]) -> Iterator[Result]:
    cpu, title = cpu_times(times), f"{label}: CPU time of a new save"
    for way, ours in [("", OURS), (" from Python", PYTHON)]:
        yield ratio(
            f"{title}{way}, over safetensors'", cpu, ours, "safetensors", at_most=CPU_TARGETS[label]
        )
    for other in writers:
        yield ratio(f"{title} by {other}, over ours", cpu, other, OURS)


def memcpy(source: State, into: State) -> None:
    for name, tensor in source.items():
        ctypes.memmove(into[name].data_ptr(), tensor.data_ptr(), tensor.nbytes)


class Job:
    """A run that stays open and has saved before, whose state changes between saves."""

    def __init__(self, run: Run, store: Path, state: State) -> None:
        self.run, self.store, self.tensors = run, store, Tensors(clone(state))
        self.held: list[float] = []
        self.added: list[int] = []

    def save(self, changed: float, blocking: bool) -> float:
        change(self.tensors.state, changed)
        before = disk.size(self.store)
        held = timed(partial(self.run.save, self.tensors, blocking=blocking))
        rest = timed(self.run.wait)
        self.held.append(held)
        self.added.append(disk.size(self.store) - before)
        return held + rest

    def save_few_after_all(self) -> float:
        """A job does not read back what its last save wrote."""
        self.save(1, blocking=True)
        os.sync()
        return self.save(0.01, blocking=True)


def measure_state(
    bench: Bench, label: str, state: State, writers: Mapping[str, peers.Format]
) -> Iterator[Result]:
    raw, spare = peers.RawDisk(state), clone(state)
    disks = {
        f"raw disk, {threads} x {mib} MiB": partial(raw.write, threads=threads, block=mib << 20)
        for threads, mib in [(1, 64), (4, 4)]
    }
    copies = {
        "memcpy": partial(timed, memcpy, state, spare),
        "Tensor.copy_": partial(timed, peers.copy, state, spare),
    }
    with (
        bench.folder() as folder,
        bench.engine.open(folder / "all") as all_run,
        bench.engine.open(folder / "few") as few_run,
        bench.engine.open(folder / "both") as both_run,
    ):
        trained, tuned = Job(all_run, folder / "all", state), Job(few_run, folder / "few", state)
        all_run.save(trained.tensors, blocking=False)
        few_run.save(tuned.tensors)
        tuned.save(0.01, blocking=True)
        all_run.wait()
        times = bench.race(
            {
                **new_saves(bench, state, writers, in_memory=False),
                PLAIN: partial(save_new, bench, state, compress=False),
                BACKGROUND: partial(trained.save, 1, blocking=False),
                UNCHANGED: partial(tuned.save, 0.01, blocking=True),
                UNREAD: Job(both_run, folder / "both", state).save_few_after_all,
                **copies,
                **{name: partial(save_with, bench, w) for name, w in disks.items()},
            }
        )
    times[HELD] = trained.held
    peer, device, copy = fastest(times, writers), fastest(times, disks), fastest(times, copies)

    yield from compare_cpu(label, times, writers)
    yield from compare_speeds(f"{label}: new", times, writers, 1.3)
    for way, ours in [("", OURS), (", from Python", PYTHON)]:
        yield ratio(f"{label}: new{way}, speed over the raw disk", times, device, ours, at_least=1)
    yield ratio(f"{label}: new, asynchronous, speed over the fastest peer", times, peer, BACKGROUND)
    yield ratio(f"{label}: new, uncompressed, speed over the fastest peer", times, peer, PLAIN)
    yield ratio(f"{label}: caller held, in plain copies", times, HELD, copy, at_most=1)
    few = f"{label}: 99% unchanged"
    yield ratio(f"{few}, speed over the fastest peer", times, peer, UNCHANGED, at_least=10)
    yield ratio(f"{few}, time over one with no read-back", times, UNCHANGED, UNREAD, at_most=1.2)
    yield Result(f"{few}, stored", 100 * median(tuned.added) / size_of(state), "%", at_most=1.2)


def measure(bench: Bench) -> Iterator[Result]:
    from ..more_peers import WRITERS

    for label, state in bench.states.items():
        yield from measure_state(bench, label, state, WRITERS)
        times = bench.race(new_saves(bench, state, WRITERS, in_memory=True))
        yield from compare_speeds(f"{label}: on tmpfs", times, WRITERS, 1.2)
