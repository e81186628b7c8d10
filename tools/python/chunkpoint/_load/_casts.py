"""Which casts a load may make. One float may be rounded to another, and nothing else may change."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from .._engine import _tensors
from .._engine._geometry import Geometry
from .._engine._handles import Entry, Stored
from .._engine._tensors import torch
from .._engine._transfer import Transfer
from .._errors import label

_BLOCK = 1 << 18  # how many elements are compared at a time


def _name(dtype: Any) -> str:
    return str(dtype.name) if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")


def _is_inexact(dtype: Any) -> bool:
    return "float" in _name(dtype) or "complex" in _name(dtype)


@cache
def may_lose(saved: Any, dtype: Any) -> bool:
    """Whether it depends on the values. Each dtype is NumPy's or PyTorch's."""
    names = _name(saved), _name(dtype)
    if _is_inexact(saved) and _is_inexact(dtype):
        return "complex" in names[0] and "complex" not in names[1]
    if all(name in _tensors.CODES for name in names) and not any(map(_is_inexact, (saved, dtype))):
        return not np.can_cast(*names)
    return names[0] != names[1]


def _exact(values: Any) -> Any:
    """A long double holds every float and every 64-bit integer."""
    if not isinstance(values, np.ndarray):
        values = (values.double() if values.is_floating_point() else values).numpy(force=True)
    return values.astype(np.longdouble)


def _lost(values: Any, dtype: Any) -> Iterator[Any]:
    for start in range(0, len(values), _BLOCK):
        block = real = values[start : start + _BLOCK]
        changed = np.zeros(len(block), np.bool_)
        if "complex" in _name(block.dtype):
            real, changed = block.real, _exact(block.imag) != 0
        if may_lose(real.dtype, dtype):
            with np.errstate(all="ignore"):
                cast = real.astype(dtype) if isinstance(real, np.ndarray) else real.to(dtype)
            changed |= _exact(real) != _exact(cast.real if "complex" in _name(dtype) else cast)
        yield from (block[int(index)].item() for index in np.flatnonzero(changed))


def _problems(path: str, values: Any, dtype: Any) -> list[str]:
    """Why an array or a dense tensor cannot be cast to a dtype of its own library."""
    if not may_lose(values.dtype, dtype):
        return []
    for value in _lost(values.reshape(-1), dtype):
        return [f"{label(path)} was saved with {value}, which {_name(dtype)} cannot hold"]
    return []


def number_problems(path: str, number: Any, local: Any) -> list[str]:
    """For a plain value that is to fill `local`."""
    if not isinstance(number, (int, float, complex, np.number, np.bool_)):
        return [f"{label(path)} is a tensor, but was not saved as one"]
    if np.asarray(number).dtype == object:
        return [f"{label(path)} was saved with {number}, which {_name(local.dtype)} cannot hold"]
    return copy_problems(path, np.array(number), local)


def _stored_dtype(entry: Entry, local: Any) -> Any:
    is_array = isinstance(local, np.ndarray)
    return (_tensors.numpy_dtype if is_array else _tensors.torch_dtype)(entry.dtype)


def needs_check(entry: Entry, local: Any) -> bool:
    if _tensors.dtype_code(local.dtype) == entry.dtype:
        return False
    return may_lose(_stored_dtype(entry, local), local.dtype)


def stored_problems(
    path: str, stored: Stored, entry: Entry, local: Any, geometry: Geometry
) -> list[str]:
    """Reads what is to fill `local`, only to look at it."""
    transfer, dtype = Transfer(), _stored_dtype(entry, local)
    if isinstance(local, np.ndarray):
        values = np.zeros(local.shape, dtype)
    else:
        values = torch().zeros(local.shape, dtype=dtype, device="cpu")
    transfer.tensor(stored, entry, values, geometry)
    transfer.read_data()
    return _problems(path, values, local.dtype)


def copy_problems(path: str, source: Any, target: Any) -> list[str]:
    """For a copy between arrays or local tensors of any sort. One that quantizes decides for
    itself."""
    if isinstance(target, np.ndarray):
        return _problems(path, np.asarray(source), target.dtype)
    source = torch().as_tensor(source)
    if not _tensors.dtype_code(target.dtype) or not may_lose(source.dtype, target.dtype):
        return []
    if source.is_quantized:
        source = source.dequantize()
    elif source.layout is not torch().strided:
        source = source.to_dense()
    elif _tensors.tensor_sort(type(source)) != "torch":
        source = torch().empty(source.shape, dtype=source.dtype, device="cpu").copy_(source)
    return _problems(path, source.detach(), target.dtype)
