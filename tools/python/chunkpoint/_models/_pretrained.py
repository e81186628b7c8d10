"""A transformers model's folder, as save_pretrained would write it, without touching its data."""

from __future__ import annotations

import copy
import importlib
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from .._engine._tensors import torch
from ._modules import Weight

FORMAT = "transformers"
_ADVICE = "load the checkpoint into the model, and call save_pretrained"


class _RearrangedError(ValueError):
    """Its text gives the advice already."""


def _config_files(model: Any, weights: dict[str, Weight]) -> dict[str, str]:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    floats = [w.dtype for w in weights.values() if w.is_parameter and w.dtype.is_floating_point]
    if floats:
        setattr(config, "dtype" if "dtype" in vars(config) else "torch_dtype", floats[0])
    vars(config).pop("transformers_weights", None)  # the name of the file that it was loaded from
    files = {}
    if model._auto_class is not None:  # its code is not part of transformers
        with tempfile.TemporaryDirectory() as folder:
            dynamic = importlib.import_module("transformers.dynamic_module_utils")
            for each in (model, config):
                if each._auto_class is not None:
                    dynamic.custom_object_save(each, folder, config=config)
            files = {path.name: path.read_text("utf-8") for path in sorted(Path(folder).iterdir())}
    files["config.json"] = config.to_json_string()
    if model.can_generate() and model.generation_config is not None:
        generation = copy.deepcopy(model.generation_config)
        generation.compile_config = None
        files["generation_config.json"] = generation.to_json_string()
    return files


def _kept(model: Any, weights: dict[str, Weight]) -> dict[str, Weight]:
    """Without what from_pretrained ties or makes for itself."""
    dropped = set(model._keys_to_ignore_on_save or ())
    for target, source in getattr(model, "all_tied_weights_keys", {}).items():
        pair = [weights[name].identity for name in (target, source) if name in weights]
        if len(pair) == 2 and pair[0] == pair[1] and source not in dropped:
            dropped.add(target)
    return {name: weight for name, weight in weights.items() if name not in dropped}


@cache
def _ghost_class() -> Any:
    """A tensor without data, whose slices stay views of it where a real one's would be copied."""
    return type("Ghost", (torch().Tensor,), {"contiguous": lambda self, *_, **__: self})


def _on_disk(loading: Any, model: Any, weights: dict[str, Weight]) -> dict[str, Any] | None:
    """Each name on disk with its weight, or with the range of one that it is, as are the experts
    that are fused in memory. None if the form on disk takes more than cutting and renaming."""
    nothing: dict[str, Any] = {}
    if loading.revert_weight_conversion(model, nothing) is nothing:  # it has no conversions
        return {name: name for name in weights}
    ghosts = {
        name: torch().empty(w.shape, dtype=w.dtype, device="meta").as_subclass(_ghost_class())
        for name, w in weights.items()
    }
    names = {ghost.untyped_storage()._cdata: name for name, ghost in ghosts.items()}
    try:
        converted = loading.revert_weight_conversion(model, dict(ghosts))
    except Exception:  # a conversion that needs the values
        return None
    found = {}
    for written, part in converted.items():
        name = names.get(part.untyped_storage()._cdata)
        if name is None or not part.is_contiguous() or part.dtype != weights[name].dtype:
            return None
        shape = tuple(part.shape)
        found[written] = (
            name if shape == weights[name].shape else [name, part.storage_offset(), shape]
        )
    return found


def _check_loads_as_it_is(loading: Any, model: Any, weights: dict[str, Weight]) -> None:
    """from_pretrained takes the names in memory too, unless it mistakes one for a name on disk."""
    mapping = importlib.import_module("transformers.conversion_mapping")
    rules = mapping.get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    for name in weights:
        renamed, converted = loading.rename_source_key(name, renamings, converters)
        if renamed in weights and (converted or renamed != name):
            raise _RearrangedError(f"transformers rearranges {name} on its way to disk: {_ADVICE}")


def describe(model: Any, weights: dict[str, Weight], _: set[str] | None) -> dict[str, Any]:
    if any("peft_config" in vars(part) for part in model.modules()):
        raise ValueError("a part of it has PEFT adapters, which must be merged first")
    return describe_weights(model, weights)


def describe_weights(model: Any, weights: dict[str, Weight]) -> dict[str, Any]:
    if not all(weight.is_dense for weight in weights.values()):
        raise ValueError(f"only its library can write its quantized or sparse weights: {_ADVICE}")
    try:
        return _describe(model, weights)
    except _RearrangedError:
        raise
    except Exception as cause:
        raise ValueError(f"the save could not describe it ({cause!r}): {_ADVICE}") from cause


def _describe(model: Any, weights: dict[str, Weight]) -> dict[str, Any]:
    weights = _kept(model, weights)
    node: dict[str, Any] = {"files": _config_files(model, weights)}
    if model.base_model_prefix:
        node["trunk"] = f"{model.base_model_prefix}."
    tensors = None
    if hasattr(importlib.import_module("transformers.modeling_utils"), "revert_weight_conversion"):
        loading = importlib.import_module("transformers.core_model_loading")
        tensors = _on_disk(loading, model, weights)
        if tensors is None:
            _check_loads_as_it_is(loading, model, weights)
            node["warning"] = (
                "the weights keep the layout that they have in memory, which from_pretrained "
                "reads and other programs may not"
            )
    return {**node, "weights": {"model": tensors or {name: name for name in weights}}}
