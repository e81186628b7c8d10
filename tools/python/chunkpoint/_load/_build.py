"""Makes new objects from a checkpoint's nodes.

Nothing is read while planning. Each method returns a function that gives the finished object once
the transfer has run."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .._engine import _files, _tensors
from .._engine import _library as c
from .._engine._geometry import Shape
from .._engine._tensors import tensor_sort
from .._engine._transfer import Transfer
from .._errors import InvalidError, as_errors, label
from .._models import _optimizers
from .._state import _composites, _containers, _labels, _rng, _tree, _values, _versions
from .._state._markers import role
from .._state._selection import Selection
from .._state._tree import Node, join
from . import _recut
from ._ties import Target

Pending = Callable[[], Any]


class Build:
    def __init__(self, selection: Selection, allow_pickle: bool, as_numpy: bool = False) -> None:
        self.selection = selection
        self.transfer = Transfer()
        self.problems: list[str] = []
        self.used: set[str] = set()
        self._allow_pickle = allow_pickle
        self._as_numpy = as_numpy
        self.locator = _tensors.Locator()
        self._shared: dict[str, str] = {}  # the first name of each tensor that has several
        self._built: dict[tuple[str, int], Pending] = {}

    def note_ties(self, root: Node) -> None:
        """What was one tensor is made once, except for a module's weights: a state dict whose
        tensors share memory is one that safetensors refuses."""
        ties = root.get("ties", {})
        modules = [node for node in root.walk() if node.type == "module"] if ties else []
        weights = {each.name for module in modules for each in module.children().values()}
        self._shared = {
            name: first
            for pair in ties.items()
            for name, first in (pair, (pair[1], pair[1]))
            if name not in weights
        }

    def whole(self, root: Node) -> Pending:
        """The tree that was saved, or with `rename` a flat dict of its leaves."""
        index = self.selection.index(root)
        self.note_ties(root)
        if not self.selection.renames:
            return self.build("", root)
        leaves = {name: self.build(name, node) for name, node in index.items() if node.is_leaf}
        names = ((index[name].name, name) for name in leaves)
        metadata = _versions.renamed(_versions.stored(root.walk()), names)
        has_versions = any(own != 1 for own in metadata.values())
        made = {"type": "OrderedDict", "metadata": metadata} if has_versions else {"type": "dict"}
        return lambda: _values.make_container(made, {n: item() for n, item in leaves.items()})

    def mark_used(self, node: Node) -> None:
        self.used.add(node.name)

    def load_dense(self, path: str, tensor: Any, node: Node) -> None:
        """Fills a tensor or its shards, or notes why it does not fit."""
        self.mark_used(node)
        if node.type not in _tree.TENSORS:
            self.problems.append(f"{label(path)} is a tensor, but was not saved as one")
            return
        entry = node.stored.entry(c.TENSOR, node.name, node.rank)
        for local, geometry in self.locator.parts(tensor, tensor_sort(type(tensor))):
            if geometry.shape != entry.shape:
                self.problems.append(
                    f"{label(path)} was saved with the shape {list(entry.shape)}, "
                    f"not {list(geometry.shape)}"
                )
                return
            self._read_part(Target(path, node.stored, entry, local, geometry))

    def _read_part(self, part: Target) -> None:
        self.transfer.tensor(part.stored, part.entry, part.local, part.geometry)

    def value(self, node: Node, rank: int | None = None) -> Pending:
        """What a node's blob decodes to."""
        self.mark_used(node)
        entry = node.stored.entry(c.BLOB, node.name, node.rank if rank is None else rank)
        return self.transfer.value(node.stored, entry, partial(_values.from_blob, path=node.name))

    def build(self, path: str, node: Node, like: Any = None, device: Any = None) -> Pending:
        """`like` is what the receiver holds there now, which says where tensors should live."""
        node = node.unwrapped()
        kind = node.type
        if not node.is_leaf:
            return self._container(path, node, like, device)
        self.mark_used(node)
        if kind in _tree.TENSORS:
            device = like.device if _is_torch(like) and not like.is_meta else device
            if node.name not in self._shared:
                return self._tensor(path, node, device)
            key = (self._shared[node.name], node.rank)
            if key not in self._built:
                self._built[key] = self._tensor(path, node, device)
            return self._built[key]
        if kind == "composite":
            return self.composite(path, node, like.device if _is_torch(like) else device)
        if kind == "value":
            return self.value(node)
        if kind == "generator":
            state = self.value(node)
            return lambda: _rng.make(state())
        if kind == "rng":
            world = range(node.stored.info.world_size)
            ranks = [rank for rank in world if (c.BLOB, node.name, rank) in node.stored.entries]
            return _listed([self.value(node, rank) for rank in ranks])
        if kind == "per_rank":
            roots = _tree.read_rank_roots(node, _tree.holders(node))
            return _listed([self.build(path, root) for root in roots])
        return self._raw(node)

    def _raw(self, node: Node) -> Pending:
        def read(kind: int, name: str, decode: Callable[[bytearray], Any] = bytes) -> Pending:
            return self.transfer.value(
                node.stored, node.stored.entry(kind, name, node.rank), decode
            )

        if node.type == "bytes":
            return read(node.get("kind"), node.name)
        if node.type in ("files", "tokenizer"):
            folder = _files.entry_name(node.name, "")
            held = (
                e for e in node.stored.entries.values() if (e.kind, e.rank) == (c.FILE, node.rank)
            )
            names = node.get(
                "names", [e.name[len(folder) :] for e in held if e.name.startswith(folder)]
            )
            files = {name: read(c.FILE, folder + name) for name in names}
            return lambda: {name: data() for name, data in files.items()}
        if node.type != "pickle":
            raise InvalidError(f"{label(node.name)} needs a newer release of Chunkpoint")
        if not self._allow_pickle:
            raise InvalidError(
                f"{label(node.name)} was pickled, and unpickling can run any code: "
                "if you trust the store, open the run with allow_pickle=True"
            )
        return read(c.BLOB, node.name, partial(_values.unpickle, path=node.name))

    def _tensor(self, path: str, node: Node, device: Any) -> Pending:
        entry = node.stored.entry(c.TENSOR, node.name, node.rank)
        try:
            if node.type == "array" or self._as_numpy or not _tensors.has_torch():
                tensor = np.empty(entry.shape, _tensors.numpy_dtype(entry.dtype))
            else:
                dtype = _tensors.torch_dtype(entry.dtype)
                tensor = _tensors.torch().empty(entry.shape, dtype=dtype, device=device or "cpu")
        except InvalidError as cause:
            raise InvalidError(f"{label(path)}: {cause}") from None
        self.load_dense(path, tensor, node)
        return lambda: tensor

    def composite(
        self, path: str, node: Node, device: Any, box: tuple[Shape, Shape] | None = None
    ) -> Pending:
        """A new tensor of any sort, or with `box` the part of one at an offset and of an extent."""
        if self._as_numpy or not _tensors.has_torch():
            raise InvalidError(f"{label(path)} is a tensor of a sort that NumPy does not have")
        self.mark_used(node)
        offset, extent = box or ((0,) * len(node.shape or ()), node.shape or ())
        shards = {(0,) * len(offset): node}
        if node.get("shards"):
            shards = {_tree.shard_offset(name): each for name, each in node.parts().items()}
        pieces = [
            (at, self._joined(each, device))
            for at, each in shards.items()
            if len(shards) == 1 or _overlap(at, each.shape or (), offset, extent)
        ]

        def make() -> Any:
            with as_errors(path):
                if box is None and len(pieces) == 1:
                    return pieces[0][1]()
                if not pieces:
                    dtype = _values.decode({"torch.dtype": node.json["form"]["dtype"]})
                    return _tensors.torch().empty(extent, dtype=dtype, device=device)
                return _recut.cut([(at, piece()) for at, piece in pieces], offset, extent)

        return self.transfer.once_read(make)

    def _part(self, node: Node, device: Any) -> Pending:
        with self.transfer.early():
            return self._tensor(node.name, node, device)

    def _joined(self, node: Node, device: Any) -> Pending:
        if node.type != "composite":
            return self._part(node, device)
        parts = {name: self._joined(each, device) for name, each in node.parts().items()}
        return lambda: _composites.join(node.json["form"], {n: part() for n, part in parts.items()})

    def _container(self, path: str, node: Node, like: Any, device: Any) -> Pending:
        made = node.json
        if node.type in ("module", "optimizer"):
            made = {**made, "type": "OrderedDict" if "metadata" in made else "dict"}
        is_mapping = _values.has_keys(made)
        present: dict[str, Any] = {}
        if role(type(like)) == "container":
            held = _containers.members(like)
            present = {name: held[key] for name, key in _labels.to_load(held, node).items()}
        items = []
        for name, child in node.children().items():
            # Where the ranks saved different parts, each takes the part that it has now.
            another_ranks = node.get("uneven") and is_mapping and present and name not in present
            if self.selection.enters(child.name) and not another_ranks:
                key = _values.decode(node.get("keys", {}).get(name, name))
                items.append((key, self.build(join(path, name), child, present.get(name), device)))

        also: Pending = (
            self.value(node) if node.get("also") and is_mapping and not present else dict
        )

        def finished() -> Any:
            plain = also()  # what the ranks that had no tensors here saved in its place
            members = {**(plain if isinstance(plain, dict) else {})}
            members.update((key, item()) for key, item in items)
            with as_errors(path):
                built = _values.make_container(made, members)
            return _optimizers.as_dict(node, built) if node.type == "optimizer" else built

        return finished


def _overlap(offset: Shape, extent: Shape, other: Shape, other_extent: Shape) -> bool:
    spans = zip(offset, extent, other, other_extent)
    return all(max(a, b) < min(a + length, b + size) for a, length, b, size in spans)


def _is_torch(value: Any) -> bool:
    return tensor_sort(type(value)) in ("torch", "composite")


def _listed(items: list[Pending]) -> Pending:
    return lambda: [item() for item in items]
