"""Random training jobs, made of the parts in zoo_modules, zoo_training and zoo_configs."""

import dataclasses
import enum
import hashlib
import random
from collections import OrderedDict
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from omegaconf import Container, OmegaConf
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim import swa_utils
from torchdata.stateful_dataloader import StatefulDataLoader
from zoo_configs import CONFIGS
from zoo_modules import MODULES, WIDTH, Block, linear
from zoo_training import OPTIMIZERS, SCHEDULERS, SPARSE_OPTIMIZERS, make_optimizer, takes

SAVED_STEP = 2
WRAPPERS = {
    "none": lambda module: module,
    "compile": lambda module: torch.compile(module, backend="eager"),
    "DataParallel": nn.DataParallel,
    "checkpointing": checkpoint_wrapper,
}
EXTRAS = ["SWA", "EMA", "scaler", "loader", "generators", "teacher in a dataclass"]
_PER_JOB = 3  # modules
# The first so many seeds take turns at the parts, and between them have every one.
COVERING = max(-(-len(MODULES) // _PER_JOB), len(OPTIMIZERS), len(SCHEDULERS), len(CONFIGS))


class Recipe(NamedTuple):
    seed: int
    modules: list
    wrappers: list  # of the whole model, and of its last layers
    optimizer: str
    scheduler: str
    configs: list
    extras: list


def recipe(seed):
    draw = random.Random(seed)

    def choose(parts, count=1):
        names = list(parts)
        if seed < COVERING:
            return [names[(seed + COVERING * i) % len(names)] for i in range(count)]
        return draw.sample(names, count)

    wrappers = [*choose(WRAPPERS), draw.choice(list(WRAPPERS))]
    extras = sorted({*choose(EXTRAS), draw.choice(EXTRAS)})
    single = choose(OPTIMIZERS) + choose(SCHEDULERS)
    return Recipe(seed, choose(MODULES, _PER_JOB), wrappers, *single, choose(CONFIGS, 2), extras)


@dataclasses.dataclass
class Teacher:
    model: nn.Module
    temperature: float


class Job:
    """`variant` 0 is the job that saves. Any other starts from other values, as a new process
    would. `state` is what a user would hand to Chunkpoint."""

    def __init__(self, recipe, variant, on_meta=False):
        self.recipe, self._is_saving = recipe, variant == 0
        torch.manual_seed(recipe.seed * 100 + variant * 10)
        draw = random.Random(recipe.seed)
        self.model = self._model(on_meta)
        self.optimizers = self._optimizers(draw)
        self.scheduler = SCHEDULERS[recipe.scheduler](self.optimizers[0])
        self.state = {"model": self.model, "sched": self.scheduler}
        self.state.update((f"optim{i}", each) for i, each in enumerate(self.optimizers))
        number = 3 if self._is_saving else variant - 1
        self.state.update((f"config{i}", CONFIGS[n](number)) for i, n in enumerate(recipe.configs))
        self._add_extras(variant)
        self._batches = None

    def _model(self, on_meta):
        blocks = []
        for name in self.recipe.modules:
            kind = MODULES[name]
            torch.manual_seed(torch.initial_seed() + 1)  # nothing is drawn on the meta device
            with torch.device("meta") if on_meta and kind.on_meta else nullcontext():
                blocks.append(kind.build(self._is_saving) if kind.changes else kind.build())
        with torch.device("meta") if on_meta else nullcontext():
            first, last = Block(linear()), Block(linear())
        outer, inner = self.recipe.wrappers
        pairs = zip(self.recipe.modules, blocks, strict=True)
        self._copied = nn.Sequential(first, *(each for n, each in pairs if MODULES[n].copies))
        # Checkpointing runs a forward pass twice, which only a module without state allows.
        tail = (
            nn.Sequential(last) if inner == "checkpointing" else nn.Sequential(blocks.pop(), last)
        )
        model = nn.Sequential(first, *blocks, WRAPPERS[inner](tail))
        if outer == "checkpointing":
            model[0] = checkpoint_wrapper(first)
            return model
        return WRAPPERS[outer](model)

    def _optimizers(self, draw):
        name = self.recipe.optimizer
        sparse = [m.weight for m in self.model.modules() if getattr(m, "sparse", None) is True]
        dense = [
            (key, parameter)
            for key, parameter in self.model.named_parameters()
            if parameter.requires_grad and all(parameter is not each for each in sparse)
        ]
        optimizers = [make_optimizer(name, [p for p in dense if takes(name, p[1])], draw)]
        if rest := [parameter for _, parameter in dense if not takes(name, parameter)]:
            optimizers.append(torch.optim.AdamW(rest))
        if sparse:
            optimizers.append(draw.choice(SPARSE_OPTIMIZERS)(sparse, lr=0.01))
        return optimizers

    def _add_extras(self, variant):
        state, extras = self.state, self.recipe.extras
        if "SWA" in extras:
            state["swa"] = swa_utils.AveragedModel(self._copied)
        if "EMA" in extras:
            decay = swa_utils.get_ema_multi_avg_fn(0.5)
            state["ema"] = swa_utils.AveragedModel(self._copied, multi_avg_fn=decay)
        if "scaler" in extras:
            state["scaler"] = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=3)
        if "loader" in extras:
            order = torch.Generator().manual_seed(1)
            state["loader"] = StatefulDataLoader(range(40), 4, shuffle=True, generator=order)
        if "generators" in extras:
            state["torch_rng"] = torch.Generator().manual_seed(variant)
            state["python_rng"] = random.Random(variant)
        if "teacher in a dataclass" in extras:
            state["teacher"] = Teacher(nn.Sequential(linear(), nn.BatchNorm1d(WIDTH)), variant + 1)

    def batch(self, step):
        state = self.state
        torch.manual_seed(step)
        x = torch.randn(4, WIDTH)
        if "loader" in state:
            self._batches = self._batches or iter(state["loader"])
            x += next(self._batches)[:, None] / 40
        if "torch_rng" in state:
            x += torch.rand(WIDTH, generator=state["torch_rng"]) * state["python_rng"].random()
        if "teacher" in state:
            x += state["teacher"].model(x).detach() / state["teacher"].temperature
        torch.manual_seed(step)
        return x

    def step(self, step, optimizers=None):
        """`optimizers` are a trainer's wrappers of its own."""
        x, scaler, losses = self.batch(step), self.state.get("scaler"), []

        @torch.enable_grad()
        def closure():
            self.model.zero_grad()
            losses.append(self.model(x).square().mean())
            losses[-1].backward()
            return losses[-1]

        first, *others = optimizers or self.optimizers
        self.model.train()
        first.step(closure=closure)
        for each in others:
            each.step()
        is_plateau = isinstance(self.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
        self.scheduler.step(*[losses[0].item()] * is_plateau)
        if scaler:
            probe = nn.Parameter(torch.ones(()))
            scaler.scale(probe).backward()
            losses.append(probe.grad.clone())
            scaler.step(torch.optim.SGD([probe]))
            scaler.update()
        for name in self.state.keys() & {"swa", "ema"}:
            self.state[name].update_parameters(self._copied)
        return [each.detach() for each in losses]

    def trained(self):
        for step in range(SAVED_STEP):
            self.step(step)
        return self

    def outputs(self):
        torch.manual_seed(0)
        with torch.no_grad():
            return self.model.eval()(torch.randn(4, WIDTH))

    def future(self):
        """All that shows of its next steps, by name."""
        losses = [self.step(SAVED_STEP + step) for step in range(2)]
        shown = {"losses": losses, "outputs": self.outputs(), **self.state_dicts()}
        shown["shared"] = [
            [group["lr"] is each.param_groups[0]["lr"] for group in each.param_groups]
            for each in self.optimizers
            if torch.is_tensor(each.param_groups[0]["lr"])
        ]
        return dict(facts(shown))

    def state_dicts(self):
        """What a user would hand to torch.save."""
        return {name: _state_of(value) for name, value in self.state.items()}

    def load_state_dicts(self, saved, casts=True):
        """An optimizer casts its state to its parameters' dtypes, unlike an unbroken run."""
        for name, value in saved.items():
            self.state[name] = own = _loaded(self.state[name], value)
            if not casts and isinstance(own, torch.optim.Optimizer):
                _take_back_casts(own, value["state"])
        return self


def _take_back_casts(optimizer, saved):
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    for position, parameter in enumerate(parameters):
        held = optimizer.state.get(parameter, {})
        for key, value in saved.get(position, {}).items():
            if torch.is_tensor(value) and held[key].dtype != value.dtype:
                held[key] = value


def _state_of(value):
    if isinstance(value, Teacher):
        return Teacher(value.model.state_dict(), value.temperature)
    if isinstance(value, (torch.Generator, random.Random)):
        return value.get_state() if isinstance(value, torch.Generator) else value.getstate()
    return value.state_dict() if hasattr(type(value), "state_dict") else value


def _loaded(own, saved):
    if isinstance(own, Teacher):
        return Teacher(_loaded(own.model, saved.model), saved.temperature)
    if isinstance(own, (torch.Generator, random.Random)):
        saved = _state_of(saved)
        own.set_state(saved) if isinstance(own, torch.Generator) else own.setstate(saved)
    elif hasattr(type(own), "state_dict"):
        own.load_state_dict(saved)
    else:
        return saved
    return own


def _moved(state, moves):
    def renamed(items):
        for old, new in moves:
            items = [(new + k[len(old) :] if k.startswith(old) else k, v) for k, v in items]
        return items

    moved = OrderedDict(renamed(state.items()))
    if hasattr(state, "_metadata"):
        versions = renamed([(key and f"{key}.", own) for key, own in state._metadata.items()])
        moved._metadata = OrderedDict((key[:-1], own) for key, own in versions)
    return moved


def _wrapper_prefixes(model):
    for name, module in model.named_modules():
        prefix = name and f"{name}."
        if isinstance(module, nn.DataParallel):
            yield prefix, f"{prefix}module."
        elif isinstance(module, torch._dynamo.OptimizedModule):
            yield prefix, f"{prefix}_orig_mod."


def with_wrappers(state, model):
    """Chunkpoint leaves the wrappers' prefixes out of a state dict, and PyTorch expects them."""
    return _moved(state, list(_wrapper_prefixes(model)))


def without_wrappers(state, model):
    return _moved(state, [pair[::-1] for pair in _wrapper_prefixes(model)][::-1])


def _tensor_facts(tensor, path):
    if nn.parameter.is_lazy(tensor):
        return
    yield f"{path}:form", (tensor.dtype, tensor.layout, tensor.is_nested or tensor.shape)
    if tensor.is_nested:
        yield from facts(tensor.unbind(), path)
    elif hasattr(tensor, "__tensor_flatten__"):
        names, context = tensor.__tensor_flatten__()
        yield from facts({"context": context, **{n: getattr(tensor, n) for n in names}}, path)
    elif tensor.is_quantized:
        yield from facts([tensor.qscheme(), tensor.int_repr(), tensor.dequantize()], path)
    elif tensor.layout != torch.strided:
        yield from facts(tensor.to_dense(), f"{path}:dense")
    else:
        plain = tensor.detach().as_subclass(torch.Tensor).resolve_conj()
        plain = plain.view(torch.uint8) if plain.itemsize == 1 else plain
        data = plain.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
        yield path, hashlib.sha256(data.numpy()).hexdigest()[:12]


def _config_facts(config, path):
    flags = [OmegaConf.is_struct(config), OmegaConf.is_readonly(config), OmegaConf.get_type(config)]
    both = [OmegaConf.to_container(config, resolve=each) for each in (False, True)]
    nodes = [config._get_node(key) for key in config] if OmegaConf.is_dict(config) else []
    typed = [(type(each), each._metadata.ref_type, each._metadata.optional) for each in nodes]
    yield path, repr([flags, both, typed])


def facts(value, path=""):
    """Pairs of a path and something comparable, which between them pin down types and bits."""
    kind = type(value)
    yield f"{path}:type", torch.Tensor if kind is nn.Parameter else kind
    if isinstance(value, torch.Tensor):
        yield from _tensor_facts(value, path)
    elif isinstance(value, Container):
        yield from _config_facts(value, path)
    elif isinstance(value, torch.ScriptObject):
        yield from facts(value.__getstate__(), path)
    elif isinstance(value, (np.ndarray, set, enum.Enum, type)):
        yield path, repr(sorted(value) if kind is set else value)
    elif isinstance(value, (dict, list, tuple)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from facts(item, f"{path}.{key!r}")
        own = {k: v for k, v in getattr(value, "__dict__", {}).items() if k not in value}
        yield from facts(own, f"{path}:attributes") if own else ()
    elif hasattr(value, "__dict__") or getattr(kind, "__slots__", None):
        slots = [name for each in kind.__mro__ for name in vars(each).get("__slots__", ())]
        fields = {name: getattr(value, name, None) for name in slots if name != "__weakref__"}
        yield from facts({**fields, **getattr(value, "__dict__", {})}, f"{path}:fields")
    else:
        yield path, repr(value)


def assert_same(found, expected, what=""):
    """Both are dicts of facts."""
    keys = [key for key in {**expected, **found} if found.get(key) != expected.get(key)]
    lines = [f"{key}: {found.get(key)}, not {expected.get(key)}" for key in keys[:6]]
    assert not keys, "\n".join([f"{len(keys)} differences {what}", *lines])
