"""Cost in a store of 100 runs over the cost in a store of one, at 100 checkpoints a run"""

import json
import os
import random
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path

import torch
from safetensors.torch import save_file

from ..engine import Engine, Run, Tensors
from ..harness import Bench, Result, ratio, timed

RUN = "run-0"  # the one that is asked about, which is the same in every store
REPEATS = 5  # times the usual rounds, since each call takes milliseconds


def build_stores(engine: Engine, folder: Path, sizes: list[int], steps: int) -> list[Path]:
    """Grows one store in memory, where fsync is free, and copies it out at each number of runs."""
    weights = Tensors({"weight": torch.zeros(1024)})
    losses = random.Random(0)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as store:
        for runs in range(1, sizes[-1] + 1):
            with engine.open(Path(store), f"run-{runs - 1}", ranked=True) as run:
                for _ in range(steps):
                    weights.state["weight"].normal_()
                    run.save(weights, loss=losses.random())
            if runs in sizes:
                shutil.copytree(store, folder / f"{runs * steps:,} checkpoints")
    os.sync()
    return [folder / f"{runs * steps:,} checkpoints" for runs in sizes]


def rebuild(engine: Engine, store: Path) -> float:
    for file in store.glob("catalog.db*"):
        file.unlink()
    return timed(engine.command, "sql", store, "SELECT count(*) FROM checkpoints")


def measure_calls(bench: Bench, small: Path, large: Path, steps: int) -> Iterator[Result]:
    engine, file = bench.engine, small.parent / "small.safetensors"
    weights = Tensors({"weight": torch.zeros(1024)})
    next_step = {store: count(steps + 1) for store in (small, large)}

    def compare(name: str, trial: Callable[[Path], float]) -> Result:
        trials = {store.name: partial(trial, store) for store in (small, large)}
        times = bench.race(trials, bench.rounds * REPEATS)
        return ratio(name, times, large.name, small.name, at_most=2)

    def import_small(store: Path) -> float:
        save_file({"weight": torch.randn(1024)}, file)
        address = f"{RUN}@{next(next_step[store])}"
        return timed(engine.command, "import", file, store, address, "--metric", "loss=0.5")

    def save_small(run: Run) -> float:
        weights.state["weight"].normal_()
        return timed(partial(run.save, weights, loss=0.5))

    for store in (small, large):
        if len(json.loads(engine.command("ls", store, RUN, "--json"))) != steps:
            raise RuntimeError(f"{store} does not list {steps} checkpoints in {RUN}")

    # Saves come last, so that the reads see exactly the stores that were built.
    yield compare("ls RUN, new process", lambda s: timed(engine.command, "ls", s, RUN))
    yield compare("best, new process", lambda s: timed(engine.command, "show", s, f"{RUN}@best"))
    yield compare("ls PATTERN, new process", lambda s: timed(engine.command, "ls", s, f"{RUN}*"))
    with engine.open(small, RUN) as in_small, engine.open(large, RUN) as in_large:
        runs = {small: in_small, large: in_large}
        yield compare("ls RUN, open store", lambda store: timed(runs[store].count))
        yield compare("best, open store", lambda store: timed(runs[store].best))
    yield compare("small save, new process", import_small)
    with engine.open(small, RUN) as in_small, engine.open(large, RUN) as in_large:
        runs = {small: in_small, large: in_large}
        for store, run in runs.items():
            run.step = next(next_step[store])
        yield compare("small save, open store", lambda store: save_small(runs[store]))


def measure(bench: Bench) -> Iterator[Result]:
    # Each log ends at the same place in its newest folder, whose listing is part of every call.
    sizes, steps = ([1, 2, 4], 5) if bench.tiny else ([1, 10, 100], 100)
    with bench.folder() as folder:
        small, middle, large = build_stores(bench.engine, folder, sizes, steps)
        times = bench.race({s.name: partial(rebuild, bench.engine, s) for s in (middle, large)})
        growth = sizes[2] / sizes[1]
        name = f"rebuilding the catalog of a store {growth:g} times as large"
        yield ratio(name, times, large.name, middle.name, at_most=growth)
        for label, verb, runs in [("ls", "ls", "run-*"), ("the best", "show", "run-*@best")]:
            trials = {
                s.name: partial(timed, bench.engine.command, verb, s, runs) for s in (middle, large)
            }
            times = bench.race(trials, bench.rounds * REPEATS)
            name = f"{label} of a pattern that matches {growth:g} times as much"
            yield ratio(name, times, large.name, middle.name, at_most=growth)
        yield from measure_calls(bench, small, large, steps)
