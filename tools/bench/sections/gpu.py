"""State on a GPU: its capture, the training that a save holds up, and warm loads"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import chunkpoint
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint import state_dict_saver
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from .. import disk, peers
from ..harness import Bench, Result, Times, fastest, ratio, timed
from ..states import State, size_of

OURS, DEFERRED = "chunkpoint", "chunkpoint, deferred wait"
DCP, TUNED = "dcp.async_save", "dcp.async_save, pinned staging"
BARE, STEP = "pinned cudaMemcpyAsync", "training step"
SAVING_S = 110  # every save is written out, so a slow disk leaves time for fewer rounds


class Job:
    """A transformer of 0.7 billion parameters, which with AdamW's moments is 8.5 GB. It really
    trains, so that its state changes and compresses as a model's does."""

    def __init__(self, device: str, tiny: bool) -> None:
        self.device, self.is_cuda = device, device == "cuda"
        width, depth, self.batch = (64, 2, (2, 2, 32)) if tiny else (2048, 14, (4, 8, 1024))
        torch.manual_seed(0)
        with torch.device(device):
            layer = partial(nn.TransformerEncoderLayer, batch_first=True, norm_first=True)
            layers = [layer(width, width // 64, 4 * width, dropout=0) for _ in range(depth)]
            self.model = nn.Sequential(nn.Embedding(256, width), *layers, nn.Linear(width, 256))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5)
        self.state = {"model": self.model, "optim": self.optimizer}
        self.step()

    def settle(self) -> None:
        """Waits for the training stream, and not for any copy beside it."""
        if self.is_cuda:
            torch.cuda.current_stream().synchronize()

    def step(self, before_update: Callable[[], object] = lambda: None) -> None:
        self.optimizer.zero_grad()
        for tokens in torch.randint(256, self.batch, device=self.device):
            with torch.autocast(self.device, torch.bfloat16, enabled=self.is_cuda):
                logits = self.model(tokens).flatten(0, 1)
                loss = nn.functional.cross_entropy(logits, tokens.roll(-1, 1).flatten())
            torch.autograd.backward(loss)
        before_update()
        self.optimizer.step()
        self.settle()

    def tensors(self) -> State:
        """By the names that a checkpoint gives them."""
        state = {}
        for name, parameter in self.model.named_parameters(prefix="model"):
            state[name] = parameter.detach()
            for key, value in self.optimizer.state[parameter].items():
                state[f"optim.state.{name}.{key}"] = value
        return state


class Saves:
    """Each trial returns how long the call held the host. The other clocks go into `more`."""

    def __init__(self, bench: Bench, job: Job) -> None:
        self.bench, self.job, self.tensors = bench, job, job.tensors()
        self.more: Times = defaultdict(list)
        self.count = 0
        block = min(size_of(self.tensors), 1 << 30)
        self.source = torch.zeros(block, dtype=torch.uint8, device=job.device)
        self.pinned = [
            torch.zeros(block, dtype=torch.uint8, pin_memory=job.is_cuda)[:left]
            for left in range(size_of(self.tensors), 0, -block)
        ]

    def bare(self) -> float:
        def copy() -> None:
            for block in self.pinned:
                block.copy_(self.source[: len(block)], non_blocking=True)
            self.job.settle()

        return timed(copy)

    def _save(self, run: chunkpoint.Run) -> float:
        self.count += 1
        return timed(run.save, self.count, self.job.state)

    def _note_loss(self, name: str, seconds: float) -> None:
        """`seconds` are those of a save and the step after it, which changes every value."""
        self.more[f"{name}, lost"].append(seconds - timed(self.job.step))

    def ours(self, run: chunkpoint.Run) -> float:
        host = self._save(run)
        self.more[f"{OURS}, stream"].append(host + timed(self.job.settle))
        self.job.step()
        run.wait()
        return host

    def deferred(self, run: chunkpoint.Run) -> float:
        host = self._save(run)
        seconds = host + timed(self.job.step)
        run.wait()
        self._note_loss(DEFERRED, seconds)
        return host

    def dcp(self, stager: Any = None) -> float:
        made: list[Any] = []
        save = partial(state_dict_saver.async_save, no_dist=True, async_stager=stager)
        with self.bench.folder() as folder:
            host = timed(lambda: made.append(save(self.tensors, checkpoint_id=folder)))
            if stager is None:
                made[0].result()
                return host
            seconds = host + timed(self.job.step, made[0].staging_completion.result)
            made[0].upload_completion.result()
        self._note_loss(TUNED, seconds)
        return host


def race_saves(bench: Bench, saves: Saves, root: Path) -> Times:
    with (
        chunkpoint.open(root / "ours", keep_last=1) as run,
        chunkpoint.open(root / "deferred", keep_last=1, deferred_wait=True) as deferring,
    ):
        trials: dict[str, Callable[[], float]] = {
            OURS: partial(saves.ours, run),
            DEFERRED: partial(saves.deferred, deferring),
            DCP: saves.dcp,
            BARE: saves.bare,
            STEP: partial(timed, saves.job.step),
        }
        started = time.monotonic()
        bench.race(trials, 1)  # a first save allocates and pins, and is left out
        fit = int(SAVING_S / (time.monotonic() - started))
        saves.more.clear()
        return bench.race(trials, max(min(bench.rounds, fit), 1)) | saves.more


def judge_saves(times: Times) -> Iterator[Result]:
    stream, lost = f"{OURS}, stream", f"{DEFERRED}, lost"
    yield ratio("capture, speed over a bare pinned copy", times, BARE, stream, at_least=0.9)
    yield ratio("stream held, over dcp.async_save", times, stream, DCP, at_most=0.5)
    yield ratio("host held, over dcp.async_save", times, OURS, DCP, at_most=0.5)
    yield ratio("deferred wait: training lost, over dcp.async_save", times, lost, DCP, at_most=0.1)
    yield ratio("deferred wait: host held, over dcp.async_save", times, DEFERRED, DCP, at_most=0.1)
    yield Result("the training step behind the copy", median(times[STEP]), "s")


def measure_tuned(bench: Bench, saves: Saves, defaults: list[float]) -> Iterator[Result]:
    tuning = StagingOptions(
        use_pinned_memory=saves.job.is_cuda,
        use_shared_memory=False,  # which only a save from another process needs
        use_async_staging=True,
        use_non_blocking_copy=saves.job.is_cuda,
    )
    stager: Any = DefaultStager(tuning)
    # PyTorch 2.11 closes this after each save, which unpins its buffers and fails the next save.
    stager._state_dict_stager.close = lambda: None
    with closing(stager):
        saves.dcp(stager)
        saves.more.clear()
        times = bench.race({TUNED: partial(saves.dcp, stager)}, len(defaults))
    times |= {DCP: defaults, **saves.more}
    yield ratio(
        "DCP's pinned staging: training lost, over its default", times, f"{TUNED}, lost", DCP
    )
    yield ratio("DCP's pinned staging: host held, over its default", times, TUNED, DCP)


def measure_load(bench: Bench, job: Job, root: Path) -> Result:
    state, theirs = job.tensors(), root / "safetensors"
    into = {name: torch.zeros_like(tensor) for name, tensor in state.items()}

    def load() -> None:
        with chunkpoint.open(root / "ours", read_only=True) as run:
            run.load(into=into)

    def warm(folder: Path, read: Callable[[], object]) -> float:
        disk.preload(folder)
        for tensor in into.values():
            tensor.fill_(-1)
        job.settle()
        return timed(read) + timed(job.settle)

    with chunkpoint.open(root / "ours") as run:
        run.save(1, state, blocking=True)
    theirs.mkdir()
    peers.save_safetensors(state, theirs)
    load()
    if not all(torch.equal(into[name], state[name]) for name in state):
        raise RuntimeError("the package did not load what it saved")
    ways: dict[str, Callable[[], object]] = {
        "safetensors, to the device": partial(load_file, theirs / "state.safetensors", job.device),
        "safetensors, mapped and copied": partial(peers.load_safetensors, theirs, into),
    }
    trials = {name: partial(warm, theirs, read) for name, read in ways.items()}
    times = bench.race({OURS: partial(warm, root / "ours", load), **trials}, min(bench.rounds, 3))
    peer = fastest(times, ways)
    return ratio("warm load to the device, speed over safetensors", times, peer, OURS, at_least=1)


def measure(bench: Bench) -> Iterator[Result]:
    if not torch.cuda.is_available() and not bench.tiny:
        raise SystemExit("the section gpu needs a GPU; with --tiny it tries its code without one")
    job = Job("cuda" if torch.cuda.is_available() else "cpu", bench.tiny)
    where = torch.cuda.get_device_name() if job.is_cuda else "the CPU"
    yield Result(f"state on {where}", size_of(job.tensors()) / 1e9, "GB")
    saves = Saves(bench, job)
    with bench.folder() as root:
        times = race_saves(bench, saves, root)
    yield from judge_saves(times)
    with bench.folder() as root:
        yield measure_load(bench, job, root)
    yield from measure_tuned(bench, saves, times[DCP])
