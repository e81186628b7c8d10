"""The means of several checkpoints' tensors, which the engine makes for PyTorch's formats."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from .._engine import _library as c
from .._engine._handles import Stored, finish
from .._engine._library import check, create, lib, text
from .._state import _options


class Mean(NamedTuple):
    average: Any  # a ckpt_average
    name: bytes
    rank: int

    def read(self, address: int, dtype: int) -> None:
        finish(create(lib.ckpt_average_read, address, dtype, *self))


def find(average: Any, name: str, rank: int) -> Mean | None:
    """None for a tensor that is the first checkpoint's, as all are if `average` is None."""
    if average is None:
        return None
    mean = Mean(average, text(name, "a name"), rank)
    return mean if lib.ckpt_average_has(*mean) else None


def handles(others: Sequence[Stored]) -> Any:
    return _options.array(ctypes.c_void_p, [other.handle for other in others])


@contextmanager
def opened_average(
    stored: Stored, others: Sequence[Stored], only: Sequence[str], with_base: bool
) -> Iterator[Any]:
    """A ckpt_average, or without `others` None."""
    if not others:
        yield None
        return
    options = c.ExportOptions(
        flags=c.EXPORT_WITH_BASE * with_base,
        only=_options.array(ctypes.c_char_p, [text(prefix, "a prefix") for prefix in only]),
        only_count=len(only),
        average=handles(others),
        average_count=len(others),
    )
    op, average = ctypes.c_void_p(), ctypes.c_void_p()
    outputs = ctypes.byref(op), ctypes.byref(average)
    try:
        check(lib.ckpt_average_open(*outputs, stored.handle, ctypes.byref(options)))
        finish(op)
        yield average
    finally:
        lib.ckpt_average_close(average)
