"""Markers, which say how a part of the state is saved, and the sorting of everything else."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from .._engine._library import whole_number
from .._engine._tensors import Part, by_class, derives, flat_part, tensor_sort
from .._errors import InvalidError
from .._ranks._group import Ranks
from . import _rng
from ._containers import base_of, members
from ._registry import adapter_of
from ._shards import Shard
from ._tokenizers import is_tokenizer

Reshard = Callable[[list[Any], int, int], Any]


class ProcessRNG:
    """The type of `RNG`."""

    def __repr__(self) -> str:
        return "chunkpoint.RNG"


RNG = ProcessRNG()
"""Each rank's random state: Python's, NumPy's, PyTorch's, and that of each device in use."""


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
    """`model` without the frozen parameters that can be had back. Its buffers are saved, except
    those in which a quantized model keeps frozen weights; with `buffers`, those are saved too."""

    model: Any
    buffers: bool

    def __init__(self, model: Any, *, buffers: bool = False) -> None:
        self.model, self.buffers = model, buffers
        parameters = model.parameters() if role(type(model)) == "module" else ()
        self._versions = {id(each): _version(each) for each in parameters}

    def _was_written(self, parameter: Any) -> bool:
        """Whether PyTorch knows of a change to it since this marker was made, or has trained it."""
        now = _version(parameter)
        was_trained = not parameter.requires_grad and parameter.grad is not None
        return was_trained or self._versions.get(id(parameter), now) != now


def _version(tensor: Any) -> int:
    is_lazy = derives(type(tensor), "torch.nn.parameter", "UninitializedTensorMixin")
    return 0 if is_lazy or tensor.is_inference() else int(tensor._version)


@dataclass(eq=False, init=False)
class FlatShard:
    """This rank's share of a tensor of `shape` that is flattened, padded and split evenly over
    `group` (by default, the run's ranks)."""

    tensor: Any
    shape: Sequence[int]
    group: Any

    def __init__(self, tensor: Any, shape: Sequence[int], *, group: Any = None) -> None:
        self.tensor, self.shape, self.group = tensor, shape, group

    def _part(self, ranks: Ranks) -> Part:
        if tensor_sort(type(self.tensor)) not in ("numpy", "torch"):
            raise InvalidError("a FlatShard needs a plain tensor or array")
        rank, size = ranks.within(self.group)
        shape = tuple(whole_number(each, "a dimension") for each in self.shape)
        total, length = math.prod(shape), math.prod(self.tensor.shape)
        if length * size < total:
            raise InvalidError(f"{size} shards of {length} elements cannot hold {list(shape)}")
        first = min(rank * length, total)
        return flat_part(self.tensor, shape, first, min(length, total - first))


@dataclass(eq=False, init=False)
class Weights:
    """A module whose parameters are really held elsewhere. `held` maps each such parameter to the
    tensor or the Shard that is saved and filled in its place."""

    module: Any
    held: Mapping[Any, Any]

    def __init__(self, module: Any, held: Mapping[Any, Any]) -> None:
        if role(type(module)) != "module":
            raise InvalidError("Weights needs a torch.nn.Module")
        self.module, self.held = module, held


@dataclass(eq=False, init=False)
class Files:
    """A file or a folder, kept byte for byte. A resume writes it back to `path` and sets other
    contents aside, or with restore="missing" writes only the files that are absent or empty."""

    path: str | os.PathLike[str]
    restore: Literal["all", "missing"]

    def __init__(
        self, path: str | os.PathLike[str], *, restore: Literal["all", "missing"] = "all"
    ) -> None:
        if restore not in ("all", "missing"):
            raise InvalidError(f'restore must be "all" or "missing", not {restore!r}')
        self.path, self.restore = path, restore


_MARKERS: dict[type, str] = {
    ProcessRNG: "rng",
    PerRank: "per_rank",
    Trainable: "trainable",
    FlatShard: "flat_shard",
    Shard: "piece",
    Weights: "weights",
    Files: "files",
}


@by_class
def role(kind: type) -> str:
    """How objects of a class are saved and restored."""
    if tensor_sort(kind):
        return "tensor"
    if kind in _MARKERS:
        return _MARKERS[kind]
    if adapter_of(kind):
        return "adapted"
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
    return "container" if base_of(kind) else "value"


def parts(state: Any) -> Iterator[tuple[str, Any, bool]]:
    """What the containers of a state lead to, with its path and whether it is inside PerRank."""
    pending, seen = [("", state, False)], set()
    for path, value, per_rank in pending:
        kind = role(type(value))
        if kind == "per_rank":
            pending.append((path, value.obj, True))
        elif kind != "container":
            yield path, value, per_rank
        elif id(value) not in seen:
            seen.add(id(value))
            prefix = f"{path}." if path else ""
            pending += [(f"{prefix}{key}", each, per_rank) for key, each in members(value).items()]
