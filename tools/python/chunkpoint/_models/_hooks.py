"""The parts of a module that have a say in how they are loaded.

Most of a model has none, and its tensors are simply filled in place. The rest is handed a state
dict through PyTorch's own load_state_dict, once, so that its hooks run as they would after
torch.load."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from .._engine._tensors import by_class, copy_into, tensor_sort, torch
from .._state import _composites
from ._modules import submodules, walk

_METHODS = ("state_dict", "_save_to_state_dict", "_load_from_state_dict", "set_extra_state")


@by_class
def _overrides(kind: type) -> bool:
    return any(getattr(kind, name) is not getattr(torch().nn.Module, name) for name in _METHODS)


def _has_say(module: Any) -> bool:
    if _overrides(type(module)) or not vars(module).keys().isdisjoint(_METHODS):
        return True
    tables = ("_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
    # FSDP2's hooks only deal with parameters that were replaced.
    return any(
        not str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp.")
        for table in tables
        for hook in getattr(module, table).values()
    )


def _loads_itself(root: Any) -> bool:
    own = getattr(root.load_state_dict, "__func__", None)
    return own is not torch().nn.Module.load_state_dict


def _is_torchs(function: Any) -> bool:
    function = getattr(function, "hook", function)  # PyTorch wraps a pre-hook
    return str(getattr(getattr(function, "func", function), "__module__", "")).startswith("torch.")


def is_foreign(root: Any) -> bool:
    """Whether code from outside PyTorch makes its state dict, or sees it before it is copied in."""
    return not _is_torchs(root.load_state_dict) or not all(
        _is_torchs(each)
        for module in submodules(root)
        for each in (
            *(getattr(module, name) for name in _METHODS),
            *module._load_state_dict_pre_hooks.values(),
        )
    )


class Part(NamedTuple):
    """A module with all that is inside it, by the prefixes of its keys and of its clean names."""

    module: Any
    raw: str
    clean: str


def outermost(root: Any, also: set[str]) -> list[Part]:
    """The modules that have a say, or whose clean prefixes are among `also`, and are in no
    other."""
    parts: list[Part] = []
    for found in map(Part._make, walk(root)):
        if parts and found.raw.startswith(parts[-1].raw):
            continue
        if _has_say(found.module) or found.clean in also or (not found.raw and _loads_itself(root)):
            parts.append(found)
    return parts


def _skeleton(parts: list[Part]) -> Any:
    """A module with only these parts, each under its own name."""
    if not parts[0].raw:
        return parts[0].module
    root = torch().nn.Module()
    for part in parts:
        *way, name = part.raw[:-1].split(".")
        holder = root
        for each in way:
            if each not in holder._modules:
                holder._modules[each] = torch().nn.Module()
            holder = holder._modules[each]
        holder._modules[name] = part.module
    return root


def hand_over(
    parts: list[Part], values: dict[str, Any], metadata: Any, strict: bool
) -> tuple[list[str], list[str]]:
    """Returns the keys that were missing, and those that were not taken. A module with a
    load_state_dict of its own is left to say so itself, if `strict`."""
    state: Any = OrderedDict(values)
    if metadata is not None:
        state._metadata = metadata
    module = _skeleton(parts)
    lenient = not _loads_itself(module) or (
        not strict and "strict" in inspect.signature(module.load_state_dict).parameters
    )
    result = module.load_state_dict(state, **({"strict": False} if lenient else {}))
    return list(getattr(result, "missing_keys", ())), list(getattr(result, "unexpected_keys", ()))


def _memory(value: Any) -> set[int]:
    return {each.untyped_storage().data_ptr() for each in _dense(value)} - {0}


@contextmanager
def copying_moved(parts: list[Part], own: dict[str, Any]) -> Iterator[None]:
    """For handing the parts their `own` tensors. One that a hook moves to another key is copied,
    or of two that change places, the first would overwrite the second."""
    modules = {
        id(m): m for part in parts if is_foreign(part.module) for m in submodules(part.module)
    }
    memory = set().union(*map(_memory, own.values())) if modules else set()

    def copy_moved(state: dict[str, Any], *_: Any) -> None:
        for key, value in state.items():
            if value is not own.get(key) and not memory.isdisjoint(_memory(value)):
                state[key] = _composites.clone(value)

    with ExitStack() as stack:
        for module in modules.values():
            stack.enter_context(module._register_load_state_dict_pre_hook(copy_moved))
        yield


def _dense(tensor: Any) -> Iterator[Any]:
    """Those whose memory a copy into `tensor` changes."""
    if tensor_sort(type(tensor)) in ("torch", "dtensor", "composite"):
        for _, part in _composites.dense_parts(tensor):
            if not part.is_meta:
                yield part


def backup(parts: list[Part], others: list[Any]) -> Callable[[], None]:
    """Returns a function that undoes a load of these parts, and changes to `others`."""
    modules = [module for part in parts for module in submodules(part.module)]
    attributes = [dict(vars(module)) for module in modules]
    tables = [
        (table, table.copy())
        for module in modules
        for table in vars(module).values()
        if type(table) in (dict, OrderedDict, list, set)
    ]
    held = [each for m in modules for each in (*m._parameters.values(), *m._buffers.values())]
    tensors = list({id(each): each for each in (*held, *others) if each is not None}.values())
    lazy = [(each, type(each), each.data) for each in tensors if _composites.is_lazy(each)]
    copies = [
        (part, part.device, part.detach().as_subclass(torch().Tensor).to("cpu", copy=True))
        for each in tensors
        for part in _dense(each)
    ]

    def undo() -> None:
        for module, old in zip(modules, attributes):
            vars(module).clear()
            vars(module).update(old)
        for table, old in tables:
            table.clear()
            table.extend(old) if type(table) is list else table.update(old)
        for tensor, kind, data in lazy:
            tensor.data, tensor.__class__ = data, kind
        for tensor, device, copy in copies:
            if (tensor.shape, tensor.dtype) != (copy.shape, copy.dtype):
                tensor.data = copy.to(device)
            elif not _composites.same(tensor, copy):
                copy_into(tensor, copy)

    return undo
