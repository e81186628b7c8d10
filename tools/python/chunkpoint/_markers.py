"""Markers, which say how a part of the state is saved, and the sorting of everything else."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from . import _rng
from ._tensors import by_class, derives, family
from ._tokenizers import is_tokenizer
from ._values import MAPPINGS, SEQUENCES

Reshard = Callable[[list[Any], int, int], Any]


class ProcessRNG:
    """The type of `RNG`."""

    def __repr__(self) -> str:
        return "chunkpoint.RNG"


RNG = ProcessRNG()
"""Each rank's Python, NumPy, PyTorch and current CUDA device's random state."""


@dataclass(eq=False, init=False)
class PerRank:
    """State that differs by rank, such as a data cursor. It comes back in `obj`.

    With `group`, it differs by rank within that group. At another number of ranks it is refused,
    unless `reshard(values, rank, world_size)` makes this rank's value from all the old ranks'."""

    obj: Any
    group: Any
    reshard: Reshard | None

    def __init__(self, obj: Any, *, group: Any = None, reshard: Reshard | None = None) -> None:
        self.obj, self.group, self.reshard = obj, group, reshard


@dataclass(eq=False, init=False)
class Trainable:
    """Only the parameters of `model` that are being trained, and with `buffers` its buffers too."""

    model: Any
    buffers: bool

    def __init__(self, model: Any, *, buffers: bool = False) -> None:
        self.model, self.buffers = model, buffers


@dataclass(eq=False, init=False)
class FlatShard:
    """This rank's share of a tensor of `shape` that is flattened, padded and split evenly over
    `group` (by default, the run's ranks)."""

    tensor: Any
    shape: Sequence[int]
    group: Any

    def __init__(self, tensor: Any, shape: Sequence[int], *, group: Any = None) -> None:
        self.tensor, self.shape, self.group = tensor, shape, group


@dataclass(eq=False)
class Files:
    """A file or a folder, kept byte for byte and written back to `path`."""

    path: str | os.PathLike[str]


_MARKERS: dict[type, str] = {
    ProcessRNG: "rng",
    PerRank: "per_rank",
    Trainable: "trainable",
    FlatShard: "flat_shard",
    Files: "files",
}


@by_class
def role(kind: type) -> str:
    """How objects of a class are saved and restored."""
    if family(kind):
        return "tensor"
    if kind in MAPPINGS or kind in SEQUENCES:
        return "container"
    if kind in _MARKERS:
        return _MARKERS[kind]
    if derives(kind, "torch.nn", "Module"):
        return "module"
    if derives(kind, "torch.optim", "Optimizer"):
        return "optimizer"
    if _rng.sort_of(kind):
        return "generator"
    if is_tokenizer(kind):
        return "tokenizer"
    if hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict"):
        return "loader" if derives(kind, "torch.utils.data", "DataLoader") else "object"
    return "value"
