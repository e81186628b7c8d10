"""A checkpoint as the state that PyTorch's own formats hold, with tensors whose data is read only
as it is written."""

from __future__ import annotations

import ctypes
import pickle
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._engine import _geometry, _tensors
from .._engine import _library as c
from .._engine._handles import Entry, Stored
from .._engine._library import check, lib
from .._engine._tensors import torch
from .._engine._transfer import Transfer
from .._errors import InvalidError, MismatchError, NotFoundError, some
from .._load._build import Build, Pending
from .._models import _bases, _notes
from .._state import _classes, _containers, _values, _versions
from .._state._classes import Call
from .._state._selection import Selection, stripped
from .._state._tree import Node, join
from . import _average
from ._torch_values import Exact, plain

WAVE_BYTES = 64 << 20  # small tensors are read together, up to this much
_CONTAINERS = (dict, list, tuple)


class Origin(NamedTuple):
    """A tensor is its entries laid end to end, rounded to each of `dtypes` in turn. One with a
    `mean` is that instead, in the last of them."""

    stored: Stored
    entries: Sequence[Entry]
    dtypes: Sequence[int]
    mean: _average.Mean | None = None

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.entries)


class State(Build):
    """Its tensors are address space that is never touched, and so take no memory. `read` gives
    their values. `casts` is a ckpt_casts and `average` a ckpt_average, or None. With `bases`,
    partial modules are made whole.

    `for_dcp` keys optimizers as torch.distributed.checkpoint's get_state_dict does, and not by
    position."""

    def __init__(
        self,
        selection: Selection,
        casts: Any,
        average: Any,
        for_dcp: bool,
        bases: Iterable[Stored] | None,
    ) -> None:
        super().__init__(selection, allow_pickle=False)
        self.origins: dict[int, tuple[Any, Origin]] = {}
        self.was_stripped = False
        self._casts, self._for_dcp, self._bases = casts, for_dcp, bases
        self._average = average
        self._modules: list[str] = []
        self._ties: dict[str, str] = {}
        self._made: dict[Any, Pending] = {}
        self._moves: list[tuple[str, str]] = []  # of names, by stripping
        self._is_exact = self._is_opaque = False  # of the part that is being built

    def make(self, root: Node, strip: str, is_exact: bool) -> Any:
        self._ties, self._is_exact = root.get("ties", {}), is_exact
        modules = [node for node in root.walk() if node.type == "module"]
        self._modules = [node.name for node in modules]
        names = [node.name for node in root.walk()]
        names += [join(node.name, name) for node in modules for name in self._left_out(node)]
        for prefix in map(Selection, self.selection.only or ()):
            if not any(map(prefix.takes, names)):
                prefix.index(root)  # fails, and says what there is
        with _classes.only_to_pickle():
            pending = self.build("", root)
            self.transfer.read_values()
            state = plain(pending(), is_exact)
        if not strip:
            return state
        pairs = list(self._stripped(state, "", strip))
        if len(dict(pairs)) != len(pairs):
            raise InvalidError(f"stripping {strip!r} gives two parts of the state one name")
        metadata = _versions.renamed(_versions.stored(root.walk()), self._moves)
        made = {"type": "OrderedDict", "metadata": metadata} if metadata else {"type": "dict"}
        return _values.make_container(made, dict(pairs))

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
                continue
            if isinstance(item, torch().Tensor):
                self._moves.append((name, rest))
            yield key if path and rest == str(key) else rest, item

    def build(self, path: str, node: Node, like: Any = None, device: Any = None) -> Pending:
        if (inner := node.unwrapped()).type == "pickle":
            # The export runs none of its code: the file holds a call that unpickles it.
            entry = inner.stored.entry(c.BLOB, inner.name, inner.rank)
            return self.transfer.value(
                inner.stored, entry, lambda b: Call(pickle.loads, (bytes(b),))
            )
        outer = self._is_exact, self._is_opaque
        is_typed = inner.get("class") is not None
        self._is_exact |= is_typed or node.type in ("object", "module", "optimizer")
        # DCP's writer does not reach the tensors inside such a container.
        self._is_opaque |= self._for_dcp and self._is_exact and not _is_traversed(inner)
        self._is_opaque |= inner.get("class") == "torch:ScriptObject"  # packing reads the values
        try:
            pending = self._node(path, node)
        finally:
            is_root = self._is_exact and not outer[0]
            self._is_exact, self._is_opaque = outer
        return (lambda: Exact(pending())) if is_root else pending

    def _node(self, path: str, node: Node) -> Pending:
        pending = super().build(path, node)
        if node.type == "optimizer":
            return lambda: self._optimizer(pending())
        if not (frozen := self._frozen(node)):
            return pending

        def whole() -> Any:
            saved = pending()
            return _containers.with_members(saved, {**{n: f() for n, f in frozen.items()}, **saved})

        return whole

    def _left_out(self, node: Node) -> dict[str, Any]:
        return _notes.left_out(node) if self._bases is not None and node.get("partial") else {}

    def _frozen(self, node: Node) -> dict[str, Pending]:
        notes = self._left_out(node)
        wanted = [name for name in notes if self.selection.takes(join(node.name, name))]
        if not wanted or self._bases is None:
            return {}
        models, prefix = _notes.read(node.stored).get("models", {}), join(node.name, "")
        found = {}
        for name, origin in _bases.find(self._bases, models, prefix, notes):
            found[name] = origin
            if len(found) >= len(wanted) and found.keys() >= set(wanted):
                break
        if lacking := [prefix + name for name in wanted if name not in found]:
            raise NotFoundError(f"no base of {node.stored.label} has {some(lacking)}")
        return {name: self._from_base(prefix + name, found[name], notes[name]) for name in wanted}

    def _from_base(self, name: str, found: _bases.Origin, note: dict[str, Any]) -> Pending:
        if found.misfit:
            raise MismatchError(found.misfit)
        steps = ((note.get("base") or {}).get("via"), note["dtype"])
        dtypes = [lib.ckpt_dtype_parse(each.encode()) for each in steps if each]
        shape = found.entries[0].shape if len(found.entries) == 1 else note["shape"]
        key = (found.stored, found.entries[0].name, *dtypes) if note.get("tied") else name
        mean = _average.find(self._average, name, c.SHARED)
        return self._stand_in(key, name, Origin(found.stored, found.entries, dtypes, mean), shape)

    def _tensor(self, path: str, node: Node, device: Any) -> Pending:
        entry = node.stored.entry(c.TENSOR, node.name, node.rank)
        mean = _average.find(self._average, entry.name, entry.rank)
        if node.type == "array" and self._is_exact:  # no stand-in can pass for an array
            if mean:
                array = np.empty(entry.shape, _tensors.numpy_dtype(entry.dtype))
                mean.read(array.ctypes.data, entry.dtype)
                return lambda: array
            with self.transfer.early():
                return super()._tensor(path, node, None)
        key = (self._ties.get(node.name, node.name), node.rank)
        return self._stand_in(
            key, node.name, Origin(node.stored, [entry], [entry.dtype], mean), entry.shape
        )

    def composite(self, path: str, node: Node, device: Any, box: Any = None) -> Pending:
        key = (self._ties.get(node.name, node.name), node.rank)
        if key not in self._made:
            outer = self._is_opaque
            # Only a subclass is put together without a look at its parts' values.
            self._is_opaque |= self._for_dcp or node.json["form"]["sort"] != "subclass"
            self._made[key] = super().composite(path, node, device, box)
            self._is_opaque = outer
        return self._made[key]

    def _part(self, node: Node, device: Any) -> Pending:
        return self._tensor(node.name, node, device)

    def _stand_in(self, key: Any, name: str, origin: Origin, shape: Sequence[int]) -> Pending:
        if key in self._made:
            return self._made[key]
        written = ctypes.c_uint(origin.dtypes[-1])
        if self._casts:
            facts = c.text(name, "a name"), origin.dtypes[-1], len(shape)
            check(lib.ckpt_casts_choose(ctypes.byref(written), self._casts, *facts))
        origin = origin._replace(dtypes=[*origin.dtypes, written.value])
        if self._is_opaque:
            with self.transfer.early():
                self._made[key] = self.transfer.once_read(_planned(self.transfer, origin, shape))
        else:
            tensor = _empty(shape, written.value)
            self.origins[storage_key(tensor)] = (tensor, origin)
            self._made[key] = lambda: tensor
        return self._made[key]

    def _optimizer(self, built: dict[str, Any]) -> dict[str, Any]:
        if "param_groups" not in built:  # `only` took a part of it
            return built
        names = [name for group in built["param_groups"] for name in group["params"]]
        keys: dict[str, Any] = {name: position for position, name in enumerate(names)}
        if self._for_dcp:
            # A save knows a tied parameter by its least name, and PyTorch by its first.
            firsts = [self._ties.get(name, name) for name in names]
            homes = [f"{m}." for m in self._modules if all(n.startswith(f"{m}.") for n in firsts)]
            home = max(homes, key=len, default="")
            keys = {name: first.removeprefix(home) for name, first in zip(names, firsts)}
        return {
            **built,
            "state": {keys.get(name, name): own for name, own in built.get("state", {}).items()},
            "param_groups": [
                {**group, "params": [keys[name] for name in group["params"]]}
                for group in built["param_groups"]
            ],
        }

    def read(self, keys: Sequence[int]) -> Iterator[Any]:
        """The tensors of these storage keys, a wave at a time."""
        transfer, wave, size = Transfer(), deque[Any](), 0
        for index, key in enumerate(keys, 1):
            like, origin = self.origins[key]
            wave.append(_planned(transfer, origin, like.shape))
            size += origin.size
            if size >= WAVE_BYTES or index == len(keys):
                transfer.read_data()
                transfer, size = Transfer(), 0
                while wave:
                    yield wave.popleft()()


def _is_traversed(node: Node) -> bool:
    kinds = ("module", "optimizer", "dict", "OrderedDict", "Counter", "list", "tuple")
    return node.is_leaf or (node.type in kinds and node.get("class") is None)


def _planned(transfer: Transfer, origin: Origin, shape: Sequence[int]) -> Pending:
    if mean := origin.mean:

        def averaged() -> Any:
            tensor = _empty(shape, origin.dtypes[-1])
            mean.read(tensor.data_ptr(), origin.dtypes[-1])
            return tensor

        return averaged
    parts = [_empty(entry.shape, entry.dtype) for entry in origin.entries]
    for entry, part in zip(origin.entries, parts):
        transfer.tensor(origin.stored, entry, part, _geometry.whole(entry.shape))

    def finished() -> Any:
        tensor = parts[0] if len(parts) == 1 else torch().cat([each.view(-1) for each in parts])
        for dtype in origin.dtypes:
            tensor = _cast(tensor, _tensors.torch_dtype(dtype))
        return tensor.view(shape) if len(parts) > 1 else tensor

    return finished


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
