"""The dtypes that a transformers model's constructor insists on, found by running it without data.

from_pretrained runs it under another default dtype. That setting is shared by all threads, so here
it is imitated for the calling thread alone."""

from __future__ import annotations

import copy
import importlib
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from .._engine._tensors import torch


def _has_float(value: Any) -> bool:
    """Whether an argument says which sort of float the result is."""
    if isinstance(value, (list, tuple)):
        return any(map(_has_float, value))
    if isinstance(value, torch().Tensor):
        return bool(value.is_floating_point() or value.is_complex())
    return isinstance(value, (torch().dtype, type, np.ndarray, np.generic))


def _call_in_half(_: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    made = function(*args, **kwargs)
    if not isinstance(made, torch().Tensor) or made.dtype != torch().get_default_dtype():
        return made
    is_asked_for = function is torch().Tensor.float or _has_float([*args, *kwargs.values()])
    return made if is_asked_for else made.bfloat16()


@cache
def _half_by_default() -> Any:
    mode = torch().overrides.TorchFunctionMode
    return type("HalfByDefault", (mode,), {"__torch_function__": _call_in_half})


def _follows_default(blueprint: Any, name: str, tensor: Any) -> bool:
    """No mode sees a call of the class torch.Tensor, so that shows only as data and in the code."""
    if tensor.dtype == torch().bfloat16 or tensor.is_meta:
        return bool(tensor.dtype == torch().bfloat16)
    makers = type(blueprint.get_submodule(name.rpartition(".")[0])).__mro__
    codes = (getattr(vars(kind).get("__init__"), "__code__", None) for kind in makers)
    return any(code and "Tensor" in code.co_names for code in codes)


@contextmanager
def _unnoticed() -> Iterator[None]:
    """A constructor may draw random numbers, which training would then miss."""
    python, numpy = random.getstate(), np.random.get_state()
    devices = [torch().cuda.current_device()] if torch().cuda.is_initialized() else []
    try:
        with torch().random.fork_rng(devices=devices), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _forget_dtypes(config: Any) -> None:
    """A part whose config names a dtype would make that the default."""
    vars(config).update({key: None for key in ("dtype", "torch_dtype") if key in vars(config)})
    for part in vars(config).values():
        if hasattr(part, "to_diff_dict"):
            _forget_dtypes(part)


def fixed_dtypes(model: Any) -> dict[str, Any]:
    """By name, for the floats that do not follow the default. Raises what the constructor does."""
    if importlib.import_module("transformers.integrations").is_deepspeed_zero3_enabled():
        raise RuntimeError("making a model would be a collective")
    kind = next(kind for kind in type(model).__mro__ if not kind.__name__.startswith("FSDP"))
    config = copy.deepcopy(model.config)
    _forget_dtypes(config)
    config._attn_implementation = "eager"  # another may have to be fetched
    with _unnoticed(), torch().device("meta"), _half_by_default()():
        blueprint = kind(config)
    return {
        name: tensor.dtype
        for name, tensor in blueprint.state_dict().items()
        if tensor.is_floating_point() and not _follows_default(blueprint, name, tensor)
    }
