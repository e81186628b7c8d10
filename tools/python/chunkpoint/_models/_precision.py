"""The tensors that transformers and PEFT give another dtype than the one they are asked to load."""

from __future__ import annotations

import re
import weakref
from typing import Any

from .._engine import _library as c
from .._engine._tensors import derives, dtype_code
from . import _blueprint
from ._modules import Weight, walk

_HALVES = ("F16", "BF16")
_FLOATS = (*_HALVES, "F32", "F64")
# What PEFT adds to the names of its base's tensors.
_WRAPPING = re.compile(r"(?<=\.)(base_layer|original_module|modules_to_save\.[^.]+)\.")
_LIKE_THE_BASE = ("base_layer", "ln_tuning_layers")

Kept = dict[str, dict[str, str]]  # by the dtype that is asked for, then by name

_fixed: weakref.WeakKeyDictionary[Any, dict[str, Any] | None] = weakref.WeakKeyDictionary()


def _is_transformers(module: Any) -> bool:
    return derives(type(module), "transformers.modeling_utils", "PreTrainedModel")


def _fixed_dtypes(model: Any) -> dict[str, Any] | None:
    """None if its constructor needs more than a config. Training does not change the answer, and
    one answer serves for the model's parts too."""
    if model not in _fixed:
        try:
            found = _blueprint.fixed_dtypes(model)
        except Exception:
            _fixed[model] = None
            return None
        for part, _, prefix in walk(model):
            if _is_transformers(part):
                _fixed[part] = {
                    name[len(prefix) :]: found[name] for name in found if name.startswith(prefix)
                }
    return _fixed[model]


def _listed(model: Any, attribute: str) -> re.Pattern[str] | None:
    globs = getattr(model, attribute, None)
    return re.compile("|".join(glob.replace("*", ".*") for glob in globs)) if globs else None


def _keep_for_transformers(kept: Kept, model: Any, prefix: str, floats: dict[str, Weight]) -> None:
    fixed = _fixed_dtypes(model)
    lists = [
        (_listed(model, "_keep_in_fp32_modules"), ("F16",)),
        (_listed(model, "_keep_in_fp32_modules_strict"), _HALVES),
    ]
    for member, weight in floats.items():
        if not member.startswith(prefix):
            continue
        name = _WRAPPING.sub("", member[len(prefix) :])
        if fixed is None:  # a buffer is then left as it is, which loses nothing
            dtype = None if weight.is_parameter else weight.dtype
        else:
            dtype = fixed.get(name)
        if dtype is not None and (own := _name_of(dtype)) in _FLOATS:
            for asked in _FLOATS:
                kept[asked][member] = own
        for pattern, applies in lists:
            for asked in applies if pattern and pattern.search(name) else ():
                kept[asked][member] = "F32"


def _keep_for_peft(kept: Kept, model: Any, floats: dict[str, Weight]) -> None:
    """A PeftModel widens its adapters' own layers. Prompts are made without regard to the base."""
    layers = {
        prefix
        for module, _, prefix in walk(model)
        if derives(type(module), "peft.tuners.tuners_utils", "BaseTunerLayer")
    }
    for member, weight in floats.items():
        parts = member.split(".")
        ends = (i for i in range(len(parts) - 1, 0, -1) if ".".join([*parts[:i], ""]) in layers)
        within = parts[next(ends, len(parts)) :]
        is_shared = parts[0] == "base_model" and len(parts) <= 4 and _is_own(parts[1:], model)
        is_widened = _is_own(within, model) and (weight.is_parameter or len(within) == 2)
        applies: tuple[str, ...] = _HALVES if is_shared or is_widened else ()
        for asked in _FLOATS if parts[0] == "prompt_encoder" else applies:
            kept[asked][member] = "F32"


def _is_own(parts: list[str], model: Any) -> bool:
    """Whether a name is like "lora_A.ADAPTER...", and not of a base's layer or a copy of one."""
    return len(parts) > 1 and parts[1] in model.peft_config and parts[0] not in _LIKE_THE_BASE


def _name_of(dtype: Any) -> str:
    return bytes(c.lib.ckpt_dtype_name(dtype_code(dtype)) or b"").decode()


def _kept(model: Any, weights: dict[str, Weight]) -> Kept:
    floats = {name: w for name, w in weights.items() if _name_of(w.dtype) in _FLOATS}
    kept: Kept = {asked: {} for asked in _FLOATS}
    for module, _, prefix in walk(model):
        if _is_transformers(module):
            _keep_for_transformers(kept, module, prefix, floats)
            break
    if derives(type(model), "peft.peft_model", "PeftModel"):
        _keep_for_peft(kept, model, floats)
    return {
        asked: {name: dtype for name, dtype in each.items() if dtype != asked}
        for asked, each in kept.items()
    }


def describe(model: Any, weights: dict[str, Weight]) -> dict[str, Any]:
    """For a model's node in the notes. Without it, an export goes by the config."""
    try:
        return {"dtypes": _kept(model, weights)}
    except Exception:  # nothing here is worth a save
        return {}
