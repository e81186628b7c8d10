"""A folder that DeepSpeed's ZeRO wrote, as the state that {"model": engine} would have saved.

Each rank's *_optim_states.pt has flat fp32 partitions, with an optimizer's state for each. A
*_model_states.pt says which parameters lie in them, in their order, and has all the rest."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from .._engine._geometry import Shape
from .._engine._tensors import dtype_code
from .._errors import InvalidError
from .._load import _mapped
from .._load._mapped import Block, File, Pages
from .._models._settings import NOT_SETTINGS
from . import _unpickle
from ._unpickle import Record, reading

_PREFIX = "model.module."
_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_SCALER = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
_TAKEN = (
    *_COUNTERS,
    *("module", "optimizer", "lr_scheduler", "buffer_names", "shared_params"),
    *("param_shapes", "frozen_param_shapes", "frozen_param_fragments"),
)
_STAND_INS = [
    (Record, name)
    for name in (
        "deepspeed.runtime.fp16.loss_scaler.LossScaler",
        "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
        "deepspeed.runtime.zero.config.ZeroStageEnum",
        "deepspeed.utils.tensor_fragment.fragment_address",
        "builtins.getattr",  # how early releases of Python 3.11 pickle an enum's member
    )
]


class Typed:
    """A dict that is stored member by member, in a node that has `fields` too."""

    def __init__(self, items: dict[str, Any], **fields: Any) -> None:
        self.items, self.fields = items, fields


class _Flat(NamedTuple):
    file: File
    tensor: Any


def _by_rank(files: list[File], ending: str) -> list[File]:
    def rank(file: File) -> int:
        found = re.search(r"zero_pp_rank_(\d+)_[^/]*$", file.label)
        return int(found[1]) if found else 0

    return sorted((file for file in files if file.label.endswith(ending)), key=rank)


class Folder:
    """`loaded` lists the mapped tensors that its `state` is cut from."""

    def __init__(self, files: list[File], pages: Pages, allow_pickle: bool) -> None:
        self.loaded: list[Any] = []
        self._pages = pages
        self._files = _by_rank(files, "_optim_states.pt")
        self._model_files = _by_rank(files, "_model_states.pt")
        self._label = self._files[0].label.rpartition("/")[0]
        with torch.serialization.safe_globals(_STAND_INS):  # type: ignore[arg-type]
            saved = {f: _unpickle.load_file(f.path, f.label, allow_pickle) for f in files}
        with reading(self._label):
            self._ranks = [saved[file]["optimizer_state_dict"] for file in self._files]
            self._models = [saved[file] for file in self._model_files]
            self._is_stage_3 = "fp32_flat_groups" in self._ranks[0]
            self._check_whole()
            self.state = self._state()

    def _check_whole(self) -> None:
        counts = self._ranks[0]["partition_count"]
        count = max(counts) if isinstance(counts, list) else counts
        models = count if self._is_stage_3 else 1
        if len(self._ranks) != count or len(self._models) < models:
            raise InvalidError(
                f"{self._label} was saved by {count} ranks, and has {len(self._ranks)} "
                f"*_optim_states.pt and {len(self._models)} *_model_states.pt files"
            )
        if not isinstance(self._optimizer_of(self._ranks[0]), dict):
            raise InvalidError(f"{self._label} is an elastic checkpoint: import it raw")

    def _optimizer_of(self, rank: dict[str, Any]) -> Any:
        return rank["optimizer_state_dict" if self._is_stage_3 else "base_optimizer_state"]

    def _flats(self, files: list[File], tensors: Iterator[Any]) -> list[_Flat]:
        flats = [_Flat(file, each.contiguous()) for file, each in zip(files, tensors)]
        self.loaded += [each.tensor for each in flats]
        return flats

    def _cut(self, flats: list[_Flat], shape: Shape, start: int) -> _mapped.Tensor:
        """A parameter that lies at `start`: of each rank's partition in stage 3, and otherwise of
        the partitions laid end to end."""
        total, blocks, first = math.prod(shape), [], 0
        for file, flat in flats:
            most = -(-total // len(flats)) if self._is_stage_3 else total
            count = max(0, min(most, total - first, flat.numel() - start))
            for offset, extent in _mapped.flat_boxes(shape, first, count):
                at = sum(n * math.prod(shape[axis + 1 :]) for axis, n in enumerate(offset)) - first
                address = flat.data_ptr() + (start + at) * flat.itemsize
                locate = partial(_mapped.view, address, flat.itemsize, extent, None, flat)
                blocks.append(Block(file, offset, extent, locate))
            first += count
            start = start if self._is_stage_3 else max(0, start - flat.numel())
        if first != total:
            raise InvalidError(f"the partitions in {self._label} are too short for its parameters")
        return _mapped.Tensor(dtype_code(flats[0].tensor.dtype), shape, blocks, self._pages)

    def _split(self, group: int, tensors: Iterator[Any]) -> dict[str, _mapped.Tensor]:
        flats, found, start = self._flats(self._files, tensors), {}, 0
        shapes = self._models[0]["param_shapes"][group]
        paddings = self._ranks[0].get("param_alignment_paddings")
        for index, (name, shape) in enumerate(shapes.items()):
            found[name] = self._cut(flats, tuple(shape), start)
            size = math.prod(shape)
            start += -(-size // len(flats)) if self._is_stage_3 else size
            start += paddings[group][index] if paddings else 0
        return found

    def _weights(self) -> dict[str, Any]:
        model = self._models[0]
        weights = dict(model["module"])
        for name in model["buffer_names"]:  # as zero_to_fp32 gives them
            if weights[name].is_floating_point() and weights[name].itemsize < 4:
                weights[name] = weights[name].float()
        for name, shape in ((self._is_stage_3 and model.get("frozen_param_shapes")) or {}).items():
            fragments = (each["frozen_param_fragments"][name] for each in self._models)
            weights[name] = self._cut(self._flats(self._model_files, fragments), tuple(shape), 0)
        key = "fp32_flat_groups" if self._is_stage_3 else "single_partition_of_fp32_groups"
        for group in range(len(model["param_shapes"])):
            weights.update(self._split(group, (rank[key][group] for rank in self._ranks)))
        for alias, name in (model.get("shared_params") or {}).items():
            if name in weights:
                weights[alias] = weights[name]
        return weights

    def _optimizer(self) -> Typed:
        """As a save has it: a tied parameter goes by its least name, and a group by its least
        parameter."""
        least: dict[str, str] = {}
        for alias, name in (self._models[0].get("shared_params") or {}).items():
            least[name] = min(alias, least.get(name, name))
        ranks = [self._optimizer_of(rank) for rank in self._ranks]
        states: dict[str, Any] = {}
        groups, settings = {}, {}
        for group in ranks[0]["param_groups"]:
            names: list[str] = []
            for flat in group["params"]:
                shapes = self._models[0]["param_shapes"][flat]
                own = {name: _PREFIX + least.get(name, name) for name in shapes}
                names += own.values()
                for key, value in ranks[0]["state"].get(flat, {}).items():
                    values = dict.fromkeys(own, value)
                    if key != "step" and torch.is_tensor(value) and value.ndim:
                        values = self._split(flat, (rank["state"][flat][key] for rank in ranks))
                    for name, each in values.items():
                        states.setdefault(own[name], Typed({})).items[key] = each
            groups[min(names)] = names
            settings[min(names)] = {k: v for k, v in group.items() if k not in NOT_SETTINGS}
        items = {"state": Typed(states), "param_groups": Typed(settings)}
        return Typed(items, type="optimizer", groups=groups, shapes={})

    def _state(self) -> dict[str, Any]:
        model, scaler = self._models[0], self._ranks[0].get("loss_scaler")
        fields = scaler.state if isinstance(scaler, Record) else getattr(scaler, "__dict__", {})
        engine = {
            "module": Typed(self._weights(), type="module"),
            "optimizer": self._optimizer(),
            "scaler": {n: fields[n] for n in _SCALER if n in fields and fields.get("dynamic")},
            "counters": {name: model.get(name, 0) for name in _COUNTERS},
        }
        if model.get("lr_scheduler") is not None:
            engine["scheduler"] = model["lr_scheduler"]
        rest = {name: each for name, each in model.items() if name not in _TAKEN}
        return {"model": Typed(engine), "client_state": rest}
