"""What torch.distributed.checkpoint holds besides tensors, in the package's own encoding.

DCP unpickles whatever a reader hands it. So a reader hands it only pickles that it has just made
from decoded values, unless the user has opted in."""

from __future__ import annotations

import base64
import io
import json
from typing import Any

import numpy as np
import torch

from .._errors import InvalidError, label
from .._state import _values
from .._state._containers import base_of
from .._state._values import TORCH_SAVE, NotPlain


def pickled(value: Any) -> bytes:
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def _wrapped(data: bytes, allow_pickle: bool) -> Any:
    """Raises NotPlain for what could not be loaded safely."""
    text = base64.b64encode(data).decode()
    if not allow_pickle:
        try:
            _values.load_weights_only(text)
        except InvalidError:
            raise NotPlain from None
    return {TORCH_SAVE: text}


def _encode(value: Any) -> Any:
    """DCP does not look inside tuples, so a value may hold arrays and tensors."""
    try:
        return _values.encode(value)
    except NotPlain:
        pass
    kind = type(value)
    if base_of(kind) and not _values.is_stateful(kind):
        return _values.encode_container(value, _encode)
    if kind is np.ndarray:
        return _values.encode_array(value)
    try:
        return _wrapped(pickled(value), allow_pickle=False)
    except Exception:
        raise NotPlain from None


def _refusal(name: str, what: str) -> InvalidError:
    return InvalidError(
        f"{label(name)}: {what} cannot be saved: use plain values, or pass allow_pickle=True "
        "to the Writer and the Reader"
    )


def from_object(name: str, value: Any, allow_pickle: bool) -> bytes:
    try:
        return _values.to_blob(_encode(value))
    except NotPlain:
        if not allow_pickle:
            kind = type(value)
            raise _refusal(name, f"this {kind.__module__}.{kind.__qualname__}") from None
    return from_planner(name, pickled(value), allow_pickle)


def from_planner(name: str, data: bytes, allow_pickle: bool) -> bytes:
    """For the bytes of a planner that serializes values in its own way."""
    try:
        return _values.to_blob(_wrapped(data, allow_pickle))
    except NotPlain:
        raise _refusal(name, "what the planner made of it") from None


def to_pickle(name: str, blob: bytes | bytearray, allow_pickle: bool) -> bytes:
    """What the planner's load_bytes is given."""
    if allow_pickle and blob.startswith(b'{"%s":' % TORCH_SAVE.encode()):
        return base64.b64decode(json.loads(blob)[TORCH_SAVE])
    try:
        return pickled(_values.from_blob(blob, name))
    except InvalidError as cause:
        raise InvalidError(f"{label(name)}: {cause}") from None
