"""Makes new objects from a checkpoint's nodes.

Nothing is read while planning. Each method returns a function that gives the finished object once
the transfer has run."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from . import _files, _optimizers, _rng, _tensors, _tree, _values
from . import _library as c
from ._errors import InvalidError, label
from ._markers import role
from ._selection import Selection
from ._tensors import family
from ._ties import Target
from ._transfer import Transfer
from ._tree import Ref, join

Pending = Callable[[], Any]


class Build:
    def __init__(self, selection: Selection, allow_pickle: bool, as_numpy: bool = False) -> None:
        self.selection = selection
        self.transfer = Transfer()
        self.problems: list[str] = []
        self.used: set[str] = set()
        self._allow_pickle = allow_pickle
        self._as_numpy = as_numpy
        self._locator = _tensors.Locator()

    def whole(self, root: Ref) -> Pending:
        """The tree that was saved, or with `rename` a flat dict of its leaves."""
        index = self.selection.index(root)
        if not self.selection.renames:
            return self.build("", root)
        leaves = {name: self.build(name, ref) for name, ref in index.items() if ref.is_leaf}
        return lambda: {name: pending() for name, pending in leaves.items()}

    def mark_used(self, ref: Ref) -> None:
        self.used.add(ref.name)

    def load_into(self, path: str, tensor: Any, ref: Ref) -> None:
        """Fills a tensor of any sort, or notes why it does not fit."""
        self.mark_used(ref)
        if ref.type not in _tree.TENSORS:
            self.problems.append(f"{label(path)} is a tensor, but was not saved as one")
            return
        entry = ref.stored.entry(c.TENSOR, ref.name, ref.rank)
        for local, geometry in self._locator.parts(tensor, family(type(tensor))):
            if geometry.shape != entry.shape:
                self.problems.append(
                    f"{label(path)} was saved with the shape {list(entry.shape)}, "
                    f"not {list(geometry.shape)}"
                )
                return
            self._read_part(Target(path, ref.stored, entry, local, geometry))

    def _read_part(self, part: Target) -> None:
        self.transfer.tensor(part.stored, part.entry, part.local, part.geometry)

    def value(self, ref: Ref, rank: int | None = None) -> Pending:
        """What a node's blob decodes to."""
        self.mark_used(ref)
        entry = ref.stored.entry(c.BLOB, ref.name, ref.rank if rank is None else rank)
        return self.transfer.value(ref.stored, entry, partial(_values.from_blob, path=ref.name))

    def build(self, path: str, ref: Ref, like: Any = None, device: Any = None) -> Pending:
        """`like` is what the receiver holds there now, which says where tensors should live."""
        ref = ref.unwrapped()
        kind = ref.type
        if not ref.is_leaf:
            return self._container(path, ref, like, device)
        self.mark_used(ref)
        if kind in _tree.TENSORS:
            return self._tensor(path, ref, like.device if _is_torch(like) else device)
        if kind == "value":
            return self.value(ref)
        if kind == "generator":
            state = self.value(ref)
            return lambda: _rng.make(state())
        if kind == "rng":
            world = range(ref.stored.info.world_size)
            ranks = [rank for rank in world if (c.BLOB, ref.name, rank) in ref.stored.entries]
            return _listed([self.value(ref, rank) for rank in ranks])
        if kind == "per_rank":
            roots = _tree.read_rank_roots(ref, _tree.holders(ref))
            return _listed([self.build(path, root) for root in roots])
        return self._raw(ref)

    def _raw(self, ref: Ref) -> Pending:
        def read(kind: int, name: str, decode: Callable[[bytearray], Any] = bytes) -> Pending:
            return self.transfer.value(ref.stored, ref.stored.entry(kind, name, ref.rank), decode)

        if ref.type == "bytes":
            return read(ref.get("kind"), ref.name)
        if ref.type in ("files", "tokenizer"):
            folder = _files.entry_name(ref.name, "")
            held = (
                e for e in ref.stored.entries.values() if (e.kind, e.rank) == (c.FILE, ref.rank)
            )
            names = ref.get(
                "names", [e.name[len(folder) :] for e in held if e.name.startswith(folder)]
            )
            files = {name: read(c.FILE, folder + name) for name in names}
            return lambda: {name: data() for name, data in files.items()}
        if ref.type != "pickle":
            raise InvalidError(f"{label(ref.name)} needs a newer release of Chunkpoint")
        if not self._allow_pickle:
            raise InvalidError(
                f"{label(ref.name)} was pickled, and unpickling can run any code: "
                "if you trust the store, open the run with allow_pickle=True"
            )
        return read(c.BLOB, ref.name, partial(_values.unpickle, path=ref.name))

    def _tensor(self, path: str, ref: Ref, device: Any) -> Pending:
        entry = ref.stored.entry(c.TENSOR, ref.name, ref.rank)
        try:
            if ref.type == "array" or self._as_numpy or not _tensors.has_torch():
                tensor = np.empty(entry.shape, _tensors.numpy_dtype(entry.dtype))
            else:
                dtype = _tensors.torch_dtype(entry.dtype)
                tensor = _tensors.torch().empty(entry.shape, dtype=dtype, device=device or "cpu")
        except InvalidError as cause:
            raise InvalidError(f"{label(path)}: {cause}") from None
        self.load_into(path, tensor, ref)
        return lambda: tensor

    def _container(self, path: str, ref: Ref, like: Any, device: Any) -> Pending:
        made = {"type": "dict"} if ref.type in ("module", "optimizer") else ref.node
        is_mapping = made["type"] in _values.MAPPINGS.values()
        present: dict[str, Any] = {}
        if role(type(like)) == "container":
            pairs = like.items() if type(like) in _values.MAPPINGS else enumerate(like)
            present = {str(key): value for key, value in pairs}
        items = []
        for name, child in ref.children().items():
            # Where the ranks saved different parts, each takes the part that it has now.
            another_ranks = ref.get("uneven") and is_mapping and present and name not in present
            if self.selection.enters(child.name) and not another_ranks:
                key = _values.decode(ref.get("keys", {}).get(name, name))
                items.append((key, self.build(join(path, name), child, present.get(name), device)))

        also: Pending = self.value(ref) if ref.get("also") and is_mapping and not present else dict

        def finished() -> Any:
            members = [(key, item()) if is_mapping else item() for key, item in items]
            plain = also()  # what the ranks that had no tensors here saved in its place
            if isinstance(plain, dict):
                members = [*plain.items(), *members]
            built = _values.make_container(made, members)
            return _optimizers.as_dict(ref, built) if ref.type == "optimizer" else built

        return finished


def _is_torch(value: Any) -> bool:
    return family(type(value)) == "torch"


def _listed(items: list[Pending]) -> Pending:
    return lambda: [item() for item in items]
