"""What a job costs at ten times its usual size, over what it costs at that size"""

import json
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from ..harness import Bench, Result, ratio

GROWTH = 10
PER_RANK = {
    "requests": "requests, polls aside",
    "polls": "polls",
    "written": "bytes written",
    "read": "bytes read",
    "received": "bytes received from ranks",
}


@dataclass(frozen=True)
class Job:
    label: str
    tensors: int
    elements: int  # of each tensor, in float32
    ranks: int = 1
    staging_mib: int = 512


def jobs(tiny: bool) -> list[tuple[Job, Job]]:
    shrink = 1000 if tiny else 1
    sizes = [size // shrink for size in (2_500_000, 115_000_000, 10_000)]
    few, many = (2, 20) if tiny else (102, 1024)
    return [
        (Job("1.5 GB", 150, sizes[0]), Job("15 GB", 150, sizes[0] * GROWTH)),
        (Job("a tensor of 0.46 GB", 1, sizes[1]), Job("one of 4.6 GB", 1, sizes[1] * GROWTH)),
        (Job("10,000 tensors", sizes[2], 1024), Job("100,000", sizes[2] * GROWTH, 1024)),
        (
            Job("102 ranks", 32, few * 1024, few, staging_mib=16),
            Job("1,024", 32, many * 1024, many, staging_mib=16),
        ),
    ]


def run(bench: Bench, job: Job) -> dict[str, float]:
    with bench.folder() as folder:
        sizes = (job.ranks, job.tensors, job.elements, job.staging_mib)
        command = [bench.build / "chunkpoint_bench_job", folder / "store", *map(str, sizes)]
        timer = ["time", "--format=%M", "--output", str(folder / "peak")]
        costs: dict[str, float] = json.loads(subprocess.check_output([*timer, *map(str, command)]))
        return {**costs, "peak": int((folder / "peak").read_text()) / 1024}


def compare(bench: Bench, usual: Job, large: Job) -> Iterator[Result]:
    rounds = [(run(bench, usual), run(bench, large)) for _ in range(bench.rounds)]

    def middle(cost: str) -> tuple[float, float]:
        return median(each[0][cost] for each in rounds), median(each[1][cost] for each in rounds)

    name = f"{usual.label} to {large.label}"
    growth = large.tensors * large.elements / (usual.tensors * usual.elements)
    for cost in ("save", "load"):
        times = {"large": [each[1][cost] for each in rounds]}
        times["usual"] = [each[0][cost] for each in rounds]
        yield ratio(f"{name}: time to {cost}", times, "large", "usual", at_most=growth)
    before, after = middle("peak")
    yield Result(f"{name}: memory, from {before:.0f} MiB", after / before, at_most=growth)
    if large.ranks == 1:
        return
    for whose, label in (("leader", "rank 0"), ("follower", "another rank")):
        for cost, what in PER_RANK.items():
            before, after = middle(f"{whose} {cost}")
            yield Result(f"{label}: {what}, from {before:.0f}", after / before)


def measure(bench: Bench) -> Iterator[Result]:
    for usual, large in jobs(bench.tiny):
        yield from compare(bench, usual, large)
