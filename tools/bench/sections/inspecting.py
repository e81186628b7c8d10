"""Reading tensors for their statistics and differences, beside a load from the page cache"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import chunkpoint

from ..engine import Tensors
from ..harness import Bench, Result, ratio, timed
from ..states import State, clone
from .load import scramble


def time_load(bench: Bench, store: Path, into: State) -> float:
    scramble(into)
    return timed(bench.engine.load, store, into)


def measure(bench: Bench) -> Iterator[Result]:
    for label, state in bench.states.items():
        into = clone(state)
        with bench.folder() as root:
            with bench.engine.open(root) as run:
                run.save(Tensors({name: tensor * 1.5 for name, tensor in state.items()}))
                run.save(Tensors(state))
            with chunkpoint.Store(root) as store:
                load = partial(time_load, bench, root, into)
                compare = partial(store.diff, "bench@1", "bench@2", values=True)
                stats = partial(timed, store.stats, "bench")
                times = bench.race({"load": load, "stats": stats, "diff": partial(timed, compare)})
        yield ratio(f"{label}: statistics, speed over a load", times, "load", "stats", at_least=0.5)
        yield ratio(f"{label}: a diff of all values, speed over a load", times, "load", "diff")
