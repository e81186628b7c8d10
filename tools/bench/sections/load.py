"""Loads into existing tensors, from the disk (cold) and from the page cache (warm)"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from .. import disk
from ..harness import Bench, Result, ratio, timed
from ..peers import PEERS, Format
from ..states import State, clone

OURS, PLAIN = "chunkpoint", "chunkpoint, uncompressed"


def measure_state(bench: Bench, label: str, state: State, root: Path) -> Iterator[Result]:
    formats = {
        OURS: Format(bench.engine.save, bench.engine.load),
        PLAIN: Format(partial(bench.engine.save, compress=False), bench.engine.load),
        **PEERS,
    }
    into = clone(state)
    fetched: list[float] = []

    def cold(name: str) -> float:
        disk.evict(root / name)
        before = disk.bytes_read()
        seconds = timed(formats[name].load, root / name, into)
        fetched.append((disk.bytes_read() - before) / disk.size(root / name))
        return seconds

    def warm(name: str) -> float:
        disk.preload(root / name)
        return timed(formats[name].load, root / name, into)

    for name, contender in formats.items():
        (root / name).mkdir()
        contender.save(state, root / name)
        for tensor in into.values():
            tensor.fill_(-1)
        contender.load(root / name, into)
        if not all(torch.equal(into[key], state[key]) for key in state):
            raise RuntimeError(f"{name} did not load what it saved")

    for kind, trial in [("cold", cold), ("warm", warm)]:
        times = bench.race({name: partial(trial, name) for name in formats})
        speed = f"{label}: {kind}, speed over"
        for peer in PEERS:
            target = 1.2 if (kind, peer) == ("cold", "safetensors") else None
            yield ratio(f"{speed} {peer}", times, peer, OURS, at_least=target)
        yield ratio(f"{speed} safetensors, uncompressed", times, "safetensors", PLAIN)
    taken = f"{label}: warm, time over safetensors'"
    yield ratio(taken, times, OURS, "safetensors", at_most=2)
    yield ratio(f"{taken}, uncompressed", times, PLAIN, "safetensors", at_most=1.3)
    # Well under 100% means that the cache was not emptied, as on tmpfs, and "cold" was not cold.
    yield Result(f"{label}: least that a cold load read from the disk", 100 * min(fetched), "%")


def measure(bench: Bench) -> Iterator[Result]:
    for label, state in bench.states.items():
        with bench.folder() as root:
            yield from measure_state(bench, label, state, root)
