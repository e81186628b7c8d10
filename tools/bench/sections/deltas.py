"""Deltas and followers, with the bf16 weights of a real model that is trained with fp32 masters"""

import os
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import mean, median
from unittest.mock import patch

import chunkpoint
import torch
import zstandard

from .. import disk, states
from ..harness import Bench, Result, Seconds, Times, cpu_times, fastest, ratio, timed
from ..history import MODEL, TOKENS, History
from ..relay import relay
from ..states import State, clone, size_of
from .load import load_from_python, scramble
from .s3 import Copy, Server, find_copiers, minio, peer_load, peer_save

OURS, PLAIN = "chunkpoint, with deltas", "chunkpoint"
GIGABIT = 1e9


def histories(bench: Bench) -> tuple[History, History]:
    cache = bench.scratch if bench.tiny else bench.cache
    slow = History(cache, bench.tiny, 1e-6, 6 if bench.tiny else 101)
    return slow, History(cache, bench.tiny, 2e-5, 10, apart=1 if bench.tiny else 10)


def save_all(history: History, store: Path) -> list[float]:
    """What each save adds to the store, as a share of the raw bytes."""
    added, before = [], 0
    with chunkpoint.open(store, deltas=True) as run:
        for step, state in enumerate(history):
            run.save(step, state, blocking=True)
            added.append(((after := disk.size(store)) - before) / size_of(state))
            before = after
    return added


def baselines(history: History, saves: int) -> dict[str, list[float]]:
    """The same for two common ways to send a step, for each save after the first."""
    sizes: dict[str, list[float]] = {"XOR with zstd": [], "indices with values": []}
    before = None
    for state in islice(history, saves):
        bits = torch.cat([tensor.view(-1) for tensor in state.values()]).view(torch.int16)
        if before is not None:
            xor = bits ^ before
            sizes["XOR with zstd"].append(len(zstandard.compress(xor.numpy().data)) / bits.nbytes)
            sizes["indices with values"].append(6 * int(xor.count_nonzero()) / bits.nbytes)
        before = bits
    return sizes


def longest_chain(history: History, store: Path) -> tuple[int, State]:
    """The step whose load reads the most, with its weights. Every step is compared on the way."""
    most, longest = -1, (0, State())
    with chunkpoint.open(store, read_only=True) as run:
        for step, state in enumerate(history):
            into = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
            read = run.load(step, into).read_bytes
            if not all(torch.equal(into[name], state[name]) for name in state):
                raise RuntimeError(f"step {step} did not load as it was saved")
            if read > most:
                most, longest = read, (step, into)
    return longest


def cold_load(bench: Bench, label: str, history: History, store: Path) -> Result:
    step, into = longest_chain(history, store)

    def load_chain(store: Path, into: State) -> None:
        with chunkpoint.open(store, read_only=True) as run:
            run.load(step, into)

    def cold(name: str, folder: Path) -> float:
        scramble(into)
        disk.evict(folder)
        return timed(load_chain if name == OURS else load_from_python, folder, into)

    with bench.folder() as plain:
        with chunkpoint.open(plain) as run:
            run.save(step, into, blocking=True)
        times = bench.race({OURS: partial(cold, OURS, store), PLAIN: partial(cold, PLAIN, plain)})
    name = f"{label}: cold load of the longest chain, time over a plain one"
    return ratio(name, times, OURS, PLAIN, at_most=2)


def measure_sizes(bench: Bench, slow: History, fast: History) -> Iterator[Result]:
    with bench.folder() as store:
        added = save_all(slow, store)[1:]
        yield Result("lr 1e-6: a step's delta", 100 * median(added), "%", at_most=1)
        yield Result("lr 1e-6: the mean step, with whole chunks", 100 * mean(added), "%", at_most=4)
        for name, sizes in baselines(slow, slow.saves).items():
            yield Result(f"lr 1e-6: a step as {name}", 100 * median(sizes), "%")
        yield cold_load(bench, "lr 1e-6", slow, store)
    with bench.folder() as store:
        added = save_all(fast, store)
        yield Result(
            "lr 2e-5: ten checkpoints, over ten safetensors files", mean(added), at_most=0.2
        )
        for name, sizes in baselines(fast, fast.saves).items():
            yield Result(
                f"lr 2e-5: the same as {name}, after a plain one", mean([added[0], *sizes])
            )
        yield cold_load(bench, "lr 2e-5", fast, store)


def time_saves(bench: Bench, steps: Iterator[State]) -> tuple[Times, Times, dict[str, int]]:
    """Saves each state both ways. Gives the stalls and the times until durable, but for the first,
    and what was written."""
    stalls: Times = {OURS: [], PLAIN: []}
    times: Times = {OURS: [], PLAIN: []}
    written = dict.fromkeys(times, 0)
    with (
        bench.folder() as root,
        chunkpoint.open(root / "deltas", keep_last=1, deltas=True) as with_deltas,
        chunkpoint.open(root / "plain", keep_last=1) as plain,
    ):

        def save(name: str, step: int, state: State) -> None:
            run = with_deltas if name == OURS else plain
            stalls[name].append(timed(run.save, step, state))
            run.wait()

        for step, state in enumerate(steps):
            for name in [OURS, PLAIN][:: -1 if step % 2 else 1]:
                times[name].append(timed(save, name, step, state))
                written[name] += (with_deltas if name == OURS else plain).checkpoint().new_bytes
                os.sync()
    return {k: v[1:] for k, v in stalls.items()}, {k: v[1:] for k, v in times.items()}, written


def full_states(bench: Bench) -> Iterator[State]:
    model, tokens = states.model_and_tokens(MODEL, bench.tiny)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=2e-5, fused=True)
    for batch in torch.split(tokens, min(TOKENS, model.config.n_positions))[: bench.rounds + 1]:
        states.take_step(model, optimizer, batch)
        yield states.state_of(model, optimizer)


def measure_costs(bench: Bench, slow: History, fast: History) -> Iterator[Result]:
    for label, history in [("lr 1e-6", slow), ("lr 2e-5", fast)]:
        stalls, times, _ = time_saves(bench, islice(history, 6 * bench.rounds + 1))
        name = f"{label}: CPU time of a save, over a plain one"
        yield ratio(name, cpu_times(times), OURS, PLAIN, at_most=2)
        yield ratio(f"{label}: training held, over a plain save", stalls, OURS, PLAIN, at_most=1.1)
    _, times, written = time_saves(bench, full_states(bench))
    yield ratio("fp32 + AdamW: time of a save, over a plain one", times, OURS, PLAIN, at_most=1.25)
    yield Result(
        "fp32 + AdamW: stored, over plain saves",
        round(written[OURS] / written[PLAIN], 4),
        at_most=1,
    )


def measure_following(
    bench: Bench, server: Server, history: History, copiers: dict[str, Copy], file: Path
) -> Iterator[Result]:
    """One thread publishes and then follows, so neither side waits for a poll."""
    steps = iter(history)
    state = next(steps)
    into, seconds, fetched = clone(state), list[Seconds](), []
    with (
        relay(server.endpoint, 0, GIGABIT) as link,
        patch.dict(
            os.environ, AWS_ENDPOINT_URL=link.endpoint, RCLONE_CONFIG_S3_ENDPOINT=link.endpoint
        ),
        server.place() as address,
        chunkpoint.open(address, keep_last=1, deltas=True) as trainer,
        relay(server.endpoint, 0, GIGABIT) as own_link,
    ):
        trainer.save(0, state, blocking=True)
        with patch.dict(os.environ, AWS_ENDPOINT_URL=own_link.endpoint):
            follower = chunkpoint.open(address, read_only=True)
        with follower:
            updates = follower.watch(into=into, newest=True)
            next(updates)

            def publish_and_follow(step: int) -> None:
                trainer.save(step, state, blocking=True)
                next(updates)

            for step, _ in enumerate(steps, 1):
                before = own_link.fetched
                seconds.append(timed(publish_and_follow, step))
                fetched.append((own_link.fetched - before) / size_of(state))
                if not all(torch.equal(into[name], state[name]) for name in state):
                    raise RuntimeError(f"the follower's weights differ at step {step}")
        yield Result(
            "lr 1e-6: what a follower reads for the mean step", 100 * mean(fetched), "%", at_most=3
        )

        def by_files(name: str) -> None:
            peer_save(copiers[name], state, file, address)
            file.unlink()
            peer_load(copiers[name], into, file, address)

        times = bench.race({name: partial(timed, by_files, name) for name in copiers})
    if copiers:
        peer = fastest(times, copiers)
        for kind, average, target in [("median", median, 10), ("mean", mean, None)]:
            both: Times = {peer: times[peer], OURS: [average(seconds)] * len(times[peer])}
            name = f"lr 1e-6: the {kind} step through MinIO at 1 Gbit/s, speed over files"
            yield ratio(name, both, peer, OURS, at_least=target)


def measure(bench: Bench) -> Iterator[Result]:
    slow, fast = histories(bench)
    yield from measure_sizes(bench, slow, fast)
    yield from measure_costs(bench, slow, fast)
    copiers = find_copiers()
    with bench.folder() as folder, minio(folder) as server:
        if server:
            yield from measure_following(
                bench, server, slow, copiers, folder / "weights.safetensors"
            )
