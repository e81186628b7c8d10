"""The Python package in one process: the time that training is held, and unchanged saves"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import chunkpoint
import chunkpoint.dcp
import torch
from torch.distributed.checkpoint import state_dict_saver

from .. import peers
from ..harness import Bench, Result, fastest, ratio, timed
from ..states import FP32, State, change, clone
from .save import memcpy, save_with

HELD, UNCHANGED = "chunkpoint, held", "chunkpoint, 1% changed"
WRITER, DCP_HELD, DCP = "dcp.Writer, held", "dcp.async_save, held", "torch DCP"
SAFETENSORS = "safetensors"


class Trainer:
    """Saves to a run that stays open. Its first save allocates, and is left out."""

    def __init__(self, run: chunkpoint.Run, state: Any) -> None:
        self.run, self.state, self.step = run, state, 0
        self.stall()

    def _save(self, blocking: bool) -> float:
        self.step += 1
        seconds = timed(partial(self.run.save, self.step, self.state, blocking=blocking))
        self.run.wait()
        return seconds

    def stall(self) -> float:
        return self._save(blocking=False)

    def durable(self) -> float:
        return self._save(blocking=True)


def after_change(state: State, share: float, trial: Callable[[], float]) -> float:
    change(state, share)
    return trial()


def async_save(state: State, **where: Any) -> tuple[float, float]:
    """How long it held the caller, and how long it took in all."""
    futures: list[Any] = []
    held = timed(lambda: futures.append(state_dict_saver.async_save(state, no_dist=True, **where)))
    return held, held + timed(futures[0].result)


def measure_saves(bench: Bench, state: State, root: Path) -> Iterator[Result]:
    spare, tuned = clone(state), clone(state)
    dcp_held: list[float] = []
    steps = iter(range(bench.rounds + 1))

    def plain_dcp() -> float:
        with bench.folder() as folder:
            held, total = async_save(state, checkpoint_id=folder)
        dcp_held.append(held)
        return total

    def writer() -> float:
        """The state stays the same, which shortens the write and not the stall."""
        adapter = chunkpoint.dcp.Writer(root / "writer", step=next(steps))
        return async_save(state, storage_writer=adapter)[0]

    copies = {
        "memcpy": partial(timed, memcpy, state, spare),
        "Tensor.copy_": partial(timed, peers.copy, state, spare),
    }
    with chunkpoint.open(root / "all") as all_run, chunkpoint.open(root / "few") as few_run:
        writer()
        times = bench.race(
            {
                HELD: partial(after_change, state, 1, Trainer(all_run, state).stall),
                UNCHANGED: partial(after_change, tuned, 0.01, Trainer(few_run, tuned).durable),
                WRITER: writer,
                DCP: plain_dcp,
                SAFETENSORS: partial(save_with, bench, partial(peers.save_safetensors, state)),
                **copies,
            }
        )
        chunkpoint.dcp.close()
    times[DCP_HELD] = dcp_held
    peer, copy = fastest(times, dict.fromkeys([SAFETENSORS, DCP])), fastest(times, copies)

    yield ratio("99% unchanged, speed over the faster peer", times, peer, UNCHANGED, at_least=10)
    yield ratio("training held, in plain copies", times, HELD, copy, at_most=1)
    yield ratio("training held, over dcp.async_save", times, HELD, DCP_HELD, at_most=1)
    yield ratio("training held by dcp.Writer, over DCP's own writer", times, WRITER, DCP_HELD)


def small_count(bench: Bench) -> int:
    return 40 if bench.tiny else 5000


def small_tensors(count: int) -> State:
    return {f"layers.{index}.weight": torch.randn(16, 16) for index in range(count)}


def cost_of_each(bench: Bench, root: Path, few: Any, many: Any) -> float:
    """Microseconds that each of the small tensors in `many` adds to a repeated save's stall."""
    with chunkpoint.open(root, run="few") as first, chunkpoint.open(root, run="many") as second:
        trials = {"few": Trainer(first, few).stall, "many": Trainer(second, many).stall}
        times = bench.race(trials, 2 * bench.rounds)
    added = median(b - a for a, b in zip(times["few"], times["many"], strict=True))
    return added / small_count(bench) * 1e6


def small_model(count: int) -> dict[str, Any]:
    """Layers of two parameters, each with three tensors of AdamW's."""
    model = torch.nn.ModuleList(torch.nn.Linear(16, 16) for _ in range(max(count // 8, 1)))
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    return {"model": model, "optim": optimizer}


def measure(bench: Bench) -> Iterator[Result]:
    state = clone(bench.states[FP32])
    with bench.folder() as root:
        yield from measure_saves(bench, state, root)
    for kind, make in [("in a dict", small_tensors), ("of a model and AdamW", small_model)]:
        with bench.folder() as root:
            cost = cost_of_each(bench, root, make(1), make(small_count(bench)))
        yield Result(
            f"stall for each of {small_count(bench):,} small tensors {kind}", cost, "us", at_most=20
        )
