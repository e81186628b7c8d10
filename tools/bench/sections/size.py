"""Stored size over the tensors' size, counting every file in the store, the catalog too"""

from collections.abc import Iterator

from .. import disk
from ..harness import Bench, Result
from ..states import BF16, FP32, size_of

TARGETS = {FP32: 0.852, BF16: 0.672}


def measure(bench: Bench) -> Iterator[Result]:
    from ..more_peers import save_orbax

    for label, state in bench.states.items():
        with bench.folder() as store:
            bench.engine.save(state, store)
            bench.engine.command("sql", store, "SELECT 1")  # brings the catalog up to date
            stored = disk.size(store) / size_of(state)
        yield Result(f"{label}: stored size", stored, at_most=TARGETS[label])
        with bench.folder() as folder:
            save_orbax(state, folder)
            stored = disk.size(folder) / size_of(state)
        yield Result(f"{label}: stored size of Orbax, the one peer that compresses", stored)
