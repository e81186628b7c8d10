"""The packed weights of PyTorch's quantized layers, which a recurrent one puts in its state dict.

They are objects of C++ classes that open into tensors and numbers, and count as records."""

from __future__ import annotations

from typing import Any

from .._engine._tensors import by_class, derives
from .._errors import InvalidError

_CLASSES = tuple(f"__torch__.torch.classes.{each}." for each in ("quantized", "rnn", "sparse"))


@by_class
def is_packed(kind: type) -> bool:
    return derives(kind, "torch", "ScriptObject")


def _checked(name: str) -> str:
    if not name.startswith(_CLASSES):
        raise InvalidError(f"a {name} is not one of PyTorch's packed weights")
    return name


def fields(packed: Any) -> dict[str, Any]:
    state, name = packed.__getstate__()
    return {"state": state, "name": _checked(name)}


def make(kind: Any, items: dict[str, Any]) -> Any:
    packed = kind.__new__(kind)
    packed.__setstate__((items["state"], _checked(items["name"])))
    return packed
