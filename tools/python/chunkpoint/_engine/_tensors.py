"""NumPy arrays and PyTorch tensors, whole or sharded, as memory that the engine reads or fills."""

from __future__ import annotations

import importlib
import importlib.util
import math
import sys
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from .._errors import InvalidError
from . import _geometry
from . import _library as c
from ._geometry import Geometry, Shape
from ._pieces import PACKED, Batch, layout_of

# The engine's names by those that NumPy, ml_dtypes and PyTorch agree on.
_DTYPES = {
    "bool": "BOOL",
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "complex64": "C64",
    "complex128": "C128",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float4_e2m1fn_x2": "F4",
}
CODES = {name: int(c.lib.ckpt_dtype_parse(own.encode())) for name, own in _DTYPES.items()}
_NAMES = {code: name for name, code in CODES.items()}
T = TypeVar("T")
_class_caches: list[Any] = []


class NotDense(InvalidError):
    """The tensor is one for _composites.py."""


class Part(NamedTuple):
    """Local memory, and where it lies in its tensor."""

    local: Any
    geometry: Geometry


class Parts(list[Part]):
    """Several of one tensor."""


def torch() -> Any:
    return sys.modules.get("torch") or importlib.import_module("torch")


def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def derives(kind: type, module: str, name: str) -> bool:
    """issubclass without an import: nothing can derive from a class that is not loaded."""
    base = getattr(sys.modules.get(module), name, None)
    return base is not None and issubclass(kind, base)


def by_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Caches a question about classes, which would otherwise be asked for every tensor."""
    _class_caches.append(lru_cache(1024)(function))
    return cast("Callable[[type], T]", _class_caches[-1])


def forget_classes() -> None:
    for each in _class_caches:
        each.cache_clear()


@by_class
def tensor_sort(kind: type) -> str | None:
    """Which sort of tensor a class is, if any."""
    if kind in (np.ndarray, np.memmap):
        return "numpy"
    if kind in (Part, Parts):
        return "part"
    if not derives(kind, "torch", "Tensor"):
        return None
    if derives(kind, "torch.distributed.tensor", "DTensor"):
        return "dtensor"
    if derives(kind, "torch.distributed._shard.sharded_tensor", "ShardedTensor"):
        return "sharded"
    # A subclass that dispatches for itself need not keep its values where data_ptr() points.
    dispatch = getattr(kind, "__torch_dispatch__", None)
    if derives(kind, "torch.nn.parameter", "UninitializedTensorMixin"):
        return "composite"
    if dispatch is torch().Tensor.__torch_dispatch__:
        return "torch"
    return "composite" if hasattr(kind, "__tensor_flatten__") else None


@cache
def dtype_code(dtype: Any) -> int:
    """0 for a dtype that the engine lacks."""
    if isinstance(dtype, np.dtype):
        return CODES.get(dtype.name, 0) if dtype.isnative else 0
    return CODES.get(str(dtype).removeprefix("torch."), 0)


def item_size(code: int) -> int:
    """In bytes. Here an element of FP4 is a pair, as in PyTorch."""
    return max(int(c.lib.ckpt_dtype_bits(code)) // 8, 1)


def torch_dtype(code: int) -> Any:
    dtype = getattr(torch(), _NAMES.get(code, ""), None)
    if dtype is None:
        raise InvalidError(f"PyTorch has no dtype for {c.lib.ckpt_dtype_name(code).decode()}")
    return dtype


def numpy_dtype(code: int) -> Any:
    """NumPy knows bfloat16 only once ml_dtypes is imported. Otherwise float32 holds it exactly."""
    try:
        return np.dtype(_NAMES.get(code, "unknown"))
    except TypeError:
        if code == CODES["bfloat16"]:
            return np.dtype(np.float32)
        raise InvalidError(
            f"NumPy has no dtype for {c.lib.ckpt_dtype_name(code).decode()}"
        ) from None


def flat_part(tensor: Any, shape: Shape, first: int, count: int, start: int = 0) -> Part:
    """Elements [first, first + count) of a tensor of `shape`, held from `start` of `tensor`."""
    if isinstance(tensor, np.ndarray):
        contiguous = tensor.flags.c_contiguous
    else:
        tensor = tensor.detach()
        contiguous = tensor.is_contiguous()
    if tensor.ndim != 1 and not contiguous:
        raise InvalidError("a flat shard must have one dimension, or be contiguous")
    local = tensor.reshape(-1)[start : start + count]
    return Part(local, _geometry.flat_range(tuple(shape), first, count))


class Locator:
    """Finds the parts of tensors. It lives for one save or load, as do the meshes that it knows."""

    def __init__(self) -> None:
        self._meshes: dict[int, tuple[Shape, Shape | None, Any]] = {}

    def parts(self, tensor: Any, sort: str | None) -> list[tuple[Any, Geometry]]:
        """At least one, which may be empty."""
        if sort == "dtensor":
            local, geometry = self.dtensor_part(tensor)
            if tensor_sort(type(local)) != "torch":
                raise NotDense(f"a DTensor over a {type(local).__name__} is not supported")
            return [(local, geometry)]
        if sort == "composite" or (sort == "torch" and tensor.is_nested):
            raise NotDense(f"a {type(tensor).__name__} is not one block of memory")
        if sort == "part":
            return list(tensor) if type(tensor) is Parts else [tensor]
        if sort == "sharded":
            return _sharded_parts(tensor)
        return [(tensor, _geometry.whole(tensor.shape))]

    def dtensor_part(self, tensor: Any) -> tuple[Any, Geometry]:
        spec, local = tensor._spec, tensor._local_tensor
        mesh = spec.mesh
        known = self._meshes.get(id(mesh))
        if known is None:
            place = mesh.get_coordinate()
            known = (tuple(mesh.shape), None if place is None else tuple(place), mesh)
            self._meshes[id(mesh)] = known
        if tensor_sort(type(local)) != "torch" and hasattr(local, "trigger_wait"):
            local = local.trigger_wait()  # the result of a collective that may still be running
        shape = spec.tensor_meta.shape
        return local, _geometry.placed(shape, local.shape, spec.placements, known[0], known[1])


def _sharded_parts(tensor: Any) -> list[tuple[Any, Geometry]]:
    shape = tuple(tensor.size())
    parts = [
        (each.tensor, _geometry.box(shape, tuple(each.metadata.shard_offsets), each.tensor.shape))
        for each in tensor.local_shards()
    ]
    return parts or [(torch().empty(0, dtype=tensor.dtype), _geometry.flat_range(shape, 0, 0))]


def is_direct(local: Any) -> bool:
    """Whether it is host memory that the engine can use as it is. Raises if it is no memory."""
    if isinstance(local, np.ndarray):
        return not any(stride % local.itemsize for stride in local.strides)
    code = dtype_code(local.dtype)
    if local.layout is not torch().strided or local.is_nested or not code:
        raise NotDense(f"this {local.layout} tensor of {local.dtype} is not one block of memory")
    if code == PACKED and not local.ndim:
        raise NotDense("a pair of FP4 values has no dimension to lie along")
    if code == PACKED and not local.is_contiguous():
        return False
    if local.is_cpu:
        return not (local.is_neg() or local.is_conj())
    if local.is_meta:
        raise InvalidError("a tensor on the meta device has no memory")
    return False


def host_copy(local: Any) -> Any:
    if isinstance(local, np.ndarray):
        return local.copy()
    if dtype_code(local.dtype) == PACKED:
        return local.detach().view(torch().uint8).contiguous().cpu().view(local.dtype)
    return local.detach().resolve_conj().resolve_neg().cpu()


def add(batch: Batch, name: str, local: Any, geometry: Geometry, flags: int, rank: int) -> None:
    """Adds memory for which is_direct holds, or with PIECE_DEVICE that of the batch's device."""
    code = dtype_code(local.dtype)
    if not code:
        raise InvalidError(f"the dtype {local.dtype} is not supported")
    if isinstance(local, np.ndarray):
        address, strides = local.ctypes.data, tuple([n // local.itemsize for n in local.strides])
    else:
        address, strides = local.data_ptr(), local.stride()
    batch.add(name, layout_of(geometry, code, strides, c.TENSOR), address, local, flags, rank)


def check_writable(local: Any) -> None:
    is_array = isinstance(local, np.ndarray)
    if is_array and not local.flags.writeable:
        raise InvalidError("the array is read-only")
    if 0 in local.shape:
        return
    strides = local.strides if is_array else local.stride()
    if any(stride == 0 and size > 1 for stride, size in zip(strides, local.shape)):
        raise InvalidError("it is an expanded view, whose elements share memory")
    if not is_array and local.untyped_storage().nbytes() == 0:
        raise InvalidError("its memory has been freed")


class Detour:
    """A load by way of contiguous memory in the stored dtype: the host's, or with `on_device` the
    tensor's own device's."""

    def __init__(self, local: Any, geometry: Geometry, code: int) -> None:
        self.on_device = False
        self.starts_blank = False  # so that a load needs just what a prefetch of it has fetched
        self._local, self._geometry, self._code = local, geometry, code
        self._is_array = isinstance(local, np.ndarray)
        self._dtype = numpy_dtype(code) if self._is_array else torch_dtype(code)
        self.size: int = math.prod(local.shape) * self._dtype.itemsize
        self._between: Any = None

    def begin(self, batch: Batch, name: str, rank: int) -> None:
        if not self._is_array:
            if self.on_device:
                self._between = self._local.new_empty(self._local.shape, dtype=self._dtype)
            else:
                self._between = torch().empty(self._local.shape, dtype=self._dtype, device="cpu")
            if self.starts_blank:
                self._between.view(-1).view(torch().uint8).zero_()
            add(batch, name, self._between, self._geometry, c.PIECE_DEVICE * self.on_device, rank)
            return
        # A bfloat16 that is widened goes into the upper half of a float32, with zeros below it.
        self._between = np.zeros(self._local.shape, self._dtype)
        size = c.lib.ckpt_dtype_bits(self._code) // 8
        strides = tuple(stride // size for stride in self._between.strides)
        address = self._between.ctypes.data + self._between.itemsize - size
        layout = layout_of(self._geometry, self._code, strides, c.TENSOR)
        batch.add(name, layout, address, self._between, 0, rank)

    def end(self, is_filled: bool = True) -> None:
        if is_filled:
            copy_into(self._local, self._between)
        self._between = None


def copy_into(local: Any, values: Any) -> None:
    if isinstance(local, np.ndarray):
        np.copyto(local, values, casting="unsafe")
    else:
        with torch().inference_mode(local.is_inference()):
            local, values = local.detach(), torch().as_tensor(values)
            if local.dtype == values.dtype and dtype_code(local.dtype) == PACKED:
                local, values = local.view(torch().uint8), values.view(torch().uint8)
            local.copy_(values)
