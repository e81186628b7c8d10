"""Ranks as forked processes in a gloo group on loopback. They inherit the states without a copy."""

import multiprocessing
import os
import pickle
import sys
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from .harness import timed
from .states import State

T = TypeVar("T")


def launch(size: int, folder: Path, work: Callable[[], T]) -> list[T]:
    """Returns each rank's result. `folder` is for their meeting."""

    def main(rank: int) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(1)  # as under torchrun
        meeting = (folder / f"meeting-{size}").resolve().as_uri()
        dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=size)
        (folder / f"result-{rank}").write_bytes(pickle.dumps(work()))
        dist.barrier()

    sys.stdout.flush()
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=main, args=(rank,)) for rank in range(size)]
    try:
        for process in processes:
            process.start()
        running = {process.sentinel: process for process in processes}
        while running:
            for sentinel in running.keys() & wait(list(running)):
                ended = running.pop(sentinel)
                ended.join()
                if ended.exitcode:
                    raise RuntimeError(f"rank {processes.index(ended)} failed")
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
                process.join()
    return [pickle.loads((folder / f"result-{rank}").read_bytes()) for rank in range(size)]


def together(work: Callable[[], object]) -> float:
    """Until the last rank has finished."""
    dist.barrier()
    return timed(lambda: (work(), dist.barrier()))


def own_rows(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.ndim:
        return tensor
    count = -(-len(tensor) // dist.get_world_size())
    return tensor[count * dist.get_rank() :][:count]


def sharded(state: State) -> State:
    """This rank's own copy of its share, as FSDP2 holds it."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return {
        name: DTensor.from_local(
            own_rows(tensor).clone(),
            mesh,
            [Shard(0) if tensor.ndim else Replicate()],
            shape=tensor.shape,
            stride=tensor.stride(),
        )
        for name, tensor in state.items()
    }


def local(state: dict[str, Any]) -> State:
    return {name: tensor.to_local() for name, tensor in state.items()}
