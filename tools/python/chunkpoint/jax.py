"""JAX's arrays, pytrees and processes. The package imports this once a program has imported JAX.
docs/frameworks.md is the manual."""

from __future__ import annotations

import importlib
import itertools
import math
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from . import InvalidError, Shard, register, register_group, require

__all__: list[str] = []

_LIBRARY = f"JAX {jax.__version__}"
_ALIGNMENT = 64  # on a CPU, JAX takes over memory that is aligned so, and copies any other

Box = tuple[tuple[int, ...], tuple[int, ...]]  # an offset and an extent


# Arrays


def _is_key(array: Any) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


def _box(index: Sequence[slice], shape: Sequence[int]) -> Box:
    ranges = [range(size)[each] for each, size in zip(index, shape)]
    return tuple(each.start for each in ranges), tuple(map(len, ranges))


def _shards(like: Any, boxes: Mapping[Box, Any]) -> list[Shard]:
    shards = [Shard(local, like.shape, offset=offset) for (offset, _), local in boxes.items()]
    return shards or [Shard(np.empty(0, like.dtype), like.shape, flat_offset=0)]


def _array_state(array: Any) -> list[Shard]:
    """Of the devices that hold the same box, the first is read. On a CPU that makes no copy."""
    if isinstance(array, (jax.ShapeDtypeStruct, jax.core.Tracer)):
        raise InvalidError(f"a {type(array).__name__} has no values to save")
    array = jax.random.key_data(array) if _is_key(array) else array
    first = {_box(each.index, array.shape): each.data for each in array.addressable_shards[::-1]}
    for data in first.values():
        data.copy_to_host_async()
    return _shards(array, {box: np.asarray(data) for box, data in first.items()})


def _aligned(shape: tuple[int, ...], dtype: Any) -> Any:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def _as_stored(array: Any) -> Any:
    """Its shape, dtype and sharding, which for keys are those of their data."""
    stored = jax.eval_shape(jax.random.key_data, array) if _is_key(array) else array
    # An array that was never placed must stay free to go where a computation needs it.
    sharding = array.sharding if getattr(array, "committed", True) else None
    return jax.ShapeDtypeStruct(stored.shape, stored.dtype, sharding=sharding)


def _array_to_fill(array: Any, _: Any) -> Any:
    like = _as_stored(array)
    boxes = {((0,) * like.ndim, like.shape)}
    if like.sharding is not None:
        indices = like.sharding.addressable_devices_indices_map(like.shape).values()
        boxes = {_box(index, like.shape) for index in indices}
    return _shards(like, {box: _aligned(box[1], like.dtype) for box in boxes})


def _rebuild_array(array: Any, filled: Any) -> Any:
    like = _as_stored(array)
    boxes = {(each.offset, each.local.shape): each.local for each in filled}
    if getattr(array, "weak_type", False) and not like.shape and filled[0].offset is not None:
        return jax.device_put(filled[0].local.item(), like.sharding)  # it promotes as a number does
    if like.sharding is None:
        new = jax.device_put(filled[0].local)
    else:
        new = jax.make_array_from_callback(
            like.shape, like.sharding, lambda index: boxes[_box(index, like.shape)], like.dtype
        )
    return jax.random.wrap_key_data(new, impl=array.dtype._impl) if _is_key(array) else new


# Pytrees


def _is_tree(kind: type) -> bool:
    """Python's own containers need no help. Optax's named tuples are saved by their fields, so that
    one optimizer's state does not pass for another's."""
    if issubclass(kind, tuple):
        return kind.__module__.startswith("optax.")
    return kind.__module__ not in ("builtins", "collections") and jax.tree_util.is_tree_node(kind)


def _flatten(tree: Any) -> tuple[dict[str, Any], Any]:
    """One level of it."""
    pairs, structure = jax.tree.flatten_with_path(tree, lambda each: each is not tree)
    children = {jax.tree_util.keystr(path, simple=True): each for path, each in pairs}
    if len(children) != len(pairs):
        raise InvalidError(f"two children of this {type(tree).__name__} have the same name")
    return children, structure


def _tree_to_fill(tree: Any, _: Any) -> Any:
    """A copy of all that a load would change in place, since programs share pytrees freely."""
    return jax.tree.map(
        lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf,
        _flatten(tree)[0],
        is_leaf=lambda each: _is_tree(type(each)),
    )


def _rebuild_tree(tree: Any, filled: dict[str, Any]) -> Any:
    children, structure = _flatten(tree)
    if children.keys() != filled.keys():
        raise InvalidError(f"it was saved with {sorted(filled)}, and has {sorted(children)}")
    return structure.unflatten(filled[name] for name in children)


# Flax's objects, which programs hold on to, and which are therefore changed in place


def _is_flax(kind: type, name: str) -> bool:
    return issubclass(kind, getattr(sys.modules.get("flax.nnx"), name, ()))


def _flax_state(module: Any) -> Any:
    return sys.modules["flax.nnx"].state(module)


def _update_flax(module: Any, state: Any) -> None:
    sys.modules["flax.nnx"].update(module, state)


def _set_variable(variable: Any, value: Any) -> None:
    variable.set_raw_value(value)


# Processes


class _Processes:
    """They talk through the key-value store of jax.distributed, and so never beside training's own
    collectives."""

    _opened = itertools.count()

    def __init__(self, client: Any) -> None:
        calls = ("key_value_set_bytes", "blocking_key_value_get_bytes", "key_value_delete")
        require(client, _LIBRARY, *calls)
        self.rank, self.size = jax.process_index(), jax.process_count()
        self._client, self._prefix = client, f"chunkpoint/{next(self._opened)}"
        self._counts: Counter[tuple[int, int]] = Counter()

    def _key(self, source: int, destination: int) -> str:
        self._counts[source, destination] += 1
        return f"{self._prefix}/{source}/{destination}/{self._counts[source, destination]}"

    def _send(self, peer: int, data: bytes) -> None:
        # The store's client fails on some values of under two bytes.
        self._client.key_value_set_bytes(self._key(self.rank, peer), b"\0\0" + data)

    def _receive(self, peer: int, deadline: float) -> bytes:
        key, left_ms = self._key(peer, self.rank), (deadline - time.monotonic()) * 1000
        try:
            data = self._client.blocking_key_value_get_bytes(key, int(min(max(left_ms, 1), 2e9)))
        except RuntimeError as cause:
            raise TimeoutError(f"process {peer} did not answer: {cause}") from None
        self._client.key_value_delete(key)
        return bytes(data[2:])

    def all_gather(self, data: bytes, timeout: float) -> list[bytes]:
        """By way of process 0, so that the store's work grows in proportion to the world."""
        deadline = time.monotonic() + timeout
        if self.rank != 0:
            self._send(0, data)
            joined = self._receive(0, deadline)
            ends = np.frombuffer(joined, "<u8", self.size + 1)
            return [joined[start:end] for start, end in zip(ends, ends[1:])]
        posts = [data, *(self._receive(peer, deadline) for peer in range(1, self.size))]
        ends = np.cumsum([8 * (self.size + 1), *map(len, posts)], dtype="<u8")
        for peer in range(1, self.size):
            self._send(peer, b"".join([ends.tobytes(), *posts]))
        return posts

    def exchange(self, sends: Any, receives: Any, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for peer, memory in sends:
            self._send(peer, bytes(memory))
        for peer, memory in receives:
            memory[:] = self._receive(peer, deadline)


def _find_processes() -> _Processes | None:
    if not jax.distributed.is_initialized() or jax.process_count() == 1:
        return None
    distributed = importlib.import_module("jax._src.distributed")
    require(distributed, _LIBRARY, "global_state")
    return _Processes(distributed.global_state.client)


def _refuse_version(array: Any, *_: Any) -> Any:
    require(jax.tree_util, _LIBRARY, "is_tree_node")


if hasattr(jax.tree_util, "is_tree_node"):
    register(_is_tree, lambda tree: _flatten(tree)[0], to_fill=_tree_to_fill, rebuild=_rebuild_tree)
    register(
        lambda kind: issubclass(kind, (jax.Array, jax.ShapeDtypeStruct, jax.core.Tracer)),
        _array_state,
        to_fill=_array_to_fill,
        rebuild=_rebuild_array,
    )
    register(
        lambda kind: _is_flax(kind, "Variable"),
        lambda variable: variable.get_raw_value(),
        update=_set_variable,
    )
    register(
        lambda kind: _is_flax(kind, "Pytree"),
        _flax_state,
        update=_update_flax,
    )
    register_group(_find_processes)
else:  # only a state that holds an array is refused
    register(jax.Array, _refuse_version, rebuild=_refuse_version)
