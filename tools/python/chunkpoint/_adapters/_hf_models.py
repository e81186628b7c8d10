"""A model straight from a store. transformers' own from_pretrained makes it: the configs come from
a temporary folder, and the weights from a state dict that is read as it is used."""

from __future__ import annotations

import copy
import importlib
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers

from .._engine._library import lib
from .._engine._tensors import derives, dtype_code, tensor_sort
from .._errors import InvalidError, MismatchError, NotFoundError, some
from .._models import _checksums, _peft
from .._ranks._group import Ranks
from .._run._store import Address, Place, Store
from ._model_folder import CONFIG, Folder, Reader, Slice

_OF_FILES = ("state_dict", "variant", "gguf_file")
_NOT_FOR_THE_CONFIG = ("dtype", "torch_dtype", "quantization_config", "trust_remote_code")
_FOR_THE_HUB = ("cache_dir", "force_download", "proxies", "local_files_only", "token", "revision")


def from_pretrained(
    cls: Any,
    store: Place | Store,
    address: Address,
    *,
    only: str | None = None,
    strict: bool = True,
    **kwargs: Any,
) -> Any:
    """What `cls.from_pretrained(folder, **kwargs)` gives for an export of the checkpoint. `cls` is
    a model's class, or an Auto class of transformers or PEFT. Not collective.

    `only` says where the model is in a state that has several. Without `strict`, weights that the
    checkpoint lacks are initialized anew, as for a new head, and an adapter may be put on another
    base than it was trained on."""
    kinds = [
        ("transformers.modeling_utils", "PreTrainedModel"),
        ("transformers.models.auto.auto_factory", "_BaseAutoModelClass"),
        ("peft.auto", "_BaseAutoPeftModel"),
    ]
    if not isinstance(cls, type) or not any(derives(cls, *kind) for kind in kinds):
        raise InvalidError(
            "from_pretrained() takes a model class of transformers, or an Auto class such as "
            f"AutoModel or AutoPeftModel, not {cls!r}"
        )
    if only is not None and not isinstance(only, str):
        raise InvalidError(f'`only` names one model, as "ema." would, not {only!r}')
    if given := [name for name in _OF_FILES if kwargs.get(name) is not None]:
        raise InvalidError(f"the weights are the checkpoint's, so leave out {some(given)}")
    wants_info = kwargs.pop("output_loading_info", False)
    with ExitStack() as stack:
        if not isinstance(store, Store):
            store = stack.enter_context(Store(store, read_only=True))
        found = store.checkpoint(address)
        reader = Reader(stack, stack.enter_context(store._run_of(found)), found)
        folder = reader.folder(only, kwargs.pop("subfolder", None) or "")
        place = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="chunkpoint-")))
        for name, contents in folder.files.items():
            (place / name).parent.mkdir(parents=True, exist_ok=True)
            (place / name).write_bytes(contents)
        if folder.adapter is not None:
            _link_adapter(stack, place, folder.adapter)
            model, info = _adapted(cls, folder, place, strict, dict(kwargs))
        elif _is_peft(cls):
            raise InvalidError(f"{folder.label} has no adapter for {cls.__name__}")
        else:
            model, info = _model(cls, place, folder.weights, "", dict(kwargs))
    absent = set(info["missing_keys"])
    if not kwargs.get("ignore_mismatched_sizes"):
        absent.update(each[0] for each in info["mismatched_keys"])
    if strict and absent:
        raise MismatchError(
            f"{folder.label} does not fit {type(model).__name__}: it lacks {some(sorted(absent))}. "
            "To initialize them anew, pass strict=False"
        )
    return (model, info) if wants_info else model


def _is_peft(cls: type) -> bool:
    return derives(cls, "peft.auto", "_BaseAutoPeftModel")


def _configured(cls: Any, place: Path, kwargs: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """The model's own class, its config, and the arguments that are no settings of that."""
    is_auto = not issubclass(cls, transformers.PreTrainedModel)
    config, trust = (
        kwargs.pop("config", None),
        {"trust_remote_code": kwargs.get("trust_remote_code")},
    )
    if not isinstance(config, transformers.PretrainedConfig):
        own = {name: kwargs.pop(name) for name in _NOT_FOR_THE_CONFIG if name in kwargs}
        read = (transformers.AutoConfig if is_auto else cls.config_class).from_pretrained
        config, kwargs = read(
            config or place, return_unused_kwargs=True, **(trust if is_auto else {}), **kwargs
        )
        kwargs.pop("name_or_path", None)
        kwargs.update(own)
    if not is_auto:
        return cls, config, kwargs
    has_code = cls.__name__ in (getattr(config, "auto_map", None) or ())
    if type(config) in cls._model_mapping and not (has_code and kwargs.get("trust_remote_code")):
        factory = importlib.import_module("transformers.models.auto.auto_factory")
        cls = factory._get_model_class(config, cls._model_mapping)
    else:  # the class is in the checkpoint's own code, or this says why there is none
        probed = copy.deepcopy(config)
        probed.name_or_path = place
        with torch.device("meta"):
            cls = type(cls.from_config(probed, **trust))
    if cls.config_class is config.sub_configs.get("text_config", ()):  # the text model of a larger
        quantization, config = getattr(config, "quantization_config", None), config.text_config
        if quantization:
            config.quantization_config = quantization
    return cls, config, kwargs


def _model(cls: Any, place: Path, weights: Any, name: str, kwargs: dict[str, Any]) -> Any:
    """With its loading info. Without `weights`, they are those at the path or Hub name `name`."""
    for_generation = {
        key: kwargs[key] for key in kwargs.keys() & vars(transformers.GenerationConfig()).keys()
    }
    is_auto = not issubclass(cls, transformers.PreTrainedModel)
    hub = {key: kwargs.pop(key) for key in _FOR_THE_HUB if key in kwargs}
    if (place / CONFIG).exists():
        cls, config, kwargs = _configured(cls, place, kwargs)
        kwargs["config"] = config
    if weights is None:
        model, info = cls.from_pretrained(name, output_loading_info=True, **hub, **kwargs)
    else:
        if importlib.import_module("transformers.integrations").is_deepspeed_zero3_enabled():
            weights = {key: each[...] for key, each in weights.items()}  # it takes no slices
        model, info = cls.from_pretrained(
            None, state_dict=weights, output_loading_info=True, **kwargs
        )
        for part in model.modules():
            if getattr(part, "name_or_path", None) == "None":
                part.name_or_path = part.config.name_or_path = name
        model.name_or_path = model.config.name_or_path = name
    if model.can_generate() and (place / CONFIG).exists() and not kwargs.get("generation_config"):
        model.adjust_generation_fn(
            None,
            is_auto,
            None,
            str(place),
            **dict.fromkeys(_FOR_THE_HUB),
            subfolder="",
            trust_remote_code=kwargs.get("trust_remote_code"),
            # An Auto class passes on only what its config did not take.
            **{key: each for key, each in for_generation.items() if key in kwargs or not is_auto},
        )
    return model, info


def _link_adapter(stack: ExitStack, place: Path, tensors: dict[str, Slice]) -> None:
    """PEFT reads an adapter only from a file, so it gets one that is in memory."""
    file = stack.enter_context(open(os.memfd_create("adapter"), "wb"))  # noqa: SIM115
    file.write(safetensors.torch.save({name: each[...] for name, each in tensors.items()}))
    file.flush()
    (place / "adapter_model.safetensors").symlink_to(f"/proc/self/fd/{file.fileno()}")


def _base_class(cls: Any, config: Any) -> Any:
    if not _is_peft(cls):
        return cls
    name = (config.auto_mapping or {}).get("base_model_class", "")
    if found := cls._target_class or getattr(transformers, name, None):
        return found
    raise InvalidError(f"{cls.__name__} cannot tell the model's class: use that of its task")


def _differing(model: Any, frozen: dict[str, Any]) -> set[str]:
    """Only a tensor that has the dtype which the job had it in can be compared."""
    cache = _checksums.SumCache()
    tensors = {_peft.plain_name(name): each for name, each in model.state_dict().items()}
    sums = {
        name: cache.of(name, tensor)
        for name, tensor in tensors.items()
        if "checksum" in frozen.get(name, ())
        and tensor_sort(type(tensor)) == "torch"
        and dtype_code(tensor.dtype) == lib.ckpt_dtype_parse(frozen[name]["dtype"].encode())
    }
    totals = _checksums.totals(Ranks(), sums).items()
    return {name for name, total in totals if total not in (None, frozen[name]["checksum"])}


def _adapted(cls: Any, folder: Folder, place: Path, strict: bool, kwargs: dict[str, Any]) -> Any:
    config = importlib.import_module("peft").PeftConfig.from_pretrained(str(place))
    origin = config.base_model_name_or_path or ""
    if folder.weights is None and not origin:
        raise NotFoundError(
            f"{folder.label} holds only an adapter, and neither it nor its config names a base"
        )
    options = {
        "adapter_name": kwargs.pop("adapter_name", "default"),
        "is_trainable": kwargs.pop("is_trainable", False),
    }
    if _is_peft(cls):
        options["autocast_adapter_dtype"] = kwargs.pop("autocast_adapter_dtype", True)
    if folder.weights is None:  # the adapter has the embeddings, if the job has resized them
        kwargs = {"revision": config.revision or "main", **kwargs, "ignore_mismatched_sizes": True}
    model, info = _model(_base_class(cls, config), place, folder.weights, origin, kwargs)
    if _is_peft(cls):
        model = cls._target_peft_class.from_pretrained(model, str(place), **options)
        loaded = model.load_adapter(str(place), **options)  # only this one tells
    else:
        loaded = model.load_adapter(str(place), **options)
    # Only now, since some adapters, such as PiSSA, change their base as they are made.
    held = set(map(_peft.plain_name, folder.adapter or ()))
    if strict and (others := _differing(model, folder.frozen) - held - set(info["missing_keys"])):
        raise MismatchError(
            f"{folder.label} was trained on other weights than those of {origin}, such as "
            f"{some(sorted(others))}. To use these all the same, pass strict=False"
        )
    return model, {
        **info,
        "missing_keys": {*info["missing_keys"], *loaded.missing_keys} - held,
        "mismatched_keys": {each for each in info["mismatched_keys"] if each[0] not in held},
    }
