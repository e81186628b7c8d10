"""Running contenders in turn, and turning their times into results."""

import gc
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import median

from . import disk, states
from .engine import Engine

Times = dict[str, list[float]]  # seconds by contender, one for each round


@dataclass
class Result:
    name: str
    value: float
    unit: str = "x"
    at_least: float | None = None
    at_most: float | None = None
    seconds: Times = field(default_factory=dict)  # what the value was worked out from

    @property
    def met(self) -> bool | None:
        if self.at_least is not None:
            return self.value >= self.at_least
        return None if self.at_most is None else self.value <= self.at_most


def ratio(
    name: str,
    times: Times,
    over: str,
    under: str,
    *,
    at_least: float | None = None,
    at_most: float | None = None,
) -> Result:
    """The median of each round's ratio, so that a slow spell of the machine cancels out."""
    value = median(a / b for a, b in zip(times[over], times[under], strict=True))
    return Result(
        name,
        value,
        "x",
        at_least,
        at_most,
        {key: [*map(float, times[key])] for key in (over, under)},
    )


def fastest(times: Times, names: Mapping[str, object]) -> str:
    return min(names, key=lambda name: median(times[name]))


class Seconds(float):
    """A time on the clock, which also knows the CPU time of all the process's threads in it."""

    cpu: float


def timed(work: Callable[..., object], *arguments: object) -> Seconds:
    gc.disable()
    try:
        start, cpu = time.perf_counter(), time.process_time()
        work(*arguments)
        seconds = Seconds(time.perf_counter() - start)
        seconds.cpu = time.process_time() - cpu
        return seconds
    finally:
        gc.enable()


def cpu_times(times: Times) -> Times:
    return {
        name: [seconds.cpu for seconds in rounds if isinstance(seconds, Seconds)]
        for name, rounds in times.items()
    }


@dataclass
class Bench:
    build: Path
    scratch: Path
    cache: Path
    rounds: int
    tiny: bool

    @cached_property
    def engine(self) -> Engine:
        return Engine(self.build)

    @cached_property
    def states(self) -> dict[str, states.State]:
        """Sections share these, so one that changes a state clones it first."""
        return states.tiny_states() if self.tiny else states.real_states(self.cache)

    @contextmanager
    def folder(self, in_memory: bool = False) -> Iterator[Path]:
        path = Path(tempfile.mkdtemp(dir="/dev/shm" if in_memory else self.scratch))
        try:
            yield path
        finally:
            disk.remove(path)

    def race(self, trials: Mapping[str, Callable[[], float]], rounds: int = 0) -> Times:
        """Runs each trial once a round. The order rotates, and is reversed every other round, so
        that nobody always runs first or always follows the same contender."""
        names = list(trials)
        times: Times = {name: [] for name in names}
        rounds = rounds or self.rounds
        for turn in range(rounds):
            first = turn * len(names) // rounds
            for name in (names[first:] + names[:first])[:: -1 if turn % 2 else 1]:
                times[name].append(trials[name]())
        return times
