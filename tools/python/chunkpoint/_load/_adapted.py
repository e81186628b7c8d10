"""Restoring an object of a registered type."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Optional

from .._errors import InvalidError
from .._state._registry import adapter_of
from .._state._tree import Node, join
from ._build import Pending

if TYPE_CHECKING:
    from ._restore import Restore


class _SavedShapes(Mapping[str, Optional[tuple[int, ...]]]):
    """What is saved at a path and below it, by the rest of each name. One name is found at once,
    since a state may have an adapted object for each of its tensors."""

    def __init__(self, index: dict[str, Node], path: str) -> None:
        self._index, self._path = index, path

    def __getitem__(self, name: str) -> tuple[int, ...] | None:
        node = self._index.get(join(self._path, name) if name else self._path)
        if node is None:
            raise KeyError(name)
        return node.shape

    def __iter__(self) -> Iterator[str]:
        prefix = join(self._path, "")
        return (name[len(prefix) :] for name in self._index if f"{name}.".startswith(prefix))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def plan(restore: Restore, path: str, target: Any) -> Pending:
    adapter = adapter_of(type(target))
    assert adapter is not None
    saved = _SavedShapes(restore.index, path)
    if "" not in saved and not saved:
        restore.absent(path, "tensor")
        return lambda: target
    filled = restore.plan_at(path, adapter.to_fill(target, saved))

    def pending() -> Any:
        state = filled()
        with restore.at(path):
            if adapter.rebuild:
                if (rebuilt := adapter.rebuild(target, state)) is None:
                    raise InvalidError("its `rebuild` must return the new object")
                return rebuilt
            assert adapter.update is not None
            adapter.update(target, state)
        return target

    return pending
