"""Objects whose real weights are not the ones that they show. Saved or filled like any other, they
would lose the training without a word."""

from __future__ import annotations

import gc
import sys
from collections import OrderedDict
from collections.abc import Container, Iterable
from typing import Any

from .._engine._tensors import by_class
from .._errors import InvalidError

# By the start of a class's module, and the end of its name or of that of a class above it.
_CLASSES = (
    ("deepspeed.runtime.", ("Engine", "ZeROOptimizer", "DeepSpeedOptimizer"), "DeepSpeed"),
    ("accelerate.utils.deepspeed", ("OptimizerWrapper",), "DeepSpeed"),
    ("fairscale.nn.", ("FullyShardedDataParallel", "FlattenParamsWrapper"), "FairScale"),
    ("colossalai.", ("GeminiDDP", "LowLevelZeroModel", "OptimizerWrapper"), "Colossal-AI"),
    ("megatron.core.", ("MegatronFSDP", "DistributedOptimizer"), "Megatron"),
)
# What libraries attach to a parameter that is only a shell, or only a rounded copy of their own.
_SHELLS = {"ds_id": "DeepSpeed"}
_COPIES = {"_hp_mapping": "DeepSpeed", "main_param": "Megatron"}
_ADVICE = {
    "DeepSpeed": "put the engine itself in the state, and none of its parts",
    "Megatron": "save its sharded_state_dict() through chunkpoint.megatron",
}


def _refusal(what: str, library: str) -> InvalidError:
    advice = _ADVICE.get(
        library, "use that library's own checkpoints, which `chunkpoint import` can store"
    )
    return InvalidError(f"{library} keeps the real weights of {what} elsewhere: {advice}")


@by_class
def _keeper(kind: type) -> str | None:
    for each in kind.__mro__:
        for home, endings, library in _CLASSES:
            if each.__module__.startswith(home) and each.__name__.endswith(endings):
                return library
    return None


def check_classes(kinds: Iterable[type]) -> None:
    for kind in kinds:
        if library := _keeper(kind):
            raise _refusal(f"a {kind.__name__}", library)


def check_modules(modules: list[Any], loading: bool, held: Container[Any]) -> None:
    """A rounded copy is worth saving, but the next step would undo a load into it."""
    signs = {**_SHELLS, **_COPIES} if loading else _SHELLS
    for module in modules:
        for parameter in module._parameters.values():
            if (attached := getattr(parameter, "__dict__", None)) and parameter not in held:
                for sign in signs.keys() & attached.keys():
                    raise _refusal("this module", signs[sign])
        if merged := module.__dict__.get("merged_adapters"):
            raise InvalidError(
                f'the adapter "{merged[0]}" is merged into its base, and would count twice once '
                "loaded: call unmerge_adapter() first, or merge_and_unload() for a merged model"
            )
        if (hook := module.__dict__.get("_hf_hook")) and _offloads(hook):
            raise InvalidError(
                "Accelerate has offloaded this module's weights, so it holds none: "
                'use a device map without "disk", and without "cpu" beside a GPU'
            )


def check_state_dict(container: Any, loading: bool) -> None:
    """Its tensors lack what is attached to their parameters. Those are looked for only behind a
    weight that is empty, or that a load would write into some larger memory."""
    if "deepspeed" not in sys.modules or not isinstance(container, OrderedDict):
        return
    torch = sys.modules["torch"]
    suspects = {
        each.untyped_storage()._cdata
        for name, each in container.items()
        if type(each) is torch.Tensor
        and each.layout is torch.strided
        and str(name).endswith("weight")
        and (each.shape == (0,) or (loading and each.untyped_storage().nbytes() > each.nbytes))
    }
    for each in gc.get_objects() if suspects else ():
        attached = vars(each) if type(each) is torch.nn.Parameter else {}
        is_kept = "ds_id" in attached or "_hp_mapping" in attached
        if is_kept and each.untyped_storage()._cdata in suspects:
            raise _refusal("this state dict", "DeepSpeed")


def check_optimizer(optimizer: Any) -> None:
    """ZeRO-3 lends it parameters only for each step."""
    if "deepspeed" in sys.modules and not any(each["params"] for each in optimizer.param_groups):
        raise _refusal("this optimizer", "DeepSpeed")


def _offloads(hook: Any) -> bool:
    return any(getattr(each, "offload", False) for each in getattr(hook, "hooks", [hook]))
