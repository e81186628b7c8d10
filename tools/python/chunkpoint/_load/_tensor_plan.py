"""Restoring one tensor, which may be of another sort, or be sharded otherwise, than it was
saved."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._engine import _tensors
from .._engine._tensors import tensor_sort, torch
from .._errors import as_errors, label
from .._state import _composites, _tree
from .._state._composites import is_composite
from .._state._tree import TENSORS, Node
from . import _casts

if TYPE_CHECKING:
    from ._restore import Restore

Pending = Callable[[], Any]
_IN_PLACE = ("subclass", "bits", "lazy")  # the sorts whose parts are their own memory


def _shape(tensor: Any) -> tuple[int, ...] | None:
    if tensor_sort(type(tensor)) == "part":
        return tuple(_tensors.Locator().parts(tensor, "part")[0][1].shape)
    has_none = _composites.is_lazy(tensor) or getattr(tensor, "is_nested", False)
    return None if has_none else tuple(tensor.size() if hasattr(tensor, "dim") else tensor.shape)


def _own_shard(restore: Restore, tensor: Any, node: Node) -> tuple[Any, Node | None]:
    """This rank's part of a tensor, and what was saved of just that part."""
    if tensor_sort(type(tensor)) != "dtensor":
        return tensor, None if node.get("shards") else node
    local, geometry = restore.locator.dtensor_part(tensor)
    offset, extent = geometry.as_box() or ((), None)
    shard = node.parts().get(_tree.shard_label(offset)) if node.get("shards") else node
    return local, shard if shard and shard.shape == extent else None


def _is_alike(local: Any, node: Node | None) -> bool:
    """Whether its parts can be filled as they are."""
    if node is None or not is_composite(local):
        return node is not None and node.type in TENSORS and node.shape == _shape(local)
    form, parts = _composites.split(local)
    if form["sort"] not in _IN_PLACE or form != node.get("form"):
        return False
    saved = node.parts()
    return parts.keys() == saved.keys() and all(_is_alike(parts[n], saved[n]) for n in parts)


def _takes_place(restore: Restore, tensor: Any, node: Node) -> bool:
    """Whether it is to become what was saved, as a sparse tensor with other entries must."""
    if tensor_sort(type(tensor)) not in ("torch", "composite") or node.shape != _shape(tensor):
        return False
    if tensor in restore.materialized:
        return True
    sort = _composites.split(tensor)[0]["sort"] if is_composite(tensor) else None
    return sort not in (None, *_IN_PLACE) and sort == node.get("form", {}).get("sort")


def _is_dense(tensor: Any, node: Node) -> bool:
    return node.type != "composite" and not is_composite(tensor)


def fits(restore: Restore, tensor: Any, node: Node) -> bool:
    """Whether `plan` is sure to succeed."""
    if _is_dense(tensor, node):
        return node.type in TENSORS and node.shape == _shape(tensor)
    if node.type not in (*TENSORS, "composite") or node.shape != _shape(tensor):
        return False
    return _is_alike(*_own_shard(restore, tensor, node)) or _takes_place(restore, tensor, node)


def is_copyable(tensor: Any, node: Node) -> bool:
    """Whether its own copy_ does with what `like` makes all that `plan` would do."""
    if not is_composite(tensor):
        return tensor_sort(type(tensor)) in ("torch", "dtensor") and node.type == "tensor"
    return (
        tensor_sort(type(tensor)) == "composite"
        and not _composites.is_lazy(tensor)
        and _is_alike(tensor, node)
    )


def plan(restore: Restore, path: str, tensor: Any, node: Node) -> None:
    if _is_dense(tensor, node):
        restore.load_dense(path, tensor, node)
        return
    restore.mark_used(node)
    is_tensor = node.type in (*TENSORS, "composite")
    if is_tensor and _composites.is_lazy(tensor) and node.shape is not None:
        new = restore.composite(path, node, None)
        restore.checks.append(
            lambda: restore.problems.extend(_casts.copy_problems(path, new(), tensor))
        )
        restore.copies.append(lambda: _materialize(tensor, new()))
    elif not is_tensor or node.shape != _shape(tensor):
        shapes = f"with the shape {list(node.shape or ())}, not {list(_shape(tensor) or ())}"
        restore.problems.append(
            f"{label(path)} was saved {shapes if is_tensor else 'as no tensor'}"
        )
    elif _is_alike(*(own := _own_shard(restore, tensor, node))):
        local, shard = own
        if shard is not None and shard.type != "composite":
            restore.load_dense(path, local, shard)
        elif shard is not None:
            saved = shard.parts()
            for name, part in _composites.split(local)[1].items():
                plan(restore, f"{path}.{name}", part, saved[name])
    elif _takes_place(restore, tensor, node):
        new = restore.composite(path, node, tensor.device)
        restore.copies.append(lambda: _composites.replace(tensor, new()))
    else:
        _copy(restore, path, tensor, node)


def _materialize(lazy: Any, new: Any) -> None:
    lazy.materialize(new.shape)
    _tensors.copy_into(lazy, new)


def _copy(restore: Restore, path: str, tensor: Any, node: Node) -> None:
    """By the tensor's own copy_, as load_state_dict does it. A rehearsal shows whether that
    works."""
    if tensor_sort(type(tensor)) not in ("torch", "composite", "dtensor"):
        restore.problems.append(f"{label(path)} was not saved as a dense tensor")
        return
    new = like(restore, path, node, tensor)

    def copy(target: Any) -> None:
        with as_errors(path), torch().no_grad():
            _composites.local(target).copy_(_composites.local(new()))

    def rehearse() -> None:
        try:
            local = _composites.local(tensor)
            copy(_composites.clone(local))
            restore.problems += _casts.copy_problems(path, _composites.local(new()), local)
        except Exception as cause:
            restore.problems.append(f"{label(path)} was saved as another sort of tensor ({cause})")

    restore.checks.append(rehearse)
    restore.copies.append(lambda: copy(tensor))


def like(restore: Restore, path: str, node: Node, model: Any, device: Any = None) -> Pending:
    """A new tensor that is read before the checks, and is sharded as `model` is if it is as
    large."""
    if tensor_sort(type(model)) != "dtensor" or node.shape != tuple(model.shape):
        return restore.composite(path, node, device)
    if node.type in TENSORS and not is_composite(model):
        tensor = torch().empty_like(model.detach(), dtype=_tensors.torch_dtype(node.dtype))
        with restore.transfer.early():
            restore.load_dense(path, tensor, node)
        return lambda: tensor
    local, geometry = restore.locator.dtensor_part(model)
    box = geometry.as_box() or ((0,) * model.ndim, tuple(local.shape))
    piece = restore.composite(path, node, local.device, box)
    return restore.transfer.once_read(lambda: _sharded_as(model, piece()))


def _sharded_as(model: Any, local: Any) -> Any:
    """DTensor.from_local takes a view, which not every subclass has."""
    spec = model._spec
    meta = spec.tensor_meta._replace(dtype=local.dtype)
    return type(model)(local, spec.shallow_copy_with_tensor_meta(meta), requires_grad=False)
