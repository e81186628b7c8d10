"""A PEFT model's adapter folders, as save_pretrained writes them, without touching its data."""

from __future__ import annotations

import copy
import ctypes
import importlib
import json
import warnings
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

from .._engine._library import lib
from .._engine._tensors import derives, torch
from . import _pretrained
from ._modules import Weight, walk

FORMAT = "peft"
_TRUNK = "base_model.model."
REPLACED = ".original_module."
_STATISTICS = (".running_mean", ".running_var", ".num_batches_tracked")


def _computed(config: Any) -> ValueError:
    return ValueError(
        f"it is {getattr(config.peft_type, 'value', config.peft_type)}, and PEFT computes its "
        "saved form: load the checkpoint into the model, and call save_pretrained"
    )


def _is_wrapper(model: Any) -> bool:
    return derives(type(model), "peft.peft_model", "PeftModel")


def has_adapters(model: Any) -> bool:
    """transformers' own add_adapter leaves a model of its old class."""
    return _is_wrapper(model) or bool(vars(model).get("peft_config"))


def adapter_members(modules: list[Any], names: Iterable[str]) -> set[str]:
    """Which of a module's members belong to an adapter, be it active or not."""
    configs = (vars(each).get(key) for each in modules for key in ("peft_config", "_peft_config"))
    adapters = {name for each in configs if isinstance(each, dict) for name in each}
    if not adapters:
        return set()
    # PEFT keeps each adapter's layers and parameters in dicts, under the adapter's name.
    homes = {
        prefix + name
        for each, _, prefix in walk(modules[0])
        if isinstance(each, (torch().nn.ModuleDict, torch().nn.ParameterDict))
        for name in adapters.intersection(each.keys())
    }
    return {n for n in names if not homes.isdisjoint(accumulate(n.split("."), "{}.{}".format))}


def _active(model: Any) -> list[str]:
    active = model.active_adapters
    return list(active() if callable(active) else active)


def file_members(model: Any, weights: dict[str, Weight]) -> set[str]:
    """What PEFT writes to its adapters' files, such as embeddings that have grown."""
    try:
        return {n for each in model.peft_config for n in _tensors(model, each, weights).values()}
    except ValueError:
        return set()


def _prompt_tensors(config: Any, adapter: str, weights: dict[str, Weight]) -> dict[str, str]:
    prefix = f"prompt_encoder.{adapter}."
    if [name for name in weights if name.startswith(prefix)] != [prefix + "embedding.weight"]:
        raise _computed(config)
    copied = f".modules_to_save.{adapter}."
    heads = {name.replace(copied, "."): name for name in weights if copied in name}
    return {"prompt_embeddings": prefix + "embedding.weight", **heads}


def _has_new_vocabulary(model: Any, config: Any) -> bool:
    """PEFT would ask the Hub, which a save must not wait for."""
    size = getattr(getattr(model, "config", None), "vocab_size", None)
    if not size or not config.base_model_name_or_path:
        return False
    find = importlib.import_module("transformers.utils").cached_file
    try:
        path = find(config.base_model_name_or_path, "config.json", local_files_only=True)
        with open(path, encoding="utf-8-sig") as file:
            return bool(json.load(file).get("vocab_size", size) != size)
    except (OSError, ValueError, TypeError):
        return False


def _tensors(model: Any, adapter: str, weights: dict[str, Weight]) -> dict[str, str]:
    """By their names on disk. PEFT chooses and renames stand-ins, which lead back to the names."""
    config = model.peft_config[adapter]
    if config.is_prompt_learning:
        return _prompt_tensors(config, adapter, weights)
    if any("_tp_info" in vars(part) for part in model.modules()):  # asking would be a collective
        raise _computed(config)
    stand_ins = {name: torch().empty(w.shape, device="meta") for name, w in weights.items()}
    names = {id(tensor): name for name, tensor in stand_ins.items()}
    # PEFT edits the config of an adapter that it prunes, which would break the rest of training.
    model.peft_config[adapter] = lent = copy.copy(config)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            chosen = importlib.import_module("peft").get_peft_model_state_dict(
                model,
                dict(stand_ins),
                adapter,
                save_embedding_layers=_has_new_vocabulary(model, config),
            )
    except Exception as cause:  # it has asked a stand-in for values
        raise _computed(config) from cause
    finally:
        model.peft_config[adapter] = config
    is_edited = any(value is not vars(config).get(key) for key, value in vars(lent).items())
    if is_edited or not all(id(tensor) in names for tensor in chosen.values()):
        raise _computed(config)
    return {written: names[id(tensor)] for written, tensor in chosen.items()}


def _config_text(model: Any, adapter: str) -> str:
    settings = {**model.peft_config[adapter].to_dict(), "inference_mode": True}
    base = model.get_base_model() if _is_wrapper(model) else model
    if not settings.get("base_model_name_or_path"):
        settings["base_model_name_or_path"] = vars(base).get("name_or_path") or None
    if settings.get("task_type") is None:
        kind = next(kind for kind in type(base).__mro__ if not kind.__name__.startswith("FSDP"))
        settings["auto_mapping"] = {
            "base_model_class": kind.__name__,
            "parent_library": kind.__module__,
        }
    return json.dumps(settings, indent=2, sort_keys=True, default=sorted) + "\n"


def layer_states(modules: Iterable[Any]) -> list[Any]:
    """What can change in the adapters' layers while their configs stay the same."""
    keys = ("_active_adapter", "scaling")
    layers = (vars(each) for each in modules if "merged_adapters" in vars(each))
    return [copy.copy(layer.get(key)) for layer in layers for key in keys]


def _lora_layers(model: Any, adapter: str) -> dict[str, Any]:
    """The scale of each one's update, and whether its weight is transposed."""
    return {
        prefix.removesuffix("."): [
            float(layer.scaling[adapter]),
            bool(vars(layer).get("fan_in_fan_out")),
        ]
        for layer, _, prefix in walk(model)
        if derives(type(layer), "peft.tuners.lora.layer", "LoraLayer") and adapter in layer.scaling
    }


def describe(model: Any, weights: dict[str, Weight], saved: set[str] | None) -> dict[str, Any]:
    """`saved` names the members that a partial checkpoint holds."""
    trained = {name for name, weight in weights.items() if weight.is_trained}
    own = {name: _tensors(model, name, weights) for name in model.peft_config}
    active = [name for name, tensors in own.items() if not trained.isdisjoint(tensors.values())]
    # PEFT would not save these, but it loads them: parameters that were unfrozen by hand, and the
    # statistics that normalization layers keep even when they are frozen.
    claimed = {weights[name].identity for tensors in own.values() for name in tensors.values()}
    changed = trained if saved is None else saved
    others = {
        name: name
        for name, weight in weights.items()
        if (name in changed if weight.is_parameter else name.endswith(_STATISTICS))
        and weight.identity not in claimed
        and (weight.is_trained or REPLACED not in name)
    }
    in_use = list(own) if saved is None else sorted({*active, *_active(model)})
    top = in_use[0] if len(in_use) == 1 else "default"
    node: dict[str, Any] = {"files": {}, "weights": {}, "active": {}}
    for name in own:
        folder = "" if name == top else f"{name}/"
        tensors = {**(others if name in (active or own) else {}), **own[name]}
        if not _is_wrapper(model):
            tensors = {_TRUNK + written: member for written, member in tensors.items()}
        node["files"][folder + "adapter_config.json"] = _config_text(model, name)
        node["weights"][folder + "adapter_model"] = tensors
        if name in _active(model):
            node["active"][folder + "adapter_model"] = _lora_layers(model, name)
    return node


def describe_base(model: Any, weights: dict[str, Weight]) -> dict[str, Any]:
    """The model that the adapters are on, as it would be saved without them."""
    base = model.get_base_model() if _is_wrapper(model) else model
    prefix = next(clean for each, _, clean in walk(model) if each is base)
    adapters = adapter_members(list(model.modules()), weights)
    members = {
        plain_name(name[len(prefix) :]): name
        for name in weights
        if name.startswith(prefix) and name not in adapters
    }
    if not derives(type(base), "transformers.modeling_utils", "PreTrainedModel"):
        return {"files": {}, "weights": {"model": members}}
    node = _pretrained.describe_weights(base, {own: weights[n] for own, n in members.items()})
    tensors = {
        written: members[source] if isinstance(source, str) else [members[source[0]], *source[1:]]
        for written, source in node["weights"]["model"].items()
    }
    return {**node, "weights": {"model": tensors}}


def plain_name(name: str) -> str:
    """What the model without adapters calls a tensor."""
    text = ctypes.create_string_buffer(name.encode())
    lib.ckpt_name_unwrap(text)
    return text.value.decode()


def names_on_disk(model: Any, tensors: dict[str, Any]) -> dict[str, str]:
    """What an adapter's file calls those of `tensors` that belong to the active adapter."""
    try:
        (adapter,) = _active(model)
        own = _tensors(model, adapter, tensors)
    except ValueError:  # several are active, or PEFT computes the file
        return {}
    trunk = "" if _is_wrapper(model) else _TRUNK
    return {member: trunk + written for written, member in own.items()}
