"""Config objects for the differential test. Each is built from a number, which shows in it."""

import argparse
import collections
import dataclasses
import enum
import pathlib
import types
import typing

import attrs
import numpy as np
import peft
import pydantic
import torch
import transformers
from omegaconf import OmegaConf


class Mode(enum.Enum):
    TRAIN = "train"
    TUNE = "tune"


class Level(enum.IntEnum):
    LOW = 0
    HIGH = 1


class Parts(enum.Flag):
    HEAD = 1
    BODY = 2
    TAIL = 4


@dataclasses.dataclass(frozen=True)
class Frozen:
    rate: float
    betas: tuple
    mode: Mode


@dataclasses.dataclass
class Slotted:
    __slots__ = ("count", "scale")
    count: int
    scale: torch.Tensor


@dataclasses.dataclass
class Nested:
    frozen: Frozen
    slotted: Slotted
    history: list
    best: torch.Tensor | None = None


@dataclasses.dataclass
class Schema:
    width: int = 4
    mode: Mode = Mode.TRAIN
    sizes: list[int] = dataclasses.field(default_factory=list)
    home: pathlib.Path = pathlib.Path("runs")
    limit: int | str | None = None
    modes: dict[str, Mode] = dataclasses.field(default_factory=lambda: {"a": Mode.TUNE})
    depth: int = "${width}"
    seed: int = "???"


class Span(typing.NamedTuple):
    first: int
    values: torch.Tensor


Pair = collections.namedtuple("Pair", "left right")


class AttributeDict(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class Registry(collections.OrderedDict):
    def __init__(self, title=""):
        super().__init__()
        self.title = title


@attrs.define
class Defined:
    count: int
    scale: torch.Tensor


@attrs.frozen
class Sealed:
    name: str
    sizes: tuple


class Inner(pydantic.BaseModel, frozen=True):
    depth: int = 1


class Validated(pydantic.BaseModel):
    inner: Inner
    mode: Mode = Mode.TRAIN
    rate: float = 0.5


def _mode(n):
    return list(Mode)[n % 2]


def _scale(n):
    return torch.arange(3.0) + n


def _frozen(n):
    return Frozen(n / 7, (0.9, n), _mode(n))


def _registry(n):
    registry = Registry(f"title {n}")
    registry.update(b=_scale(n), a=n)
    return registry


def _interpolated(n):
    config = OmegaConf.create(
        {"width": n, "net": {"width": "${width}", "sizes": [1, "${width}"]}, "seed": "???"}
    )
    OmegaConf.set_struct(config, True)
    OmegaConf.set_readonly(config.net, True)
    return config


CONFIGS = {
    "frozen dataclass": _frozen,
    "dataclass with slots": lambda n: Slotted(n, _scale(n)),
    "nested dataclasses": lambda n: Nested(_frozen(n), Slotted(n, _scale(n)), [*range(n)]),
    "dataclass that gained a tensor": lambda n: Nested(
        _frozen(n), Slotted(n, _scale(n)), [_scale(i) for i in range(n)], _scale(n) if n else None
    ),
    "enums": lambda n: [_mode(n), Level(n % 2), Parts(n % 8), {_mode(n): n}],
    "namedtuples": lambda n: Pair(Span(n, _scale(n)), Pair(n, "text")),
    "Namespace": lambda n: argparse.Namespace(n=n, mode=_mode(n), dtype=torch.bfloat16),
    "SimpleNamespace": lambda n: types.SimpleNamespace(n=n, scale=_scale(n), array=np.ones(2) * n),
    "dict subclasses": lambda n: [AttributeDict(n=n, scale=_scale(n)), _registry(n)],
    "OmegaConf": _interpolated,
    "part of an OmegaConf": lambda n: _interpolated(n).net,
    "structured OmegaConf": lambda n: OmegaConf.structured(Schema(n, _mode(n), [n, n])),
    "attrs": lambda n: [Defined(n, _scale(n)), Sealed(str(n), (n,))],
    "pydantic": lambda n: Validated(inner=Inner(depth=n), **({"rate": n} if n else {})),
    "transformers config": lambda n: transformers.LlamaConfig(vocab_size=16 + n),
    "generation config": lambda n: transformers.GenerationConfig(max_length=16 + n),
    "PEFT config": lambda n: peft.LoraConfig(r=1 + n, target_modules=["q"], task_type="CAUSAL_LM"),
}
