"""A checkpoint as the state that PyTorch's own formats hold: containers, plain values that its
weights_only loader takes, and tensors whose data is read only as it is written."""

from __future__ import annotations

import argparse
import ctypes
import io
import pickle
import random
import types
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import _geometry, _rng, _tensors
from . import _library as c
from ._build import Build, Pending
from ._engine import Entry, Stored
from ._errors import InvalidError
from ._library import check, lib
from ._selection import Selection, stripped
from ._tensors import torch
from ._transfer import Transfer
from ._tree import Ref, join

WAVE_BYTES = 64 << 20  # small tensors are read together, up to this much
_CONTAINERS = (dict, list, tuple)


class Origin(NamedTuple):
    stored: Stored
    entry: Entry
    dtype: int  # in the state that was saved, which a base's may differ from


class _Pickled:
    """Is written as a call that unpickles its bytes, so the export runs none of their code."""

    def __init__(self, blob: bytearray) -> None:
        self._blob = bytes(blob)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._blob,)


class State(Build):
    """Its tensors are address space that is never touched, and so take no memory. `read` gives
    their values. With `by_name`, optimizers are keyed as torch.distributed.checkpoint's
    get_state_dict keys them, and else by position. `casts` is a ckpt_casts, or None."""

    def __init__(self, selection: Selection, casts: Any, by_name: bool) -> None:
        super().__init__(selection, allow_pickle=False)
        self.origins: dict[int, tuple[Any, Origin]] = {}
        self.was_stripped = False
        self.pickled: list[str] = []
        self.frozen: dict[str, dict[str, tuple[Ref, int]]] = {}  # by module, with their dtypes
        self._casts, self._by_name = casts, by_name
        self._modules: list[str] = []
        self._ties: dict[str, str] = {}
        self._made: dict[tuple[str, int], Any] = {}

    def make(self, root: Ref, strip: str) -> Any:
        self._ties = root.get("ties", {})
        self._modules = [ref.name for ref in root.walk() if ref.type == "module"]
        names = [ref.name for ref in root.walk()]
        names += [join(module, name) for module in self.frozen for name in self.frozen[module]]
        for prefix in map(Selection, self.selection.only or ()):
            if not any(map(prefix.takes, names)):
                prefix.index(root)  # fails, and says what there is
        pending = self.build("", root)
        self.transfer.read_values()
        state = _plain(pending())
        if not strip:
            return state
        pairs = list(self._stripped(state, "", strip))
        if len(dict(pairs)) != len(pairs):
            raise InvalidError(f"stripping {strip!r} gives two parts of the state one name")
        return dict(pairs)

    def _stripped(self, value: Any, path: str, prefix: str) -> Iterator[tuple[Any, Any]]:
        """What is under the prefix comes to the top. The rest keeps its whole name."""
        if not isinstance(value, _CONTAINERS):
            raise InvalidError(f"stripping {prefix!r} leaves {path!r} without a name")
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            name = join(path, str(key))
            rest = stripped(name, prefix)
            self.was_stripped |= rest != name
            is_on_the_way = isinstance(item, _CONTAINERS) and prefix.startswith(f"{name}.")
            if is_on_the_way or (name and not rest):
                yield from self._stripped(item, name, prefix)
            else:
                yield key if path and rest == str(key) else rest, item

    def build(self, path: str, ref: Ref, like: Any = None, device: Any = None) -> Pending:
        if (inner := ref.unwrapped()).type == "pickle":
            self.pickled.append(path)
            entry = inner.stored.entry(c.BLOB, inner.name, inner.rank)
            return self.transfer.value(inner.stored, entry, _Pickled)
        pending = super().build(path, ref)
        if ref.type == "optimizer":
            return lambda: self._optimizer(pending())
        if ref.type != "module" or ref.name not in self.frozen:
            return pending
        frozen = {
            name: self._stand_in(join(ref.name, name), found, dtype)
            for name, (found, dtype) in self.frozen[ref.name].items()
            if self.selection.takes(join(ref.name, name))
        }
        return lambda: {**frozen, **pending()}

    def _tensor(self, path: str, ref: Ref, device: Any) -> Pending:
        key = (self._ties.get(ref.name, ref.name), ref.rank)
        if key not in self._made:
            dtype = ref.stored.entry(c.TENSOR, ref.name, ref.rank).dtype
            self._made[key] = self._stand_in(ref.name, ref, dtype)
        return lambda: self._made[key]

    def _stand_in(self, name: str, ref: Ref, dtype: int) -> Any:
        entry = ref.stored.entry(c.TENSOR, ref.name, ref.rank)
        written = ctypes.c_uint(dtype)
        if self._casts:
            tensor_facts = c.text(name, "a name"), dtype, len(entry.shape)
            check(lib.ckpt_casts_choose(ctypes.byref(written), self._casts, *tensor_facts))
        tensor = _empty(entry.shape, written.value)
        self.origins[storage_key(tensor)] = (tensor, Origin(ref.stored, entry, dtype))
        return tensor

    def _optimizer(self, built: dict[str, Any]) -> dict[str, Any]:
        if "param_groups" not in built:  # `only` took a part of it
            return built
        names = [name for group in built["param_groups"] for name in group["params"]]
        keys: dict[str, Any] = {name: position for position, name in enumerate(names)}
        if self._by_name:
            # A save knows a tied parameter by its least name, and PyTorch by its first.
            firsts = [self._ties.get(name, name) for name in names]
            homes = [f"{m}." for m in self._modules if all(n.startswith(f"{m}.") for n in firsts)]
            home = max(homes, key=len, default="")
            keys = {name: first.removeprefix(home) for name, first in zip(names, firsts)}
        extra = built.get("extra", {})
        states = {keys[name]: state for name, state in built.get("state", {}).items()}
        return {
            **extra,
            "state": {**extra.get("state", {}), **states},
            "param_groups": [
                {**group, "params": [keys[name] for name in group["params"]]}
                for group in built["param_groups"]
            ],
        }

    def read(self, keys: Sequence[int]) -> Iterator[Any]:
        """The tensors of these storage keys, a wave at a time."""
        transfer, wave, size = Transfer(), deque[Any](), 0
        for index, key in enumerate(keys, 1):
            like, (stored, entry, dtype) = self.origins[key]
            wave.append((_empty(entry.shape, dtype), like.dtype))
            transfer.tensor(stored, entry, wave[-1][0], _geometry.whole(entry.shape))
            size += entry.size
            if size >= WAVE_BYTES or index == len(keys):
                transfer.read_data()
                transfer, size = Transfer(), 0
                while wave:
                    yield _cast(*wave.popleft())


def _empty(shape: Sequence[int], dtype: int) -> Any:
    return torch().empty(shape, dtype=_tensors.torch_dtype(dtype), device="cpu")


def _cast(tensor: Any, dtype: Any) -> Any:
    """By the engine, since PyTorch may round a float64 twice."""
    if tensor.dtype == dtype:
        return tensor
    cast = torch().empty_like(tensor, dtype=dtype)
    to, stored = _tensors.dtype_code(dtype), _tensors.dtype_code(tensor.dtype)
    check(lib.ckpt_cast(cast.data_ptr(), to, tensor.data_ptr(), stored, tensor.numel()))
    return cast


def storage_key(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


def _plain(value: Any) -> Any:
    """The nearest value that torch.load takes with weights_only."""
    kind = type(value)
    if kind is bytes and not value:  # pickled as a call of bytes(), which the loader refuses
        return bytearray()
    if value is None or kind in (bool, int, float, complex, str, bytes, bytearray, _Pickled):
        return value
    if isinstance(value, (torch().Tensor, torch().dtype, torch().device, torch().Size)):
        return value
    if isinstance(value, (argparse.Namespace, types.SimpleNamespace)):
        return _plain(vars(value))
    if isinstance(value, dict):
        items = {_plain(key): _plain(item) for key, item in value.items()}
        return kind(items) if kind in (OrderedDict, Counter) else items
    if isinstance(value, (list, tuple, set, frozenset, deque, range)):
        made: Any = set if kind is set else tuple if kind in (tuple, frozenset) else list
        return made(map(_plain, value))
    if isinstance(value, (np.ndarray, np.generic)):
        return _plain(value.tolist())
    if isinstance(value, io.BytesIO):
        return _plain(value.getvalue())
    if isinstance(value, (torch().Generator, random.Random)):
        return value.get_state() if isinstance(value, torch().Generator) else value.getstate()
    if _rng.sort_of(kind):
        return _plain(_rng.get_state(value))
    return str(value)  # paths, dates, decimals and the like
