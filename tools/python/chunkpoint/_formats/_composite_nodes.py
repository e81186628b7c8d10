"""The "composite" nodes of tensors that come whole or as shards from PyTorch's own formats."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .._engine._geometry import Shape
from .._engine._tensors import tensor_sort
from .._errors import InvalidError
from .._models import _notes
from .._state import _composites, _tree
from .._state._tree import join


class Composites:
    def __init__(self) -> None:
        self.nodes: dict[str, Any] = {}
        self._quantized: list[str] = []

    def _node(self, name: str, tensor: Any, dense: dict[str, Any]) -> Any:
        if tensor_sort(type(tensor)) not in ("torch", "composite"):
            raise InvalidError(
                f'its part "{name}" is a {type(tensor).__name__}, which has no parts'
            )
        if not _composites.is_composite(tensor):
            dense[name] = tensor
            return "tensor"
        form, parts = _composites.split(tensor)
        if _composites.is_quantized(form):
            self._quantized.append(name)
        nodes = {key: self._node(join(name, key), part, dense) for key, part in parts.items()}
        return {"type": "composite", "form": form, "parts": nodes}

    def add(self, name: str, shape: Shape | None, offset: Shape, tensor: Any) -> dict[str, Any]:
        """A shard of a tensor of `shape`, or a whole one. Returns its dense parts by name."""
        dense: dict[str, Any] = {}
        if shape is None or shape == tuple(tensor.shape):
            self.nodes[name] = self._node(name, tensor, dense)
        elif 0 not in tensor.shape:
            form = {"sort": "shards", "shape": list(shape), "dtype": str(tensor.dtype)[6:]}
            node = self.nodes.setdefault(name, {"type": "composite", "form": form, "shards": {}})
            label = _tree.shard_label(offset)
            node["shards"][label] = self._node(join(name, label), tensor, dense)
        return dense

    def notes(self) -> Iterator[tuple[str, bytes]]:
        if self._quantized:
            yield _notes.quantized_blob(self._quantized)

    def blobs(self) -> Iterator[tuple[str, bytes]]:
        """For a rank whose nodes are not in the tree."""
        yield from self.notes()
        if self.nodes:
            yield _tree.composites_blob(self.nodes)
