"""A module's tensors under the names that they have without DDP, FSDP or torch.compile.

FSDP1's own state dicts copy every tensor and issue collectives, so its flat parameters are read
directly: each rank holds a range of each original parameter."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from .._engine._geometry import Shape
from .._engine._tensors import Part, by_class, derives, flat_part, tensor_sort, torch
from .._errors import InvalidError
from .._state._composites import is_composite, is_lazy, same
from .._state._shards import Shard
from . import _elsewhere

_WRAPPED = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


class Span(NamedTuple):
    """The range of an original parameter that a flat one holds, from `start` of its `length`."""

    shape: Shape
    first: int
    size: int
    start: int
    length: int

    @staticmethod
    def within(part: Part, tensor: Any, start: int = 0) -> Span:
        """For a flat part that lies at `start` of `tensor`."""
        first, size = part.geometry.flat or (0, 0)
        return Span(part.geometry.shape, first, size, start, math.prod(tensor.shape))

    def of(self, tensor: Any) -> Part:
        """The same range of anything that is laid out like the flat parameter."""
        return flat_part(tensor, self.shape, self.first, self.size, self.start)


# A clean name, its key in the state dict, its value, and if it is a parameter, the object that an
# optimizer would be given, with the span of that object if it is flat.
Member = tuple[str, str, Any, Any, "Span | None"]
# The last three of those for parameters, by their module's id and their name in it.
Replaced = dict[tuple[int, str], tuple[Any, Any, "Span | None"]]


def stepped(shard: Shard) -> tuple[Part, Any, Span]:
    """A shard's part, the tensor that an optimizer would hold for it, and its span of that."""
    part = shard._part()
    if shard.within is None:
        return part, shard.local, Span.within(part, shard.local)
    return part, shard.within, Span.within(part, shard.within, shard._start())


class Weight(NamedTuple):
    """What is known of a member that is a tensor, however it is sharded."""

    shape: Shape
    dtype: Any
    identity: int  # the same for tied members
    is_parameter: bool
    is_trained: bool
    is_dense: bool

    @staticmethod
    def of(member: Member) -> Weight:
        _, _, value, owner, span = member
        whole = () if is_lazy(value) else span.shape if span else value.shape
        shape, dtype = whole, value.local.dtype if span else value.dtype
        known = owner is not None
        identity = id(owner if known and not span else value)
        is_trained = known and owner.requires_grad
        return Weight(tuple(shape), dtype, identity, known, is_trained, not is_composite(value))


@by_class
def _wrapper(kind: type) -> str | None:
    if derives(kind, "torch.nn.parallel", "DistributedDataParallel"):
        return "parallel"
    if derives(kind, "torch.nn", "DataParallel"):
        return "parallel"
    return "fsdp1" if derives(kind, "torch.distributed.fsdp", "FullyShardedDataParallel") else None


def walk(root: Any) -> Iterator[tuple[Any, str, str]]:
    """Every module, with the prefix of its keys and of its clean names."""
    pending = [(root, "", "")]
    while pending:
        module, raw, clean = found = pending.pop()
        yield found
        parallel = _wrapper(type(module)) == "parallel"
        for name, child in reversed(module._modules.items()):
            if child is not None:
                hidden = name in _WRAPPED or (parallel and name == "module")
                pending.append((child, f"{raw}{name}.", clean if hidden else f"{clean}{name}."))


def submodules(root: Any) -> list[Any]:
    """A quicker walk than walk, for the many models that have no wrappers."""
    modules = [root]
    for module in modules:
        if children := module._modules:
            modules += [child for child in children.values() if child is not None]
    return modules


@by_class
def _is_customized(kind: type) -> bool:
    """Whether a class has its own way to save, and is not one of torch.nn's layers."""
    methods = ("state_dict", "_save_to_state_dict")
    homes = (str(getattr(getattr(kind, name), "__module__", "")) for name in methods)
    return not all(home.startswith("torch.nn.modules.") for home in homes)


def key_prefix(raw: str) -> str:
    """Activation checkpointing takes its own prefix off the keys."""
    return raw.replace("_checkpoint_wrapped_module.", "")


def translator(prefixes: dict[str, str]) -> Callable[[str], str]:
    """Replaces the longest of `prefixes`, which must have the empty one, that starts a name."""

    def translate(key: str) -> str:
        end = len(key)
        while end > 0 and key[:end] not in prefixes:
            end = key.rfind(".", 0, end - 1) + 1
        return prefixes[key[:end]] + key[end:]

    return translate


def _cleaner(root: Any) -> Callable[[str], str]:
    prefixes = {}
    for _, raw, clean in walk(root):
        prefixes[raw] = prefixes[key_prefix(raw)] = clean
    return translator(prefixes)


def _is_alias(value: Any, own: Any) -> bool:
    if not {tensor_sort(type(value)), tensor_sort(type(own))} <= {"torch", "composite"}:
        return False
    if is_composite(value) or is_composite(own):
        return same(value, own)
    is_plain = type(own) in (torch().Tensor, torch().nn.Parameter)
    return (
        is_plain and (value.dtype, value.device) == (own.dtype, own.device) and value.is_set_to(own)
    )


class Contents:
    """`members` of a module, and the `state` dict that they are from, unless FSDP1 holds them or
    they are `held` elsewhere, as for Weights. `prepare` is for a load, and is given the modules
    before their tensors are looked at."""

    def __init__(
        self,
        module: Any,
        prepare: Callable[[list[Any]], None] | None = None,
        held: Mapping[Any, Any] | None = None,
    ) -> None:
        self._module = module
        self.state: Any = None
        self.metadata: dict[str, Any] | None = None  # by the modules' clean names
        self.extra: dict[
            str, Any
        ] = {}  # without a state dict, the modules with extra state, by key
        self.hidden: dict[str, Any] = {}  # the parameters that its state dict has no key for
        self.clean: Callable[[str], str] = str  # gives the name of a key
        self.modules = modules = submodules(module)
        self.kinds = kinds = set(map(type, modules))
        loading = prepare is not None
        _elsewhere.check_classes(kinds)
        _elsewhere.check_modules(modules, loading, held or ())
        if prepare:
            prepare(modules)
        wrappers = set(map(_wrapper, kinds)) - {None}
        self.members: list[Member]
        if "fsdp1" in wrappers or held is not None:
            replaced = _flattened(modules, loading) if held is None else _held(modules, held)
            self.members = list(self._direct_members(replaced))
            self.metadata = {name[:-1]: {"version": m._version} for m, _, name in walk(module)}
            return
        wrapped = wrappers or any(not _WRAPPED.isdisjoint(m._modules.keys()) for m in modules)
        self.clean = clean = _cleaner(module) if wrapped else str
        # An ordinary state dict holds the parameters themselves; any other may hold copies.
        if not any(map(_is_customized, kinds)) and not any(m._state_dict_hooks for m in modules):
            self.state = state = module.state_dict(keep_vars=True)
            ids = {id(value) for each in modules for value in each._parameters.values()}
            owners = {key: value for key, value in state.items() if id(value) in ids}
        else:
            self.state = state = module.state_dict()
            pairs = module.named_parameters(remove_duplicate=False)
            named = {clean(key): parameter for key, parameter in pairs}
            owners = {key: named.get(clean(key)) for key in state}
            keyed = set(map(id, owners.values()))
            self.hidden = {name: each for name, each in named.items() if id(each) not in keyed}
            if loading:  # a sparse tensor, for one, is not filled through a detached alias
                named.update((clean(k), b) for k, b in module.named_buffers(remove_duplicate=False))
                for key, value in state.items():
                    if _is_alias(value, own := named.get(clean(key))):
                        state[key] = own
        self.members = [
            (clean(key), key, value, owners.get(key), None) for key, value in state.items()
        ]
        self.metadata = getattr(state, "_metadata", None)
        if wrapped and self.metadata:  # a wrapper's entry gives way to that of the module inside
            pairs = self.metadata.items()
            self.metadata = {clean(name and f"{name}.")[:-1]: own for name, own in pairs}

    def name_parameters(self, names: Names, path: str) -> None:
        prefix = f"{path}." if path else ""
        for name, _, _, owner, span in self.members:
            if owner is not None:
                names.note(owner, prefix + name, span)
        for name, parameter in self.hidden.items():
            names.note_hidden(parameter, prefix + name)

    def _direct_members(self, replaced: Replaced) -> Iterator[Member]:
        by_module: dict[int, list[str]] = {}
        for owner, name in replaced:
            by_module.setdefault(owner, []).append(name)
        base = torch().nn.Module
        for module, _, clean in walk(self._module):
            for name in by_module.get(id(module), ()):
                yield (clean + name, "", *replaced[id(module), name])
            for name, value in module._parameters.items():
                ignored = name != "_flat_param" and (id(module), name) not in replaced
                if value is not None and ignored:
                    yield clean + name, "", value, value, None
            for name, value in module._buffers.items():
                if value is not None and name not in module._non_persistent_buffers_set:
                    yield clean + name, "", value, None, None
            if type(module).get_extra_state is not base.get_extra_state:
                key = clean + "_extra_state"
                self.extra[key] = module
                yield key, key, module.get_extra_state(), None, None


def _held(modules: list[Any], held: Mapping[Any, Any]) -> Replaced:
    found: dict[int, tuple[Any, Any, Span | None]] = {}
    for parameter, own in held.items():
        if type(own) is Shard:
            part, owner, span = stepped(own)
            found[id(parameter)] = (part, parameter if own.within is None else owner, span)
        elif tensor_sort(type(own)):
            found[id(parameter)] = (own, own, None)
        else:
            raise InvalidError(f"Weights holds tensors and Shards, not a {type(own).__name__}")
    return {
        (id(module), name): found[id(parameter)]
        for module in modules
        for name, parameter in module._parameters.items()
        if id(parameter) in found
    }


def _flattened(modules: list[Any], loading: bool) -> Replaced:
    found: Replaced = {}
    for module in modules:
        if _wrapper(type(module)) == "fsdp1" and module._handle is not None:
            if loading:
                _drop_gathered(module)
            found.update(_originals(module._handle.flat_param))
    return found


def _drop_gathered(wrapper: Any) -> None:
    """After a forward pass alone, FSDP keeps gathered parameters, which a load would not reach."""
    handle = wrapper._handle
    has_run = hasattr(handle.flat_param, "_full_param_padded")
    if handle.uses_sharded_strategy and has_run and not handle.needs_unshard():
        torch().distributed.fsdp._runtime_utils._reshard(wrapper, handle, True)


def _originals(flat: Any) -> dict[tuple[int, str], tuple[Part, Any, Span]]:
    """The parameters in a FlatParameter, by their module's id and their name in it."""
    shard = getattr(flat, "_local_shard", flat)
    found = {}
    for index, (name, module, _) in enumerate(flat._param_infos):
        shape, held = tuple(flat._shapes[index]), flat._shard_param_infos[index]
        if flat._param_extensions[index] is not None:
            raise InvalidError("FSDP1 over tensor parallelism is not supported: use fully_shard")
        for axis, stride in enumerate(flat._strides[index]):
            if shape[axis] > 1 and stride != math.prod(shape[axis + 1 :]):
                raise InvalidError(f'FSDP1 holds a "{name}" that is not contiguous')
        first, size = held.intra_param_start_idx or 0, held.numel_in_shard or 0
        span = Span(shape, first, size, held.offset_in_shard or 0, shard.numel())
        if flat._params is None:
            found[id(module), name] = (span.of(shard), flat, span)
        else:
            own = Span(shape, first, size, 0, size)
            found[id(module), name] = (span.of(shard), flat._params[index], own)
    for name, module, _, first_name, first_module, _ in flat._shared_param_infos:
        found[id(module), name] = found[id(first_module), first_name]
    return found


def optimized(optimizers: list[Any]) -> dict[int, bool]:
    """The ids of the optimizers' parameters, and whether each has been stepped."""
    return {
        id(parameter): bool(optimizer.state.get(parameter))
        for optimizer in optimizers
        for group in optimizer.param_groups
        for parameter in group["params"]
    }


def trained(members: list[Member], owned: dict[int, bool]) -> tuple[set[str], bool]:
    """The names of the parameters that are being trained, and whether optimizers decided that."""
    parameters = [(name, owner) for name, _, _, owner, _ in members if owner is not None]
    if not any(id(owner) in owned for _, owner in parameters):
        return {name for name, owner in parameters if owner.requires_grad}, False
    return {
        name
        for name, owner in parameters
        if id(owner) in owned and (owner.requires_grad or owned[id(owner)])
    }, True


class Names:
    """What the state calls each tensor that an optimizer may hold."""

    def __init__(self) -> None:
        self._whole: dict[int, str] = {}
        self._hidden: dict[int, str] = {}
        self._flat: dict[int, dict[int, tuple[str, Span]]] = {}

    def note(self, owner: Any, name: str, span: Span | None = None) -> None:
        """Of a tied tensor's names the least counts, so the order of the state does not matter."""
        if span is None:
            if name < self._whole.setdefault(id(owner), name):
                self._whole[id(owner)] = name
            return
        spans = self._flat.setdefault(id(owner), {})
        if name < spans.setdefault(id(span), (name, span))[0]:
            spans[id(span)] = (name, span)

    def note_hidden(self, parameter: Any, name: str) -> None:
        """Any name under which it is stored goes before this one."""
        self._hidden[id(parameter)] = min(name, self._hidden.get(id(parameter), name))

    def of(self, parameter: Any) -> list[tuple[str, Any]]:
        """Pairs of a name and a span or None. A flat parameter has several, an unknown one none."""
        if id(parameter) in self._flat:
            return list(self._flat[id(parameter)].values())
        name = self._whole.get(id(parameter), self._hidden.get(id(parameter)))
        return [] if name is None else [(name, None)]
