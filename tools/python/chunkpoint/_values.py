"""Plain values as JSON that remembers their types.

None, booleans, text, lists and ordinary numbers stand for themselves. Anything else is an object
with one key, the name of its type. Decoding makes only the types listed here, and imports nothing
that the data names."""

from __future__ import annotations

import argparse
import ast
import base64
import datetime
import decimal
import fractions
import io
import json
import math
import pathlib
import pickle
import struct
import types
import uuid
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from ._errors import CorruptError, Error, InvalidError, label
from ._tensors import derives, dtype_code, torch

MAPPINGS: dict[type, str] = {
    dict: "dict",
    OrderedDict: "OrderedDict",
    Counter: "Counter",
    defaultdict: "defaultdict",
}
SEQUENCES: dict[type, str] = {list: "list", tuple: "tuple", deque: "deque"}
_CONTAINERS = {name: kind for kind, name in {**MAPPINGS, **SEQUENCES}.items()}
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_FILLABLE = {*MAPPINGS, *_NAMESPACES, list, deque, set, bytearray, np.ndarray}
_FACTORIES: dict[str, Any] = {
    "": None,
    **{kind.__name__: kind for kind in (int, float, str, bool, set, *MAPPINGS, *SEQUENCES)},
}

# What torch.distributed.checkpoint was given, where nothing else here can hold it.
TORCH_SAVE = "torch.save"
NEEDS_PICKLE = (
    "it was pickled, and unpickling can run any code: "
    "if you trust the store, load it through chunkpoint.dcp.Reader with allow_pickle=True"
)


class NotPlain(Exception):
    """The value is, or holds, something that this module does not encode."""


def container_type(value: Any) -> dict[str, Any]:
    """What it takes to make a mapping or sequence like this one."""
    kind = type(value)
    made: dict[str, Any] = {"type": MAPPINGS.get(kind) or SEQUENCES[kind]}
    if kind is deque:
        made["maxlen"] = value.maxlen
    elif kind is defaultdict:
        made["factory"] = getattr(value.default_factory, "__name__", "")
        if _FACTORIES.get(made["factory"]) is not value.default_factory:
            raise NotPlain
    return made


def labelled(container: Any) -> dict[str, Any]:
    """A container's keys by the text that stands for them in names."""
    keys = container if type(container) in MAPPINGS else range(len(container))
    labels = {key if type(key) is str else str(key): key for key in keys}
    if len(labels) != len(container):
        twice = Counter(map(str, keys)).most_common(1)[0][0]
        raise InvalidError(f'two of its keys are both written "{twice}"')
    return labels


def container_node(container: Any, labels: dict[str, Any]) -> dict[str, Any]:
    """A node of the tree, but for its "items", for a container that is stored member by member."""
    node = container_type(container)
    if type(container) in MAPPINGS:
        keys = {name: encode(key) for name, key in labels.items() if name is not key}
        if keys:
            node["keys"] = keys
    return node


def make_container(made: dict[str, Any], items: list[Any]) -> Any:
    """`items` are pairs for a mapping."""
    kind = _CONTAINERS[made["type"]]
    if kind is deque:
        return deque(items, made["maxlen"])
    if kind is defaultdict:
        return defaultdict(_FACTORIES[made["factory"]], items)
    return kind(dict(items) if kind in MAPPINGS else items)


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _bytes_file(text: str, position: int) -> io.BytesIO:
    file = io.BytesIO(base64.b64decode(text))
    file.seek(position)
    return file


def _pairs(mapping: Any) -> list[Any]:
    return [[encode(key), encode(value)] for key, value in mapping.items()]


def _members(members: Any) -> list[Any]:
    # A set's own order differs between processes, and ranks must write the same bytes.
    return sorted(map(encode, members), key=repr)


def _dtype_text(dtype: Any) -> str:
    text = repr(dtype_to_descr(dtype)) if not dtype.hasobject else ""
    if not text or _dtype(text) != dtype:
        raise NotPlain
    return text


def _dtype(text: str) -> Any:
    dtype = descr_to_dtype(ast.literal_eval(text))
    if dtype.hasobject:
        raise ValueError("an array of objects")
    return dtype


def _array_fields(array: Any) -> list[Any]:
    return [_dtype_text(array.dtype), list(array.shape), _base64(array.tobytes())]


def encode_array(array: Any) -> Any:
    return {"numpy.array": _array_fields(array)}


def load_weights_only(text: str) -> Any:
    load = torch().load
    try:
        return load(io.BytesIO(base64.b64decode(text)), map_location="cpu", weights_only=True)
    except Exception:
        raise InvalidError(NEEDS_PICKLE) from None


def _array(fields: list[Any]) -> Any:
    return np.ndarray(fields[1], _dtype(fields[0]), bytearray(base64.b64decode(fields[2])))


def _moment(value: Any) -> str:
    if value.tzinfo is not None and type(value.tzinfo) is not datetime.timezone:
        raise NotPlain
    return str(value.isoformat())


def _torch_dtype(name: str) -> Any:
    dtype = vars(torch()).get(name)
    if not isinstance(dtype, torch().dtype):
        raise InvalidError(f"this PyTorch has no dtype {name!r}")
    return dtype


def _decode_all(items: list[Any]) -> list[Any]:
    return [decode(item) for item in items]


def _namespace(kind: Any) -> Callable[[Any], Any]:
    return lambda pairs: kind(**dict(_decode_all(pairs)))


# Each type's name, how it is written and how it is read.
_TYPES: dict[Any, tuple[str, Callable[[Any], Any], Callable[[Any], Any]]] = {
    int: ("int", hex, lambda digits: int(digits, 16)),
    float: (
        "float",
        lambda value: struct.pack(">d", value).hex(),
        lambda bits: struct.unpack(">d", bytes.fromhex(bits))[0],
    ),
    complex: ("complex", lambda z: encode([z.real, z.imag]), lambda z: complex(*decode(z))),
    bytes: ("bytes", _base64, base64.b64decode),
    bytearray: ("bytearray", _base64, lambda text: bytearray(base64.b64decode(text))),
    io.BytesIO: (
        "BytesIO",
        lambda file: [_base64(file.getvalue()), file.tell()],
        lambda fields: _bytes_file(*fields),
    ),
    set: ("set", _members, lambda items: set(decode(items))),
    frozenset: ("frozenset", _members, lambda items: frozenset(decode(items))),
    range: ("range", lambda r: encode([r.start, r.stop, r.step]), lambda r: range(*decode(r))),
    slice: ("slice", lambda s: encode([s.start, s.stop, s.step]), lambda s: slice(*decode(s))),
    pathlib.PosixPath: ("Path", str, pathlib.Path),
    pathlib.PurePosixPath: ("PurePosixPath", str, pathlib.PurePosixPath),
    pathlib.PureWindowsPath: ("PureWindowsPath", str, pathlib.PureWindowsPath),
    decimal.Decimal: ("Decimal", str, decimal.Decimal),
    fractions.Fraction: (
        "Fraction",
        lambda value: encode([value.numerator, value.denominator]),
        lambda pair: fractions.Fraction(*decode(pair)),
    ),
    uuid.UUID: ("UUID", str, uuid.UUID),
    datetime.date: ("date", str, datetime.date.fromisoformat),
    datetime.datetime: ("datetime", _moment, datetime.datetime.fromisoformat),
    datetime.timedelta: (
        "timedelta",
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda fields: datetime.timedelta(*fields),
    ),
    argparse.Namespace: ("Namespace", lambda n: _pairs(vars(n)), _namespace(argparse.Namespace)),
    types.SimpleNamespace: (
        "SimpleNamespace",
        lambda names: _pairs(vars(names)),
        _namespace(types.SimpleNamespace),
    ),
}
_READERS: dict[str, Callable[[Any], Any]] = {
    **{name: read for name, _, read in _TYPES.values()},
    "container": lambda made: make_container(made, _decode_all(made["items"])),
    TORCH_SAVE: load_weights_only,
    "numpy.array": _array,
    "numpy.scalar": lambda fields: _array(fields)[()],
    "numpy.dtype": _dtype,
    "torch.dtype": _torch_dtype,
    "torch.device": lambda name: torch().device(name),
    "torch.Size": lambda sizes: torch().Size(sizes),
}


def encode(value: Any) -> Any:
    """Raises NotPlain. Subclasses are not plain, since they would not come back as they were."""
    kind = type(value)
    if value is None or kind is str or kind is bool:
        return value
    if (kind is int and abs(value) < 1 << 53) or (kind is float and math.isfinite(value)):
        return value
    if kind is list:
        return [encode(item) for item in value]
    if kind in MAPPINGS:
        return {"container": {"items": _pairs(value), **container_type(value)}}
    if kind in SEQUENCES:
        return {"container": {"items": [encode(item) for item in value], **container_type(value)}}
    if kind in _TYPES:
        name, write, _ = _TYPES[kind]
        return {name: write(value)}
    return _encode_numeric(value)


def _encode_numeric(value: Any) -> Any:
    kind = type(value)
    if kind is np.ndarray and not dtype_code(value.dtype):  # text, dates, records
        return encode_array(value)
    if isinstance(value, np.generic):
        return {"numpy.scalar": _array_fields(np.asarray(value))}
    if isinstance(value, np.dtype):
        return {"numpy.dtype": _dtype_text(value)}
    if derives(kind, "torch", "dtype"):
        return {"torch.dtype": str(value).removeprefix("torch.")}
    if derives(kind, "torch", "device"):
        return {"torch.device": str(value)}
    if derives(kind, "torch", "Size"):
        return {"torch.Size": list(value)}
    raise NotPlain


def is_plain(value: Any) -> bool:
    try:
        encode(value)
    except NotPlain:
        return False
    return True


def decode(data: Any) -> Any:
    if isinstance(data, list):
        return _decode_all(data)
    if not isinstance(data, dict):
        return data
    ((name, payload),) = data.items()
    if name not in _READERS:
        raise InvalidError(f"a value of the type {name!r} needs a newer release of Chunkpoint")
    return _READERS[name](payload)


def to_blob(data: Any) -> bytes:
    """Padded with spaces: while sizes stay the same, ranks need not compare their pieces again."""
    text = json.dumps(data, ensure_ascii=False, separators=(",", ":"), check_circular=False)
    blob = text.encode("utf-8", "surrogatepass")
    return blob + b" " * (-len(blob) % 128)


def from_blob(blob: bytes | bytearray, path: str, read: Callable[[Any], Any] = decode) -> Any:
    try:
        return read(json.loads(blob.decode("utf-8", "surrogatepass")))
    except Error:
        raise
    except ImportError as cause:
        raise InvalidError(f"{label(path)} cannot be loaded: {cause}") from cause
    except Exception as cause:
        raise CorruptError(f"{label(path)} is not a stored value: {cause!r}") from cause


def unpickle(blob: bytes | bytearray, path: str) -> Any:
    try:
        return pickle.loads(blob)
    except Exception as cause:
        raise InvalidError(f"{label(path)} cannot be unpickled: {cause!r}") from cause


def is_fillable(value: Any) -> bool:
    """Whether `assign` can change it, and need not replace it."""
    return type(value) in _FILLABLE


def assign(old: Any, new: Any, filled: dict[int, Any]) -> Any:
    """Returns `new`, in the containers of `old` where it can, since others may refer to them.

    `filled` has the containers that this load has used, by id. One that stands in two places, as
    after `best = last = {}`, serves the second only if both were saved with the same value."""
    kind = type(old)
    if kind is not type(new):
        return new
    if kind is tuple and len(old) == len(new):
        return tuple(assign(was, value, filled) for was, value in zip(old, new))
    if not is_fillable(old):
        return new
    if id(old) in filled:
        return old if is_plain(old) and is_plain(new) and encode(old) == encode(new) else new
    filled[id(old)] = old
    if kind in MAPPINGS:
        items = {key: assign(old.get(key), value, filled) for key, value in new.items()}
        old.clear()
        for key, value in items.items():
            old[key] = value
    elif kind in (list, deque):
        members = [assign(was, value, filled) for was, value in zip(old, new)]
        members += list(new)[len(old) :]
        old.clear()
        old.extend(members)
    elif kind is set:
        old.clear()
        old.update(new)
    elif kind is bytearray:
        old[:] = new
    elif kind is np.ndarray:
        fits = old.shape == new.shape and np.can_cast(new.dtype, old.dtype, "equiv")
        if not fits or not old.flags.writeable:
            return new
        old[...] = new
    else:
        assign(vars(old), vars(new), filled)
    return old
