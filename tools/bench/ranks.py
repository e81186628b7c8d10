"""Ranks as forked processes in a gloo group. They inherit the states without a copy."""

import multiprocessing
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from .harness import timed
from .network import Host
from .states import State

T = TypeVar("T")


def join_on_loopback(rank: int, size: int, folder: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    meeting = (folder / f"meeting-{size}").resolve().as_uri()
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=size)


def join_on_hosts(rank: int, hosts: Sequence[Host]) -> None:
    """`hosts` has each rank's. The first runs one job at a time, so its port is free."""
    hosts[rank].enter()
    os.environ.update(hosts[rank].environment)
    meeting = f"tcp://{hosts[0].address}:29500"
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=len(hosts))


def launch(where: int | Sequence[Host], folder: Path, work: Callable[[], T]) -> list[T]:
    """Returns each rank's result, by way of `folder`. `where` is a number of ranks on loopback, or
    each rank's host."""
    size = where if isinstance(where, int) else len(where)

    def main(rank: int) -> None:
        torch.set_num_threads(1)  # as under torchrun
        if isinstance(where, int):
            join_on_loopback(rank, size, folder)
        else:
            join_on_hosts(rank, where)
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
