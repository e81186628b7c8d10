"""Restoring one tensor, which may be of another sort, or be sharded otherwise, than it was
saved."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from .._engine import _tensors
from .._engine._tensors import family, torch
from .._errors import as_errors, label
from .._state import _composites, _tree
from .._state._composites import is_composite
from .._state._tree import TENSORS, Ref

if TYPE_CHECKING:
    from ._restore import Restore

Pending = Callable[[], Any]
_IN_PLACE = ("subclass", "bits", "lazy")  # the sorts whose parts are their own memory


def _shape(tensor: Any) -> tuple[int, ...] | None:
    if family(type(tensor)) == "part":
        return tuple(tensor.geometry.shape)
    has_none = _composites.is_lazy(tensor) or getattr(tensor, "is_nested", False)
    return None if has_none else tuple(tensor.size() if hasattr(tensor, "dim") else tensor.shape)


def _own_shard(walk: Restore, tensor: Any, ref: Ref) -> tuple[Any, Ref | None]:
    """This rank's part of a tensor, and what was saved of just that part."""
    if family(type(tensor)) != "dtensor":
        return tensor, None if ref.get("shards") else ref
    local, geometry = walk.locator.dtensor_part(tensor)
    offset, extent = geometry.as_box() or ((), None)
    shard = ref.parts().get(_tree.shard_label(offset)) if ref.get("shards") else ref
    return local, shard if shard and shard.shape == extent else None


def _is_alike(local: Any, ref: Ref | None) -> bool:
    """Whether its parts can be filled as they are."""
    if ref is None or not is_composite(local):
        return ref is not None and ref.type in TENSORS and ref.shape == _shape(local)
    form, parts = _composites.split(local)
    if form["sort"] not in _IN_PLACE or form != ref.get("form"):
        return False
    saved = ref.parts()
    return parts.keys() == saved.keys() and all(_is_alike(parts[n], saved[n]) for n in parts)


def _takes_place(walk: Restore, tensor: Any, ref: Ref) -> bool:
    """Whether it is to become what was saved, as a sparse tensor with other entries must."""
    if family(type(tensor)) not in ("torch", "composite") or ref.shape != _shape(tensor):
        return False
    if tensor in walk.materialized:
        return True
    sort = _composites.split(tensor)[0]["sort"] if is_composite(tensor) else None
    return sort not in (None, *_IN_PLACE) and sort == ref.get("form", {}).get("sort")


def _is_dense(tensor: Any, ref: Ref) -> bool:
    return ref.type != "composite" and not is_composite(tensor)


def fits(walk: Restore, tensor: Any, ref: Ref) -> bool:
    """Whether `fill` is sure to succeed."""
    if _is_dense(tensor, ref):
        return ref.type in TENSORS and ref.shape == _shape(tensor)
    if ref.type not in (*TENSORS, "composite") or ref.shape != _shape(tensor):
        return False
    return _is_alike(*_own_shard(walk, tensor, ref)) or _takes_place(walk, tensor, ref)


def is_copyable(tensor: Any, ref: Ref) -> bool:
    """Whether its own copy_ does with what `like` makes all that `fill` would do."""
    if not is_composite(tensor):
        return family(type(tensor)) in ("torch", "dtensor") and ref.type == "tensor"
    return (
        family(type(tensor)) == "composite"
        and not _composites.is_lazy(tensor)
        and _is_alike(tensor, ref)
    )


def fill(walk: Restore, path: str, tensor: Any, ref: Ref) -> None:
    if _is_dense(tensor, ref):
        walk.load_dense(path, tensor, ref)
        return
    walk.mark_used(ref)
    is_tensor = ref.type in (*TENSORS, "composite")
    if is_tensor and _composites.is_lazy(tensor) and ref.shape is not None:
        new = walk.composite(path, ref, None)
        walk.copies.append(lambda: _materialize(tensor, new()))
    elif not is_tensor or ref.shape != _shape(tensor):
        shapes = f"with the shape {list(ref.shape or ())}, not {list(_shape(tensor) or ())}"
        walk.problems.append(f"{label(path)} was saved {shapes if is_tensor else 'as no tensor'}")
    elif _is_alike(*(own := _own_shard(walk, tensor, ref))):
        local, shard = own
        if shard is not None and shard.type != "composite":
            walk.load_dense(path, local, shard)
        elif shard is not None:
            saved = shard.parts()
            for name, part in _composites.split(local)[1].items():
                fill(walk, f"{path}.{name}", part, saved[name])
    elif _takes_place(walk, tensor, ref):
        new = walk.composite(path, ref, tensor.device)
        walk.copies.append(lambda: _composites.replace(tensor, new()))
    else:
        _copy(walk, path, tensor, ref)


def _materialize(lazy: Any, new: Any) -> None:
    lazy.materialize(new.shape)
    _tensors.copy_into(lazy, new)


def _copy(walk: Restore, path: str, tensor: Any, ref: Ref) -> None:
    """By the tensor's own copy_, as load_state_dict does it. A rehearsal shows whether that
    works."""
    if family(type(tensor)) not in ("torch", "composite", "dtensor"):
        walk.problems.append(f"{label(path)} was not saved as a dense tensor")
        return
    new = like(walk, path, ref, tensor)

    def copy(target: Any) -> None:
        with as_errors(path), torch().no_grad():
            _composites.local(target).copy_(_composites.local(new()))

    def rehearse() -> None:
        try:
            copy(_composites.clone(_composites.local(tensor)))
        except Exception as cause:
            walk.problems.append(f"{label(path)} was saved as another sort of tensor ({cause})")

    walk.checks.append(rehearse)
    walk.copies.append(lambda: copy(tensor))


def like(walk: Restore, path: str, ref: Ref, model: Any, device: Any = None) -> Pending:
    """A new tensor that is read before the checks, and is sharded as `model` is if it is as
    large."""
    if family(type(model)) != "dtensor" or ref.shape != tuple(model.shape):
        return walk.composite(path, ref, device)
    if ref.type in TENSORS and not is_composite(model):
        tensor = torch().empty_like(model.detach(), dtype=_tensors.torch_dtype(ref.dtype))
        with walk.transfer.early():
            walk.load_dense(path, tensor, ref)
        return lambda: tensor
    local, geometry = walk.locator.dtensor_part(model)
    box = geometry.as_box() or ((0,) * model.ndim, tuple(local.shape))
    piece = walk.composite(path, ref, local.device, box)
    return walk.transfer.once_read(lambda: _sharded_as(model, piece()))


def _sharded_as(model: Any, local: Any) -> Any:
    """DTensor.from_local takes a view, which not every subclass has."""
    spec = model._spec
    meta = spec.tensor_meta._replace(dtype=local.dtype)
    return type(model)(local, spec.shallow_copy_with_tensor_meta(meta), requires_grad=False)


def jax_array(walk: Restore, path: str, array: Any, ref: Ref) -> Pending:
    """JAX's arrays cannot be changed, so a new one takes the place."""
    values = np.empty(array.shape, array.dtype)
    walk.load_dense(path, values, ref)
    return lambda: importlib.import_module("jax").device_put(values, array.sharding)
