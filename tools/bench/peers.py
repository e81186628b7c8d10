"""What Chunkpoint is compared with. Each save is durable, and each load fills existing tensors."""

import mmap
import os
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver

from . import disk
from .states import State, size_of

warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")


class Format(NamedTuple):
    save: Callable[[State, Path], None]
    load: Callable[[Path, State], None]


def copy(source: State, into: State) -> None:
    """In the source's order, which for a mapped file is the order of its bytes."""
    for name in sorted(source, key=lambda name: source[name].data_ptr()):
        into[name].copy_(source[name])


def save_safetensors(state: State, folder: Path) -> None:
    save_file(state, folder / "state.safetensors")
    disk.make_durable(folder)


def load_safetensors(folder: Path, into: State) -> None:
    copy(load_file(folder / "state.safetensors"), into)


def save_torch(state: State, folder: Path) -> None:
    torch.save(state, folder / "state.pt")
    disk.make_durable(folder)


def load_torch(folder: Path, into: State) -> None:
    copy(torch.load(folder / "state.pt", mmap=True), into)


def save_dcp(state: State, folder: Path) -> None:
    state_dict_saver.save(state, checkpoint_id=folder, no_dist=True)
    disk.make_durable(folder)


def load_dcp(folder: Path, into: State) -> None:
    state_dict_loader.load(into, checkpoint_id=folder, no_dist=True)


PEERS = {
    "safetensors": Format(save_safetensors, load_safetensors),
    "torch.save": Format(save_torch, load_torch),
    "torch DCP": Format(save_dcp, load_dcp),
}


def read_directly(folder: Path, threads: int = 4, block: int = 4 << 20) -> None:
    """The least that loading a folder can take: its bytes, into a few buffers that are dropped."""
    blocks = [(f, at) for f in disk.files(folder) for at in range(0, f.stat().st_size, block)]

    def read(first: int) -> None:
        with mmap.mmap(-1, block, flags=mmap.MAP_PRIVATE) as memory:
            memory.madvise(mmap.MADV_HUGEPAGE)
            for path, at in blocks[first::threads]:
                file = os.open(path, os.O_RDONLY | os.O_DIRECT)
                os.preadv(file, [memory], at)
                os.close(file)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, range(threads)))


class RawDisk:
    """The state's bytes, laid out beforehand as direct I/O likes them best."""

    def __init__(self, state: State) -> None:
        size = -(-size_of(state) // mmap.PAGESIZE) * mmap.PAGESIZE
        self.memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        self.memory.madvise(mmap.MADV_HUGEPAGE)
        for tensor in state.values():
            self.memory.write(tensor.view(-1).view(torch.uint8).numpy().data)

    def write(self, folder: Path, threads: int, block: int) -> None:
        data = memoryview(self.memory)
        file = os.open(folder / "raw", os.O_WRONLY | os.O_CREAT | os.O_DIRECT, 0o600)
        os.posix_fallocate(file, 0, len(data))
        with ThreadPoolExecutor(threads) as pool:
            offsets = range(0, len(data), block)
            written = sum(pool.map(lambda at: os.pwrite(file, data[at : at + block], at), offsets))
        os.close(file)
        if written != len(data):
            raise OSError(f"{folder}: wrote {written} of {len(data)} bytes")
        disk.make_durable(folder)
