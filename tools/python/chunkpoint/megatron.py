"""Makes megatron-core's dist_checkpointing save to a run. docs/frameworks.md is the manual.

A checkpoint has the keys that Megatron's own format has, and what that keeps in two files beside
them. So one that was imported resumes in the same way, and one that was saved can be exported."""

from __future__ import annotations

import importlib
import inspect
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import dict_utils, mapping, state_dict_utils, utils

from . import Checkpoint, Files, InvalidError, NotFoundError, Run, Save, Shard, register, require
from . import open as open_run

__all__ = ["Checkpointer", "enable"]

_LIBRARY = f"megatron-core {version('megatron-core')}"
_COMMON, _CONFIG = "common.pt", "metadata.json"
_FORMAT = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}
_WRAPPED = (
    "save",
    "load",
    "load_common_state_dict",
    "load_content_metadata",
    "check_is_distributed_checkpoint",
)
_STRICT = ("assume_ok_unexpected", "raise_unexpected")


def enable(
    folder: str | os.PathLike[str],
    store: str | os.PathLike[str] | None = None,
    run: str = "default",
    **options: Any,
) -> Checkpointer:
    """Makes dist_checkpointing keep each `iter_N` of `folder` as step N of a run of `store`, by
    default `chunkpoint` in that folder. `options` are `chunkpoint.open`'s. Collective."""
    require(dist_checkpointing, _LIBRARY, *_WRAPPED)
    require(state_dict_utils, _LIBRARY, "save_preprocess", "load_preprocess sharded_state_dict")
    require(mapping, _LIBRARY, "apply_factory_merges", "is_main_replica")
    require(dict_utils, _LIBRARY, "merge", "nested_values", "dict_list_map_outplace")
    require(utils, _LIBRARY, "extract_sharded_base")
    if not dist.is_initialized():
        raise InvalidError("call enable() once torch.distributed is initialized")
    store = os.path.join(folder, "chunkpoint") if store is None else store
    opened = open_run(store, run, **options)
    return Checkpointer(Path(folder), opened, bool(options.get("allow_pickle")))


class _Tensor(list[Any]):
    """A rank's ShardedTensors of one key."""


def _shard(piece: Any, shape: tuple[int, ...]) -> Shard:
    """What a piece has of a tensor of `shape`, which may be padded less than its own."""
    data = piece.data
    if type(data) not in (torch.Tensor, torch.nn.Parameter):
        raise InvalidError(f"a ShardedTensor that holds a {type(data).__name__} is not covered")
    if getattr(piece, "flattened_range", None) is not None:
        raise InvalidError("a ShardedTensor with a flattened_range is not covered")
    offset = tuple(map(min, piece.global_offset, shape))
    local = data.detach()[(None,) * piece.prepend_axis_num]
    return Shard(local[tuple(slice(n - at) for n, at in zip(shape, offset))], shape, offset=offset)


def _to_fill(pieces: _Tensor, saved: Mapping[str, Any]) -> list[Shard]:
    shape, stored = tuple(pieces[0].global_shape), saved.get("")
    if pieces[0].allow_shape_mismatch and stored and len(stored) == len(shape):
        shape = stored
    return [_shard(each, shape) for each in pieces]


def _zero_padding(pieces: _Tensor, filled: list[Shard]) -> None:
    for piece, shard in zip(pieces, filled):
        whole = piece.data.detach()[(None,) * piece.prepend_axis_num]
        for axis, size in enumerate(shard.local.shape):
            whole[(*(slice(None),) * axis, slice(size, None))].zero_()


register(_Tensor, partial(_to_fill, saved={}), to_fill=_to_fill, update=_zero_padding)


def _by_key(sharded: Any, takes: Callable[[Any], bool]) -> dict[str, Any]:
    """Objects are listed in tuples, which an export to DCP keeps whole, as Megatron needs them."""
    tensors: dict[str, _Tensor] = defaultdict(_Tensor)
    objects: dict[str, tuple[Any, ...]] = defaultdict(tuple)
    for each in filter(takes, dict_utils.nested_values(sharded)):
        if isinstance(each, mapping.ShardedObject):
            objects[each.unique_key] += (each.data,)
        else:
            each.init_data("cpu")
            tensors[each.key].append(each)
    return {**tensors, **objects}


def _within(keys: Any, name: str) -> str | None:
    """`name`, if it is one of `keys` or a part of one."""
    start = name
    while start and start not in keys:
        start = start.rpartition(".")[0]
    return name if start else None


class Checkpointer:
    """What `enable` returns. `run` is the open run."""

    run: Run

    def __init__(self, folder: Path, run: Run, allow_pickle: bool) -> None:
        self.run, self._folder, self._allow_pickle = run, folder.resolve(), allow_pickle
        self._originals = {name: getattr(dist_checkpointing, name) for name in _WRAPPED}
        for name, original in self._originals.items():
            setattr(dist_checkpointing, name, partial(getattr(self, f"_{name}"), original))

    def close(self) -> None:
        """Waits for the last save, and gives dist_checkpointing its own functions back."""
        originals, self._originals = self._originals, {}
        for name, original in originals.items():
            setattr(dist_checkpointing, name, original)
        self.run.close()

    def save(
        self,
        step: int,
        sharded_state_dict: Any,
        metrics: Mapping[str, Any] | None = None,
        **terms: Any,
    ) -> Save:
        """As `Run.save`, which has the other `terms`. Collective."""
        copied = dict_utils.dict_list_map_outplace(lambda each: each, sharded_state_dict)
        # The engine finds gaps and overlaps itself, with less talk between the ranks.
        sharded, common = state_dict_utils.save_preprocess(copied, False)
        state = _by_key(sharded, lambda each: mapping.is_main_replica(each.replica_id))
        if self.run.rank == 0:
            state.update({_COMMON: common, _CONFIG: _FORMAT})
        return self.run.save(step, state, metrics, **terms)

    def load(self, sharded_state_dict: Any, ref: Any = "latest", **terms: Any) -> Any:
        """Resumes, and returns what dist_checkpointing.load would, or None if the run is new.
        `terms` are those of `Run.resume`. Collective."""
        sharded, local, factories = state_dict_utils.load_preprocess(sharded_state_dict)
        sharded, _ = utils.extract_sharded_base(sharded)
        state = _by_key(sharded, lambda each: True)
        state.update({key: None for key, each in state.items() if type(each) is tuple})
        resumed = self.run.resume(state, ref, rename=partial(_within, state), **terms)
        if resumed is None:
            return None
        objects = {key: iter(each) for key, each in state.items() if type(each) is not _Tensor}

        def loaded(each: Any) -> Any:
            if isinstance(each, mapping.ShardedObject):
                return next(objects[each.unique_key], state[each.unique_key][0])
            return each.data

        result = self._common(resumed)
        dict_utils.merge(result, local)
        dict_utils.merge(result, dict_utils.dict_list_map_outplace(loaded, sharded))
        return mapping.apply_factory_merges(result, factories)

    def _common(self, checkpoint: Any) -> Any:
        """Collective. In a checkpoint that was imported it is still a file."""
        state: dict[str, Any] = {_COMMON: None}
        keeps = partial(_within, state)
        if not self.run.load(checkpoint, state, rename=keeps, strict=False).missing:
            return state[_COMMON]
        with tempfile.TemporaryDirectory() as folder:
            self.run.load(checkpoint, Files(folder), strict=False)
            path = Path(folder, _COMMON)
            if not path.exists():
                raise InvalidError(f"{checkpoint.address} was not saved by Megatron")
            return torch.load(path, "cpu", weights_only=not self._allow_pickle)

    # In the place of dist_checkpointing's functions

    def _step_of(self, directory: Any) -> int | None:
        path = Path(str(directory))
        match = re.fullmatch(r"iter_(\d+)", path.name)
        return int(match[1]) if match and path.parent.resolve() == self._folder else None

    def _find(self, directory: Any) -> Checkpoint | None:
        """Collective. Megatron reads a folder of its own itself."""
        step = self._step_of(directory)
        if step is None:
            return None
        found: list[Any] = [None]
        try:
            found[0] = self.run.checkpoint(step) if self.run.rank == 0 else None
        except NotFoundError:
            pass
        finally:
            dist.broadcast_object_list(found)
        return found[0]  # type: ignore[no-any-return]

    def _save(
        self, save: Any, sharded_state_dict: Any, checkpoint_dir: Any, *rest: Any, **named: Any
    ) -> Any:
        step = self._step_of(checkpoint_dir)
        if step is None:
            return save(sharded_state_dict, checkpoint_dir, *rest, **named)
        given = _arguments("save", rest, named)
        if given.get("content_metadata") is not None:
            clean = getattr(utils, "_clean_metadata_for_serialization", dict)
            content = clean(given["content_metadata"])
            sharded_state_dict = {**sharded_state_dict, "content_metadata": content}
        is_async = bool(given.get("async_sharded_save"))
        saving = self.save(step, sharded_state_dict, blocking=not is_async)
        if not is_async:
            return None
        requests = importlib.import_module(f"{dist_checkpointing.__name__}.strategies.async_utils")
        return requests.AsyncRequest(None, (), [saving.wait])

    def _load(
        self, load: Any, sharded_state_dict: Any, checkpoint_dir: Any, *rest: Any, **named: Any
    ) -> Any:
        if (found := self._find(checkpoint_dir)) is None:
            return load(sharded_state_dict, checkpoint_dir, *rest, **named)
        strict = _arguments("load", rest, named).get("strict", _STRICT[0])
        if (strict := getattr(strict, "value", strict)) not in _STRICT:
            raise InvalidError(f'strict="{strict}" is not covered: only "{_STRICT[0]}" is')
        return self.load(sharded_state_dict, found)

    def _load_common_state_dict(self, load: Any, checkpoint_dir: Any) -> Any:
        found = self._find(checkpoint_dir)
        return load(checkpoint_dir) if found is None else self._common(found)

    def _load_content_metadata(
        self, load: Any, checkpoint_dir: Any = None, *, preloaded_state_dict: Any = None
    ) -> Any:
        if preloaded_state_dict is None and (found := self._find(checkpoint_dir)):
            preloaded_state_dict = self._common(found)
        return load(checkpoint_dir, preloaded_state_dict=preloaded_state_dict)

    def _check_is_distributed_checkpoint(self, check: Any, checkpoint_dir: Any) -> bool:
        return self._find(checkpoint_dir) is not None or bool(check(checkpoint_dir))


def _arguments(function: str, rest: Any, named: Any) -> Mapping[str, Any]:
    """By name, those that follow the state dict and the folder."""
    signature = inspect.signature(getattr(dist_checkpointing.serialization, function))
    return signature.bind(None, None, *rest, **named).arguments
