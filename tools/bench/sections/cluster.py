"""Nodes with disks of their own and a mirror: hosts in network namespaces, and simulated ranks"""

import importlib
import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import chunkpoint
import torch
import torch.distributed as dist

from .. import disk
from ..harness import Bench, Result, Times, ratio, timed
from ..network import Host, Network, NoNamespacesError, network
from ..ranks import launch, local, sharded, together
from ..states import BF16, State, change, clone
from .s3 import Server, minio

T = TypeVar("T")

NODES, MEGABITS = 4, 25
ONE, FOUR, SHARED = "one node", "four nodes", "one shared folder"
NODE_RANKS = 8  # in the simulated jobs
PER_RANK = {
    "mirror requests": "mirror requests",
    "mirror polls": "mirror polls",
    "requests": "disk requests",
    "polls": "disk polls",
    "received": "bytes received",
    "sent": "bytes sent",
}


def save_and_mirror(
    whole: State, hosts: Sequence[Host], mirror: str, shared: bool = False
) -> tuple[float, int]:
    """The time until the mirror has all of it, and what this rank's host sent meanwhile."""
    host, state = hosts[dist.get_rank()], sharded(whole)
    with chunkpoint.open((hosts[0] if shared else host).store, mirror=mirror) as run:

        def save(step: int, what: State) -> None:
            run.save(step, what)
            run.wait(mirrored=True)

        save(0, {"first": torch.zeros(1)})
        before = host.bytes_sent()
        seconds = together(partial(save, 1, state))
        return seconds, host.bytes_sent() - before


def save_replicas(whole: State, hosts: Sequence[Host], mirror: str) -> None:
    with chunkpoint.open(hosts[dist.get_rank()].store, mirror=mirror) as run:
        run.save(1, whole)


def resume(whole: State, hosts: Sequence[Host], mirror: str, replicated: bool) -> None:
    into = clone(whole) if replicated else sharded(whole)
    own = into if replicated else local(into)
    expected = clone(own)
    for tensor in own.values():
        tensor.fill_(-1)
    with chunkpoint.open(hosts[dist.get_rank()].store, mirror=mirror) as run:
        run.resume(into, mode="must")
    if not all(torch.equal(tensor, expected[name]) for name, tensor in own.items()):
        raise RuntimeError("the resume did not load what was saved")


def race_stalls(bench: Bench, whole: State, hosts: Sequence[Host]) -> Times:
    """No save is waited for, so that each stall includes learning how the last one ended."""
    state = sharded(whole)
    steps = iter(range(2 * bench.rounds + 2))

    def stall(run: chunkpoint.Run) -> float:
        change(local(state))
        dist.barrier()
        seconds = timed(run.save, next(steps), state)
        time.sleep(0.1 if bench.tiny else 2)  # for the training until the next save
        return seconds

    with (
        chunkpoint.open(hosts[dist.get_rank()].store, node_local=True, keep_last=1) as apart,
        chunkpoint.open(hosts[0].folder / "shared", keep_last=1) as shared,
    ):
        stall(apart), stall(shared)  # a run's first save allocates
        return bench.race({FOUR: partial(stall, apart), SHARED: partial(stall, shared)})


@dataclass
class Cluster:
    bench: Bench
    network: Network
    server: Server
    folder: Path
    state: State

    def launch(self, hosts: Sequence[Host], work: Callable[..., T], *arguments: object) -> list[T]:
        return launch(hosts, self.folder, partial(work, self.state, hosts, *arguments))

    def wipe(self) -> None:
        for host in self.network.hosts:
            host.wipe()

    def stored(self, mirror: str) -> int:
        return disk.size(self.server.folder / mirror.rpartition("/")[2])

    def fetched(self, hosts: Sequence[Host], mirror: str, *, replicated: bool = False) -> float:
        """By a job that only resumes, over all that the mirror holds."""
        self.network.relay.fetched = 0
        self.launch(hosts, resume, mirror, replicated)
        return self.network.relay.fetched / self.stored(mirror)


def measure_stall(cluster: Cluster) -> Result:
    hosts = cluster.network.hosts
    ranks = cluster.launch(hosts, partial(race_stalls, cluster.bench))
    cluster.wipe()
    longest = {
        name: [max(turn) for turn in zip(*(rank[name] for rank in ranks), strict=True)]
        for name in (FOUR, SHARED)
    }
    return ratio("training held on four nodes, over one shared folder", longest, FOUR, SHARED)


def measure_resumes(cluster: Cluster) -> Iterator[Result]:
    hosts = cluster.network.hosts
    with cluster.server.place() as mirror:
        cluster.launch(hosts, save_and_mirror, mirror)
        share = 100 * cluster.fetched(hosts[::-1], mirror)
        yield Result("resume on the same nodes, reordered: from the mirror", share, "%", at_most=1)
        hosts[0].wipe()
        share = 100 * cluster.fetched(hosts, mirror)
        yield Result("resume with one of four replaced: from the mirror", share, "%", at_most=30)
    cluster.wipe()
    with cluster.server.place() as mirror:
        cluster.launch(hosts, save_replicas, mirror)
        cluster.wipe()
        copies = cluster.fetched(hosts, mirror, replicated=True)
        yield Result("replicas resumed on four new nodes: copies read", copies, at_most=1.1)
    cluster.wipe()


def measure_mirroring(cluster: Cluster) -> Iterator[Result]:
    """The same four ranks run on one host, and on four."""
    hosts = cluster.network.hosts
    most_sent: list[float] = []

    def trial(name: str) -> float:
        with cluster.server.place() as mirror:
            used = hosts[:1] * NODES if name == ONE else hosts
            ranks = cluster.launch(used, save_and_mirror, mirror, name == SHARED)
            if name == FOUR:
                most_sent.append(max(sent for _, sent in ranks) / (cluster.stored(mirror) / NODES))
        cluster.wipe()
        return ranks[0][0]

    cluster.network.limit(MEGABITS)
    times = cluster.bench.race({name: partial(trial, name) for name in (ONE, FOUR, SHARED)})
    yield ratio("save and mirror on four nodes, speed over one", times, ONE, FOUR, at_least=3.2)
    yield ratio("the same, where the four share one folder", times, ONE, SHARED)
    yield Result("the most that a node sends, over its share", max(most_sent), at_most=1.1)


def measure_hosts(bench: Bench) -> Iterator[Result]:
    state = bench.states[BF16]  # it needs the user's own cache folder
    importlib.import_module("torch._dynamo")  # or each rank of each job would, for a DTensor
    with bench.folder() as folder, minio(folder) as server, ExitStack() as stack:
        if not server:
            print("  The hosts are skipped: they need MinIO, on PATH or from conda-forge.")
            return
        try:
            wired = stack.enter_context(network(NODES, folder, server.endpoint))
        except NoNamespacesError as reason:
            print(f"  The hosts are skipped: {reason}")
            return
        os.environ["AWS_ENDPOINT_URL"] = wired.relay.endpoint  # until the server stops
        cluster = Cluster(bench, wired, server, folder, state)
        yield measure_stall(cluster)
        yield from measure_resumes(cluster)
        # A link that is slow enough to be the limit would take a minute over all of it.
        quarter = {name: tensor[: len(tensor) // 4] for name, tensor in state.items()}
        yield from measure_mirroring(replace(cluster, state=quarter))


def simulate(bench: Bench, ranks: int) -> dict[str, dict[str, int]]:
    """Each job has a cache of its own for the mirror's catalog."""
    costs = {}
    with bench.folder() as folder:
        for shift, job in enumerate(("save", "resume")):
            sizes = (ranks, 32, ranks * 1024, 16, NODE_RANKS, shift)
            command = [str(each) for each in (bench.build / "chunkpoint_bench_job", folder, *sizes)]
            settings = {**os.environ, "XDG_CACHE_HOME": str(folder / job)}
            costs[job] = json.loads(subprocess.check_output(command, env=settings))
    return costs


def measure_growth(bench: Bench) -> Iterator[Result]:
    """Once, since only the polls differ from one round to the next."""
    few, many = (24, 32) if bench.tiny else (64, 1024)
    worlds = simulate(bench, few), simulate(bench, many)
    for job in ("save", "resume"):
        for whose, label in (("follower", "another rank"), ("leader", "rank 0")):
            for cost, what in PER_RANK.items():
                small, large = (world[job][f"{whose} {cost}"] for world in worlds)
                bound = 1.1 if whose == "follower" and cost.endswith("requests") else None
                name = f"{job} on {many:,}, {label}: {what}, from {small}"
                yield Result(name, max(large, 1) / max(small, 1), at_most=bound)


def measure(bench: Bench) -> Iterator[Result]:
    yield from measure_hosts(bench)
    yield from measure_growth(bench)
