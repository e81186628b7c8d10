"""Loads into existing tensors, from the disk (cold) and from the page cache (warm)"""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import chunkpoint
import torch

from .. import disk
from ..harness import Bench, Result, Times, fastest, ratio, timed
from ..peers import Format, read_directly
from ..states import State, clone

OURS, PLAIN = "chunkpoint", "chunkpoint, uncompressed"
PYTHON, RAW = "chunkpoint, from Python", "raw disk, for the stored bytes"
WAYS = [("", OURS), (", from Python", PYTHON)]


def scramble(state: State) -> None:
    for tensor in state.values():
        tensor.fill_(-1)


def save_from_python(state: State, store: Path) -> None:
    with chunkpoint.open(store) as run:
        run.save(1, state, blocking=True)


def load_from_python(store: Path, into: State) -> None:
    with chunkpoint.open(store, read_only=True) as run:
        run.load(into=into)


def compare_cold(label: str, times: Times, readers: Mapping[str, object]) -> Iterator[Result]:
    """No load can be faster than the disk gives its bytes, so the target is at most that."""
    peer = fastest(times, readers)
    bound = ratio(f"{label}: cold, the raw disk's speed over the fastest peer", times, peer, RAW)
    yield bound
    for way, ours in WAYS:
        name = f"{label}: cold{way}, speed over the fastest peer"
        yield ratio(name, times, peer, ours, at_least=min(1.5, round(bound.value, 2)))


def measure_state(
    bench: Bench, label: str, state: State, root: Path, readers: Mapping[str, Format]
) -> Iterator[Result]:
    formats = {
        OURS: Format(bench.engine.save, bench.engine.load),
        PLAIN: Format(partial(bench.engine.save, compress=False), bench.engine.load),
        PYTHON: Format(save_from_python, load_from_python),
        **readers,
    }
    into = clone(state)
    fetched: list[float] = []

    def cold(name: str) -> float:
        disk.evict(root / name)
        scramble(into)
        before = disk.bytes_read()
        seconds = timed(formats[name].load, root / name, into)
        fetched.append((disk.bytes_read() - before) / disk.size(root / name))
        return seconds

    def raw() -> float:
        disk.evict(root / OURS)
        return timed(read_directly, root / OURS)

    def warm(name: str) -> float:
        disk.preload(root / name)
        scramble(into)
        return timed(formats[name].load, root / name, into)

    for name, contender in formats.items():
        (root / name).mkdir()
        contender.save(state, root / name)
        scramble(into)
        contender.load(root / name, into)
        if not all(torch.equal(into[key], state[key]) for key in state):
            raise RuntimeError(f"{name} did not load what it saved")

    colds = bench.race({RAW: raw, **{name: partial(cold, name) for name in formats}})
    warms = bench.race({name: partial(warm, name) for name in formats})
    yield from compare_cold(label, colds, readers)
    for kind, times in [("cold", colds), ("warm", warms)]:
        for peer in readers:
            yield ratio(f"{label}: {kind}, speed over {peer}", times, peer, OURS)
    yield ratio(f"{label}: cold, uncompressed, speed over safetensors", colds, "safetensors", PLAIN)
    for way, ours in [*WAYS, (", uncompressed", PLAIN)]:
        name, target = f"{label}: warm{way}, time over safetensors'", 1.1 if ours == PLAIN else 1.5
        yield ratio(name, warms, ours, "safetensors", at_most=target)
    # Well under 100% means that the cache was not emptied, as on tmpfs, and "cold" was not cold.
    yield Result(f"{label}: least that a cold load read from the disk", 100 * min(fetched), "%")


def measure(bench: Bench) -> Iterator[Result]:
    from ..more_peers import READERS

    for label, state in bench.states.items():
        with bench.folder() as root:
            yield from measure_state(bench, label, state, root, READERS)
